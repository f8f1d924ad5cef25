"""Centered clipping (Karimireddy et al., 2021)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.aggregation import rows
from vmfl.aggregation.protocol import FAR, Aggregator, State
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class CenteredClipping(Aggregator):
    """The last round's aggregate moves towards each update, by at most a radius."""

    name = "centered-clipping"
    radius: float | None = Field(None, gt=0)  # None: the updates' median distance from the centre
    passes: int = Field(1, ge=1, le=10_000)

    def init(self, params: Tensor) -> State:
        return {"centre": torch.zeros_like(params)}

    def aggregate(self, state: State, updates: Tensor, f: int) -> tuple[State, Tensor]:
        centre = state["centre"]
        for _ in range(self.passes):
            distances = rows.distances_to(updates, centre)
            shrink = ((self.radius or distances.median()) / distances).nan_to_num(1).clamp_max(1)
            weights = (shrink * (distances < FAR / 2) / len(updates)).to(updates.dtype)
            centre = centre * (1 - weights.sum()) + weights @ updates
        return {"centre": centre}, centre
