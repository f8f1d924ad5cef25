"""The clients of one run: their devices and their data. They are drawn once from the run's seed, and never change."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vmfl.config.devices import FedScale, SpeedTable
from vmfl.config.schema import Config
from vmfl.data.arrays import Arrays
from vmfl.data.given import Given, Samples
from vmfl.data.partitions import ClientIndex, Natural
from vmfl.simulation.cache import Cache, digest
from vmfl.simulation.clock import Fleet
from vmfl.simulation.defaults import with_defaults
from vmfl.simulation.task import about
from vmfl.simulation.trace import Trace
from vmfl.utils import keys, ragged
from vmfl.utils.errors import VmflError

DEFAULT_CLIENTS = 40


class Availability(NamedTuple):
    start: float  # of the round, in simulated time: it waits until somebody is online
    clients: np.ndarray | None  # [clients]: who can then be selected. None if everybody always can


@dataclass(frozen=True)
class Population:
    """The lists have an entry for each task."""

    names: list[str] | None  # their own, with a natural partition or a given one
    fleet: Fleet
    training: list[ClientIndex]
    held_out: list[ClientIndex]  # empty without `eval.holdout`
    trace: Trace | None = None

    @cached_property
    def sizes(self) -> np.ndarray:
        """[clients, tasks]: training samples."""
        return np.stack([index.sizes for index in self.training], 1)

    def of_test_split(self, arrays: Arrays) -> ClientIndex:
        """For data that names the owners of its test samples."""
        assert self.names and arrays.test_owners is not None
        numbers = {name: number for number, name in enumerate(self.names)}
        owned = np.flatnonzero(arrays.test_owners >= 0)
        owners = np.array([numbers[name] for name in arrays.owner_names])[arrays.test_owners[owned]]
        return ClientIndex(owned[owners.argsort(kind="stable")], np.bincount(owners, minlength=len(self.sizes)))

    def availability(self, key: int, now: float) -> Availability:
        """For a round with this random key, which could begin at the simulated time `now`."""
        clients = np.arange(len(self.sizes))
        there = keys.uniform(key, clients) < self.fleet.availability
        if self.trace is None:
            return Availability(now, there)
        start, online = self.trace.first_online(now)
        return Availability(start, there & np.isin(clients, online, kind="table"))

    @cached_property
    def always_there(self) -> bool:
        return self.trace is None and bool((self.fleet.availability == 1).all())

    def hash(self) -> str:
        """Of what a resume must find unchanged."""
        devices = self.fleet.speed.astype(np.float32), *self.fleet[1:], *(self.trace or ())
        return digest(*devices, *(index.samples for index in self.training))


def draw_population(config: Config, cache: Cache, arrays: Sequence[Arrays]) -> Population:
    """`arrays` has each task's data."""
    assert config.clients
    names = client_names(config, cache)
    fleet = Fleet.of(config.speeds.draw(names, config.clients, _random(config.seed, "speeds")), config.devices)
    training, held_out = [], []
    for task, data in zip(config.tasks, arrays, strict=True):
        with about(task):
            index = _partition(config, task, data, names, cache)
            if config.eval.holdout:
                if isinstance(config.rules[task].partition, Given) and np.bincount(index.samples).max() > 1:
                    raise VmflError("clients that share samples would train on held-out ones: set eval.holdout to 0")
                index, held = index.split(config.eval.holdout)
                if not len(held.samples):
                    raise VmflError("the clients are too small for eval.holdout to hold out a single sample")
                held_out.append(held)
        training.append(index)
    has_data = np.any([index.sizes for index in training], 0)
    trace = Trace.read(config.devices.trace, names, has_data) if config.devices.trace else None
    return Population(names, fleet, training, held_out, trace)


def client_names(config: Config, cache: Cache) -> list[str] | None:
    """The clients that the data or the partition names, over all tasks."""
    names: list[str] = []
    for name, task in config.tasks.items():
        partition = config.rules[name].partition
        if isinstance(partition, Natural):
            names += cache.arrays(task).owner_names
        elif isinstance(partition, Given):
            with about(name):
                if task.missing and partition.name == "indices":
                    raise VmflError("missing may drop rows, which shifts the indices: clean the table first")
                names += cache.assigned(task, partition)
    return list(dict.fromkeys(names)) or None


def with_clients(config: Config, cache: Cache) -> Config:
    """Settle the number of clients, and the other defaults that follow from the data."""
    config = with_defaults(config, cache)
    names = client_names(config, cache)
    if names and config.clients not in (None, len(names)):
        raise VmflError(
            f"clients is {config.clients}, but the data has {len(names)} of its own: "
            "leave clients out, or choose a partition such as dirichlet"
        )
    clients = config.clients or len(names or ())
    if not clients and isinstance(config.speeds, SpeedTable) and not isinstance(config.speeds, FedScale):
        clients = len(config.speeds.read()["speed"])
    return config.model_copy(update={"clients": clients or DEFAULT_CLIENTS})


def partition_labels(arrays: Arrays, split: str = "train") -> np.ndarray:
    """What partitions go by: the classes, or all zeros where the targets are something else."""
    targets = arrays.y_train if split == "train" else arrays.y_test
    return targets if arrays.has_one_class_each else np.zeros(len(targets), int)


def drawn_test_split(config: Config, task: str, arrays: Arrays, training: ClientIndex) -> ClientIndex:
    """Each client gets test samples with the labels that it trains on."""
    pinned = config.rules[task].partition.seed
    random = _random(config.seed if pinned is None else pinned, "test split", task)
    return training.alike(partition_labels(arrays), partition_labels(arrays, "test"), random)


def _partition(config: Config, task: str, arrays: Arrays, names: list[str] | None, cache: Cache) -> ClientIndex:
    assert config.clients
    partition, fraction, labels = config.rules[task].partition, config.tasks[task].fraction, partition_labels(arrays)
    random = _random(config.seed if partition.seed is None else partition.seed, "partition", task)
    if isinstance(partition, Given):
        return _given(cache.assigned(config.tasks[task], partition), names or [], len(labels), fraction, random)
    owners = None
    if isinstance(partition, Natural) and names and arrays.owners is not None:
        numbers = {name: number for number, name in enumerate(names)}
        owners = np.array([numbers[name] for name in arrays.owner_names])[arrays.owners]
    if fraction == 1:
        return partition.divide(labels, owners, config.clients, random)
    used = _share(len(labels), fraction, random)
    index = partition.divide(labels[used], None if owners is None else owners[used], config.clients, random)
    return ClientIndex(used.astype(index.samples.dtype)[index.samples], index.sizes)


def _given(own: Samples, names: list[str], samples: int, fraction: float, random: np.random.Generator) -> ClientIndex:
    """As with any partition, a client's samples come in random order, so that its last ones can be held out."""
    listed = [own.get(name, np.empty(0, np.int64)) for name in names]
    positions, owners = np.concatenate(listed), ragged.owners(np.array([len(one) for one in listed]))
    is_used = np.isin(positions, _share(samples, fraction, random))
    index = ClientIndex.of(np.where(is_used, owners, -1), len(names), random)
    return ClientIndex(positions[index.samples], index.sizes)


def _share(samples: int, fraction: float, random: np.random.Generator) -> np.ndarray:
    return random.permutation(samples)[: max(1, int(fraction * samples + 1e-9))]


def _random(seed: int, *purpose: str) -> np.random.Generator:
    return np.random.default_rng(keys.derive(seed, *purpose) % 2**64)
