"""FedFairMMFL (Siew et al., 2025)."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from vmfl.policies import padded, tools
from vmfl.policies.protocol import Cohort, PaddedPolicy, Probe, State, View
from vmfl.utils.keys import Key

if TYPE_CHECKING:
    from torch import Tensor


class FedFairMMFL(PaddedPolicy):
    """Uniform clients, each drawing a task with odds that grow with the task's loss or error rate."""

    name = "fedfairmmfl"
    needs_training = True
    takes_stacks = True
    alpha: float = Field(2, ge=1)
    by: Literal["loss", "error"] = "loss"

    def probes(self, round: int) -> Collection[Probe]:
        return ["errors"] if self.by == "error" else []

    def odds(self, view: View) -> Tensor:
        """[tasks], as logarithms."""
        need = (view.errors if self.by == "error" else view.losses.nanmean(0)).nan_to_num(nan=1)
        return (self.alpha - 1) * (need.clamp_min(0) + 1e-8).log()

    def select_padded(self, state: State, view: View, key: Key) -> Cohort:
        clients = padded.uniform(view.eligible.any(1), view.slots, key)
        return tools.best_task(view, clients, tools.gumbel(self.odds(view).expand(len(clients), -1), key.split("task")))
