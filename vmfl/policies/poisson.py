"""Poisson sampling, which amplifies differential privacy."""

from __future__ import annotations

from vmfl.policies import padded, tools
from vmfl.policies.protocol import Cohort, PaddedPolicy, State, View
from vmfl.utils.keys import Key


class Poisson(PaddedPolicy):
    """Each client joins by itself with chance `participation`, for one of its tasks at random."""

    name = "poisson"
    sampling = "poisson"
    takes_stacks = True

    def select_padded(self, state: State, view: View, key: Key) -> Cohort:
        joins = view.eligible.any(1) & (key.uniform(len(view.eligible)) < view.participation)
        few = len(joins) <= padded.MOST_CLIENTS
        clients = padded.top(joins, joins, len(joins)) if few else joins.nonzero()[:, 0]
        return tools.best_task(view, clients, key.split("task").uniform(len(clients), view.eligible.shape[1]))
