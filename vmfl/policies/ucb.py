"""The two bandit policies of Bhuyan and Moharir (2022), which share a discounted upper confidence bound."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Feedback, Policy, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class _Ucb(Policy):
    needs_training = True
    discount: float = Field(0.9, gt=0, le=1)

    def init(self, view: View) -> State:
        zeros = torch.zeros_like(view.durations)
        return {"loss": zeros, "count": zeros, "time": zeros.new_zeros(())}

    def scores(self, state: State, view: View) -> Tensor:
        """[clients, tasks]: data share x (mean loss + bonus). A pair never tried is above all others."""
        tried = state["count"] > 1e-200
        bound = state["loss"] / state["count"] + (2 * state["time"].clamp_min(1).log() / state["count"]).sqrt()
        scores = torch.where(tried, bound * view.sizes / view.sizes.sum(0), 0)
        return torch.where(tried, scores, 2 * scores.max() + 1)

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        pairs = tuple(feedback.cohort)
        return {
            "loss": (self.discount * state["loss"]).index_put_(pairs, feedback.loss.nan_to_num(), accumulate=True),
            "count": (self.discount * state["count"]).index_put_(pairs, feedback.completed.double(), accumulate=True),
            "time": self.discount * state["time"] + 1,
        }


class RanklistUcb(_Ucb):
    """Tasks take turns to claim the client with the highest upper confidence bound on its loss."""

    name = "ranklist-ucb"

    def select(self, state: State, view: View, key: Key) -> Cohort:
        scores = self.scores(state, view)
        return tools.take_turns(view, scores * (1 + 1e-12 * key.uniform(*scores.shape)))  # ties fall at random


class ParetoUcb(_Ucb):
    """Clients whose upper confidence bounds no other client beats on every task; slots may stay empty."""

    name = "pareto-ucb"

    def select(self, state: State, view: View, key: Key) -> Cohort:
        scores = torch.where(view.eligible, self.scores(state, view), -1)
        clients = tools.uniform(_front(scores, view.eligible.any(1)), view.slots, key)
        ranks = torch.stack([_higher(column, column[clients]) for column in scores.T], 1)
        return tools.best_task(view, clients, key.split("ties").uniform(*ranks.shape) - ranks)


def _front(scores: Tensor, allowed: Tensor) -> Tensor:
    """The rows that no other dominates. The one with the largest sum is such a row, and rules out those below it."""
    front, rows = torch.zeros_like(allowed), allowed.nonzero()[:, 0]
    while len(rows):
        left = scores[rows]
        best = left[left.sum(1).argmax()]
        front[rows[(left == best).all(1)]] = True
        rows = rows[(left > best).any(1)]
    return front


def _higher(column: Tensor, values: Tensor) -> Tensor:
    """How many entries of `column` exceed each of `values`."""
    ordered, order = values.sort()
    beaten = torch.bincount(torch.searchsorted(ordered, column.contiguous()), minlength=len(values) + 1)
    return (len(column) - beaten.cumsum(0)[:-1])[order.argsort()]
