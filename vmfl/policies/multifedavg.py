"""MultiFedAvg (Bhuyan and Moharir, 2022), with the even split of the fairness paper."""

from __future__ import annotations

from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Policy, State, View
from vmfl.utils.keys import Key


class MultiFedAvg(Policy):
    """Uniform clients, split evenly among the tasks. With one task this is FedAvg's selection."""

    name = "multifedavg"
    sampling = "uniform"

    def select(self, state: State, view: View, key: Key) -> Cohort:
        return tools.deal(view, tools.uniform(view.eligible.any(1), view.slots, key), key)
