"""From what a round's stages have found for the whole stack, to each run's next state and its row of metrics."""

import math
from collections.abc import Sequence

import numpy as np

from vmfl.simulation.aggregate import has_update
from vmfl.simulation.constants import Constants
from vmfl.simulation.fairness import COLUMNS, fairness
from vmfl.simulation.records import Entries, Observed, Played, Returned, Stepped
from vmfl.simulation.run import Run, State
from vmfl.utils.nested import on_host

PATIENCE = 3  # a task has diverged once every update is not finite in this many rounds in a row


def outcomes(
    returned: Returned, stepped: Sequence[Stepped], observed: Sequence[Observed], constants: Constants
) -> list[Played]:
    """Of the runs that have not failed. The rows have no scores yet."""
    assignment, tally = returned.assignment, returned.tally
    order, tables = fairness(observed, constants)
    tables, totals = on_host((tables, [one.totals for one in stepped]))  # one read, so a GPU is waited for only once
    figures = dict(zip(order, (row for table in tables for row in table.tolist()), strict=True))
    not_finite = {one.places[row] for one, own in zip(stepped, totals, strict=True) for row in _not_finite(own)}

    feedback = {run: entries for one in observed for run, entries in zip(one.runs, one.entries, strict=True)}
    models, step_counts = _new_models(assignment.states, stepped), _step_counts(returned, stepped)
    rows = _training_figures(returned)
    sums = (table.sum(1).tolist() for table in (tally.samples, tally.diverged, tally.bytes_down, tally.bytes_up))
    each = zip(assignment.runs, assignment.states, assignment.timeline.elapsed.tolist(), *sums, strict=True)
    played = []
    for place, (run, before, elapsed, samples, diverged_updates, down, up) in enumerate(each):
        if run.error:
            continue
        state = before.but(
            round=before.round + 1,
            sim_time=run.availability().start + elapsed,
            bytes=before.bytes and (before.bytes[0] + down, before.bytes[1] + up),
            diverged_updates=before.diverged_updates + diverged_updates,
            **models[place],
            **step_counts[place],
            **feedback[run],
        )
        row = {"samples": samples, "sim_time": state.sim_time}
        if state.bytes:
            row["bytes_down"], row["bytes_up"] = state.bytes
        if run in assignment.staleness:
            row["staleness"] = assignment.staleness[run]
        row.update(rows[place])
        row.update(zip(COLUMNS, figures[run], strict=True))
        played.append(Played(run, place, state, place in not_finite or _keeps_failing(run, state.failing), row))
    return played


def _not_finite(values: np.ndarray) -> list[int]:
    return np.flatnonzero(~np.isfinite(values)).tolist()


def _keeps_failing(run: Run, failing: list[int]) -> bool:
    return any(failing) and max(failing) >= min(PATIENCE, run.config.rounds)


def _new_models(states: Sequence[State], stepped: Sequence[Stepped]) -> list[Entries]:
    """For each run. A task without a step keeps its model and its optimiser's state."""
    entries: list[Entries] = [{} for _ in states]
    for task, places, lists, _ in stepped:
        for name, values in lists.items():
            for place, value in zip(places, values, strict=True):
                if name not in entries[place]:
                    entries[place][name] = getattr(states[place], name).copy()
                entries[place][name][task] = value
    return entries


def _step_counts(returned: Returned, stepped: Sequence[Stepped]) -> list[Entries]:
    """For each run: which tasks have had a step, and how often one was missed."""
    states, due = returned.assignment.states, has_update(returned)
    done = np.zeros_like(due)
    for one in stepped:
        done[one.places, one.task] = True
    all_diverged = ~due & (returned.tally.diverged > 0)
    failing = np.where(done, 0, np.array([state.failing for state in states]) + all_diverged)
    updated = np.array([state.updated for state in states]) | done
    skipped = np.array([state.skipped_steps for state in states]) + (due & ~done).sum(1)
    rows = zip(failing.tolist(), updated.tolist(), skipped.tolist(), strict=True)
    return [dict(zip(("failing", "updated", "skipped_steps"), row, strict=True)) for row in rows]


def _training_figures(returned: Returned) -> list[dict[str, float]]:
    """For each run: each task's slots, and its training loss if it has one."""
    runs, tally = returned.assignment.runs, returned.tally
    rows: list[dict[str, float]] = [{} for _ in runs]
    for task, slots, losses in zip(runs[0].tasks, tally.slots.T.tolist(), tally.mean_loss.T.tolist(), strict=True):
        slots_column, loss_column = f"{task.name}/slots", f"{task.name}/train_loss"
        for row, count, loss in zip(rows, slots, losses, strict=True):
            row[slots_column] = count
            if not math.isnan(loss):
                row[loss_column] = loss
    return rows
