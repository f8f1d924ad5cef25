"""The training stage of a round: turn the cohorts into lanes, have the engine train them, and collect the results."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.attempt import Request
from vmfl.engine.model import Weights
from vmfl.engine.trainer import Trained, train
from vmfl.engine.updates import LaneResults
from vmfl.policies.protocol import Probe
from vmfl.simulation.client_round import ClientRound
from vmfl.simulation.cohorts import Cohorts, Team, TeamResults
from vmfl.simulation.engines import Engines, note_audit
from vmfl.simulation.evaluation import client_means, losses_on
from vmfl.simulation.phases import in_phase, joined, stacked_states
from vmfl.simulation.records import Assignment, Piece, Returned, Sums
from vmfl.simulation.run import Run
from vmfl.utils.nested import on_host, stacked, tensors_in, unstacked
from vmfl.utils.ragged import owners, slices, starts


def train_lanes(assignment: Assignment, engines: Engines) -> Returned:
    """For each task, the lanes of all runs train as one stack. The tasks go through their phases side by side."""
    cohorts = Cohorts(assignment)
    teams = [team for task in range(len(engines.trainers)) if (team := cohorts.team(task)).runs]
    stacks = [_TaskStack(cohorts, team, engines) for team in teams]
    for phase in range(max((stack.method.last + 1 for stack in stacks), default=0)):
        at_work = [stack for stack in stacks if phase <= stack.method.last]
        requests = [(engines.trainers[stack.task][phase], stack.request(phase)) for stack in at_work]
        for stack, (trainer, _), trained in zip(at_work, requests, train(requests, engines.workers), strict=True):
            stack.add(phase, trained)
            for run in assignment.runs if trained.audit_error is not None or trained.fallback else ():
                note_audit(run, trainer.name, trained)
    tables = on_host([stack.table() for stack in stacks])  # the one place where training waits for the device
    return cohorts.returned(teams, [stack.results(table) for stack, table in zip(stacks, tables, strict=True)])


class _TaskStack:
    """One task's lanes from all runs, on their way through the phases of a round."""

    def __init__(self, cohorts: Cohorts, team: Team, engines: Engines) -> None:
        self.team, self.task, self.runs, self._assignment = team, team.task, team.runs, cohorts.assignment
        self.method, task = self.runs[0].methods[team.task], team.task
        self._groups, self._starts = _groups(cohorts.assignment, team)
        self._first = starts(team.counts)  # each run's first lane
        self._lanes, self._losses = cohorts.lanes(team, self._groups), None
        self._samples = np.add.reduceat(self._lanes.sizes, self._first).tolist()  # of each run
        if self.method.algorithm.reads_loss:
            samples = np.split(self._lanes.samples, np.cumsum(self._samples)[:-1])
            losses = torch.cat(
                [losses_on(run, task, own, engines) for run, own in zip(self.runs, samples, strict=True)]
            )
            self._losses = client_means(losses, ClientIndex(self._lanes.samples, self._lanes.sizes))
        self._carried: dict[str, Mapping[str, Tensor]] = {}
        self._earlier: list[LaneResults] = []
        self._store_rows: Any = None
        if self.method.client_bytes:
            self._store_rows = np.concatenate(
                [run.stores[task].reserve(count) for run, count in zip(self.runs, team.counts.tolist(), strict=True)]
            )

    def request(self, phase: int) -> Request:
        method, runs, task = self.method, self.runs, self.task
        lanes, around = in_phase(self._lanes, runs, self.team.counts, task, phase), None
        if self._earlier:  # a client whose training has diverged sends nothing
            lanes = replace(lanes, weight=lanes.weight * self._finite_so_far().cpu().numpy())
        run_of_group = owners(self._groups)
        if ClientRound.is_needed(method, phase):
            server = stacked_states([run.state for run in runs], task)
            around = ClientRound(
                method, phase, task, runs, run_of_group, server, self._losses, dict(self._carried), self._store_rows
            )
        probes = self._probes() if phase == method.last else ()
        return Request(
            starts=self._starts,
            modules=[runs[run].modules[task] for run in run_of_group.tolist()],
            lanes=lanes,
            round=max(run.state.round for run in runs) + 1,
            norms="update_norms" in probes,
            sample_losses="sample_losses" in probes,
            around=around,
        )

    def add(self, phase: int, trained: Trained) -> None:
        self._trained = trained
        if phase < self.method.last:
            self._earlier.append(trained.lanes)
            if pieces := [(index, kept["trained"]) for index, kept in trained.kept]:
                self._carried[self.method.phases[phase].model] = joined(pieces, len(trained.lanes.loss))

    def table(self) -> Tensor:
        """[the fields of `LaneResults`, lanes], over all phases."""
        lanes, extra = self._trained.lanes, sum(one.samples for one in self._earlier)
        if self._earlier:  # its loss stays that of the last phase
            lanes = lanes._replace(samples=lanes.samples + extra, finite=lanes.finite * self._finite_so_far())
        return torch.stack(lanes)

    def results(self, table: np.ndarray) -> TeamResults:
        trained, lanes = self._trained, LaneResults(*table)
        self._stage(counted := np.asarray((lanes.finite > 0) & (lanes.samples > 0)))
        groups = np.zeros(len(self._assignment.runs), np.int64)  # a run without lanes has none
        groups[self.team.places] = self._groups
        sums = Sums(trained.sums, self._starts, np.append(0, groups.cumsum()), self._pieces(counted), self._messages())
        losses = () if trained.sample_losses is None else trained.sample_losses.split(self._samples)
        return TeamResults(lanes, sums, losses)

    def _probes(self) -> set[Probe]:
        """Those that any of this task's runs asks for."""
        runs = set(self.runs)
        return {probe for one in self._assignment.selections for probe in one.probes if runs & {*one.peers.runs}}

    def _finite_so_far(self) -> Tensor:
        return torch.stack([one.finite for one in self._earlier]).amin(0)

    def _stage(self, counted: np.ndarray) -> None:
        """The new state of the lanes that count."""
        if self._store_rows is not None:
            for run, lanes in zip(self.runs, slices(self.team.counts), strict=True):
                own = lanes.start + np.flatnonzero(counted[lanes])
                run.stores[self.task].stage(self._lanes.client[own], self._store_rows[own])

    def _pieces(self, counted: np.ndarray) -> dict[Run, list[Piece]]:
        """For each run, what is kept of each of its lanes that count."""
        pieces: dict[Run, list[Piece]] = {}
        for index, kept in self._trained.kept if self.method.keeps_rows else ():
            part_of_lane = np.searchsorted(self._first, index, "right") - 1
            for number in np.unique(part_of_lane[counted[index]]):
                rows = np.flatnonzero((part_of_lane == number) & counted[index])
                own = {
                    name: one if len(rows) == len(index) else _rows(one, rows)
                    for name, one in kept.items()
                    if name != "sums"
                }
                pieces.setdefault(self.runs[number], []).append(Piece(self.team.positions[index[rows]], own))
        return pieces

    def _messages(self) -> dict[Run, list[Tensor]]:
        """For each run, the sums over all chunks."""
        sums = [kept["sums"] for _, kept in self._trained.kept if "sums" in kept]
        if not sums:
            return {}
        totals = [one.new_zeros(len(self.runs), *one.shape[1:]) for one in sums[0][1]]
        for runs, tensors in sums:
            for total, tensor in zip(totals, tensors, strict=True):
                total.index_add_(0, upload(runs, total.device), tensor)
        return dict(zip(self.runs, unstacked(totals, len(self.runs)), strict=True))


def _groups(assignment: Assignment, team: Team) -> tuple[np.ndarray, Weights]:
    """How many groups each of the team's runs has, and the weights [groups, ...] that they start from."""
    states, task = [assignment.states[place] for place in team.places], team.task
    if not assignment.sent:
        params, buffers = [state.params[task] for state in states], [state.buffers[task] for state in states]
        return np.ones(len(states), np.int64), Weights(stacked(params), stacked(buffers))
    sent = [
        assignment.sent[run][task] if run in assignment.sent else state.weights(task)
        for run, state in zip(team.runs, states, strict=True)
    ]
    counts = np.array([one.params.shape[:-1].numel() for one in sent])
    return counts, Weights(*(torch.cat(torch.atleast_2d([*same])) for same in zip(*sent, strict=True)))


def _rows(tensors: Any, rows: np.ndarray) -> list[Tensor]:
    return [one.index_select(0, upload(rows, one.device)) for one in tensors_in(tensors)]
