"""After training: count the round's selections and losses, and tell the policy how the round went."""

from typing import Any

import numpy as np
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.policies import checks
from vmfl.policies.protocol import Cohort, Feedback, Policy, View
from vmfl.simulation import sample_losses
from vmfl.simulation.clock import Status
from vmfl.simulation.records import Entries, Observed, Returned, Selection, failing
from vmfl.utils.keys import Key
from vmfl.utils.ragged import slices


def observe(returned: Returned) -> list[Observed]:
    selections, observed = returned.assignment.selections, []
    for selection, members in zip(selections, slices(np.array([one.seats.sum() for one in selections])), strict=True):
        if not all(run.error for run in selection.peers.runs):
            with failing(*selection.peers.runs):
                observed.append(_in_peers(selection, returned, members))
    return observed


def _in_peers(selection: Selection, returned: Returned, members: slice) -> Observed:
    runs, view, work = selection.peers.runs, selection.peers.view, returned.assignment.work
    shape, loss = (len(runs), *runs[0].sizes.shape), returned.loss[members]
    # Each member's cell in the tables [runs, clients, tasks], were they flat.
    cells = np.ravel_multi_index((selection.seats.nonzero()[0], work.clients[members], work.tasks[members]), shape)
    index, ones = upload(np.array([cells, np.ones_like(cells)]), runs[0].device)
    counts = view.counts.flatten().index_add(0, index, ones).view(shape)
    index, known = (upload(values[~np.isnan(loss)], runs[0].device) for values in (cells, loss))
    losses = view.losses.flatten().index_copy(0, index, known).view(shape)

    rows = zip(counts.unbind(), losses.unbind(), strict=True)
    entries: list[Entries] = [{"counts": own_counts, "losses": own_losses} for own_counts, own_losses in rows]
    if runs[0].policy.overrides(Policy, "observe"):
        for own, state in zip(entries, _policy_states(selection, returned, members), strict=True):
            own["policy"] = state
    else:
        checks.state(selection.peers.policy_state, "policy")  # which `select` may have written to
    return Observed(runs, entries, counts)


def _policy_states(selection: Selection, returned: Returned, members: slice) -> list[Any]:
    """For each run, what its policy makes of the feedback."""
    peers, assignment, first = selection.peers, returned.assignment, selection.peers.runs[0]
    completed = (returned.status[members] == Status.completed) & (returned.samples[members] > 0)
    others = (
        returned.samples,
        returned.loss,
        returned.square_loss,
        assignment.timeline.duration,
        assignment.work.deadline,
    )
    runs, seats = selection.seats.nonzero()
    table = np.full((len(peers.runs), 1 + len(others), selection.seats.shape[1]), np.nan)
    table[runs, :, seats] = np.column_stack([completed, *(column[members] for column in others)])
    losses = sample_losses.copied(returned.sample_losses.get(first))

    def after(state: Any, view: View, key: Key, cohort: Cohort, figures: Tensor) -> Any:
        completed, samples, loss, square_loss, duration, deadline = figures.unbind()
        feedback = Feedback(cohort, completed == 1, samples, loss, square_loss, duration, deadline, losses)
        with checks.unchanged(view):
            return checks.state(first.policy.observe(state, view, feedback), "policy")

    return peers.each(peers.call(after, selection.cohort, upload(table if peers.runs[1:] else table[0], first.device)))
