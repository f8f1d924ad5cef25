"""Estimates of memory, by which a job is refused before it allocates."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vmfl.aggregation.protocol import ROW_COPIES
from vmfl.config.schema import Config
from vmfl.data.partitions import Replacement
from vmfl.utils.lazy import torch
from vmfl.utils.memory import available, gibibytes, require

if TYPE_CHECKING:
    from vmfl.simulation.method import Method

__all__ = [
    "available",
    "client_bytes",
    "gibibytes",
    "method_bytes",
    "model_bytes",
    "most_runs",
    "require",
    "schedule_bytes",
]

_PAIR_BYTES = 320  # for a client and a task: the view, the state, a policy's state and their temporaries
_MODEL_COPIES = 8  # for each run: the weights, the server's state, the sums and their temporaries
_RUN_BYTES = 2**20  # for its settings, its logs and its modules
_ROW_BYTES = 120  # for each sample that a lane processes in a round: its place in the schedule


def client_bytes(config: Config) -> int:
    """What one run needs for its clients. It follows from the configuration alone."""
    each = 24 if "sample_losses" in config.policy.probes(1) or "client_losses" in config.policy.probes(1) else 4
    drawn = sum(rules.partition.size for rules in config.rules.values() if isinstance(rules.partition, Replacement))
    return (config.clients or 0) * (len(config.tasks) * _PAIR_BYTES + drawn * each)


def model_bytes(size: int) -> int:
    return _MODEL_COPIES * size


def method_bytes(config: Config, method: Method) -> int:
    """What clients keep, with its copy in a checkpoint, and whatever is held of a whole cohort at once."""
    assert config.clients
    cohort, size = config.arrivals(config.clients), method.model.bytes
    kept = method.client_bytes * (2 * config.most_trained() + cohort)
    replies = cohort * (ROW_COPIES * size * method.keeps_rows + 2 * size * (method.last > 0) + method.message_bytes)
    tuned = 3 * config.clients * size * (method.tuning is not None)
    versions = config.concurrency(config.clients) * size // cohort * 4 if config.asynchrony else 0
    return kept + replies + tuned + versions


def most_runs(each: int, device: torch.device) -> int:
    """How many runs of `each` bytes a stack may hold. Each also keeps a file open, for its folder's lock."""
    memory = min(available(), torch.cuda.mem_get_info(device)[1]) if device.type == "cuda" else available()
    open_files = os.sysconf("SC_OPEN_MAX") if os.name == "posix" else 512
    return min(memory // 2 // (each + _RUN_BYTES), open_files * 3 // 4)


def schedule_bytes(samples: int) -> int:
    return _ROW_BYTES * samples
