"""The server's side of a round: from the clients' replies to each task's next global model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.aggregation import rows as cohort_rows
from vmfl.aggregation.server import ServerRule
from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Replies
from vmfl.data.feed import upload
from vmfl.engine.model import Weights, unflatten
from vmfl.policies import checks
from vmfl.policies.protocol import Policy
from vmfl.simulation.clock import Status
from vmfl.simulation.cohort_updates import gathered
from vmfl.simulation.combining import aggregated
from vmfl.simulation.peers import grouped
from vmfl.simulation.records import Aggregate, Played, Returned, Totals, failing
from vmfl.simulation.run import Run, State
from vmfl.utils.nested import stacked, tensors_in, tensors_like, unstacked, with_tensors

PATIENCE = 3  # a task has diverged once every update is not finite in this many rounds in a row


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
    if found := aggregated(returned, state, task, counted):
        return _stepped(returned, state, task, counted, found)
    returned.run.stores[task].discard()  # the cohort was too small for the aggregator, so its clients' state stays
    return state.but(skipped_steps=state.skipped_steps + 1)


def _with(state: State, task: int, **entries: Any) -> State:
    """With this task's entry replaced in some of the state's lists."""
    lists: dict[str, Any] = {name: [*getattr(state, name)] for name in entries}
    for name, value in entries.items():
        lists[name][task] = value
    return state.but(**lists)


def _stepped(returned: Returned, state: State, task: int, counted: np.ndarray, found: Aggregate) -> State:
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
        members, tensors = gathered(returned.pieces[task], "message", counted)
        means = [cohort_rows.median(one.reshape(len(one), -1)).view(one.shape[1:]) for one in tensors]
        return with_tensors(form, means), with_tensors(form, (len(members) * one for one in means))
    totals, weight = returned.messages[task], returned.weight[counted].sum()
    return with_tensors(form, (one[0] / weight for one in totals)), with_tensors(form, (one[1] for one in totals))
