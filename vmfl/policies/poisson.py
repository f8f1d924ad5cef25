"""Poisson sampling, which amplifies differential privacy."""

from __future__ import annotations

from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Policy, State, View
from vmfl.utils.keys import Key


class Poisson(Policy):
    """Each client joins by itself with chance `participation`, for one of its tasks at random."""

    name = "poisson"
    sampling = "poisson"

    def select(self, state: State, view: View, key: Key) -> Cohort:
        joins = view.eligible.any(1) & (key.uniform(len(view.eligible)) < view.participation)
        clients = joins.nonzero()[:, 0]
        return tools.best_task(view, clients, key.split("task").uniform(len(clients), view.eligible.shape[1]))
