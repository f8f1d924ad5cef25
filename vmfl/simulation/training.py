"""The training stage of a round: turn the cohorts into lanes, have the engine train them, and give each run its
results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.attempt import Request
from vmfl.engine.lanes import Lanes
from vmfl.engine.model import Weights
from vmfl.engine.trainer import Trained, train
from vmfl.engine.updates import LaneResults
from vmfl.policies.protocol import Policy
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.client_round import ClientRound
from vmfl.simulation.clock import Status
from vmfl.simulation.engines import Engines, note_audit
from vmfl.simulation.evaluation import client_means, losses_on
from vmfl.simulation.phases import Trainees, in_phase, joined, lanes_of, stacked_states
from vmfl.simulation.records import Assignment, Piece, Returned, given
from vmfl.utils.nested import on_host, stacked, tensors_in, unstacked
from vmfl.utils.ragged import ranges, starts


class _Part(NamedTuple):
    """One run's lanes for one task."""

    run: int  # its position in the stack
    assignment: Assignment
    members: np.ndarray  # the lanes' positions in its cohort


class _PartResults(NamedTuple):
    members: np.ndarray
    lanes: LaneResults  # on the host
    sums: Weights
    sample_losses: Tensor | None
    pieces: list[Piece]
    messages: list[Tensor]


def train_lanes(assignments: Sequence[Assignment], engines: Engines) -> list[Returned]:
    """For each task, the lanes of all runs train as one stack. The tasks go through their phases side by side."""
    parts = {task: _parts(assignments, task) for task in range(len(engines.trainers))}
    stacks = [_TaskStack(task, own, engines) for task, own in parts.items() if own]
    for phase in range(max((stack.method.last + 1 for stack in stacks), default=0)):
        at_work = [stack for stack in stacks if phase <= stack.method.last]
        requests = [(engines.trainers[stack.task][phase], stack.request(phase)) for stack in at_work]
        for stack, (trainer, _), trained in zip(at_work, requests, train(requests, engines.workers), strict=True):
            stack.add(phase, trained)
            for assignment in assignments if trained.audit_error is not None or trained.fallback else ():
                note_audit(assignment.run, trainer.name, trained)
    results: list[dict[int, _PartResults]] = [{} for _ in assignments]
    tables = on_host([stack.table() for stack in stacks])  # the one place where training waits for the device
    for stack, table in zip(stacks, tables, strict=True):
        for part, result in zip(stack.parts, stack.results(table), strict=True):
            results[part.run][stack.task] = result
    return [_returned(assignment, own) for assignment, own in zip(assignments, results, strict=True)]


class _TaskStack:
    """One task's lanes from all runs, on their way through the phases of a round."""

    def __init__(self, task: int, parts: Sequence[_Part], engines: Engines) -> None:
        self.task, self.parts, self.runs = task, parts, [part.assignment.run for part in parts]
        self.method = self.runs[0].methods[task]
        sent = [part.assignment.sent[task] for part in parts]
        self._groups = [one.params.shape[:-1].numel() for one in sent]
        if all(one.params.dim() == 1 for one in sent):
            self._starts = stacked(sent)
        else:
            self._starts = Weights(*(torch.cat(torch.atleast_2d([*same])) for same in zip(*sent, strict=True)))
        self._counts = [len(part.members) for part in parts]
        self._first = starts(np.array(self._counts))  # each run's first lane
        self._lanes, self._losses = _lanes(parts, task, self._groups), None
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
                [part.assignment.run.stores[task].reserve(len(part.members)) for part in parts]
            )

    def request(self, phase: int) -> Request:
        method, runs, task = self.method, self.runs, self.task
        lanes, around = in_phase(self._lanes, runs, self._counts, task, phase), None
        if self._earlier:  # a client whose training has diverged sends nothing
            lanes = replace(lanes, weight=lanes.weight * self._finite_so_far().cpu().numpy())
        run_of_group = np.repeat(np.arange(len(runs)), self._groups)
        if ClientRound.is_needed(method, phase):
            server = stacked_states([run.state for run in runs], task)
            around = ClientRound(
                method, phase, task, runs, run_of_group, server, self._losses, dict(self._carried), self._store_rows
            )
        probes = {probe for part in self.parts for probe in part.assignment.selection.probes if phase == method.last}
        return Request(
            starts=self._starts,
            modules=[runs[run].modules[task] for run in run_of_group],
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

    def results(self, table: np.ndarray) -> list[_PartResults]:
        """Run by run."""
        trained, parts = self._trained, self.parts
        tables, lanes = np.split(table, self._first[1:], axis=1), LaneResults(*table)
        self._stage(counted := np.asarray((lanes.finite > 0) & (lanes.samples > 0)))
        sums = map(Weights, trained.sums.params.split(self._groups), trained.sums.buffers.split(self._groups))
        losses: Sequence[Tensor | None] = [None] * len(parts)
        if trained.sample_losses is not None:
            losses = trained.sample_losses.split(self._samples)
        members = (part.members for part in parts)
        kept = self._pieces(counted), self._messages()
        return [*map(_PartResults, members, (LaneResults(*own) for own in tables), sums, losses, *kept)]

    def _finite_so_far(self) -> Tensor:
        return torch.stack([one.finite for one in self._earlier]).amin(0)

    def _stage(self, counted: np.ndarray) -> None:
        """The new state of the lanes that count."""
        for part, first in zip(self.parts, self._first, strict=True) if self._store_rows is not None else ():
            own = first + np.flatnonzero(counted[first : first + len(part.members)])
            part.assignment.run.stores[self.task].stage(self._lanes.client[own], self._store_rows[own])

    def _pieces(self, counted: np.ndarray) -> list[list[Piece]]:
        """For each run, what is kept of each of its lanes that count."""
        pieces = [list[Piece]() for _ in self.parts]
        for index, kept in self._trained.kept if self.method.keeps_rows else ():
            part_of_lane = np.searchsorted(self._first, index, "right") - 1
            for number in np.unique(part_of_lane[counted[index]]):
                rows = np.flatnonzero((part_of_lane == number) & counted[index])
                own = {
                    name: one if len(rows) == len(index) else _rows(one, rows)
                    for name, one in kept.items()
                    if name != "sums"
                }
                pieces[number].append(Piece(self.parts[number].members[index[rows] - self._first[number]], own))
        return pieces

    def _messages(self) -> list[list[Tensor]]:
        """For each run, the sums over all chunks."""
        sums = [kept["sums"] for _, kept in self._trained.kept if "sums" in kept]
        totals = [one.new_zeros(len(self.parts), *one.shape[1:]) for one in (sums[0][1] if sums else ())]
        for runs, tensors in sums:
            for total, tensor in zip(totals, tensors, strict=True):
                total.index_add_(0, upload(runs, total.device), tensor)
        return unstacked(totals, len(self.parts))


def _rows(tensors: Any, rows: np.ndarray) -> list[Tensor]:
    return [one.index_select(0, upload(rows, one.device)) for one in tensors_in(tensors)]


def _parts(assignments: Sequence[Assignment], task: int) -> list[_Part]:
    members = [np.flatnonzero((one.work.tasks == task) & (one.timeline.steps > 0)) for one in assignments]
    pairs = enumerate(zip(assignments, members, strict=True))
    return [_Part(number, one, own) for number, (one, own) in pairs if len(own)]


def _lanes(parts: Sequence[_Part], task: int, groups: Sequence[int]) -> Lanes:
    """As the policies have planned them, and as far as the clock lets them get."""
    trainees, columns, kept = [], [], []
    for (_, one, members), first_group in zip(parts, starts(np.array(groups)).tolist(), strict=True):
        run, work = one.run, one.work
        trainees.append(Trainees(run, work.clients[members], run.key("lanes"), one.started[members]))
        longest = run.state.clips[task] if run.privacy else np.inf
        whole = np.empty((6, len(work.sizes)))
        whole[:4] = one.group + first_group, work.sizes, one.timeline.steps, _weights(one, task)
        whole[4], whole[5] = given(one.plan.loss_power, 0), longest
        columns.append(whole[:, members])
        kept.append(None if one.plan.keep is None else one.plan.keep[_places(one, members)])
    lanes, table = lanes_of(trainees, task), np.concatenate(columns, 1)
    (group, sizes, steps), (weight, loss_power, max_norm), samples = (
        table[:3].astype(np.int64),
        table[3:],
        lanes.samples,
    )
    if any(marks is not None for marks in kept):
        counts = np.add.reduceat(lanes.sizes, starts(np.array([len(part.members) for part in parts])))
        samples = samples[
            np.concatenate([given(marks, np.ones(count, bool)) for marks, count in zip(kept, counts, strict=True)])
        ]
    planned = {"group": group, "sizes": sizes, "first": starts(sizes), "samples": samples, "steps": steps}
    return replace(lanes, **planned, weight=weight, loss_power=loss_power, max_norm=max_norm)


def _weights(assignment: Assignment, task: int) -> np.ndarray:
    """[cohort]: in the task's sum."""
    run, work = assignment.run, assignment.work
    if run.config.asynchrony and assignment.staleness is not None:
        return run.config.asynchrony.weights(assignment.staleness)
    if run.privacy or (run.rules[task].algorithm.equal_weights() and not run.policy.overrides(Policy, "combine")):
        return np.ones(len(work.sizes))
    if assignment.plan.weight is not None:
        return assignment.plan.weight
    weighting = run.config.tasks[run.tasks[task].name].weighting
    return (
        work.sizes
        if weighting == "samples"
        else -(-work.sizes // work.batch_size)
        if weighting == "batches"
        else 0 * work.sizes + 1
    )


def _places(assignment: Assignment, members: np.ndarray) -> np.ndarray:
    """Where these members' samples lie among all the samples of the cohort."""
    sizes = assignment.run.sizes[assignment.work.clients, assignment.work.tasks]
    return ranges(starts(sizes)[members], sizes[members])


def _returned(assignment: Assignment, results: dict[int, _PartResults]) -> Returned:
    work, timeline, losses = assignment.work, assignment.timeline, assignment.sample_losses
    status, samples = timeline.status.copy(), clock.processed(timeline.steps, work.sizes, work.batch_size)
    weight, norm = np.zeros((2, len(status)))
    loss, square_loss = np.full((2, len(status)), np.nan)
    for members, lanes, _, trained_losses, *_ in results.values():
        samples[members], weight[members], norm[members] = lanes.samples, lanes.weight, lanes.norm
        loss[members], square_loss[members] = np.where(lanes.finite, lanes.loss, np.nan), lanes.square_loss
        status[members[lanes.finite == 0]] = Status.diverged
        if losses is not None and trained_losses is not None:
            places = _places(assignment, members)
            places = places if assignment.plan.keep is None else places[assignment.plan.keep[places]]
            losses = sample_losses.updated(losses, places, trained_losses)
    sums = {task: result.sums for task, result in results.items()}
    pieces = {task: result.pieces for task, result in results.items()}
    messages = {task: result.messages for task, result in results.items()}
    figures = status, samples, weight, loss, square_loss, norm
    return Returned(assignment.run, assignment, *figures, losses, sums, pieces, messages)
