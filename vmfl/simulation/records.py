"""What each stage of a round hands to the next.

A run's *cohort* is the clients that it has selected in this round, and a *member* is one of those. The records hold the
cohorts of many runs end to end: an array [members] has the first run's members, then the second's, and so on. A run's
*place* is its number in that order. What only some runs have is kept in a mapping, by run.
*Peers* are runs that one call of their policy selects for: see `peers.py`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from vmfl.engine.model import Weights
from vmfl.policies.protocol import Cohort, Probe, Samples
from vmfl.simulation.clock import Timeline, Work
from vmfl.simulation.peers import Peers
from vmfl.simulation.run import Run, State
from vmfl.simulation.terms import Terms

T = TypeVar("T")
Entries = dict[str, Any]  # the new values of some fields of a run's `State`


class Probed(NamedTuple):
    run: Run
    state: State  # the run's, with what the probes have just measured
    probes: Collection[Probe]


class Selection(NamedTuple):
    """Who trains which task, in some peers."""

    peers: Peers
    probes: Collection[Probe]
    cohort: Cohort  # as their policy gave it
    seats: np.ndarray  # [runs, seats] bool: which entries of that are members, and not empty


class Assignment(NamedTuple):
    """What the members are asked to do, and how far the simulated clock lets each get."""

    selections: list[Selection]  # whose runs follow one another in `runs`
    runs: list[Run]
    states: list[State]
    counts: np.ndarray  # [runs]: of their members
    scale: np.ndarray  # [runs, tasks]: see `Plan`
    terms: Terms
    work: Work
    timeline: Timeline
    weight: np.ndarray  # [members]: of its update in the task's sum, before any power of its loss
    loss_power: np.ndarray  # [members]
    group: np.ndarray  # [members]: which of its run's models in `sent` it starts from
    started: np.ndarray  # [members]: the round in which it was selected
    sent: Mapping[Run, Mapping[int, Weights]] = {}  # by task: [groups, ...], if not just the global model
    keep: Mapping[Run, np.ndarray] = {}  # see `Plan`
    sample_losses: Mapping[Run, Samples] = {}  # before training, with the probe of that name
    staleness: Mapping[Run, float] = {}  # the mean of the updates that an asynchronous server uses

    def members_of(self, place: int) -> slice:
        first = int(self.counts[:place].sum())
        return slice(first, first + int(self.counts[place]))


class Piece(NamedTuple):
    """The parts of some clients' replies that are kept for each client, and not only as a sum."""

    members: np.ndarray  # their positions in their run's cohort
    tensors: Mapping[str, list[Tensor]]  # by entry, as `ClientRound` makes them: [members, ...]


class Sums(NamedTuple):
    """What the clients of all runs have sent for one task."""

    updates: Weights  # [groups, ...]: each group's sum of weight x update
    starts: Weights  # [groups, ...]: what each group started from
    bounds: np.ndarray  # [runs + 1]: a run has the groups from its entry up to the next
    pieces: Mapping[Run, list[Piece]]
    messages: Mapping[Run, list[Tensor]]  # each tensor's weighted and plain sum, [2, ...]


class Tally(NamedTuple):
    """Sums over the clients that a run has selected for a task. Every array is [runs, tasks]."""

    slots: np.ndarray  # how many they are
    diverged: np.ndarray
    samples: np.ndarray  # trained on, each epoch counted
    bytes_down: np.ndarray
    bytes_up: np.ndarray
    weight: np.ndarray
    mean_loss: np.ndarray  # over the samples of those that completed; NaN if none did


class Returned(NamedTuple):
    """What came back from local training. Every array is [members]."""

    assignment: Assignment
    status: np.ndarray  # of `clock.Status`
    samples: np.ndarray  # trained on, each epoch counted
    weight: np.ndarray  # in its task's sum; 0 if it is left out
    loss: np.ndarray  # the mean over those samples; NaN unless it completed
    square_loss: np.ndarray
    norm: np.ndarray  # of its update, with the probe `update_norms`
    tally: Tally
    sums: Mapping[int, Sums]  # for each task that somebody has trained
    sample_losses: Mapping[Run, Samples]  # after training


class Stepped(NamedTuple):
    """Some runs that have stepped a task's model together."""

    task: int
    places: list[int]
    entries: Mapping[str, Sequence[Any]]  # by the name of a list in the state: each run's new entry for the task
    totals: Tensor  # [runs]: the sum of the new parameters, which is finite only if they all are


class Observed(NamedTuple):
    """Some peers, after they have counted the round."""

    runs: Sequence[Run]
    entries: list[Entries]
    counts: Tensor  # [runs, clients, tasks]: as in `State`


class Played(NamedTuple):
    """A round's outcome for one run. The run takes on `state` only when the whole round has succeeded."""

    run: Run
    place: int
    state: State
    diverged: bool
    row: dict[str, float]  # of metrics.csv


def end_to_end(parts: Sequence[Any]) -> Any:
    """Records of one kind as one, which has the runs of them all."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if isinstance(first, dict):
        return {run: value for part in parts for run, value in part.items()}
    return type(first)(*map(end_to_end, zip(*parts, strict=True)))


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
