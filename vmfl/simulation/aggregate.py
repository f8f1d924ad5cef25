"""The server's side of a round: from the clients' replies to each task's next global model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vmfl.aggregation import rows as cohort_rows
from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Replies
from vmfl.data.feed import upload
from vmfl.engine.model import unflatten
from vmfl.policies import checks
from vmfl.simulation.cohort_updates import gathered
from vmfl.simulation.combining import aggregated
from vmfl.simulation.constants import Constants
from vmfl.simulation.inbox import Aggregate, Inbox
from vmfl.simulation.records import Returned, Stepped, failing
from vmfl.utils.nested import map_tensors, stacked, tensors_in, tensors_like, unstacked, with_tensors


def has_update(returned: Returned) -> np.ndarray:
    """[runs, tasks]: whether the server has anything to step by. With privacy, an empty round gets noise too."""
    private = np.array([run.privacy is not None for run in returned.assignment.runs])
    return (returned.tally.weight > 0) | private[:, None]


def aggregate(returned: Returned, constants: Constants) -> list[Stepped]:
    """Eq. 1 and the server's step, wherever there is an update."""
    runs, stepped = returned.assignment.runs, []
    for task, arrived in enumerate(has_update(returned).T):
        ordinary, kinds = dict[int, list[int]](), constants.server_kind[task]
        for place in np.flatnonzero(arrived).tolist():
            if (run := runs[place]) in kinds:
                ordinary.setdefault(kinds[run], []).append(place)
                continue
            with failing(run):
                if entries := _in_its_own_way(Inbox.of(returned, place, task)):
                    lists = {name: [value] for name, value in entries.items()}
                    stepped.append(Stepped(task, [place], lists, entries["params"].sum(0, keepdim=True)))
        stepped += [_together(returned, places, task) for places in ordinary.values()]
    return stepped


def _together(returned: Returned, places: list[int], task: int) -> Stepped:
    """Ordinary runs with one server rule, as tensors [runs, ...]. Each has one group, which started from its model."""
    assignment, run = returned.assignment, returned.assignment.runs[places[0]]
    factors = np.array([returned.tally.weight[places, task], assignment.scale[places, task]])
    total, scale = upload(factors[..., None], run.device)  # each [runs, 1]
    sums, (params, buffers), bounds, *_ = returned.sums[task]
    if len(places) < len(params):  # other runs have trained this task too
        rows = upload(bounds[places], run.device)
        sums, params, buffers = map_tensors(lambda tensor: tensor.index_select(0, rows), (sums, params, buffers))
    servers = stacked([assignment.states[place].servers[task] for place in places])
    servers, params = run.rules[task].server.step(servers, params, sums.params.div_((total / scale).to(params.dtype)))
    entries: dict[str, Sequence[Any]] = {"params": params.unbind()}
    if buffers.shape[1]:
        entries["buffers"] = (buffers + sums.buffers / total).unbind()
    if servers:
        entries["servers"] = unstacked(servers, len(places))
    return Stepped(task, places, entries, params.sum(1))


def _in_its_own_way(inbox: Inbox) -> dict[str, Any] | None:
    """The task's new entries in the state's lists, unless the cohort was too small for the aggregator."""
    if found := aggregated(inbox):
        return _stepped(inbox, found)
    inbox.run.stores[inbox.task].discard()  # so its clients' state stays too
    return None


def _stepped(inbox: Inbox, found: Aggregate) -> dict[str, Any]:
    run, state, task, method = inbox.run, inbox.state, inbox.task, inbox.method
    params, update, changed, shapes = state.params[task], found.update, dict(found.changed), method.model.params
    if method.has("combine"):
        cohort = run.privacy.divisor if run.privacy else int(inbox.counted.sum())
        clients = len(run.sizes) if run.privacy else run.clients_with_data[task]
        replies = Replies(Params(unflatten(update, shapes)), *_messages(inbox), cohort, clients)
        server, named = method.call("combine", with_tensors(method.server_state, state.algorithms[task]), replies)
        update = torch.cat([named[name].flatten() for name in shapes]).to(params.dtype)
        changed["algorithms"] = tensors_like(method.server_state, server)
    if inbox.scale != 1:
        update = update * inbox.scale
    server, stepped = checks.server_step(run.rules[task].server.step(state.servers[task], params, update), params)
    if method.private:  # newcomers start from these entries, so they never move
        stepped, old = stepped.clone(), unflatten(params, shapes)
        for name, piece in unflatten(stepped, shapes).items():
            if name in method.private:
                piece.copy_(old[name])
    return {"params": stepped, "buffers": found.buffers, "servers": server, **changed}


def _messages(inbox: Inbox) -> tuple[Any, Any]:
    """Their means and their sums. With a robust aggregator, both come from each entry's median."""
    form = inbox.method.reply.message or {}
    if not tensors_in(form):
        return form, form
    if inbox.run.rules[inbox.task].aggregator.keeps_rows:
        members, tensors = gathered(inbox, "message")
        means = [cohort_rows.median(one.reshape(len(one), -1)).view(one.shape[1:]) for one in tensors]
        return with_tensors(form, means), with_tensors(form, (len(members) * one for one in means))
    totals, weight = inbox.messages, inbox.weight[inbox.counted].sum()
    return with_tensors(form, (one[0] / weight for one in totals)), with_tensors(form, (one[1] for one in totals))
