"""Round robin over the models (MFA-RR of Bhuyan and Moharir, 2022), for a limited number of slots."""

from __future__ import annotations

from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Feedback, Policy, State, View
from vmfl.utils.keys import Key


class RoundRobin(Policy):
    """A uniform cohort stays for as many rounds as there are tasks, and each client trains each task once."""

    name = "round-robin"
    sampling = "public"

    def init(self, view: View) -> State:
        none = view.counts.new_zeros(0)
        return {"clients": none, "tasks": none}

    def select(self, state: State, view: View, key: Key) -> Cohort:
        tasks = view.eligible.shape[1]
        moved = Cohort(state["clients"], (state["tasks"] + 1) % tasks)
        stays = moved.of(view.eligible) & ((view.round - 1) % tasks > 0)
        return tools.fill(view, Cohort(moved.clients[stays], moved.tasks[stays]), key)

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        return feedback.cohort._asdict()
