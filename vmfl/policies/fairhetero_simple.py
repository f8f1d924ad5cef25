"""FairHetero as the fairness paper ran it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from vmfl.policies import tools
from vmfl.policies.multifedavg import MultiFedAvg
from vmfl.policies.protocol import Cohort, Plan, Samples, Shapes, State, Updates, View
from vmfl.utils.errors import VmflError
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class FairHeteroSimple(MultiFedAvg):
    """Uniform selection; slow clients and groups with high loss weigh more (the fairness paper's FairHetero)."""

    name = "fairhetero-simple"
    q: float = Field(1, ge=0)
    speed_bounds: tuple[float, ...] = (0.5, 0.75)
    group_q: tuple[float, ...] = (1, 0.5, 0.2)  # from the slowest group

    @model_validator(mode="after")
    def _matching(self) -> Self:
        if len(self.group_q) != len(self.speed_bounds) + 1 or sorted(self.speed_bounds) != list(self.speed_bounds):
            raise VmflError("speed_bounds must rise, and group_q must be one longer")
        return self

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        group = torch.bucketize(view.speeds[cohort.clients], view.speeds.new_tensor(self.speed_bounds), right=True)
        return Plan(group=group, loss_power=view.speeds.new_tensor(self.group_q)[group])

    def send(self, params: Tensor, shapes: Shapes) -> Tensor:
        return params.expand(len(self.group_q), -1)

    def combine(self, params: Tensor, shapes: Shapes, updates: Updates) -> Tensor:
        members = tools.one_hot(updates.group, len(self.group_q))
        importance = ((updates.loss @ members / members.sum(0) + 1e-8) ** self.q).nan_to_num() * members.any(0)
        return (importance / importance.sum() / (updates.weight @ members)).nan_to_num().float() @ updates.sums
