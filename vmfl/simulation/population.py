"""The clients of one run: their devices and their data. They are drawn once from the run's seed, and never change."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vmfl.config.devices import SpeedTable
from vmfl.config.schema import Config
from vmfl.data.arrays import Arrays
from vmfl.data.partitions import ClientIndex, Natural
from vmfl.simulation.cache import Cache
from vmfl.simulation.clock import Fleet
from vmfl.simulation.task import about
from vmfl.utils import keys
from vmfl.utils.errors import VmflError

DEFAULT_CLIENTS = 40


@dataclass(frozen=True)
class Population:
    """The lists have an entry for each task."""

    names: list[str] | None  # the data's own, with a natural partition
    fleet: Fleet
    training: list[ClientIndex]
    held_out: list[ClientIndex]  # empty without `eval.holdout`

    @cached_property
    def sizes(self) -> np.ndarray:
        """[clients, tasks]: training samples."""
        return np.stack([index.sizes for index in self.training], 1)


def draw_population(config: Config, cache: Cache, arrays: Sequence[Arrays]) -> Population:
    """`arrays` has each task's data."""
    assert config.clients
    names = client_names(config, cache)
    fleet = Fleet.of(config.speeds.draw(names, config.clients, _random(config.seed, "speeds")), config.devices)
    training, held_out = [], []
    for task, data in zip(config.tasks, arrays, strict=True):
        with about(task):
            index = _partition(config, task, data, names)
            if config.eval.holdout:
                index, held = index.split(config.eval.holdout)
                if not len(held.samples):
                    raise VmflError("the clients are too small for eval.holdout to hold out a single sample")
                held_out.append(held)
        training.append(index)
    return Population(names, fleet, training, held_out)


def client_names(config: Config, cache: Cache) -> list[str] | None:
    """The data's own clients, over all tasks with a natural partition."""
    natural = [task for name, task in config.tasks.items() if isinstance(config.rules[name].partition, Natural)]
    return list(dict.fromkeys(name for task in natural for name in cache.arrays(task).owner_names)) or None


def with_clients(config: Config, cache: Cache) -> Config:
    """Settle the number of clients."""
    names = client_names(config, cache)
    if names and config.clients not in (None, len(names)):
        raise VmflError(f"clients is {config.clients}, but the data has {len(names)} of its own: leave clients out")
    clients = config.clients or len(names or ())
    if not clients:
        clients = len(config.speeds.read()["speed"]) if isinstance(config.speeds, SpeedTable) else DEFAULT_CLIENTS
    return config.model_copy(update={"clients": clients})


def partition_labels(arrays: Arrays) -> np.ndarray:
    """What partitions go by: the classes, or all zeros where the targets are something else."""
    return arrays.y_train if arrays.classes and arrays.y_train.ndim == 1 else np.zeros(len(arrays.y_train), int)


def _partition(config: Config, task: str, arrays: Arrays, names: list[str] | None) -> ClientIndex:
    assert config.clients
    partition, fraction, labels = config.rules[task].partition, config.tasks[task].fraction, partition_labels(arrays)
    random = _random(config.seed if partition.seed is None else partition.seed, "partition", task)
    owners = None
    if isinstance(partition, Natural) and names and arrays.owners is not None:
        numbers = {name: number for number, name in enumerate(names)}
        owners = np.array([numbers[name] for name in arrays.owner_names])[arrays.owners]
    if fraction == 1:
        return partition.divide(labels, owners, config.clients, random)
    used = random.permutation(len(labels))[: max(1, int(fraction * len(labels) + 1e-9))]
    index = partition.divide(labels[used], None if owners is None else owners[used], config.clients, random)
    return ClientIndex(used.astype(index.samples.dtype)[index.samples], index.sizes)


def _random(seed: int, *purpose: str) -> np.random.Generator:
    return np.random.default_rng(keys.derive(seed, *purpose) % 2**64)
