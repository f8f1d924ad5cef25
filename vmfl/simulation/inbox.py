"""One run's part of what the stack's clients have returned, for the server's methods that take a run at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vmfl.engine.model import Weights
from vmfl.simulation.method import Method
from vmfl.simulation.records import Piece, Returned
from vmfl.simulation.run import Run, State


class Inbox(NamedTuple):
    """What one run's server has received for one task. Every array is [cohort], and so covers all its tasks."""

    run: Run
    state: State
    task: int
    selected: np.ndarray  # bool: for this task
    counted: np.ndarray  # bool: it has sent an update that counts in this task
    clients: np.ndarray
    group: np.ndarray
    status: np.ndarray
    weight: np.ndarray
    loss: np.ndarray
    norm: np.ndarray
    scale: float
    sent: Weights  # [groups, ...]: what each group started from
    sums: Weights  # [groups, ...]: of weight x update. Without any client, there are no groups
    pieces: list[Piece]
    messages: list[Tensor]

    @classmethod
    def of(cls, returned: Returned, place: int, task: int) -> "Inbox":
        assignment, own = returned.assignment, returned.assignment.members_of(place)
        run, state = assignment.runs[place], assignment.states[place]
        selected, found = assignment.work.tasks[own] == task, returned.sums.get(task)
        if found:
            groups = slice(*found.bounds[place : place + 2].tolist())
            sent, sums = (Weights(*(part[groups] for part in whole)) for whole in (found.starts, found.updates))
        else:  # nobody has trained the task, in any run
            sent = sums = Weights(*(part.new_empty(0, len(part)) for part in state.weights(task)))
        return cls(
            run=run,
            state=state,
            task=task,
            selected=selected,
            counted=selected & (returned.weight[own] > 0),
            clients=assignment.work.clients[own],
            group=assignment.group[own],
            status=returned.status[own],
            weight=returned.weight[own],
            loss=returned.loss[own],
            norm=returned.norm[own],
            scale=float(assignment.scale[place, task]),
            sent=sent,
            sums=sums,
            pieces=found.pieces.get(run, []) if found else [],
            messages=found.messages.get(run, []) if found else [],
        )

    @property
    def method(self) -> Method:
        return self.run.methods[self.task]


class Aggregate(NamedTuple):
    """What the server has made of one task's updates."""

    update: Tensor  # [parameters]
    buffers: Tensor  # the task's next
    changed: Mapping[str, Any] = {}  # the task's entries in the state's lists, by their names
