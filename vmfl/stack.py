"""Runs that train in the same vmapped steps, and how they are checked and grouped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from vmfl import limits
from vmfl.config import Config
from vmfl.errors import VmflError
from vmfl.library import Library
from vmfl.run import Run, about, with_clients
from vmfl.workload import Workload

MOST_STACKED = 64


class Member(NamedTuple):
    config: Config
    folder: Path


@dataclass(frozen=True)
class Stack:
    members: list[Member]
    training: bool
    bytes: int  # an estimate of its memory

    def under(self, folder: Path) -> "Stack":
        return replace(self, members=[Member(config, folder / name) for config, name in self.members])


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise VmflError(f"device {name}: PyTorch finds {torch.cuda.device_count() or 'no'} CUDA device(s)")
    return torch.device("cuda", index)


def workloads_of(config: Config, library: Library, device: torch.device) -> list[Workload]:
    workloads = []
    for name in config.tasks:
        with about(name):
            workloads.append(Workload(name, config, library, device))
    return workloads


def group(members: Sequence[Member], library: Library, training: bool, parts: int = 1) -> list[Stack]:
    """Check every run as far as that can be done without training, and put those together that can share a stack.

    There are at least `parts` stacks if there are that many runs.
    """
    groups: dict[tuple, list[Member]] = {}
    shared: dict[tuple, list[Workload]] = {}
    checked: set[tuple] = set()
    for config, folder in members:
        config = with_clients(config, library)
        workloads = workloads_of(config, library, torch.device("cpu"))
        key: tuple = (config.device,)
        for workload in workloads:
            with about(workload.name):
                key += workload.key
        if key not in shared:
            for workload in shared.setdefault(key, workloads):
                with about(workload.name):
                    if training:
                        workload.check()
        if (settings := (key, repr(config.described() | {"seed": None}))) not in checked:
            checked.add(settings)
            work = int(Run(config, shared[key], training).view().work.max())
            limits.require(limits.schedule_bytes(work) * training, f"a client's {work:,} samples a round")
        groups.setdefault(key, []).append(Member(config, folder))

    stacks = []
    for key, together in groups.items():
        models = limits.model_bytes(sum(workload.model.bytes for workload in shared[key])) if training else 0
        each = models + max(limits.client_bytes(member.config) for member in together)
        limits.require(each, "one run")
        size = max(1, min(MOST_STACKED, limits.available() // 2 // each, -(-len(members) // parts)))
        size = -(-len(together) // -(-len(together) // size))
        batches = [together[first : first + size] for first in range(0, len(together), size)]
        data = sum(w.arrays.x_train.nbytes + w.arrays.x_test.nbytes for w in shared[key])
        stacks += [Stack(batch, training, data + each * len(batch)) for batch in batches]
    return stacks
