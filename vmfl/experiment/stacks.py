"""Runs that train in the same vmapped steps, and how they are checked and grouped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from vmfl.config.schema import Config
from vmfl.experiment import limits
from vmfl.simulation.cache import Cache
from vmfl.simulation.definition import TaskDefinition
from vmfl.simulation.population import with_clients
from vmfl.simulation.run import Run
from vmfl.simulation.task import SharedTask, about
from vmfl.utils.errors import VmflError


class Member(NamedTuple):
    config: Config
    folder: Path


@dataclass(frozen=True)
class Stack:
    members: list[Member]
    training: bool
    bytes: int  # an estimate of its memory
    built: dict[int, Run] = field(default_factory=dict)  # by member: the runs that were built to check them

    def under(self, folder: Path) -> "Stack":
        members = [Member(config, folder / name) for config, name in self.members]
        return Stack(members, self.training, self.bytes, self.built)


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise VmflError(f"device {name}: PyTorch finds {torch.cuda.device_count() or 'no'} CUDA device(s)")
    return torch.device("cuda", index)


def tasks_of(config: Config, cache: Cache, device: torch.device) -> list[SharedTask]:
    tasks = []
    for name in config.tasks:
        with about(name):
            tasks.append(SharedTask(TaskDefinition(name, config, cache), device))
    return tasks


def settled(config: Config, cache: Cache, resuming: bool) -> Config:
    """With the settings that depend on the data filled in."""
    config = with_clients(config, cache)
    return _with_stored_labels(config, cache) if resuming else config


def group(members: Sequence[Member], cache: Cache, training: bool, workers: int = 0) -> list[Stack]:
    """Check every run as far as that can be done without training, and put those together that can share a stack.

    There is a stack for each of the `workers`, if there are that many runs. With none, the stacks will run in this
    process, so the runs that are built for the check are kept for that, as far as memory allows.
    """
    groups: dict[tuple, list[Member]] = {}
    shared: dict[tuple, list[SharedTask]] = {}
    checked: set[tuple] = set()
    built: dict[Path, Run] = {}
    room = 0 if workers else limits.available() // 4
    for config, folder in members:
        device = torch.device("cpu") if workers else pick_device(config.device)
        tasks = tasks_of(config, cache, device)
        key: tuple = (config.device,)
        for task in tasks:
            with about(task.name):
                key += task.key if len(members) > 1 else ()
        if key not in shared:
            for task in shared.setdefault(key, tasks):
                with about(task.name):
                    if training:
                        task.definition.check()
        if (settings := (key, repr(config.described() | {"seed": None}))) not in checked:
            checked.add(settings)
            needed = _run_bytes(config, shared[key], training)
            limits.require(needed, "one run")
            run = Run(config, shared[key], training)
            wants_accuracy = training and config.stop and config.stop.accuracy
            if wants_accuracy and not any("accuracy" in task.metrics for task in run.tasks):
                raise VmflError("stop.accuracy needs a task with classes: use stop.patience, which can watch the loss")
            work = int(run.view().work.max())
            limits.require(limits.schedule_bytes(work) * training, f"a client's {work:,} samples a round")
            if room > 0:
                built[folder] = run
                room -= needed
        groups.setdefault(key, []).append(Member(config, folder))

    stacks = []
    for key, together in groups.items():
        each = max(_run_bytes(member.config, shared[key], training) for member in together)
        size = max(1, min(limits.most_runs(each, shared[key][0].device), -(-len(members) // max(workers, 1))))
        size = -(-len(together) // -(-len(together) // size))
        data = sum(task.arrays.x_train.nbytes + task.arrays.x_test.nbytes for task in shared[key])
        for batch in (together[first : first + size] for first in range(0, len(together), size)):
            runs = {i: built[member.folder] for i, member in enumerate(batch) if member.folder in built}
            stacks.append(Stack(batch, training, data + each * len(batch), runs))
    return stacks


def _with_stored_labels(config: Config, cache: Cache) -> Config:
    """A stored run without the setting `keep_ids` was trained on renumbered labels, and must go on with them."""
    tasks = dict(config.tasks)
    for name, task in config.tasks.items():
        with about(name):
            if "keep_ids" not in task.model_fields_set and TaskDefinition(name, config, cache).kept_ids:
                tasks[name] = task.model_copy(update={"keep_ids": False})
    return config.model_copy(update={"tasks": tasks})


def _run_bytes(config: Config, tasks: Sequence[SharedTask], training: bool) -> int:
    models = limits.model_bytes(sum(task.model.bytes for task in tasks)) if training else 0
    for task in tasks if training else ():
        with about(task.name):
            models += limits.method_bytes(config, task.method(config.rules[task.name]))
    return models + limits.client_bytes(config)
