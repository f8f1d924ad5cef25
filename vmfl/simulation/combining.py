"""One task's update in one run, where that is not the ordinary weighted mean."""

import numpy as np
import torch

from vmfl.data.feed import upload
from vmfl.engine.model import Weights
from vmfl.policies.protocol import Updates
from vmfl.simulation.cohort_updates import gathered, robust, widened, with_colluders
from vmfl.simulation.records import Aggregate, Returned
from vmfl.simulation.run import State
from vmfl.utils import keys


def aggregated(returned: Returned, state: State, task: int, counted: np.ndarray) -> Aggregate | None:
    run, assignment, method = returned.run, returned.assignment, returned.run.methods[task]
    if run.privacy:
        return _private_mean(returned, state, task)
    sums, norm = returned.sums[task].own, returned.norm
    if method.keeps_rows:
        members, (rows, buffer_rows) = gathered(returned.pieces[task], "rows", counted)
        rows = with_colluders(returned, task, members, rows)
        if run.rules[task].aggregator.keeps_rows:
            return robust(returned, state, task, members, Weights(rows, buffer_rows))
        groups = np.arange(len(sums.params))[:, None] == assignment.group[members]
        mixed = upload(groups * returned.weight[members], run.device).to(rows.dtype) @ rows
        sums, norm = sums._replace(params=widened(mixed, method, method.model.params)), norm.copy()
        norm[members] = rows.norm(dim=1).cpu().numpy()
    if run.config.asynchrony:
        return _asynchronous(returned, state, task, counted, sums)
    weight, loss, norms = upload(np.stack([returned.weight, returned.loss, norm])[:, counted], run.device)
    group, lr = upload(assignment.group[counted], run.device), run.rate(task, state.round + 1)
    update = run.policy.combine(
        state.params[task], method.model.params, Updates(sums.params, group, weight, loss, norms, lr)
    )
    buffers = state.buffers[task]
    return Aggregate(
        update, buffers + sums.buffers.sum(0) / returned.weight[counted].sum() if len(buffers) else buffers
    )


def _private_mean(returned: Returned, state: State, task: int) -> Aggregate:
    """Buffers stay as they are, since they are not clipped."""
    run, params = returned.run, state.params[task]
    assert run.privacy
    total = returned.sums[task].own.params[0] if task in returned.sums else torch.zeros_like(params)
    norms = returned.norm[(returned.assignment.work.tasks == task) & (returned.weight > 0)]
    key = keys.derive(run.key("noise"), run.tasks[task].name)
    update, clip = run.privacy.noisy_mean(total, norms, state.clips[task], state.noise, key)
    return Aggregate(update, state.buffers[task], {"clips": clip})


def _asynchronous(returned: Returned, state: State, task: int, counted: np.ndarray, sums: Weights) -> Aggregate:
    """Buffers move towards the clients' values, since a stale difference could make a variance negative."""
    run, assignment, sent = returned.run, returned.assignment, returned.assignment.sent[task]
    assert run.config.asynchrony
    by_group = np.bincount(assignment.group[counted], returned.weight[counted], len(sent.params))
    weights, update = upload(by_group, run.device), sums.params.sum(0)
    if run.config.asynchrony.mixes_models:
        update = update + weights.to(update.dtype) @ (sent.params - state.params[task])
    buffers = state.buffers[task]
    return Aggregate(update, buffers + sums.buffers.sum(0) + (weights[:, None] * (sent.buffers - buffers)).sum(0))
