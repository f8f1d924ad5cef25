"""selections.csv, which has a line for each selected client in each round."""

import math
from collections.abc import Sequence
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
    """For each run of a stack, its lines of this round. A client that did not complete has no loss."""
    assignment = returned.assignment
    tasks = [quoted(cell(task.name)) for task in assignment.runs[0].tasks]
    rounds = np.repeat([state.round + 1 for state in assignment.states], assignment.counts)
    losses = ["" if math.isnan(loss) else f"{loss:.7g}" for loss in returned.loss.tolist()]
    arrays = rounds, *assignment.work[:2], returned.status, returned.samples, assignment.timeline.duration
    lines = [
        f"{round},{client},{tasks[task]},{_STATUSES[status]},{samples},{loss},{duration}\n"
        for round, client, task, status, samples, duration, loss in zip(
            *map(np.ndarray.tolist, arrays), losses, strict=True
        )
    ]
    return ["".join(lines[own]) for own in slices(assignment.counts)]
