"""The server's side of a round: from the clients' replies to each task's next global model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.aggregation import rows as cohort_rows
from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Replies
from vmfl.data.feed import upload
from vmfl.engine.model import unflatten
from vmfl.policies import checks
from vmfl.simulation.cohort_updates import gathered
from vmfl.simulation.combining import aggregated
from vmfl.simulation.constants import Constants
from vmfl.simulation.records import Aggregate, Played, Returned, Totals, failing
from vmfl.simulation.run import State
from vmfl.utils.nested import map_tensors, stacked, tensors_in, tensors_like, unstacked, with_tensors

PATIENCE = 3  # a task has diverged once every update is not finite in this many rounds in a row


def aggregate(returned: Sequence[Returned], constants: Constants) -> tuple[list[Played], list[Totals]]:
    """Eq. 1 and the server's step. A task without a finite update keeps its model and its optimiser's state."""
    states, totals = {one.run: one.assignment.selection.state for one in returned}, list[Totals]()
    for task in range(len(returned[0].run.tasks) if returned and returned[0].run.training else 0):
        ordinary, kinds = dict[int, list[Returned]](), constants.server_kind[task]
        for one in returned:
            run, state, tally = one.run, states[one.run], one.tallies[task]
            if not (tally.weight > 0 or run.privacy):  # with privacy, an empty round gets noise too
                states[run] = _with(state, task, failing=state.failing[task] + (tally.diverged > 0))
            elif run in kinds:
                ordinary.setdefault(kinds[run], []).append(one)
            else:
                with failing(run):
                    counted = (one.assignment.work.tasks == task) & (one.weight > 0)
                    states[run] = _in_its_own_way(one, state, task, counted)
                    totals.append(Totals([run], states[run].params[task].sum(0, keepdim=True)))
        for group in ordinary.values():
            runs = [one.run for one in group]
            stepped, sums = _together(group, [states[run] for run in runs], task)
            states |= zip(runs, stepped, strict=True)
            totals.append(Totals(runs, sums))

    def played(one: Returned) -> Played:
        state = states[one.run]
        return Played(one.run, one, state, max(state.failing) >= min(PATIENCE, one.run.config.rounds), {})

    return [played(one) for one in returned if not one.run.error], totals


def _together(group: Sequence[Returned], states: Sequence[State], task: int) -> tuple[list[State], Tensor]:
    """Ordinary runs with one server rule, as tensors [runs, ...]. Each has one group, which started from its model."""
    run, weights = group[0].run, [one.tallies[task].weight for one in group]
    scales = [1.0 if one.assignment.plan.scale is None else one.assignment.plan.scale[task] for one in group]
    total, scale = upload(np.array([weights, scales]), run.device)[..., None]
    sums, (params, buffers), _ = group[0].sums[task]
    if len(group) < len(params):
        rows = upload(np.array([one.sums[task].groups.start for one in group]), run.device)
        sums, params, buffers = map_tensors(lambda tensor: tensor.index_select(0, rows), (sums, params, buffers))
    servers = stacked([state.servers[task] for state in states])
    servers, params = run.rules[task].server.step(servers, params, sums.params.div_((total / scale).to(params.dtype)))
    columns = (unstacked(one, len(group)) for one in (params, buffers + sums.buffers / total, servers))
    return [
        _with(state, task, params=own_params, buffers=own_buffers, servers=server, failing=0, updated=True)
        for state, own_params, own_buffers, server in zip(states, *columns, strict=True)
    ], params.sum(1)


def _in_its_own_way(returned: Returned, state: State, task: int, counted: np.ndarray) -> State:
    if found := aggregated(returned, state, task, counted):
        return _stepped(returned, state, task, counted, found)
    returned.run.stores[task].discard()  # the cohort was too small for the aggregator, so its clients' state stays
    return state.but(skipped_steps=state.skipped_steps + 1)


def _with(state: State, task: int, **entries: Any) -> State:
    """With this task's entry replaced in some of the state's lists."""
    for name, value in entries.items():
        entries[name] = getattr(state, name).copy()
        entries[name][task] = value
    return state.but(**entries)


def _stepped(returned: Returned, state: State, task: int, counted: np.ndarray, found: Aggregate) -> State:
    run, method, params = returned.run, returned.run.methods[task], state.params[task]
    update, changed, shapes = found.update, dict(found.changed), method.model.params
    if method.has("combine"):
        cohort = run.privacy.divisor if run.privacy else int(counted.sum())
        clients = len(run.sizes) if run.privacy else run.clients_with_data[task]
        replies = Replies(Params(unflatten(update, shapes)), *_messages(returned, task, counted), cohort, clients)
        server, named = method.call("combine", with_tensors(method.server_state, state.algorithms[task]), replies)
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
        members, tensors = gathered(returned.pieces[task], "message", counted)
        means = [cohort_rows.median(one.reshape(len(one), -1)).view(one.shape[1:]) for one in tensors]
        return with_tensors(form, means), with_tensors(form, (len(members) * one for one in means))
    totals, weight = returned.messages[task], returned.weight[counted].sum()
    return with_tensors(form, (one[0] / weight for one in totals)), with_tensors(form, (one[1] for one in totals))
