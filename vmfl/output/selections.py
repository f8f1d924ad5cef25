"""selections.csv, which has a line for each selected client in each round."""

import operator
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from vmfl.output.logs import Log
from vmfl.output.text import cell, quoted
from vmfl.simulation.clock import Status
from vmfl.simulation.records import Returned
from vmfl.utils.ragged import slices

_COLUMNS = ["round", "client", "task", "status", "samples", "loss", "duration"]
_STATUSES = [status.name for status in Status]


def selections_log(path: Path, tasks: Sequence[str]) -> Log:
    return Log(path, _COLUMNS, {"task": [*map(cell, tasks)], "status": _STATUSES})


def selection_lines(returned: Returned) -> list[str]:
    """For each run of a stack, its lines of this round."""
    assignment, work = returned.assignment, returned.assignment.work
    forms = _forms(*(task.name for task in assignment.runs[0].tasks))
    forms = forms[work.tasks, returned.status, np.isnan(returned.loss).astype(int)]
    rounds = np.repeat([state.round + 1 for state in assignment.states], assignment.counts)
    columns = rounds, work.clients, returned.samples, returned.loss, assignment.timeline.duration
    lines = [*map(operator.mod, forms, zip(*(column.tolist() for column in columns), strict=True))]
    return ["".join(lines[own]) for own in slices(assignment.counts)]


@cache
def _forms(*tasks: str) -> np.ndarray:
    """[tasks, statuses, with and without a loss]: a line with `%` in place of its numbers, which is quick to fill."""
    names = [quoted(cell(task)).replace("%", "%%") for task in tasks]
    losses = "%.7g", "%.0s"  # the second leaves the cell empty
    forms = [f"%d,%d,{name},{status},%d,{loss},%r\n" for name in names for status in _STATUSES for loss in losses]
    return np.array(forms, object).reshape(len(tasks), len(_STATUSES), len(losses))
