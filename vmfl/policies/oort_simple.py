"""Oort as the fairness paper ran it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Feedback, Policy, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class OortSimple(Policy):
    """High loss x high speed, with a fixed share of exploration (the fairness paper's Oort)."""

    name = "oort-simple"
    needs_training = True
    exploration: float = Field(0.2, ge=0, le=1)
    pacer_step: float = Field(0.4, ge=0)

    def init(self, view: View) -> State:
        ones = torch.ones_like(view.durations)
        history = ones.new_full((10,), torch.nan)
        return {"value": ones, "duration": ones, "count": 0 * ones, "preferred": ones.new_ones(()), "history": history}

    def utility(self, state: State) -> Tensor:
        return state["value"] * (state["preferred"] / state["duration"]).clamp_max(1)

    def select(self, state: State, view: View, key: Key) -> Cohort:
        scores = self.utility(state) + (0.1 * math.log(view.round + 1) / (state["count"] + 1)).sqrt()
        quotas = tools.quotas(view)

        def choose(task: int, allowed: Tensor) -> Tensor:
            best = tools.top(scores[:, task], allowed, int((1 - self.exploration) * quotas[task] + 1e-9))
            unexplored_first = key.split(task).uniform(len(allowed)) + (state["count"][:, task] == 0)
            others = tools.top(unexplored_first, allowed.index_fill(0, best, False), quotas[task] - len(best))
            return torch.cat([best, others])

        return tools.fill(view, tools.task_by_task(view, range(len(quotas)), choose), key)

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        cohort, done = feedback.cohort, feedback.completed
        unit = 2 * view.costs.min()  # the paper's clock: a sample of the cheapest task takes 0.5 at speed 1
        state = state | {
            "value": tools.put(state["value"], cohort, cohort.of(view.sizes) * feedback.loss.clamp_min(1e-6), done),
            "duration": tools.put(state["duration"], cohort, feedback.duration / unit, done),
            "count": tools.put(state["count"], cohort, cohort.of(state["count"]) + done),
        }
        history = torch.cat([state["history"][1:], cohort.of(self.utility(state)).sum()[None]])
        falling = (history[5:].sum() < history[:5].sum()).double()
        return state | {"history": history, "preferred": state["preferred"] + self.pacer_step * falling}
