"""FedBalancer as the fairness paper ran it."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Feedback, Plan, Policy, Probe, Samples, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class FedBalancerSimple(Policy):
    """A deadline from the first task's durations, and batches dropped at low loss (the paper's FedBalancer)."""

    name = "fedbalancer-simple"
    probe_every: int = Field(5, ge=1)
    threshold_step: float = Field(0.02, ge=0, le=1)
    keep_easy: float = Field(0.3, ge=0, le=1)

    def probes(self, round: int) -> Collection[Probe]:
        return ["client_losses"] if round == 1 or round % self.probe_every == 0 else []

    def init(self, view: View) -> State:
        return {"threshold": view.costs.new_zeros(())}

    def candidates(self, view: View, key: Key) -> tuple[Tensor, Tensor]:
        clients = tools.uniform(view.eligible.any(1), 3 * view.slots, key)
        return clients, view.durations[clients, 0].quantile(0.8) if len(clients) else view.costs.new_zeros(())

    def select(self, state: State, view: View, key: Key) -> Cohort:
        clients, deadline = self.candidates(view, key)
        fits = ((view.durations[clients] <= deadline) & view.eligible[clients]).any(1)
        return tools.deal(view, clients[fits][: view.slots], key)

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        deadline, sizes = self.candidates(view, key)[1], cohort.of(view.sizes)
        member = torch.repeat_interleave(sizes)
        first = (sizes.cumsum(0) - sizes)[member]
        place = torch.arange(len(member), device=member.device) - first
        batch = first + place // view.batch_sizes[cohort.tasks][member]
        easy = cohort.of(view.losses)[member] * (0.8 + 0.4 * key.split("loss").at(batch)) < state["threshold"]
        late = cohort.of(view.durations) > deadline  # judged on all its data, so it keeps all and misses the deadline
        keep = ~easy | (key.split("easy").at(batch) < self.keep_easy) | late[member]
        return Plan(keep=keep, deadline=deadline.expand(len(sizes)))

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        losses = tools.put(view.losses, feedback.cohort, feedback.loss, feedback.completed).flatten()
        losses = losses[~losses.isnan()]
        if not len(losses):
            return state
        return {"threshold": losses.min().lerp(losses.quantile(0.8), min(1.0, self.threshold_step * view.round))}
