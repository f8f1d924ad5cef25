"""One task's update in one run, where that is not the ordinary weighted mean."""

import numpy as np
import torch

from vmfl.data.feed import upload
from vmfl.engine.model import Weights
from vmfl.policies.protocol import Updates
from vmfl.simulation.cohort_updates import gathered, robust, widened, with_colluders
from vmfl.simulation.inbox import Aggregate, Inbox
from vmfl.utils import keys


def aggregated(inbox: Inbox) -> Aggregate | None:
    run, state, task, method = inbox.run, inbox.state, inbox.task, inbox.method
    if run.privacy:
        return _private_mean(inbox)
    sums, norm, counted = inbox.sums, inbox.norm, inbox.counted
    if method.keeps_rows:
        members, (rows, buffer_rows) = gathered(inbox, "rows")
        rows = with_colluders(inbox, members, rows)
        if run.rules[task].aggregator.keeps_rows:
            return robust(inbox, members, Weights(rows, buffer_rows))
        groups = np.arange(len(sums.params))[:, None] == inbox.group[members]
        mixed = upload(groups * inbox.weight[members], run.device).to(rows.dtype) @ rows
        sums, norm = sums._replace(params=widened(mixed, method, method.model.params)), norm.copy()
        norm[members] = rows.norm(dim=1).cpu().numpy()
    if run.config.asynchrony:
        return _asynchronous(inbox, sums)
    weight, loss, norms = upload(np.stack([inbox.weight, inbox.loss, norm])[:, counted], run.device)
    group, lr = upload(inbox.group[counted], run.device), run.rate(task, state.round + 1)
    update = run.policy.combine(
        state.params[task], method.model.params, Updates(sums.params, group, weight, loss, norms, lr)
    )
    buffers = state.buffers[task]
    return Aggregate(update, buffers + sums.buffers.sum(0) / inbox.weight[counted].sum() if len(buffers) else buffers)


def _private_mean(inbox: Inbox) -> Aggregate:
    """Buffers stay as they are, since they are not clipped."""
    run, state, task = inbox.run, inbox.state, inbox.task
    assert run.privacy
    total = inbox.sums.params[0] if len(inbox.sums.params) else torch.zeros_like(state.params[task])
    key = keys.derive(run.key("noise"), run.tasks[task].name)
    update, clip = run.privacy.noisy_mean(total, inbox.norm[inbox.counted], state.clips[task], state.noise, key)
    return Aggregate(update, state.buffers[task], {"clips": clip})


def _asynchronous(inbox: Inbox, sums: Weights) -> Aggregate:
    """Buffers move towards the clients' values, since a stale difference could make a variance negative."""
    run, sent, (params, buffers) = inbox.run, inbox.sent, inbox.state.weights(inbox.task)
    assert run.config.asynchrony
    by_group = np.bincount(inbox.group[inbox.counted], inbox.weight[inbox.counted], len(sent.params))
    weights, update = upload(by_group, run.device), sums.params.sum(0)
    if run.config.asynchrony.mixes_models:
        update = update + weights.to(update.dtype) @ (sent.params - params)
    return Aggregate(update, buffers + sums.buffers.sum(0) + (weights[:, None] * (sent.buffers - buffers)).sum(0))
