"""Our own policy, which aims at FPC directly.

FPC counts only totals. So the policy fixes how often each client should train each task, selects whoever is furthest
behind, and uses its freedom in the order of selections to save time and to help the tasks that get few slots.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.fpc import shares
from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, Feedback, Policy, Probe, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

FINISH = 0.15  # the last share of the rounds, in which a minor task gets full cohorts
SPEED_POWER, DATA_POWER = 2, 5  # how strongly a minor task's extra slots go to fast clients, and to those rich in data
# The next two are in selections: how far behind a client must be to make up for it.
PACE = 2.0  # taking e times as long as the round otherwise would
VARIETY = 10.0  # adding nothing to the cohort's labels, where another would complete them
MEMORY = 0.3  # the weight of the last round's labels in this round's mix
MOST_MATCHED = 16  # larger cohorts have varied labels anyway


class Proportional(Policy):
    """Clients and tasks furthest behind their reference share, with a floor for the tasks that it would starve."""

    name = "proportional"
    floor: float = Field(0.5, ge=0, le=1)  # of an equal share of the slots

    def probes(self, round: int) -> Collection[Probe]:
        return ["label_counts"] if self.floor else []

    def init(self, view: View) -> State:
        """`rates` is selections a round, [clients, tasks]. A minor task is one with less than an equal share."""
        inter, intra, _ = view.reference
        rates = tools.water_fill(inter, torch.ones_like(inter), view.slots)[:, None] * intra
        equal = rates.sum() / len(view.costs)
        minor = (rates.sum(0) < equal * (1 - 1e-9)) & (self.floor > 0)
        state = {"minor": minor}
        for task in minor.nonzero()[:, 0].tolist():
            labels = view.label_counts[task]
            state[f"classes{task}"] = classes = shares(labels.sum(0))
            state[f"recent{task}"] = torch.zeros_like(classes)
            # A moved slot costs least FPC on a fast client, and teaches most on one with much and varied data.
            worth = view.sizes[:, task] * _variety(labels, classes) ** 2
            spare = rates * ~minor * (view.sizes[:, task, None] > 0)
            room = spare.sum(1)
            weights = room * (view.speeds / view.speeds.max()) ** SPEED_POWER * (worth / worth.max()) ** DATA_POWER
            moved = tools.water_fill(weights, room, float(self.floor * equal - rates[:, task].sum()))
            rates = rates - shares(spare) * moved[:, None]
            rates[:, task] += moved
        return state | {"rates": rates}

    def select(self, state: State, view: View, key: Key) -> Cohort:
        rates, minor = state["rates"], state["minor"].nonzero()[:, 0].tolist()
        behind = rates * view.round - view.counts
        finishing = max(0, view.round - view.rounds + int(FINISH * view.rounds))
        left, pace = view.slots, None

        def delay(durations: Tensor) -> Tensor | float:
            return 0.0 if pace is None else PACE * (durations / pace).clamp_min(1).log()

        def choose(task: int, allowed: Tensor) -> Tensor:
            nonlocal left, pace
            mean = float(rates[:, task].sum())
            full = min(view.slots / len(view.costs), 2.5 * mean)
            early = (mean - FINISH * full) / (1 - FINISH)
            due = early * view.round + (full - early) * finishing
            count = min(round(due - int(view.counts[:, task].sum())), left)
            scores = rates[:, task] * (due / mean) - view.counts[:, task]
            if len(urgent := tools.top(scores, allowed, -(-count // 3))):
                slowest = view.durations[urgent, task].max()  # slow work is done together, when some of it is due
                pace = slowest if pace is None else pace.maximum(slowest)
            chosen = self._matched(state, view, task, scores - delay(view.durations[:, task]), allowed, count)
            left -= len(chosen)
            return chosen

        cohort = tools.task_by_task(view, minor, choose)
        major = view.eligible & ~state["minor"]
        lateness = delay((view.durations * major).amax(1)) if minor else 0.0
        clients = tools.top(behind.sum(1) - lateness, major.any(1).index_fill(0, cohort.clients, False), left)
        others = tools.best_task(view, clients, torch.where(major[clients], behind[clients], -torch.inf))
        return tools.fill(view, tools.join(cohort, others), key)

    def _matched(self, state: State, view: View, task: int, scores: Tensor, allowed: Tensor, count: int) -> Tensor:
        """The clients with the highest scores, with a bonus for labels that the cohort so far lacks."""
        if not 0 < count <= MOST_MATCHED:
            return tools.top(scores, allowed, count)
        pool = tools.top(scores, allowed, 3 * MOST_MATCHED)
        scores, labels, mix, picks = scores[pool], view.label_counts[task][pool], state[f"recent{task}"], []
        for _ in range(min(count, len(pool))):
            picks.append(int((scores + VARIETY * _variety(mix + labels, state[f"classes{task}"])).argmax()))
            scores[picks[-1]], mix = -torch.inf, mix + labels[picks[-1]]
        return pool[picks]

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        clients, tasks = feedback.cohort
        return state | {
            f"recent{task}": MEMORY * (state[f"recent{task}"] + view.label_counts[task][clients[tasks == task]].sum(0))
            for task in state["minor"].nonzero()[:, 0].tolist()
        }


def _variety(counts: Tensor, classes: Tensor) -> Tensor:
    """How close each row of label counts is to the whole data's shares, from 0 to 1 (Bhattacharyya)."""
    return shares(counts).sqrt_() @ classes.sqrt()
