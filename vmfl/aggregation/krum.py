"""Krum and Multi-Krum (Blanchard et al., 2017)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmfl.aggregation import rows
from vmfl.aggregation.protocol import Aggregator, State

if TYPE_CHECKING:
    from torch import Tensor


class Krum(Aggregator):
    """The one update that lies closest to its nearest others."""

    name = "krum"
    needs_f = True

    def fewest(self, f: int) -> int:
        return 2 * f + 3

    def kept(self, cohort: int, f: int) -> int:
        return 1

    def aggregate(self, state: State, updates: Tensor, f: int) -> tuple[State, Tensor]:
        cohort = len(updates)
        nearest = rows.square_distances(updates).sort().values[:, 1 : cohort - f - 1]  # the first is the update itself
        best = nearest.sum(1).argsort(stable=True)[: self.kept(cohort, f)]
        return state, updates.new_zeros(cohort).index_fill_(0, best, 1 / len(best)) @ updates


class MultiKrum(Krum):
    """The mean of all updates but the f that Krum ranks last."""

    name = "multi-krum"

    def kept(self, cohort: int, f: int) -> int:
        return cohort - f
