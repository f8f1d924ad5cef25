"""What each stage of a round hands to the next, for one run. The cohort is the clients selected in that round."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from vmfl.engine.model import Weights
from vmfl.policies.protocol import Cohort, Probe, Samples
from vmfl.simulation.clock import Timeline, Work
from vmfl.simulation.peers import Peers
from vmfl.simulation.run import Run, State

T = TypeVar("T")


class Probed(NamedTuple):
    run: Run
    state: State  # the run's, with what the probes have just measured
    probes: Collection[Probe]


class Selection(NamedTuple):
    """Who trains which task."""

    run: Run
    state: State
    probes: Collection[Probe]
    peers: Peers
    cohort: Cohort  # of all the peers, as their policy gave it
    seats: np.ndarray  # bool: which entries of that are this run's clients


class Assignment(NamedTuple):
    """What the cohort is asked to do, and how far the simulated clock lets each client get."""

    run: Run
    selection: Selection
    plan: Any  # the policy's `Plan`, with NumPy arrays for its tensors
    work: Work
    timeline: Timeline
    weight: np.ndarray  # [cohort]: of its update in the task's sum, before any power of its loss
    group: np.ndarray  # [cohort]: which of the models in `sent` it starts from
    sample_losses: Samples | None  # before training, with the probe of that name
    sent: Mapping[int, Weights]  # by task: what its groups start from, [groups, ...], or the global model
    started: np.ndarray  # [cohort]: the round in which it was selected
    staleness: np.ndarray | None = None  # [cohort], on an asynchronous server


class Piece(NamedTuple):
    """The parts of some clients' replies that are kept for each client, and not only as a sum."""

    members: np.ndarray  # their positions in the cohort
    tensors: Mapping[str, list[Tensor]]  # by entry, as `ClientRound` makes them: [members, ...]


class Sums(NamedTuple):
    """One run's sums of weight x update for one task. They stay among those of its stack, to be used together."""

    of_stack: Weights  # [groups, ...]
    starts: Weights  # [groups, ...]: what each group of the stack started from
    groups: slice  # this run's

    @property
    def own(self) -> Weights:
        return Weights(*(part[self.groups] for part in self.of_stack))


class Tally(NamedTuple):
    """Sums over the clients that one run has selected for one task."""

    slots: float  # how many they are
    uploads: float  # how many of them completed
    diverged: float
    samples: float  # trained on, each epoch counted
    weight: float
    samples_with_loss: float
    loss: float  # summed over those


class Returned(NamedTuple):
    """What came back from local training. Every array is [cohort]."""

    run: Run
    assignment: Assignment
    status: np.ndarray  # of `clock.Status`
    samples: np.ndarray  # trained on, each epoch counted
    weight: np.ndarray  # in its task's sum; 0 if it is left out
    loss: np.ndarray  # the mean over those samples; NaN unless it completed
    square_loss: np.ndarray
    norm: np.ndarray  # of its update, with the probe `update_norms`
    sample_losses: Samples | None  # after training
    tallies: Sequence[Tally]  # by task
    sums: dict[int, Sums]  # by task
    pieces: dict[int, list[Piece]]  # by task
    messages: dict[int, list[Tensor]]  # by task: each tensor's weighted and plain sum, [2, ...]


class Aggregate(NamedTuple):
    """What the server has made of one task's updates."""

    update: Tensor  # [parameters]
    buffers: Tensor  # the task's next
    changed: Mapping[str, Any] = {}  # the task's entries in the state's lists, by their names


class Played(NamedTuple):
    """A round's outcome. The run takes on `state` only when the whole round has succeeded."""

    run: Run
    returned: Returned
    state: State
    diverged: bool
    row: dict[str, float]  # of metrics.csv


class Totals(NamedTuple):
    """Some runs that have stepped a task's model together."""

    runs: Sequence[Run]
    sums: Tensor  # [runs]: of the new parameters, which is finite only if they all are


def end_to_end(records: Sequence[Any], *fields: str) -> list[np.ndarray]:
    """For each field, such as `work.clients`, the arrays of all these records as one."""
    return [np.concatenate([*map(attrgetter(field), records)]) for field in fields]


def given(value: np.ndarray | None, default: Any) -> Any:
    """An entry of a policy's plan, or `default` if the policy left it out."""
    return default if value is None else value


@contextmanager
def failing(*runs: Run) -> Iterator[None]:
    """An error ends these runs, and the others go on."""
    try:
        yield
    except Exception as error:
        for run in runs:
            run.error = error


def each_run(stage: Callable[..., T], records: Sequence[Any], *arguments: Any) -> list[T]:
    """Apply a stage to each run, or to each run's record. An error ends that run alone."""
    results = []
    for one in records:
        try:
            results.append(stage(one, *arguments))
        except Exception as error:
            (one if isinstance(one, Run) else one.run).error = error
    return results
