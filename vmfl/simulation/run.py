"""One run: its configuration and clients, which never change, and its state, which each round replaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vmfl import fpc
from vmfl.config.devices import SpeedTable
from vmfl.config.schema import SEEDED_HASH, Config
from vmfl.data.feed import upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.model import Weights, as_dense_reals
from vmfl.policies import checks
from vmfl.policies.protocol import View
from vmfl.simulation import clock
from vmfl.simulation.cache import digest
from vmfl.simulation.client_store import ClientStore
from vmfl.simulation.population import Availability, draw_population, drawn_test_split, partition_labels
from vmfl.simulation.private_sums import PrivateSums
from vmfl.simulation.refusals import refuse_run, refuse_task
from vmfl.simulation.task import SharedTask, about
from vmfl.simulation.terms import Terms
from vmfl.utils import keys
from vmfl.utils.choices import source_hash
from vmfl.utils.errors import VmflError
from vmfl.utils.nested import map_tensors

_NOBODY = np.zeros(0, bool)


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
    algorithms: list[list[Tensor]] = field(default_factory=list)  # the tensors of the algorithm's server state
    aggregators: list[dict[str, Tensor]] = field(default_factory=list)
    bytes: tuple[int, int] | None = None  # sent so far, down and up; None in a run that began without counting them
    skipped_steps: int = 0  # because a cohort was too small for the aggregator
    client_scores: dict[int, Tensor] = field(default_factory=dict)  # by task: [accuracy and loss, clients]
    clips: list[float] = field(default_factory=list)  # with `privacy`
    noise: float = 0.0
    flight: dict[str, Any] = field(default_factory=dict)  # with `asynchrony`: see `flight.py`

    def but(self, **entries: Any) -> "State":
        """As `dataclasses.replace`, in a tenth of its time: a round makes several new states for each run."""
        changed = object.__new__(State)
        object.__setattr__(changed, "__dict__", vars(self) | entries)
        return changed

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
        self.clients_with_data = np.count_nonzero(self.sizes, axis=0).tolist()
        self.methods = [task.method(rules) for task, rules in zip(tasks, self.rules, strict=True)]
        self.counts_bytes = training or bool(np.isfinite(self.fleet.bandwidth).any())
        costs = []
        for task, method in zip(tasks, self.methods, strict=True):
            with about(task.name):
                refuse_task(config, task, method, training)
                costs.append(config.tasks[task.name].cost or task.flops)
        refuse_run(config, self.sizes)
        self.costs = np.array(costs, float)  # [tasks]
        self.terms = Terms.of(config, self.methods, self.costs, self.counts_bytes)
        self.faulty = [
            rules.faulty.chosen(config.clients, config.seed) if rules.faulty else _NOBODY for rules in self.rules
        ]
        self.privacy = None
        if config.privacy and training:
            self.privacy = PrivateSums(config, self.population, any(method.stateful for method in self.methods))
        self.stores = [
            ClientStore(
                config.clients,
                config.most_trained() + config.arrivals(config.clients),
                method.client_bytes if training else 0,
                self.device,
            )
            for method in self.methods
        ]
        self.tuned: dict[int, dict[str, Any]] = {}  # by task: the copies that the last round was scored by
        self.first_view = self._view_before_round_1(config.clients)
        self.state = self._first_state()
        own_models = [task for task, method in enumerate(self.methods) if training and method.has_own_model]
        self.first_weights = {task: self.state.weights(task) for task in own_models}
        self.state = self.state.but(policy=checks.state(self.policy.init(self.view()), "policy"))

    def key(self, purpose: str) -> int:
        """For the round after the state's."""
        return keys.derive(self.config.seed, purpose, self.state.round + 1)

    def rate(self, task: int, round: int) -> float:
        """The local learning rate."""
        local = self.rules[task].local
        return local.lr * local.lr_decay ** (round - 1) * local.schedule.share(round, self.first_view.rounds)

    def work(self, clients: np.ndarray, tasks: np.ndarray) -> clock.Work:
        """A full round of local work for each of these clients."""
        return self.terms.take(tasks).work(clients, tasks, self.sizes[clients, tasks])

    @cached_property
    def client_tests(self) -> list[ClientIndex | None]:
        """For each task: each client's own samples of the test split, if the data or the algorithm calls for them."""
        indexes: list[ClientIndex | None] = []
        for task, method, training in zip(self.tasks, self.methods, self.population.training, strict=True):
            if task.has_client_tests(self.config):
                indexes.append(self.population.of_test_split(task.arrays))
            elif self.training and method.personalised and task.draws_partition(self.config):
                indexes.append(drawn_test_split(self.config, task.name, task.arrays, training))
            else:
                indexes.append(None)
        return indexes

    def availability(self) -> Availability:
        """Of the round after the state's."""
        if self.population.always_there:
            return Availability(self.state.sim_time, None)
        return self.population.availability(self.key("available"), self.state.sim_time)

    def view(self, state: State | None = None) -> View:
        """What the policy sees in the round after the run's state. `state` is that, with newer measurements."""
        state, eligible = state or self.state, self.first_view.eligible
        if (there := self.availability().clients) is not None:
            eligible = eligible & upload(there, self.device)[:, None]
        return self.first_view._replace(
            round=state.round + 1, eligible=eligible, counts=state.counts, losses=state.losses, errors=state.errors
        )

    def hashes(self) -> dict[str, str]:
        """Of whatever the configuration points to and a resume must find unchanged."""
        choices: dict[str, Any] = {"policy": self.policy, "asynchrony": self.config.asynchrony}
        for name, rules in self.config.rules.items():
            own = {key: getattr(rules, key) for key in ("server", "algorithm", "aggregator", "compression", "faulty")}
            choices |= {f"{name}/{key}": one for key, one in (own | {"schedule": rules.local.schedule}).items()}
        hashes = {
            name: source_hash(choice._reference) for name, choice in choices.items() if choice and choice._reference
        }
        hashes[SEEDED_HASH] = self.population.hash()
        return {name: value for task in self.tasks for name, value in task.definition.hashes.items()} | hashes

    def file_hashes(self) -> dict[str, str]:
        """Of the other files that it starts from, by which a report tells runs apart."""
        speeds = self.config.speeds
        hashes = {"devices": digest(*speeds.read().values())} if isinstance(speeds, SpeedTable) else {}
        for task in self.tasks if self.training else ():
            if isinstance(self.config.tasks[task.name].init, str):
                factory = task.definition.factory(self.config)
                state = factory.original.state_dict()
                weights = [state[key] for key in task.model.aliases] if factory.base else [*state.values()]
                weights = [weight for weight in weights if isinstance(weight, Tensor)]
                hashes[f"{task.name}/weights"] = digest(
                    *(as_dense_reals(weight).double().numpy() for weight in weights)
                )
        return hashes

    def saved(self) -> dict[str, Any]:
        """For a checkpoint. The state's tensors may be views, which would be saved with all the runs beside them."""
        return {**map_tensors(Tensor.clone, vars(self.state)), "stores": [store.saved() for store in self.stores]}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """From a checkpoint on the host. What an older one lacks stays as it was before round 1."""
        for store, own in zip(self.stores, saved.get("stores", ()), strict=False):
            store.restore(own)
        saved = map_tensors(lambda one: one.to(self.device), {k: v for k, v in saved.items() if k != "stores"})
        if [params.shape for params in saved["params"]] != [params.shape for params in self.state.params]:
            raise VmflError("the model is not the one that this run was started with")
        # A model with float64 parameters may have been saved in float32.
        params = [stored.to(now.dtype) for stored, now in zip(saved["params"], self.state.params, strict=True)]
        servers = [
            {name: one.to(now.dtype) if one.dtype == stored.dtype else one for name, one in server.items()}
            for server, stored, now in zip(saved["servers"], saved["params"], params, strict=True)
        ]
        entries: dict[str, Any] = {"bytes": None, **saved, "params": params, "servers": servers}
        entries["buffers"] = [
            task.model.restored_buffers(one) for task, one in zip(self.tasks, saved["buffers"], strict=False)
        ]
        self.state = self.state.but(**entries)
        self.earlier_seconds = self.state.seconds

    def _view_before_round_1(self, clients: int) -> View:
        full = self.terms.work(np.arange(clients)[:, None], np.arange(len(self.tasks)), self.sizes)
        steps = clock.full_steps(self.sizes, full.batch_size, full.epochs, full.steps)
        work = clock.processed(steps, self.sizes, full.batch_size)
        durations = clock.duration(work + full.extra, full.cost, full.transfer, self.fleet, full.clients)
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
            batch_sizes=upload(full.batch_size, self.device),
            work=upload(work, self.device),
            durations=upload(durations, self.device),
            counts=torch.zeros_like(sizes),
            reference=fpc.reference_shares(sizes, speeds, costs),
            losses=unknown,
            errors=unknown[0].clone(),
            label_counts=label_counts,
            participation=self.config.chance(clients),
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
            counts=self.first_view.counts,
            losses=self.first_view.losses,
            errors=self.first_view.errors,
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
            algorithms=[method.first_server_state(one) for method, one in zip(self.methods, weights, strict=False)],
            aggregators=[
                checks.state(rules.aggregator.init(one.params[: method.shared_size]), "aggregator")
                for rules, method, one in zip(self.rules, self.methods, weights, strict=False)
            ],
            bytes=(0, 0) if self.counts_bytes else None,
            clips=[self.privacy.settings.first_clip] * len(self.tasks) if self.privacy else [],
            noise=self.privacy.first_noise() if self.privacy else 0.0,
        )


def _fresh_module(task: SharedTask, config: Config) -> nn.Module:
    return task.definition.factory(config).fresh(task.device)
