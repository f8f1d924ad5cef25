"""FairHetero (Talukder et al., 2025), after its authors' code, with uniform selection among all clients."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from vmfl.policies import tools
from vmfl.policies.multifedavg import MultiFedAvg
from vmfl.policies.protocol import Cohort, Plan, Probe, Samples, Shapes, State, Updates, View
from vmfl.utils.errors import VmflError
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Size, Tensor


class FairHetero(MultiFedAvg):
    """Slower hardware groups train narrower sub-models, merged by a q-weighted update."""

    name = "fairhetero"
    q: float = Field(10, ge=0, le=50)
    group_q: float = Field(0.1, ge=0)
    widths: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field((1, 0.75, 0.5, 0.35, 0.25), min_length=1)

    @model_validator(mode="after")
    def _descends(self) -> Self:
        if self.q < self.group_q:
            raise VmflError("q must be at least group_q, or the step can change sign")
        return self

    def probes(self, round: int) -> Collection[Probe]:
        return ["update_norms"]

    def init(self, view: View) -> State:
        """Equally large groups, from the fastest clients to the slowest."""
        ranks = view.speeds.argsort(descending=True, stable=True).argsort()
        return {"group": ranks * len(self.widths) // len(ranks)}

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        group = state["group"][cohort.clients]
        widths = view.speeds.new_tensor(self.widths)[group]
        ones = torch.ones_like(widths)
        return Plan(group=group, cost=widths.square(), weight=ones, loss_power=self.group_q * ones)

    def send(self, params: Tensor, shapes: Shapes) -> Tensor:
        return params * _masks(tuple(shapes.items()), self.widths, params.device)

    def combine(self, params: Tensor, shapes: Shapes, updates: Updates) -> Tensor:
        masks = _masks(tuple(shapes.items()), self.widths, params.device)
        members = tools.one_hot(updates.group, len(self.widths))
        counts, present = members.sum(0).clamp_min(1), members.any(0)
        q, group_q, lipschitz = self.q, self.group_q, 1 / updates.lr
        loss, size = updates.loss.clamp_min(1e-8), params.double().square().sum().clamp_min(1e-16)

        objective = torch.where(present, loss ** (group_q + 1) @ members / counts, 1)
        gradient = updates.sums * masks * (-lipschitz / counts).float()[:, None]
        scale = objective ** ((q - group_q) / (group_q + 1)) * present
        scale = scale / scale.max()  # it cancels below, and at q = 10 would leave the range of float32
        own = group_q * loss ** (group_q - 1) * (lipschitz * updates.norm) ** 2 / size + lipschitz * loss**group_q
        curvature = scale * ((q - group_q) / objective * gradient.square().sum(1) / size + own @ members / counts)
        return -(scale.float() @ gradient / (curvature.float() @ masks)).nan_to_num(0, 0, 0)


@lru_cache(maxsize=8)
def _masks(shapes: tuple[tuple[str, Size], ...], widths: tuple[float, ...], device: torch.device) -> Tensor:
    """[groups, parameters]: 1 in the leading corner of each tensor, which keeps a share of every hidden layer."""
    last = max((i for i, (_, shape) in enumerate(shapes) if len(shape) > 1), default=0)
    rows = []
    for width in widths:
        pieces, units, kept = [], 1, 1
        for i, (name, shape) in enumerate(shapes):
            mask = torch.zeros(shape, device=device)
            if len(shape) > 1 and shape[1] % units == 0:
                inputs = shape[1] // units * kept
                units, kept = shape[0], shape[0] if i == last else max(1, int(width * shape[0]))
                mask[:kept, :inputs] = 1
            elif len(shape) == 1 and shape[0] % units == 0:
                mask[: shape[0] // units * kept] = 1
            else:
                raise VmflError(f"fairhetero narrows a chain of convolutions and linear layers, and '{name}' breaks it")
            pieces.append(mask.flatten())
        rows.append(torch.cat(pieces))
    return torch.stack(rows)
