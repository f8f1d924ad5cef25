"""One run: its configuration and clients, which never change, and its state, which each round replaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vmfl import fpc
from vmfl.config.devices import SpeedTable
from vmfl.config.schema import SEEDED_HASH, Config
from vmfl.data.feed import upload
from vmfl.engine.model import Weights, as_dense_reals
from vmfl.policies import checks
from vmfl.policies.protocol import View
from vmfl.simulation import clock
from vmfl.simulation.cache import digest
from vmfl.simulation.population import Availability, draw_population, partition_labels
from vmfl.simulation.task import SharedTask, about
from vmfl.utils import keys
from vmfl.utils.choices import source_hash
from vmfl.utils.errors import VmflError


@dataclass(frozen=True)
class State:
    """All that a checkpoint holds. The lists have an entry for each task."""

    counts: Tensor  # [clients, tasks]: the running sum of the selection indicator (Eq. 8)
    losses: Tensor  # [clients, tasks]
    errors: Tensor  # [tasks]
    params: list[Tensor]
    buffers: list[Tensor]
    servers: list[dict[str, Tensor]]
    sample_losses: list[Tensor]  # in the order of the task's `ClientIndex`; empty unless the policy asks for them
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


class Run:
    def __init__(self, config: Config, tasks: Sequence[SharedTask], training: bool) -> None:
        assert config.clients
        self.config, self.tasks, self.training = config, tasks, training
        self.device, self.policy, self.rules = tasks[0].device, config.policy, list(config.rules.values())
        self.modules = [partial(_fresh_module, task, config) for task in tasks]  # for the plain loop
        self.error: Exception | None = None
        self.diverged = False
        self.earlier_seconds = 0.0  # before it was resumed
        self.fresh_buffers: dict[int, tuple[Tensor, Tensor]] = {}  # by task: see `batchnorm.published_weights`
        self.audits: dict[str, dict[str, Any]] = {}  # by task, as in the summary
        if not training and self.policy.needs_training:
            raise VmflError(f"the policy {self.policy.described()['name']} reads losses, so it needs `vmfl train`")

        self.population = draw_population(config, tasks[0].definition.cache, [task.arrays for task in tasks])
        self.fleet, self.sizes = self.population.fleet, self.population.sizes
        costs, model_bytes = [], []
        for task in tasks:
            with about(task.name):
                costs.append(config.tasks[task.name].cost or task.flops)
                model_bytes.append(task.model.bytes if np.isfinite(self.fleet.bandwidth).any() else 0)
        self.costs, self.model_bytes = np.array(costs, float), np.array(model_bytes, float)
        self.batch_sizes, self.epochs, self.steps = np.array(
            [(rules.local.batch_size, rules.local.epochs, rules.local.steps or 0) for rules in self.rules]
        ).T
        self._view = self._first_view(config.clients)
        self.state = self._first_state()
        self.state = replace(self.state, policy=checks.state(self.policy.init(self.view()), "policy"))

    def key(self, purpose: str) -> int:
        """For the round after the state's."""
        return keys.derive(self.config.seed, purpose, self.state.round + 1)

    def rate(self, task: int) -> float:
        """The local learning rate of the round after the state's."""
        return self.rules[task].local.lr * self.rules[task].local.lr_decay ** self.state.round

    def availability(self) -> Availability:
        """Of the round after the state's."""
        return self.population.availability(self.key("available"), self.state.sim_time)

    def view(self, state: State | None = None) -> View:
        """What the policy sees in the round after the run's state. `state` is that, with newer measurements."""
        state, eligible = state or self.state, self._view.eligible
        if (there := self.availability().clients) is not None:
            eligible = eligible & upload(there, self.device)[:, None]
        return self._view._replace(
            round=state.round + 1, eligible=eligible, counts=state.counts, losses=state.losses, errors=state.errors
        )

    def hashes(self) -> dict[str, str]:
        """Of whatever the configuration points to and a resume must find unchanged."""
        choices = {"policy": self.policy} | {
            f"{name}/server": rules.server for name, rules in self.config.rules.items()
        }
        hashes = {name: source_hash(choice._reference) for name, choice in choices.items() if choice._reference}
        hashes[SEEDED_HASH] = self.population.hash()
        return {name: value for task in self.tasks for name, value in task.definition.hashes.items()} | hashes

    def file_hashes(self) -> dict[str, str]:
        """Of the other files that it starts from, by which a report tells runs apart."""
        speeds = self.config.speeds
        hashes = {"devices": digest(*speeds.read().values())} if isinstance(speeds, SpeedTable) else {}
        for task in self.tasks if self.training else ():
            if isinstance(self.config.tasks[task.name].init, str):
                weights = [
                    w
                    for w in task.definition.factory(self.config).original.state_dict().values()
                    if isinstance(w, Tensor)
                ]
                hashes[f"{task.name}/weights"] = digest(
                    *(as_dense_reals(weight).double().numpy() for weight in weights)
                )
        return hashes

    def restore(self, saved: Mapping[str, Any]) -> None:
        if [params.shape for params in saved["params"]] != [params.shape for params in self.state.params]:
            raise VmflError("the model is not the one that this run was started with")
        # A model with float64 parameters may have been saved in float32.
        params = [stored.to(now.dtype) for stored, now in zip(saved["params"], self.state.params, strict=True)]
        servers = [
            {name: one.to(now.dtype) if one.dtype == stored.dtype else one for name, one in server.items()}
            for server, stored, now in zip(saved["servers"], saved["params"], params, strict=True)
        ]
        self.state = State(**{**saved, "params": params, "servers": servers})
        self.earlier_seconds = self.state.seconds

    def _first_view(self, clients: int) -> View:
        steps = clock.full_steps(self.sizes, self.batch_sizes, self.epochs, self.steps)
        work = clock.processed(steps, self.sizes, self.batch_sizes)
        durations = clock.duration(work, self.costs, self.model_bytes, self.fleet, np.arange(clients)[:, None])
        sizes, speeds, costs = (upload(array, self.device) for array in (self.sizes, self.fleet.speed, self.costs))
        label_counts = tuple(
            upload(index.label_counts(partition_labels(task.arrays)), self.device)
            for task, index in zip(self.tasks, self.population.training, strict=True)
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
        for task in self.tasks if self.training else ():
            with about(task.name):
                if "errors" in self.policy.probes(1) and "accuracy" not in task.metrics:
                    raise VmflError("the policy reads error rates, and this task has no classes")
                if {"client_losses", "sample_losses"} & {
                    *self.policy.probes(1)
                } and not task.definition.has_sample_losses:
                    raise VmflError("the policy compares losses, so the loss must give one for each sample")
                weights.append(task.model.weights_of(task.definition.factory(self.config).original))
                self.policy.send(weights[-1].params, task.model.params)  # a policy may refuse the model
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
                torch.full((len(index.samples) * tracked,), torch.nan, device=self.device)
                for index in self.population.training
            ],
            failing=[0] * len(self.tasks),
            updated=[not self.training] * len(self.tasks),
        )


def _fresh_module(task: SharedTask, config: Config) -> nn.Module:
    return task.definition.factory(config).fresh()
