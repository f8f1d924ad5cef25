"""MultiFedAvg (Bhuyan and Moharir, 2022), with the even split of the fairness paper."""

from __future__ import annotations

from vmfl.policies import padded, tools
from vmfl.policies.protocol import Cohort, PaddedPolicy, State, View
from vmfl.utils.keys import Key


class MultiFedAvg(PaddedPolicy):
    """Uniform clients, split evenly among the tasks. With one task this is FedAvg's selection."""

    name = "multifedavg"
    sampling = "uniform"
    takes_stacks = True

    def select_padded(self, state: State, view: View, key: Key) -> Cohort:
        return tools.deal(view, padded.uniform(view.eligible.any(1), view.slots, key), key)
