"""Our own policy, which aims at FPC directly.

FPC counts only totals. So the policy fixes a target for how often each client trains each task, and selects whoever is
furthest behind. What FPC leaves free serves accuracy and time: who works in the same round, and each update's weight.

No shape or branch depends on a tensor's values.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from pydantic import Field

from vmfl.fpc import shares
from vmfl.policies import fair_targets, padded, tools
from vmfl.policies.fair_targets import apportion, places
from vmfl.policies.label_balance import balanced, side_by_side, variety
from vmfl.policies.protocol import Cohort, Feedback, PaddedPolicy, Plan, Probe, Samples, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

SHORTEST_PLAN = 20  # rounds: a shorter run is the start of one this long
FINISH = 0.15  # the share of the rounds in the *finish*, where a task with few slots gets larger cohorts
BOOST = 2.5  # so many times as large, up to an equal share
WAVES = (0.1, 0.5, 1)  # the share of each task's slots that is filled after each step of choosing
LEAST = 0.5  # the share that is filled even if clients then pass their share of the selections
CANDIDATES = 3  # for each task and slot
MEMORY = 0.5  # the weight of the last round's labels in this round's mix
# The next three are in selections: how far behind a client must be to make up for it.
PACE = 2.0  # taking e times as long as the round otherwise would
VARIETY = 10.0  # adding nothing to the cohort's labels, where another would complete them
SURPLUS = 10.0  # having met its target for the task already


class Proportional(PaddedPolicy):
    """Clients and tasks furthest behind their reference share, with a floor for the tasks that it would starve."""

    name = "proportional"
    takes_stacks = True
    needs_plan = False
    floor: float = Field(0.5, ge=0, le=1)  # of an equal share of the slots
    reweight: bool = True  # with a floor: the policy sets the updates' weights

    def probes(self, round: int) -> Collection[Probe]:
        return ["label_counts"] if self.floor else []

    def init(self, view: View) -> State:
        rounds = _planned_rounds(view)
        rates = fair_targets.rates(view, self.floor)
        targets = fair_targets.whole_selections(rates, view, rounds)

        # The tasks share the slots as the targets do, unless rounding has cost one its floor or a tenth of its share.
        exact, equal = shares(rates.sum(0)), 1 / len(view.costs)
        least = (0.9 * exact).maximum(exact.clamp_max(self.floor * equal))
        above = shares(targets.sum(0)).clamp(least, 1.1 * exact) - least
        split = least + shares(above) * (1 - least.sum())
        gain = ((BOOST * split).clamp_max(equal) - split).clamp_min(0) * (self.floor > 0)
        loss = gain.sum() * shares((split - equal).clamp_min(0))

        classes = shares(side_by_side([counts.sum(0) for counts in _label_counts(view)]))
        by_id = torch.linspace(0, 1e-6, len(rates), dtype=rates.dtype, device=rates.device)
        state: dict[str, Any] = {
            "rounds": rounds,
            "targets": targets,  # [clients, tasks]: selections in so many rounds
            "portions": shares(rates.T).T,  # [clients, tasks]: each client's exact share of a task's selections
            "tie_break": 0.01 * rates / rates.max() - by_id[:, None],  # [clients, tasks]
            "split": split,  # [tasks]: shares of the slots
            "boost": gain - loss,  # [tasks]: added to those in the finish
            "classes": classes,  # [tasks, classes]: the whole data's label shares
            "recent": torch.zeros_like(classes),  # [tasks, classes]: the weight that each class has had of late
        }
        return state

    def _current(self, state: State, view: View) -> State:
        """Plan afresh if the run has been extended, or its checkpoint is from a version that stored no targets."""
        return state if state.get("rounds") == _planned_rounds(view) else self.init(view)

    def select_padded(self, state: State, view: View, key: Key) -> Cohort:
        candidates, chosen = self.choose(self._current(state, view), view)
        tasks = torch.arange(len(chosen), device=chosen.device).repeat_interleave(len(candidates))
        return padded.packed(Cohort(candidates.where(chosen, -1).flatten(), tasks), view.slots)

    def choose(self, state: State, view: View) -> tuple[Tensor, Tensor]:
        """The ids of some candidates, and which of them train which task, as bools [tasks, candidates]."""
        selections = view.counts.sum() + view.slots  # of the run so far, if this round fills its slots
        due = _split_so_far(state, view) * selections
        lacking = (due - view.counts.sum(0)).clamp_min(0)
        # The cap keeps a task whose clients have long been away from claiming every slot.
        slots = apportion(shares(lacking.minimum(BOOST * view.slots * state["split"] + 1)) * view.slots)[:, None]

        candidates, scores = _shortlist(_urgency(state, view, due), CANDIDATES * view.slots)
        labels, durations = _labels_of(view, candidates), view.durations[candidates].T

        # While some clients are away, to fill every slot from those who are there would make selection uniform.
        # So a client that is past its share of the selections rests, unless a task has too few others.
        some_away = (view.eligible != (view.sizes > 0)).any()
        share = shares(state["targets"].sum(1))[candidates] * selections
        resting = some_away & (view.counts[candidates].sum(1) > share + 1e-9)
        rested = scores.masked_fill(resting, -torch.inf)
        waves = [(filled * slots, rested) for filled in WAVES] + [(slots.where(~some_away, LEAST * slots), scores)]

        # In each wave, a free candidate applies for its most urgent task that has room, and each task takes its best
        # applicants. Later waves see the labels and the slowest duration of those taken so far.
        chosen, delay = torch.zeros_like(scores, dtype=torch.bool), torch.zeros_like(scores)
        for limit, offers in waves:
            room = limit.ceil() - chosen.sum(1, keepdim=True)
            applying = _best_tasks(offers.masked_fill(chosen.any(0) | (room <= 0), -torch.inf))
            mix = state["recent"][:, None] + chosen[:, None].double() @ labels
            merit = offers - delay + VARIETY * variety(mix + labels, state["classes"][:, None])
            chosen = chosen | (applying & (places(merit.where(applying, -torch.inf)) < room))
            pace = (durations * chosen).max().clamp_min(1e-30)
            delay = PACE * (durations / pace).clamp_min(1).log()

        # Slots that a task found no clients for go to the other tasks.
        rest = rested.masked_fill(chosen.any(0), -torch.inf)
        return candidates, chosen | (_best_tasks(rest) & (places(rest.amax(0)) < view.slots - chosen.sum()))

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        if not (self.floor and self.reweight):
            return Plan()
        labels = shares(_labels_of(view, cohort.clients))
        weights = self._weights(self._current(state, view), view, cohort, labels)
        return Plan(weight=weights.sum(0), scale=_fullness(view, cohort) if _rounds_into_finish(view) else None)

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        state = self._current(state, view)
        labels = shares(_labels_of(view, feedback.cohort.clients))
        weights = self._weights(state, view, feedback.cohort, labels) * feedback.completed
        return state | {"recent": MEMORY * (state["recent"] + (weights[..., None] * labels).sum(1))}

    def _weights(self, state: State, view: View, cohort: Cohort, labels: Tensor) -> Tensor:
        """Of the cohort's updates, [tasks, cohort]. A task's weights sum to the samples of its clients."""
        members = _members(view, cohort)
        sizes = members * cohort.of(view.sizes)
        if not self.reweight:
            return sizes
        # A client that takes more steps has got further, so it counts for more. The bounds keep any from dominating.
        relative_work = shares(members * cohort.of(view.work)) * members.sum(1, keepdim=True)
        weights = shares(sizes * relative_work.square().clamp(0.5, 2)) * sizes.sum(1, keepdim=True)
        return balanced(weights, labels, state["classes"], state["recent"])


def _planned_rounds(view: View) -> int:
    return max(view.rounds, SHORTEST_PLAN)


def _rounds_into_finish(view: View) -> int:
    """How many of the rounds up to and including this one belong to the finish."""
    rounds = _planned_rounds(view)
    return max(0, view.round - rounds + int(FINISH * rounds))


def _split_so_far(state: State, view: View) -> Tensor:
    """Each task's due share of the selections up to and including this round, [tasks]."""
    rounds = _planned_rounds(view)
    finish = int(FINISH * rounds) / rounds
    # The earlier rounds save up for the boost, so this is negative until the last round, where it is 0.
    lead = (_rounds_into_finish(view) / view.round - finish) / (1 - finish)
    return state["split"] + lead * state["boost"]


def _urgency(state: State, view: View, due: Tensor) -> Tensor:
    """How many selections each client is behind, [tasks, clients]. Minus infinity where it is not eligible.

    It is the sum of two lags: the client's among all clients (FPC inter), and the task's within the client (intra).
    """
    targets, counts = state["targets"], view.counts
    total = counts.sum(1, keepdim=True)
    among_clients = targets @ (due / targets.sum(0).clamp_min(1))[:, None] - total
    within_client = shares(state["portions"] * due) * (total + 1) - counts
    urgency = among_clients + within_client - SURPLUS * (counts >= targets) + state["tie_break"]
    return urgency.where(view.eligible, -torch.inf).T


def _shortlist(urgency: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """For each task, the `most` urgent of the clients whose most urgent task it is: ids, and [tasks, ids] urgencies.

    Where a task has fewer such clients, the list is filled up with entries whose urgency is minus infinity.
    """
    best, clients = urgency.where(_best_tasks(urgency), -torch.inf).topk(min(most, urgency.shape[1]))
    clients = clients.flatten()
    return clients, urgency[:, clients].where(best.flatten() > -torch.inf, -torch.inf)


def _best_tasks(scores: Tensor) -> Tensor:
    """Mark each client's highest score in [tasks, clients], unless that is minus infinity."""
    best, task = scores.max(0)
    return (task == torch.arange(len(scores), device=scores.device)[:, None]) & (best > -torch.inf)


def _members(view: View, cohort: Cohort) -> Tensor:
    """[tasks, seats]: 1 where the seat's client trains the task."""
    return tools.one_hot(cohort.tasks, len(view.costs)).T * (cohort.clients >= 0)


def _fullness(view: View, cohort: Cohort) -> Tensor:
    """Each task's cohort, as a share of what filling the slots evenly would give it: [tasks], at most 1.

    The mean of a smaller cohort is noisier. A step that is shorter by this factor leaves the model about as steady.
    """
    tasks = len(view.costs)
    even = (view.eligible.any(1).sum().clamp_max(view.slots) // tasks).minimum(view.eligible.sum(0))
    return (_members(view, cohort).sum(1) / even.clamp_min(1)).clamp_max(1)


def _label_counts(view: View) -> tuple[Tensor, ...]:
    """Without the probe, all of a task's samples count as one class."""
    return view.label_counts or view.sizes.split(1, dim=1)


def _labels_of(view: View, clients: Tensor) -> Tensor:
    """The label counts of some clients, [tasks, those clients, classes]."""
    return side_by_side([counts[clients] for counts in _label_counts(view)])
