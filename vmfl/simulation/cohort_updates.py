"""For the aggregators and faults that need all of a cohort's updates at once, as rows."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vmfl.aggregation import rows as cohort_rows
from vmfl.aggregation.protocol import FAR
from vmfl.data.feed import upload
from vmfl.engine.model import Weights, unflatten
from vmfl.policies import checks
from vmfl.simulation.clock import Status
from vmfl.simulation.inbox import Aggregate, Inbox
from vmfl.simulation.method import Method
from vmfl.utils.errors import VmflError


def robust(inbox: Inbox, members: np.ndarray, rows: Weights) -> Aggregate | None:
    """Up to `f` updates that were not finite count as very far away. Buffers get the median, whatever the rule."""
    run, state, task, method = inbox.run, inbox.state, inbox.task, inbox.method
    aggregator, updates = run.rules[task].aggregator, rows.params
    lost = int((inbox.selected & (inbox.status == Status.diverged)).sum())
    f = aggregator.assumed(len(members) + lost)
    far = min(lost, f, len(members) - 1) if aggregator.stands_far else 0
    f = min(f, aggregator.assumed(len(members) + far))
    if len(members) + far < aggregator.fewest(f):
        return None
    if aggregator.clip:
        updates = cohort_rows.clipped(updates, aggregator.clip)
    if run.config.asynchrony:
        discount = inbox.weight[members] * run.config.asynchrony.arrivals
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
        sent = inbox.sent.buffers[upload(inbox.group[members], run.device)]
        buffers = cohort_rows.median(sent + widened(rows.buffers, method, method.model.buffers))
    update = widened(result[1].to(updates.dtype), method, method.model.params)
    return Aggregate(update, buffers, {"aggregators": checks.state(result[0], "aggregator")})


def with_colluders(inbox: Inbox, members: np.ndarray, rows: Tensor) -> Tensor:
    """In place. Without two honest clients the deviation is 0, and without one the mean is too."""
    run, fault = inbox.run, inbox.run.rules[inbox.task].faulty
    if fault and fault.changes == "cohort":
        faulty = run.faulty[inbox.task][inbox.clients[members]]
        share = upload(~faulty / max(1, (~faulty).sum()), run.device).to(rows.dtype)
        mean, honest = share @ rows, int((~faulty).sum())
        blocks = cohort_rows.column_blocks(rows)
        squares = [
            share @ (block - part).square_() for block, part in zip(blocks, mean.split(blocks[0].shape[1]), strict=True)
        ]
        deviation = (torch.cat(squares) * (honest / max(1, honest - 1))).sqrt()
        rows[upload(np.flatnonzero(faulty), run.device)] = fault.given_honest(mean, deviation)
    return rows


def gathered(inbox: Inbox, entry: str) -> tuple[np.ndarray, list[Tensor]]:
    """The members that count, in the cohort's order whatever the chunks were, and their tensors of one entry."""
    pieces, counted = inbox.pieces, inbox.counted
    members = np.sort(np.concatenate([piece.members for piece in pieces]))
    whole = [one.new_empty(len(members), *one.shape[1:]) for one in pieces[0].tensors[entry]]
    for piece in pieces:
        index = upload(np.searchsorted(members, piece.members), whole[0].device)
        for table, tensor in zip(whole, piece.tensors[entry], strict=True):
            table.index_copy_(0, index, tensor)
    if counted[members].all():
        return members, whole
    return members[counted[members]], [one[upload(np.flatnonzero(counted[members]), one.device)] for one in whole]


def widened(shared: Tensor, method: Method, shapes: Mapping[str, torch.Size]) -> Tensor:
    """From the shared entries of the parameters or the buffers to all of them, with zeros for the private ones."""
    if not method.private:
        return shared
    whole = shared.new_zeros(*shared.shape[:-1], sum(shape.numel() for shape in shapes.values()))
    pieces = unflatten(whole, shapes)
    for name, piece in unflatten(shared, {k: v for k, v in shapes.items() if k not in method.private}).items():
        pieces[name].copy_(piece)
    return whole
