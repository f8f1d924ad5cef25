"""Oort (Lai et al., 2021), with a state and an equal quota for each task.

The rule is that of its authors' code, but five defaults are not: docs/methods.md lists the departures.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.policies import padded, tools
from vmfl.policies.protocol import Cohort, Feedback, PaddedPolicy, Plan, Samples, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class Explorer(PaddedPolicy):
    """The selection that Oort and FedBalancer share: draw among the best known clients, and try some new ones."""

    needs_training = True
    exploration: float = Field(0.9, ge=0, le=1)
    exploration_decay: float = Field(0.98, ge=0, le=1)
    exploration_min: float = Field(0.2, ge=0, le=1)
    penalty: float = Field(2, ge=0)
    clip: float = Field(0.95, gt=0, le=1)
    cutoff: float = Field(0.95, ge=0, le=1)

    def wanted(self, quota: int) -> int:
        return quota

    def preferred_duration(self, state: State, view: View, task: int) -> Tensor:
        raise NotImplementedError

    def utility(self, reward: Tensor, allowed: Tensor) -> Tensor:
        return reward.minimum(padded.quantile(reward, allowed, self.clip))

    def explore(self, reward: Tensor, duration: Tensor, allowed: Tensor, seats: int, count: Tensor, key: Key) -> Tensor:
        """[seats]: at most `count` of the allowed clients."""
        raise NotImplementedError

    def init(self, view: View) -> State:
        """`last` is the round of a pair's latest feedback, and 0 while it is unexplored."""
        reward = view.sizes.minimum(view.work).double()
        return {"reward": reward, "duration": view.durations, "last": torch.zeros_like(reward)}

    def scores(self, state: State, view: View, task: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's score if it is explored, and its penalised reward."""
        reward, duration, last = (state[name][:, task] for name in ("reward", "duration", "last"))
        penalty = (self.preferred_duration(state, view, task) / duration).clamp_max(1) ** self.penalty
        staleness = (0.1 * math.log(view.round) / last).sqrt()
        return (self.utility(reward, allowed) + staleness) * penalty, reward * penalty

    def select_padded(self, state: State, view: View, key: Key) -> Cohort:
        """The tasks choose in turn, among the clients that are still free."""
        quotas, free, parts = tools.quotas(view), torch.ones_like(view.eligible[:, 0]), []
        for task in ((view.round + turn) % len(quotas) for turn in range(len(quotas))):
            allowed, wanted = view.eligible[:, task] & free, self.wanted(quotas[task])
            clients = self._for_task(state, view, task, allowed, wanted, key.split(task))
            free = padded.without(free, clients)
            parts.append(Cohort(clients, torch.full_like(clients, task)))
        return padded.fill(view, padded.packed(tools.join(*parts), sum(map(self.wanted, quotas))), key)

    def _for_task(self, state: State, view: View, task: int, allowed: Tensor, wanted: int, key: Key) -> Tensor:
        """At most `wanted` clients, in any of the seats."""
        if view.round == 1 or not wanted:
            return padded.uniform(allowed, wanted, key)
        scores, reward = self.scores(state, view, task, allowed)
        known = allowed & (state["last"][:, task] > 0)
        new = allowed & ~known
        share = max(self.exploration * self.exploration_decay**view.round, self.exploration_min)
        count = torch.where(new.any(), int(wanted * (1 - share) + 1e-9), wanted)

        # Known clients whose score is near enough to the best ones' are drawn in proportion to it.
        best = padded.top(scores, known, wanted + 1, count + 1)
        pool = known & (scores >= self.cutoff * scores[best].where(best >= 0, torch.inf).min())
        luck = tools.gumbel(torch.zeros_like(scores), key.split("exploit"))[pool.cumsum(0) - 1]
        chosen = padded.top(scores.log() + luck, pool, wanted, count)

        durations, left = state["duration"][:, task], wanted - padded.taken(chosen)
        chosen = torch.cat([chosen, self.explore(reward, durations, new, wanted, left, key.split("explore"))])
        others = padded.uniform(padded.without(allowed, chosen), wanted, key, wanted - padded.taken(chosen))
        return torch.cat([chosen, others])

    def rewarded(self, state: State, view: View, feedback: Feedback, reward: Tensor, reported: Tensor) -> State:
        """Record the rewards of those that `reported` one. The others get their task's mean over completed clients."""
        cohort, done = feedback.cohort, feedback.completed
        mean = task_means(view, cohort.tasks, reward, done)[cohort.tasks]
        reward = torch.where(reported, reward, mean)
        return state | {
            "reward": tools.put(state["reward"], cohort, reward, ~reward.isnan()),
            "duration": tools.put(state["duration"], cohort, feedback.duration, done),
            "last": tools.put(state["last"], cohort, torch.full_like(reward, view.round)),
        }


class Oort(Explorer):
    """Statistical utility x a penalty on slow clients, with a pacer, decaying exploration and over-commit."""

    name = "oort"
    takes_stacks = True
    overcommit: float = Field(1.3, ge=1)
    exploration_window: int = Field(5, ge=1)
    percentile: float = Field(30, gt=0, le=100)
    pacer_step: float = Field(5, ge=0, le=100)
    pacer_window: int = Field(20, ge=1, le=10_000)

    def init(self, view: View) -> State:
        tasks = len(view.costs)
        history = view.costs.new_zeros(2 * self.pacer_window, tasks)
        return super().init(view) | {"percentile": view.costs.new_full((tasks,), self.percentile), "history": history}

    def wanted(self, quota: int) -> int:
        return int(self.overcommit * quota + 1e-9)

    def preferred_duration(self, state: State, view: View, task: int) -> Tensor:
        return padded.quantile(state["duration"][:, task], view.sizes[:, task] > 0, state["percentile"][task] / 100)

    def utility(self, reward: Tensor, allowed: Tensor) -> Tensor:
        least, most = reward.where(allowed, torch.inf).min(), reward.where(allowed, -torch.inf).max()
        return (super().utility(reward, allowed) - 0.999 * least) / (most - 0.999 * least).clamp_min(1e-4)

    def explore(self, reward: Tensor, duration: Tensor, allowed: Tensor, seats: int, count: Tensor, key: Key) -> Tensor:
        window = self.exploration_window
        pool = padded.top(reward, allowed, min(window * seats, len(reward)), window * count)
        places = padded.top(tools.gumbel(reward[pool].log(), key), pool >= 0, seats, count)
        return pool[places].where(places >= 0, -1)

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        """A cohort that does not exceed the slots is awaited whole."""
        quotas = torch.stack([view.counts.new_full((), quota) for quota in tools.quotas(view)])
        return Plan(quorum=quotas.where(padded.taken(cohort.clients) > view.slots, view.slots + 1))

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        cohort = feedback.cohort
        reward = cohort.of(view.sizes).minimum(cohort.of(view.work)) * feedback.square_loss.sqrt()
        exploited = feedback.completed & (cohort.of(state["last"]) > 0)
        history = torch.cat(
            [state["history"][1:], task_means(view, cohort.tasks, reward, exploited).nan_to_num()[None]]
        )
        percentile = state["percentile"]
        if view.round >= 2 * self.pacer_window and view.round % self.pacer_window == 0:
            before, latest = (half.sum(0) for half in history.chunk(2))
            change = (latest - before).abs()
            lowered = torch.where(
                change >= 5 * before, (percentile - self.pacer_step).clamp_min(self.pacer_step), percentile
            )
            percentile = torch.where(change <= 0.1 * before, (percentile + self.pacer_step).clamp_max(100), lowered)
        state = self.rewarded(state, view, feedback, reward, feedback.completed)
        return state | {"history": history, "percentile": percentile}


def task_means(view: View, tasks: Tensor, values: Tensor, counted: Tensor) -> Tensor:
    """[tasks]; NaN where nothing is counted."""
    size = len(view.costs)
    return tools.sums_by(tasks, torch.where(counted, values, 0), size) / tools.sums_by(tasks, counted, size)
