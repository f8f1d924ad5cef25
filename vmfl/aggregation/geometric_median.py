"""The geometric median, by the smoothed Weiszfeld algorithm (Pillutla et al., 2022)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.aggregation import rows
from vmfl.aggregation.protocol import Aggregator, State

if TYPE_CHECKING:
    from torch import Tensor


class GeometricMedian(Aggregator):
    """The point with the least total distance to the updates."""

    name = "geometric-median"
    passes: int = Field(10, ge=1, le=10_000)
    smoothing: float = Field(1e-6, gt=0)  # a smaller distance counts as this one

    def aggregate(self, state: State, updates: Tensor, f: int) -> tuple[State, Tensor]:
        point = rows.median(updates)  # a start that no far update can drag away
        for _ in range(self.passes):
            weights = 1 / rows.distances_to(updates, point).clamp_min(self.smoothing)
            point = (weights / weights.sum()).to(updates.dtype) @ updates
        return state, point
