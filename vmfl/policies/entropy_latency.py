"""Our own reading of MELRO's idea (Lobato et al., 2024). It is not their method, whose formulas we did not have."""

from __future__ import annotations

import math
from collections.abc import Collection

from pydantic import Field

from vmfl.fpc import shares
from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Policy, Probe, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch


class EntropyLatency(Policy):
    """Clients with the most even labels, among those whose work fits a random time in range."""

    name = "entropy-latency"
    window: float = Field(2, gt=0)  # the mean time in range, in median durations

    def probes(self, round: int) -> Collection[Probe]:
        return ["label_counts"]

    def init(self, view: View) -> State:
        entropy = [torch.special.entr(shares(c)).sum(1) / math.log(max(c.shape[1], 2)) for c in view.label_counts]
        return {"entropy": torch.stack(entropy, 1), "median": view.durations[view.sizes > 0].median()}

    def select(self, state: State, view: View, key: Key) -> Cohort:
        in_range = -self.window * state["median"] * key.uniform(len(view.speeds), 1).log()
        fits = view.durations <= in_range
        return tools.take_turns(
            view, torch.where(fits, state["entropy"] + 1e-9 * in_range / state["median"], -view.durations)
        )
