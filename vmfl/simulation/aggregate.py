"""The server's side of a round: from the clients' replies to each task's next global model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.aggregation import rows as cohort_rows
from vmfl.aggregation.protocol import FAR
from vmfl.aggregation.server import ServerRule
from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Replies
from vmfl.data.feed import upload
from vmfl.engine.model import Weights, unflatten
from vmfl.policies import checks
from vmfl.policies.protocol import Policy, Updates
from vmfl.simulation.clock import Status
from vmfl.simulation.method import Method
from vmfl.simulation.peers import grouped
from vmfl.simulation.records import Piece, Played, Returned, Totals, failing
from vmfl.simulation.run import Run, State
from vmfl.utils import keys
from vmfl.utils.errors import VmflError
from vmfl.utils.nested import stacked, tensors_in, tensors_like, unstacked, with_tensors

PATIENCE = 3  # a task has diverged once every update is not finite in this many rounds in a row


class _Aggregate(NamedTuple):
    update: Tensor  # [parameters]
    buffers: Tensor  # the task's next
    changed: Mapping[str, Any] = {}  # the task's entries in the state's lists, by their names


def aggregate(returned: Sequence[Returned]) -> tuple[list[Played], list[Totals]]:
    """Eq. 1 and the server's step. A task without a finite update keeps its model and its optimiser's state."""
    states, totals = {id(one.run): one.assignment.selection.state for one in returned}, list[Totals]()
    for task in range(len(returned[0].run.tasks) if returned and returned[0].run.training else 0):
        ordinary = []
        for one in returned:
            run, state, own = one.run, states[id(one.run)], one.assignment.work.tasks == task
            counted = own & (one.weight > 0)
            if not (counted.any() or run.privacy):  # with privacy, an empty round gets noise too
                failed = bool((one.status[own] == Status.diverged).any())
                states[id(run)] = _with(state, task, failing=state.failing[task] + failed)
            elif _is_ordinary(run, task):
                ordinary.append((one, state, one.weight @ counted))
            else:
                with failing(run):
                    states[id(run)] = _in_its_own_way(one, state, task, counted)
                    totals.append(Totals([run], states[id(run)].params[task].sum(0, keepdim=True)))
        for group in grouped(ordinary, partial(_server_rule, task)):
            runs, (stepped, sums) = [one.run for one, *_ in group], _together(group, task)
            states |= zip(map(id, runs), stepped, strict=True)
            totals.append(Totals(runs, sums))

    def played(one: Returned) -> Played:
        state = states[id(one.run)]
        return Played(one.run, one, state, max(state.failing) >= min(PATIENCE, one.run.config.rounds), row={})

    return [played(one) for one in returned if not one.run.error], totals


def _server_rule(task: int, entry: tuple[Returned, State, float]) -> ServerRule:
    return entry[0].run.rules[task].server


def _is_ordinary(run: Run, task: int) -> bool:
    """Whether a built-in server rule gets the weighted mean of one group's updates."""
    method = run.methods[task]
    changed = run.privacy or run.config.asynchrony or method.keeps_rows or method.private or method.has("combine")
    return run.rules[task].server.declares("takes_stacks") and not (
        changed or run.policy.overrides(Policy, "send", "combine")
    )


def _together(group: Sequence[tuple[Returned, State, float]], task: int) -> tuple[list[State], Tensor]:
    """Ordinary runs with one server rule, each with its state and total weight, as tensors [runs, ...]."""
    run, weights = group[0][0].run, np.array([weight for *_, weight in group])
    scales = np.array(
        [1.0 if one.assignment.plan.scale is None else one.assignment.plan.scale[task] for one, *_ in group]
    )
    total, scale = upload(np.array([weights, scales]), run.device)[..., None]
    own_sums = [one.sums[task] for one, *_ in group]
    sums = Weights(*map(torch.cat, zip(*own_sums, strict=True))) if group[1:] else own_sums[0]
    params, buffers, servers = stacked([(*state.weights(task), state.servers[task]) for _, state, _ in group])
    servers, params = run.rules[task].server.step(servers, params, sums.params.div_((total / scale).to(params.dtype)))
    rows = unstacked((params, buffers + sums.buffers / total, servers), len(group))
    return [
        _with(state, task, params=own[0], buffers=own[1], servers=own[2], failing=0, updated=True)
        for (_, state, _), own in zip(group, rows, strict=True)
    ], params.sum(1)


def _in_its_own_way(returned: Returned, state: State, task: int, counted: np.ndarray) -> State:
    if found := _aggregated(returned, state, task, counted):
        return _stepped(returned, state, task, counted, found)
    returned.run.stores[task].discard()  # the cohort was too small for the aggregator, so its clients' state stays
    return replace(state, skipped_steps=state.skipped_steps + 1)


def _with(state: State, task: int, **entries: Any) -> State:
    """With this task's entry replaced in some of the state's lists."""
    lists: dict[str, Any] = {name: [*getattr(state, name)] for name in entries}
    for name, value in entries.items():
        lists[name][task] = value
    return replace(state, **lists)


def _aggregated(returned: Returned, state: State, task: int, counted: np.ndarray) -> _Aggregate | None:
    run, assignment, method = returned.run, returned.assignment, returned.run.methods[task]
    if run.privacy:
        return _private_mean(returned, state, task)
    sums, norm = returned.sums[task], returned.norm
    if method.keeps_rows:
        members, (rows, buffer_rows) = _gathered(returned.pieces[task], "rows", counted)
        rows = _with_colluders(returned, task, members, rows)
        if run.rules[task].aggregator.keeps_rows:
            return _robust(returned, state, task, members, Weights(rows, buffer_rows))
        groups = np.arange(len(sums.params))[:, None] == assignment.group[members]
        mixed = upload(groups * returned.weight[members], run.device).to(rows.dtype) @ rows
        sums, norm = sums._replace(params=_widened(mixed, method, method.model.params)), norm.copy()
        norm[members] = rows.norm(dim=1).cpu().numpy()
    if run.config.asynchrony:
        return _asynchronous(returned, state, task, counted, sums)
    weight, loss, norms = upload(np.stack([returned.weight, returned.loss, norm])[:, counted], run.device)
    group, lr = upload(assignment.group[counted], run.device), run.rate(task, state.round + 1)
    update = run.policy.combine(
        state.params[task], method.model.params, Updates(sums.params, group, weight, loss, norms, lr)
    )
    buffers = state.buffers[task]
    return _Aggregate(
        update, buffers + sums.buffers.sum(0) / returned.weight[counted].sum() if len(buffers) else buffers
    )


def _private_mean(returned: Returned, state: State, task: int) -> _Aggregate:
    """Buffers stay as they are, since they are not clipped."""
    run, params = returned.run, state.params[task]
    assert run.privacy
    total = returned.sums[task].params[0] if task in returned.sums else torch.zeros_like(params)
    norms = returned.norm[(returned.assignment.work.tasks == task) & (returned.weight > 0)]
    key = keys.derive(run.key("noise"), run.tasks[task].name)
    update, clip = run.privacy.noisy_mean(total, norms, state.clips[task], state.noise, key)
    return _Aggregate(update, state.buffers[task], {"clips": clip})


def _asynchronous(returned: Returned, state: State, task: int, counted: np.ndarray, sums: Weights) -> _Aggregate:
    """Buffers move towards the clients' values, since a stale difference could make a variance negative."""
    run, assignment, sent = returned.run, returned.assignment, returned.assignment.sent[task]
    assert run.config.asynchrony
    by_group = np.bincount(assignment.group[counted], returned.weight[counted], len(sent.params))
    weights, update = upload(by_group, run.device), sums.params.sum(0)
    if run.config.asynchrony.mixes_models:
        update = update + weights.to(update.dtype) @ (sent.params - state.params[task])
    buffers = state.buffers[task]
    return _Aggregate(update, buffers + sums.buffers.sum(0) + weights @ (sent.buffers - buffers))


def _robust(returned: Returned, state: State, task: int, members: np.ndarray, rows: Weights) -> _Aggregate | None:
    """Up to `f` updates that were not finite count as very far away. Buffers get the median, whatever the rule."""
    run, assignment, method = returned.run, returned.assignment, returned.run.methods[task]
    aggregator, updates = run.rules[task].aggregator, rows.params
    lost = int(((assignment.work.tasks == task) & (returned.status == Status.diverged)).sum())
    f = aggregator.assumed(len(members) + lost)
    far = min(lost, f, len(members) - 1)
    f = min(f, aggregator.assumed(len(members) + far))
    if len(members) + far < aggregator.fewest(f):
        return None
    if aggregator.clip:
        updates = cohort_rows.clipped(updates, aggregator.clip)
    if run.config.asynchrony:
        discount = returned.weight[members] * run.config.asynchrony.arrivals
        updates = updates * upload(discount, run.device).to(updates.dtype)[:, None]
    if far:
        updates = torch.cat([updates, updates.new_full((far, updates.shape[1]), FAR)])
    if aggregator.mixing:
        updates = cohort_rows.mixed_with_neighbours(updates, f)
    result = aggregator.aggregate(state.aggregators[task], updates, f)
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[1], "shape", None) == updates.shape[1:]):
        raise VmflError(f"an aggregator must return (state, an update of shape {tuple(updates.shape[1:])})")
    buffers = state.buffers[task]
    if rows.buffers.numel():
        sent = torch.atleast_2d(assignment.sent[task].buffers)[upload(assignment.group[members], run.device)]
        buffers = cohort_rows.median(sent + _widened(rows.buffers, method, method.model.buffers))
    update = _widened(result[1].to(updates.dtype), method, method.model.params)
    return _Aggregate(update, buffers, {"aggregators": checks.state(result[0], "aggregator")})


def _with_colluders(returned: Returned, task: int, members: np.ndarray, rows: Tensor) -> Tensor:
    """In place. Without two honest clients the deviation is 0, and without one the mean is too."""
    run, fault = returned.run, returned.run.rules[task].faulty
    if fault and fault.changes == "cohort":
        faulty = run.faulty[task][returned.assignment.work.clients[members]]
        share = upload(~faulty / max(1, (~faulty).sum()), run.device).to(rows.dtype)
        mean, honest = share @ rows, int((~faulty).sum())
        blocks = cohort_rows.column_blocks(rows)
        squares = [
            share @ (block - part).square_() for block, part in zip(blocks, mean.split(blocks[0].shape[1]), strict=True)
        ]
        deviation = (torch.cat(squares) * (honest / max(1, honest - 1))).sqrt()
        rows[upload(np.flatnonzero(faulty), run.device)] = fault.given_honest(mean, deviation)
    return rows


def _stepped(returned: Returned, state: State, task: int, counted: np.ndarray, found: _Aggregate) -> State:
    run, method, params = returned.run, returned.run.methods[task], state.params[task]
    update, changed, shapes = found.update, dict(found.changed), method.model.params
    if method.has("combine"):
        cohort = run.privacy.divisor if run.privacy else int(counted.sum())
        clients = len(run.sizes) if run.privacy else run.clients_with_data[task]
        replies = Replies(Params(unflatten(update, shapes)), *_messages(returned, task, counted), cohort, clients)
        server, named = run.rules[task].algorithm.combine(
            with_tensors(method.server_state, state.algorithms[task]), replies
        )
        update = torch.cat([named[name].flatten() for name in shapes]).to(params.dtype)
        changed["algorithms"] = tensors_like(method.server_state, server)
    if returned.assignment.plan.scale is not None:
        update = update * float(returned.assignment.plan.scale[task])
    server, stepped = checks.server_step(run.rules[task].server.step(state.servers[task], params, update), params)
    if method.private:  # newcomers start from these entries, so they never move
        stepped, old = stepped.clone(), unflatten(params, shapes)
        for name, piece in unflatten(stepped, shapes).items():
            if name in method.private:
                piece.copy_(old[name])
    return _with(state, task, params=stepped, buffers=found.buffers, servers=server, failing=0, updated=True, **changed)


def _messages(returned: Returned, task: int, counted: np.ndarray) -> tuple[Any, Any]:
    """Their means and their sums. With a robust aggregator, both come from each entry's median."""
    run, form = returned.run, returned.run.methods[task].reply.message or {}
    if not tensors_in(form):
        return form, form
    if run.rules[task].aggregator.keeps_rows:
        members, tensors = _gathered(returned.pieces[task], "message", counted)
        means = [cohort_rows.median(one.reshape(len(one), -1)).view(one.shape[1:]) for one in tensors]
        return with_tensors(form, means), with_tensors(form, (len(members) * one for one in means))
    totals, weight = returned.messages[task], returned.weight[counted].sum()
    return with_tensors(form, (one[0] / weight for one in totals)), with_tensors(form, (one[1] for one in totals))


def _gathered(pieces: Sequence[Piece], entry: str, counted: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
    """The members that count, in the cohort's order whatever the chunks were, and their tensors of one entry."""
    members = np.sort(np.concatenate([piece.members for piece in pieces]))
    whole = [one.new_empty(len(members), *one.shape[1:]) for one in pieces[0].tensors[entry]]
    for piece in pieces:
        index = upload(np.searchsorted(members, piece.members), whole[0].device)
        for table, tensor in zip(whole, piece.tensors[entry], strict=True):
            table.index_copy_(0, index, tensor)
    if counted[members].all():
        return members, whole
    return members[counted[members]], [one[upload(np.flatnonzero(counted[members]), one.device)] for one in whole]


def _widened(shared: Tensor, method: Method, shapes: Mapping[str, torch.Size]) -> Tensor:
    """From the shared entries of the parameters or the buffers to all of them, with zeros for the private ones."""
    if not method.private:
        return shared
    whole = shared.new_zeros(*shared.shape[:-1], sum(shape.numel() for shape in shapes.values()))
    pieces = unflatten(whole, shapes)
    for name, piece in unflatten(shared, {k: v for k, v in shapes.items() if k not in method.private}).items():
        pieces[name].copy_(piece)
    return whole
