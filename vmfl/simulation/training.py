"""From the cohorts of a round to the engine's lanes, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.engine.attempt import Request
from vmfl.engine.lanes import Lanes
from vmfl.engine.model import Weights
from vmfl.engine.trainer import Trained, train
from vmfl.engine.updates import LaneResults
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.clock import Status
from vmfl.simulation.engines import Engines, note_audit
from vmfl.simulation.records import Assignment, Returned, given
from vmfl.utils import keys
from vmfl.utils.ragged import ranges, starts

ADAM_EPS = 1e-8


class _Part(NamedTuple):
    """One run's lanes for one task."""

    run: int  # its position in the stack
    members: np.ndarray  # the lanes' positions in its cohort
    lanes: Lanes


class _PartResults(NamedTuple):
    members: np.ndarray
    lanes: LaneResults  # on the host
    sums: Weights
    sample_losses: Tensor | None


def train_lanes(assignments: Sequence[Assignment], engines: Engines) -> list[Returned]:
    """For each task, the lanes of all runs train as one stack."""
    parts = {task: _parts(assignments, task) for task in range(len(engines.trainers))}
    parts = {task: own for task, own in parts.items() if own}
    requests = [(engines.trainers[task], _request(assignments, task, own)) for task, own in parts.items()]
    results: list[dict[int, _PartResults]] = [{} for _ in assignments]
    for (task, own), trained in zip(parts.items(), train(requests, engines.workers), strict=True):
        groups = [len(assignments[part.run].sent[task]) for part in own]
        for part, result in zip(own, _split(trained, own, groups), strict=True):
            results[part.run][task] = result
        for assignment in assignments if trained.audit_error is not None or trained.fallback else ():
            note_audit(assignment.run, engines.trainers[task].name, trained)
    return [_returned(assignment, own) for assignment, own in zip(assignments, results, strict=True)]


def _parts(assignments: Sequence[Assignment], task: int) -> list[_Part]:
    members = [np.flatnonzero((one.work.tasks == task) & (one.timeline.steps > 0)) for one in assignments]
    return [_Part(i, own, _lanes(assignments[i], task, own)) for i, own in enumerate(members) if len(own)]


def _lanes(assignment: Assignment, task: int, members: np.ndarray) -> Lanes:
    run, work, plan = assignment.run, assignment.work, assignment.plan
    name, local, index = run.tasks[task].name, run.rules[task].local, run.population.training[task]
    sizes, ones, clients = work.sizes, np.ones(len(work.sizes)), work.clients[members]
    weights = {"samples": sizes, "batches": -(-sizes // work.batch_size), "uniform": ones}
    hyper = {
        "momentum": local.momentum,
        "weight_decay": local.weight_decay,
        "prox_mu": local.prox_mu,
        "eps": ADAM_EPS,
        "clip": np.inf,
    }
    samples = index.samples[ranges(index.first[clients], index.sizes[clients])]
    return Lanes(
        client=clients,
        group=assignment.group[members],
        sizes=sizes[members],
        first=starts(sizes[members]),
        samples=samples if assignment.kept is None else samples[assignment.kept[_places(assignment, members)]],
        steps=assignment.timeline.steps[members],
        key=keys.bits(keys.derive(run.key("lanes"), name), clients),
        weight=given(plan.weight, weights[run.config.tasks[name].weighting])[members],
        loss_power=given(plan.loss_power, 0 * ones)[members],
        hyper={name: np.full(len(members), value) for name, value in (hyper | {"lr": run.rate(task)}).items()},
    )


def _places(assignment: Assignment, members: np.ndarray) -> np.ndarray:
    """Where these members' samples lie among all the samples of the cohort."""
    sizes = assignment.run.sizes[assignment.work.clients, assignment.work.tasks]
    return ranges(starts(sizes)[members], sizes[members])


def _request(assignments: Sequence[Assignment], task: int, parts: Sequence[_Part]) -> Request:
    taking_part = [assignments[part.run] for part in parts]
    sent = [one.sent[task] for one in taking_part]
    buffers = [one.run.state.buffers[task].expand(len(one.sent[task]), -1) for one in taking_part]
    probes = {probe for one in taking_part for probe in one.selection.probes}
    return Request(
        starts=Weights(torch.cat(sent) if sent[1:] else sent[0], torch.cat(buffers)),
        modules=[one.run.modules[task] for one in taking_part for _ in range(len(one.sent[task]))],
        lanes=Lanes.joined([part.lanes for part in parts], [len(params) for params in sent]),
        round=max(one.run.state.round for one in taking_part) + 1,
        norms="update_norms" in probes,
        sample_losses="sample_losses" in probes,
    )


def _split(trained: Trained, parts: Sequence[_Part], groups: list[int]) -> list[_PartResults]:
    """The results of a task's stack, run by run. This is the one place where training waits for the device."""
    table = torch.stack(trained.lanes).cpu().numpy()
    tables = np.split(table, np.cumsum([len(part.lanes) for part in parts])[:-1], axis=1)
    sums = map(Weights, trained.sums.params.split(groups), trained.sums.buffers.split(groups))
    losses: Sequence[Tensor | None] = [None] * len(parts)
    if trained.sample_losses is not None:
        losses = trained.sample_losses.split([len(part.lanes.samples) for part in parts])
    members = (part.members for part in parts)
    return [*map(_PartResults, members, (LaneResults(*own) for own in tables), sums, losses)]


def _returned(assignment: Assignment, results: dict[int, _PartResults]) -> Returned:
    work, timeline, losses = assignment.work, assignment.timeline, assignment.sample_losses
    status, samples = timeline.status.copy(), clock.processed(timeline.steps, work.sizes, work.batch_size)
    weight, norm = np.zeros((2, len(status)))
    loss, square_loss = np.full((2, len(status)), np.nan)
    for members, lanes, _, trained_losses in results.values():
        samples[members], weight[members], norm[members] = lanes.samples, lanes.weight, lanes.norm
        loss[members], square_loss[members] = np.where(lanes.finite, lanes.loss, np.nan), lanes.square_loss
        status[members[lanes.finite == 0]] = Status.diverged
        if losses is not None and trained_losses is not None:
            places = _places(assignment, members)
            places = places if assignment.kept is None else places[assignment.kept[places]]
            losses = sample_losses.updated(losses, places, trained_losses)
    sums = {task: result.sums for task, result in results.items()}
    return Returned(assignment.run, assignment, status, samples, weight, loss, square_loss, norm, losses, sums)
