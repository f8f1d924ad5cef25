"""The cohorts of all the runs of a stack, end to end: how they become lanes, and how each run gets its results back.

A *member* is one client of one run's cohort. The arrays here have an entry for each member, run after run.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vmfl.engine.lanes import Lanes
from vmfl.engine.updates import LaneResults
from vmfl.policies.protocol import Samples
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.clock import Status
from vmfl.simulation.phases import Trainees, lanes_of
from vmfl.simulation.records import Assignment, Piece, Returned, Sums, Tally, end_to_end
from vmfl.utils.ragged import counting, ranges, slices, starts


class Team(NamedTuple):
    """The members that train one task."""

    task: int
    members: np.ndarray  # [lanes]: where they are among all members
    seats: np.ndarray  # [lanes]: where they are in their own cohorts
    runs: list[int]  # the places in the stack of the runs that have any
    assignments: list[Assignment]  # of those runs
    counts: np.ndarray  # how many each of them has


class TeamResults(NamedTuple):
    """The lists have an entry for each of the team's runs."""

    lanes: LaneResults  # on the host
    sums: list[Sums]
    pieces: list[list[Piece]]
    messages: list[list[Tensor]]
    sample_losses: Sequence[Tensor]  # empty unless a policy asks for them


class Cohorts:
    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self._assignments = assignments
        self._counts = np.array([len(one.group) for one in assignments])
        self._run, self._seat = counting(self._counts)
        self._tasks, self._clients, self._sizes, self._batch_size = end_to_end(
            assignments, "work.tasks", "work.clients", "work.sizes", "work.batch_size"
        )
        self._steps, self._status, self._weight, self._group, self._started = end_to_end(
            assignments, "timeline.steps", "timeline.status", "weight", "group", "started"
        )

    def team(self, task: int) -> Team:
        """Only the clients that will complete are trained."""
        members = np.flatnonzero((self._tasks == task) & (self._steps > 0))
        counts = np.bincount(self._run[members])
        runs = np.flatnonzero(counts).tolist()
        return Team(task, members, self._seat[members], runs, [self._assignments[run] for run in runs], counts[runs])

    def lanes(self, team: Team, groups: np.ndarray) -> Lanes:
        """As the policies have planned them, and as far as the clock lets them get. Each run has so many `groups`."""
        members, runs = team.members, [one.run for one in team.assignments]
        keys = [run.key("lanes") for run in runs]
        lanes = lanes_of(Trainees(runs, keys, team.counts, self._clients[members], self._started[members]), team.task)
        loss_power, kept = np.zeros(len(members)), np.ones(len(lanes.samples), bool)
        for one, own in zip(team.assignments, slices(team.counts), strict=True):
            if one.plan.loss_power is not None:
                loss_power[own] = one.plan.loss_power[team.seats[own]]
            if one.plan.keep is not None:
                kept[ranges(lanes.first[own], lanes.sizes[own])] = one.plan.keep[_places(one, team.seats[own])]
        longest = [run.state.clips[team.task] if run.privacy else np.inf for run in runs]
        return replace(
            lanes,
            group=self._group[members] + np.repeat(starts(groups), team.counts),
            sizes=self._sizes[members],
            first=starts(self._sizes[members]),
            samples=lanes.samples if kept.all() else lanes.samples[kept],
            steps=self._steps[members],
            weight=self._weight[members],
            loss_power=loss_power,
            max_norm=np.repeat(longest, team.counts),
        )

    def returned(self, teams: Sequence[Team], results: Sequence[TeamResults]) -> list[Returned]:
        status, samples = self._status.copy(), clock.processed(self._steps, self._sizes, self._batch_size)
        weight, norm = np.zeros((2, len(status)))
        loss, square_loss = np.full((2, len(status)), np.nan)
        for team, (lanes, *_) in zip(teams, results, strict=True):
            members = team.members
            samples[members], weight[members], norm[members] = lanes.samples, lanes.weight, lanes.norm
            loss[members], square_loss[members] = np.where(lanes.finite, lanes.loss, np.nan), lanes.square_loss
            status[members[lanes.finite == 0]] = Status.diverged

        tallies, losses = self._tallies(status, samples, weight, loss), self._sample_losses(teams, results)
        returned = []
        for run, (assignment, own) in enumerate(zip(self._assignments, slices(self._counts), strict=True)):
            figures = status[own], samples[own], weight[own], loss[own], square_loss[own], norm[own]
            returned.append(Returned(assignment.run, assignment, *figures, losses[run], tallies[run], {}, {}, {}))
        for team, found in zip(teams, results, strict=True):
            for run, sums, pieces, messages in zip(team.runs, found.sums, found.pieces, found.messages, strict=True):
                one = returned[run]
                one.sums[team.task], one.pieces[team.task], one.messages[team.task] = sums, pieces, messages
        return returned

    def _tallies(
        self, status: np.ndarray, samples: np.ndarray, weight: np.ndarray, loss: np.ndarray
    ) -> list[list[Tally]]:
        """For each run and task."""
        runs, tasks = len(self._counts), len(self._assignments[0].run.tasks)
        has_loss = ~np.isnan(loss)
        with_loss = samples * has_loss
        completed, diverged = self._steps > 0, status == Status.diverged
        summed = None, completed, diverged, samples, weight, with_loss, with_loss * np.where(has_loss, loss, 0)
        table = [np.bincount(self._run * tasks + self._tasks, values, runs * tasks).tolist() for values in summed]
        tallies = [*map(Tally, *table)]
        return [tallies[first : first + tasks] for first in range(0, len(tallies), tasks)]

    def _sample_losses(self, teams: Sequence[Team], results: Sequence[TeamResults]) -> list[Samples | None]:
        """For each run: those of its cohort's samples, with what training has found."""
        losses = [one.sample_losses for one in self._assignments]
        for team, found in zip(teams, results, strict=True):
            for run, own, trained in zip(team.runs, slices(team.counts), found.sample_losses, strict=False):
                if (before := losses[run]) is not None:
                    assignment = self._assignments[run]
                    places, keep = _places(assignment, team.seats[own]), assignment.plan.keep
                    losses[run] = sample_losses.updated(
                        before, places if keep is None else places[keep[places]], trained
                    )
        return losses


def _places(assignment: Assignment, seats: np.ndarray) -> np.ndarray:
    """Where these members' samples lie among all the samples of their cohort."""
    sizes = assignment.run.sizes[assignment.work.clients, assignment.work.tasks]
    return ranges(starts(sizes)[seats], sizes[seats])
