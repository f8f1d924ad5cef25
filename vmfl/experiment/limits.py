"""Estimates of memory, by which a job is refused before it allocates."""

from contextlib import suppress
from pathlib import Path

import psutil

from vmfl.config.schema import Config
from vmfl.data.partitions import Replacement
from vmfl.utils.errors import VmflError

_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_PAIR_BYTES = 320  # for a client and a task: the view, the state, a policy's state and their temporaries
_MODEL_COPIES = 8  # for each run: the weights, the server's state, the sums and their temporaries
_ROW_BYTES = 120  # for each sample that a lane processes in a round: its place in the schedule


def client_bytes(config: Config) -> int:
    """What one run needs for its clients. It follows from the configuration alone."""
    each = 24 if "sample_losses" in config.policy.probes(1) or "client_losses" in config.policy.probes(1) else 4
    drawn = sum(rules.partition.size for rules in config.rules.values() if isinstance(rules.partition, Replacement))
    return (config.clients or 0) * (len(config.tasks) * _PAIR_BYTES + drawn * each)


def model_bytes(size: int) -> int:
    return _MODEL_COPIES * size


def schedule_bytes(samples: int) -> int:
    return _ROW_BYTES * samples


def available() -> int:
    """What the machine has free, or less under a container's or a batch job's limit (cgroup v2)."""
    free = [psutil.virtual_memory().available]
    own = Path(_OWN_CGROUP.read_text().partition("0::/")[2].strip() if _OWN_CGROUP.exists() else "")
    for group in (_CGROUPS / level for level in (own, *own.parents)):
        with suppress(OSError, KeyError, ValueError):  # no limit at this level, where the file says "max" or is missing
            limit = int((group / "memory.max").read_text())
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free.append(max(0, limit - int(used["anon"]) - int(used["shmem"])))  # cached files give way
    return min(free)


def require(needed: int, what: str) -> None:
    if needed > available():
        raise VmflError(f"{what} would need about {gibibytes(needed)} of memory, and {gibibytes(available())} is free")


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
