"""From the cohorts of a round to the engine's lanes, and back."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vmfl import keys, measure
from vmfl.data.feed import upload
from vmfl.engine.model import Weights
from vmfl.engine.schedule import Lanes
from vmfl.engine.trainer import Request, train
from vmfl.engine.workers import Workers
from vmfl.policies.protocol import Samples
from vmfl.ragged import ranges, starts
from vmfl.system import Status
from vmfl.turn import Turn, given

ADAM_EPS = 1e-8


def train_lanes(turns: Sequence[Turn], workers: Workers) -> None:
    """For each task, the lanes of all runs train as one stack."""
    requests, owners = [], []
    for task, workload in enumerate(turns[0].run.workloads if turns else ()):
        members = [(turn, np.flatnonzero((turn.work.tasks == task) & (turn.timeline.steps > 0))) for turn in turns]
        members = [(turn, own) for turn, own in members if len(own)]
        if members:
            sent = [turn.sent[task] for turn, _ in members]
            buffers = [
                turn.run.state.buffers[task].expand(len(s), -1) for (turn, _), s in zip(members, sent, strict=True)
            ]
            groups = [len(params) for params in sent]
            parts = [_lanes(turn, task, own) for turn, own in members]
            probes = {probe for turn, _ in members for probe in turn.probes}
            weights = Weights(torch.cat(sent) if sent[1:] else sent[0], torch.cat(buffers))
            request = Request(weights, Lanes.joined(parts, groups), "update_norms" in probes, "sample_losses" in probes)
            requests.append((workload.trainer, request))
            owners.append((task, members, parts, groups))

    for (task, members, parts, groups), trained in zip(owners, train(requests, workers), strict=True):
        tables = np.split(trained.lanes.cpu().numpy(), np.cumsum([len(part) for part in parts]))
        sums = zip(*(total.split(groups) for total in trained.sums), strict=True)
        first = 0
        for (turn, own), part, table, total in zip(members, parts, tables, sums, strict=False):
            turn.sums[task] = Weights(*total)
            turn.samples[own], turn.weight[own], turn.loss[own], turn.square_loss[own], turn.norm[own], finite = table.T
            turn.timeline.status[own[finite == 0]] = Status.diverged
            turn.loss[own[finite == 0]] = np.nan
            if trained.sample_losses is not None and "sample_losses" in turn.probes:
                losses = trained.sample_losses[first : first + len(part.samples)]
                _remember(turn, task, _positions(turn, task, own), losses)
            first += len(part.samples)


def _lanes(turn: Turn, task: int, own: np.ndarray) -> Lanes:
    run, work, plan = turn.run, turn.work, turn.plan
    local, sizes, ones = run.rules[task].local, work.sizes, np.ones(len(work.sizes))
    weights = {"samples": sizes, "batches": -(-sizes // work.batch_size), "uniform": ones}
    hyper = {"momentum": local.momentum, "weight_decay": local.weight_decay, "prox_mu": local.prox_mu, "eps": ADAM_EPS}
    return Lanes(
        group=given(plan.group, 0 * sizes)[own],
        sizes=sizes[own],
        first=starts(sizes[own]),
        samples=run.holdings[task].samples[_positions(turn, task, own)],
        steps=turn.timeline.steps[own],
        key=keys.bits(keys.derive(run.key("lanes"), run.workloads[task].name), work.clients[own]),
        weight=given(plan.weight, weights[run.config.tasks[run.workloads[task].name].weighting])[own],
        loss_power=given(plan.loss_power, 0 * ones)[own],
        hyper={name: np.full(len(own), value) for name, value in (hyper | {"lr": run.rate(task)}).items()},
    )


def _positions(turn: Turn, task: int, own: np.ndarray) -> np.ndarray:
    """Where in the task's holdings the samples lie that the members `own` train on."""
    sizes = turn.run.sizes[turn.work.clients, turn.work.tasks]
    positions = ranges(turn.run.holdings[task].first[turn.work.clients[own]], sizes[own])
    return positions if turn.kept is None else positions[turn.kept[ranges(starts(sizes)[own], sizes[own])]]


def cohort_samples(turn: Turn, workers: Workers | None = None) -> Samples:
    """With `workers`, clients selected for the first time are first scored by the global model."""
    run, (clients, tasks) = turn.run, (part.cpu().numpy() for part in turn.cohort)
    member = np.repeat(np.arange(len(clients)), run.sizes[clients, tasks])
    losses = torch.empty(len(member), dtype=torch.float64, device=run.device)
    for task, (holdings, table) in enumerate(zip(run.holdings, run.state.sample_losses, strict=True)):
        positions = ranges(holdings.first[clients[tasks == task]], holdings.sizes[clients[tasks == task]])
        index = upload(positions, run.device)
        if workers and len(new := positions[table[index].isnan().cpu().numpy()]):
            _remember(turn, task, new, measure.sample_losses(run, task, holdings.samples[new], workers))
        losses[upload(np.flatnonzero(tasks[member] == task), run.device)] = table[index].double()
    return Samples(upload(member, run.device), losses)


def _remember(turn: Turn, task: int, positions: np.ndarray, losses: Tensor) -> None:
    """In place, since the table has every sample of every client."""
    table, index = turn.run.state.sample_losses[task], upload(positions, turn.run.device)
    turn.undo.append(partial(table.index_put_, (index,), old := table[index]))
    table[index] = torch.where(losses.isfinite(), losses, old)
