"""MMFL-LVR: loss-based variance-reduced sampling (arXiv 2504.05138)."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from vmfl.fpc import shares
from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Plan, Policy, Probe, Samples, Shapes, State, Updates, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class Lvr(Policy):
    """Each client draws a task, or none, with odds by data share x loss; updates are weighted to be unbiased."""

    name = "lvr"
    needs_training = True

    def probes(self, round: int) -> Collection[Probe]:
        return ["client_losses"]

    def chances(self, view: View) -> Tensor:
        """[clients, tasks], adding up to the slots. A client whose chances would pass 1 is certain to be drawn."""
        importance = _data_shares(view) * view.losses.nan_to_num(nan=1, posinf=1e30).clamp_min(1e-8) * view.eligible
        totals = importance.sum(1)
        return tools.water_fill(totals, torch.ones_like(totals), view.slots)[:, None] * shares(importance)

    def select(self, state: State, view: View, key: Key) -> Cohort:
        chances = self.chances(view)
        tasks = (chances.cumsum(1) < key.uniform(len(chances), 1)).sum(1)
        clients = (tasks < chances.shape[1]).nonzero()[:, 0]
        return Cohort(clients, tasks[clients])

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        return Plan(weight=cohort.of(_data_shares(view) / self.chances(view)))

    def combine(self, params: Tensor, shapes: Shapes, updates: Updates) -> Tensor:
        return updates.sums[0]


def _data_shares(view: View) -> Tensor:
    return view.sizes.double() / view.sizes.sum(0)
