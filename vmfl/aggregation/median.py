"""The median and the trimmed mean (Yin et al., 2018)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmfl.aggregation import rows
from vmfl.aggregation.protocol import Aggregator, State

if TYPE_CHECKING:
    from torch import Tensor


class Median(Aggregator):
    """The median of each coordinate."""

    name = "median"

    def aggregate(self, state: State, updates: Tensor, f: int) -> tuple[State, Tensor]:
        return state, rows.median(updates)


class TrimmedMean(Aggregator):
    """The mean of each coordinate, without its f lowest and f highest values."""

    name = "trimmed-mean"
    needs_f = True

    def aggregate(self, state: State, updates: Tensor, f: int) -> tuple[State, Tensor]:
        return state, rows.middle_mean(updates, f)
