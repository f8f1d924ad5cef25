"""One run: its clients, which never change, and its state, which each round replaces."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl import fpc, keys, system
from vmfl.choice import source_hash
from vmfl.config import SEEDED_HASH, Config
from vmfl.data.feed import upload
from vmfl.data.partitions import Holdings, Natural
from vmfl.engine.model import Weights
from vmfl.errors import VmflError
from vmfl.library import Library, digest
from vmfl.policies import checks
from vmfl.policies.protocol import View
from vmfl.system import Fleet, Table
from vmfl.workload import Workload

DEFAULT_CLIENTS = 40


@dataclass(frozen=True)
class State:
    """All that a checkpoint holds. The lists have an entry for each task."""

    counts: Tensor  # [clients, tasks]: the running sum of the selection indicator (Eq. 8)
    losses: Tensor  # [clients, tasks]
    errors: Tensor  # [tasks]
    params: list[Tensor]
    buffers: list[Tensor]
    servers: list[dict[str, Tensor]]
    sample_losses: list[Tensor]  # in the order of the task's holdings; empty unless the policy asks for them
    failing: list[int]  # rounds in a row in which every update was not finite
    updated: list[bool]  # whether any update has arrived yet
    policy: dict[str, Tensor] = field(default_factory=dict)
    round: int = 0
    sim_time: float = 0.0
    seconds: float = 0.0
    diverged_updates: int = 0
    final: dict[str, float] = field(default_factory=dict)  # the last row of metrics

    def weights(self, task: int) -> Weights:
        return Weights(self.params[task], self.buffers[task])


@contextmanager
def about(task: str) -> Iterator[None]:
    """Say which task an error is about."""
    try:
        yield
    except VmflError as error:
        raise VmflError(f"task {task}: {error}") from error.__cause__


def client_names(config: Config, library: Library) -> list[str] | None:
    """The data's own clients, over all tasks with a natural partition."""
    natural = [task for name, task in config.tasks.items() if isinstance(config.rules[name].partition, Natural)]
    return list(dict.fromkeys(name for task in natural for name in library.arrays(task).owner_names)) or None


def with_clients(config: Config, library: Library) -> Config:
    """Settle the number of clients."""
    names = client_names(config, library)
    if names and config.clients not in (None, len(names)):
        raise VmflError(f"clients is {config.clients}, but the data has {len(names)} of its own: leave clients out")
    clients = config.clients or len(names or ())
    if not clients:
        clients = len(config.speeds.read()["speed"]) if isinstance(config.speeds, Table) else DEFAULT_CLIENTS
    return config.model_copy(update={"clients": clients})


class Run:
    def __init__(self, config: Config, workloads: Sequence[Workload], training: bool) -> None:
        assert config.clients
        self.config, self.workloads, self.training = config, workloads, training
        self.device, self.policy, self.rules = workloads[0].device, config.policy, list(config.rules.values())
        self.names = client_names(config, workloads[0].library)
        self.error: Exception | None = None
        self.diverged = False
        self.earlier_seconds = 0.0  # before it was resumed
        if not training and self.policy.needs_training:
            raise VmflError(f"the policy {self.policy.described()['name']} reads losses, so it needs `vmfl train`")

        self.fleet = Fleet.of(config.speeds.draw(self.names, config.clients, self._random("speeds")), config.devices)
        self.holdings: list[Holdings] = []
        self.held_out: list[Holdings] = []
        costs, model_bytes = [], []
        for workload in workloads:
            with about(workload.name):
                self._partition(workload, config.clients)
                costs.append(config.tasks[workload.name].cost or workload.flops)
                sends = np.isfinite(self.fleet.bandwidth).any()
                model_bytes.append(workload.model.bytes if sends else 0)
        self.costs, self.model_bytes = np.array(costs, float), np.array(model_bytes, float)
        self.sizes = np.stack([holdings.sizes for holdings in self.holdings], 1)
        self.batch_sizes, self.epochs, self.steps = np.array(
            [(rules.local.batch_size, rules.local.epochs, rules.local.steps or 0) for rules in self.rules]
        ).T
        self._always_there = bool((self.fleet.availability == 1).all())
        self._view = self._first_view(config.clients)
        self.state = self._first_state()
        self.state = replace(self.state, policy=checks.state(self.policy.init(self.view()), "policy"))

    def key(self, purpose: str) -> int:
        """For the round after the state's."""
        return keys.derive(self.config.seed, purpose, self.state.round + 1)

    def rate(self, task: int) -> float:
        """The local learning rate of the round after the state's."""
        return self.rules[task].local.lr * self.rules[task].local.lr_decay ** self.state.round

    def view(self) -> View:
        state, eligible = self.state, self._view.eligible
        if not self._always_there:
            there = keys.uniform(self.key("available"), np.arange(len(eligible))) < self.fleet.availability
            eligible = eligible & upload(there, self.device)[:, None]
        return self._view._replace(
            round=state.round + 1, eligible=eligible, counts=state.counts, losses=state.losses, errors=state.errors
        )

    def labels(self, task: int) -> np.ndarray:
        """What partitions go by: the classes, or all zeros where the targets are something else."""
        arrays = self.workloads[task].arrays
        return arrays.y_train if arrays.classes and arrays.y_train.ndim == 1 else np.zeros(len(arrays.y_train), int)

    def hashes(self) -> dict[str, str]:
        """Of whatever the configuration points to and a resume must find unchanged."""
        choices = {"policy": self.policy} | {
            f"{name}/server": rules.server for name, rules in self.config.rules.items()
        }
        hashes = {name: source_hash(choice._reference) for name, choice in choices.items() if choice._reference}
        hashes[SEEDED_HASH] = digest(
            self.fleet.speed.astype(np.float32), *self.fleet[1:], *(h.samples for h in self.holdings)
        )
        return {name: value for workload in self.workloads for name, value in workload.hashes.items()} | hashes

    def file_hashes(self) -> dict[str, str]:
        """Of the other files that it starts from, by which a report tells runs apart."""
        speeds = self.config.speeds
        hashes = {"devices": digest(*speeds.read().values())} if isinstance(speeds, Table) else {}
        for workload in self.workloads if self.training else ():
            if isinstance(self.config.tasks[workload.name].init, str):
                weights = [w for w in workload.module(self.config).state_dict().values() if isinstance(w, Tensor)]
                hashes[f"{workload.name}/weights"] = digest(*(weight.double().numpy() for weight in weights))
        return hashes

    def restore(self, saved: Mapping[str, Any]) -> None:
        if [params.shape for params in saved["params"]] != [params.shape for params in self.state.params]:
            raise VmflError("the model is not the one that this run was started with")
        self.state = State(**saved)
        self.earlier_seconds = self.state.seconds

    def _random(self, *purpose: str, seed: int | None = None) -> np.random.Generator:
        return np.random.default_rng(keys.derive(self.config.seed if seed is None else seed, *purpose) % 2**64)

    def _partition(self, workload: Workload, clients: int) -> None:
        task, arrays = self.config.tasks[workload.name], workload.arrays
        partition, labels = self.config.rules[workload.name].partition, self.labels(len(self.holdings))
        random = self._random("partition", workload.name, seed=partition.seed)
        owners = None
        if isinstance(partition, Natural) and self.names and arrays.owners is not None:
            numbers = {name: number for number, name in enumerate(self.names)}
            owners = np.array([numbers[name] for name in arrays.owner_names])[arrays.owners]
        if task.fraction < 1:
            used = random.permutation(len(labels))[: max(1, int(task.fraction * len(labels) + 1e-9))]
            holdings = partition.divide(labels[used], None if owners is None else owners[used], clients, random)
            holdings = Holdings(used.astype(holdings.samples.dtype)[holdings.samples], holdings.sizes)
        else:
            holdings = partition.divide(labels, owners, clients, random)
        if self.config.eval.holdout:
            holdings, held_out = holdings.split(self.config.eval.holdout)
            if not len(held_out.samples):
                raise VmflError("the clients are too small for eval.holdout to hold out a single sample")
            self.held_out.append(held_out)
        self.holdings.append(holdings)

    def _first_view(self, clients: int) -> View:
        steps = system.full_steps(self.sizes, self.batch_sizes, self.epochs, self.steps)
        work = system.processed(steps, self.sizes, self.batch_sizes)
        durations = system.duration(work, self.costs, self.model_bytes, self.fleet, np.arange(clients)[:, None])
        sizes, speeds, costs = (upload(array, self.device) for array in (self.sizes, self.fleet.speed, self.costs))
        label_counts = tuple(
            upload(holdings.label_counts(self.labels(task)), self.device)
            for task, holdings in enumerate(self.holdings)
            if "label_counts" in self.policy.probes(1)
        )
        unknown = torch.full(sizes.shape, torch.nan, dtype=torch.float64, device=self.device)
        return View(
            round=1,
            rounds=self.config.rounds,
            slots=self.config.slots(clients),
            eligible=sizes > 0,
            sizes=sizes,
            speeds=speeds,
            costs=costs,
            batch_sizes=upload(self.batch_sizes, self.device),
            work=upload(work, self.device),
            durations=upload(durations, self.device),
            counts=torch.zeros_like(sizes),
            reference=fpc.reference_shares(sizes, speeds, costs),
            losses=unknown,
            errors=unknown[0].clone(),
            label_counts=label_counts,
        )

    def _first_state(self) -> State:
        weights = []
        for workload in self.workloads if self.training else ():
            with about(workload.name):
                if "errors" in self.policy.probes(1) and "accuracy" not in workload.metrics:
                    raise VmflError("the policy reads error rates, and this task has no classes")
                if {"client_losses", "sample_losses"} & {*self.policy.probes(1)} and not workload.has_sample_losses:
                    raise VmflError("the policy compares losses, so the loss must give one for each sample")
                weights.append(workload.model.weights_of(workload.module(self.config)))
                self.policy.send(weights[-1].params, workload.model.params)  # a policy may refuse the model
        tracked = "sample_losses" in self.policy.probes(1)
        return State(
            counts=self._view.counts,
            losses=self._view.losses,
            errors=self._view.errors,
            params=[one.params for one in weights],
            buffers=[one.buffers for one in weights],
            servers=[
                checks.state(rules.server.init(one.params), "server rule")
                for rules, one in zip(self.rules, weights, strict=False)
            ],
            sample_losses=[
                torch.full((len(h.samples) * tracked,), torch.nan, device=self.device) for h in self.holdings
            ],
            failing=[0] * len(self.holdings),
            updated=[not self.training] * len(self.holdings),
        )
