"""How the members of all runs' cohorts become lanes, and how the lanes' results become the members'."""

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
from vmfl.simulation.records import Assignment, Returned, Sums, Tally
from vmfl.simulation.run import Run
from vmfl.utils.ragged import counting, ranges, slices, starts


class Team(NamedTuple):
    """The members that train one task."""

    task: int
    members: np.ndarray  # [lanes]: where they are among all members
    positions: np.ndarray  # [lanes]: where they are in their own cohorts
    places: list[int]  # of the runs that have any
    runs: list[Run]
    counts: np.ndarray  # how many each of them has


class TeamResults(NamedTuple):
    lanes: LaneResults  # on the host
    sums: Sums
    sample_losses: Sequence[Tensor]  # for each of the team's runs; empty unless a policy asks for them


class Cohorts:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._place, self._position = counting(assignment.counts)
        self._lane_keys = [run.key("lanes") for run in assignment.runs]

    def team(self, task: int) -> Team:
        """Only the clients that will complete are trained."""
        assignment = self.assignment
        members = np.flatnonzero((assignment.work.tasks == task) & (assignment.timeline.steps > 0))
        counts = np.bincount(self._place[members])
        places = np.flatnonzero(counts).tolist()
        runs = [assignment.runs[place] for place in places]
        return Team(task, members, self._position[members], places, runs, counts[counts > 0])

    def lanes(self, team: Team, groups: np.ndarray) -> Lanes:
        """As the policies have planned them, and as far as the clock lets them get. Each run has so many `groups`."""
        assignment, members = self.assignment, team.members
        keys, clients = [self._lane_keys[place] for place in team.places], assignment.work.clients[members]
        terms, rounds = assignment.terms.take(members), assignment.started[members]
        sizes = assignment.work.sizes[members]
        lanes = lanes_of(Trainees(team.runs, keys, team.counts, clients, rounds, terms), team.task)
        longest = [run.state.clips[team.task] if run.privacy else np.inf for run in team.runs]
        return replace(
            lanes,
            group=assignment.group[members] + np.repeat(starts(groups), team.counts),
            sizes=sizes,
            first=starts(sizes),
            samples=lanes.samples[self._kept(team, lanes)] if assignment.keep else lanes.samples,
            steps=assignment.timeline.steps[members],
            weight=assignment.weight[members],
            loss_power=assignment.loss_power[members],
            max_norm=np.repeat(longest, team.counts),
        )

    def returned(self, teams: Sequence[Team], results: Sequence[TeamResults]) -> Returned:
        work, timeline = self.assignment.work, self.assignment.timeline
        status, samples = timeline.status.copy(), clock.processed(timeline.steps, work.sizes, work.batch_size)
        weight, norm = np.zeros((2, len(status)))
        loss, square_loss = np.full((2, len(status)), np.nan)
        for team, (lanes, *_) in zip(teams, results, strict=True):
            members = team.members
            samples[members], weight[members], norm[members] = lanes.samples, lanes.weight, lanes.norm
            loss[members], square_loss[members] = np.where(lanes.finite, lanes.loss, np.nan), lanes.square_loss
            status[members[lanes.finite == 0]] = Status.diverged

        tally, losses = self._tally(status, samples, weight, loss), self._sample_losses(teams, results)
        sums = {team.task: found.sums for team, found in zip(teams, results, strict=True)}
        return Returned(self.assignment, status, samples, weight, loss, square_loss, norm, tally, sums, losses)

    def _tally(self, status: np.ndarray, samples: np.ndarray, weight: np.ndarray, loss: np.ndarray) -> Tally:
        assignment, has_loss = self.assignment, ~np.isnan(loss)
        runs, tasks = assignment.scale.shape
        cells = self._place * tasks + assignment.work.tasks

        def summed(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(cells, values, runs * tasks).reshape(runs, tasks)

        bytes_up = assignment.terms.bytes_up * (assignment.timeline.steps > 0)
        whole = None, status == Status.diverged, samples, assignment.terms.bytes_down, bytes_up
        slots, diverged, trained_on, down, up = (summed(values).astype(np.int64) for values in whole)
        with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN that is wanted
            mean_loss = summed(samples * np.where(has_loss, loss, 0)) / summed(samples * has_loss)
        return Tally(slots, diverged, trained_on, down, up, summed(weight), mean_loss)

    def _kept(self, team: Team, lanes: Lanes) -> np.ndarray:
        """Which of the lanes' samples their policies keep."""
        kept = np.ones(len(lanes.samples), bool)
        for place, run, own in zip(team.places, team.runs, slices(team.counts), strict=True):
            if (keep := self.assignment.keep.get(run)) is not None:
                kept[ranges(lanes.first[own], lanes.sizes[own])] = keep[self._samples_of(place, team.positions[own])]
        return kept

    def _sample_losses(self, teams: Sequence[Team], results: Sequence[TeamResults]) -> dict[Run, Samples]:
        """Those of each cohort's samples, with what training has found."""
        losses = dict(self.assignment.sample_losses)
        for team, found in zip(teams, results, strict=True):
            if not found.sample_losses:
                continue
            each = zip(team.places, team.runs, slices(team.counts), found.sample_losses, strict=True)
            for place, run, own, trained in each:
                if run in losses:
                    samples, keep = self._samples_of(place, team.positions[own]), self.assignment.keep.get(run)
                    samples = samples if keep is None else samples[keep[samples]]
                    losses[run] = sample_losses.updated(losses[run], samples, trained)
        return losses

    def _samples_of(self, place: int, positions: np.ndarray) -> np.ndarray:
        """Where these members' samples lie among all the samples of one run's cohort."""
        work, own = self.assignment.work, self.assignment.members_of(place)
        sizes = self.assignment.runs[place].sizes[work.clients[own], work.tasks[own]]
        return ranges(starts(sizes)[positions], sizes[positions])
