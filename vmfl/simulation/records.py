"""What each stage of a round hands to the next, for one run. The cohort is the clients selected in that round."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vmfl.engine.model import Weights
from vmfl.policies.protocol import Cohort, Plan, Probe, Samples, View
from vmfl.simulation.clock import Timeline, Work
from vmfl.simulation.run import Run, State


class Selection(NamedTuple):
    """Who trains which task."""

    run: Run
    state: State  # the run's, with what the probes have just measured
    probes: Collection[Probe]
    view: View
    cohort: Cohort


class Assignment(NamedTuple):
    """What the cohort is asked to do, and how far the simulated clock lets each client get."""

    run: Run
    selection: Selection
    plan: Plan
    work: Work
    timeline: Timeline
    group: np.ndarray  # [cohort]: which of the models in `sent` it starts from
    kept: np.ndarray | None  # [samples of the cohort] bool, if the policy chose among them
    sample_losses: Samples | None  # before training, with the probe of that name
    sent: Mapping[int, Weights]  # by task: what its groups start from, [groups, ...]
    started: np.ndarray  # [cohort]: the round in which it was selected
    staleness: np.ndarray | None = None  # [cohort], on an asynchronous server


class Piece(NamedTuple):
    """What is kept of some clients' replies, apart from the sums."""

    members: np.ndarray  # their positions in the cohort
    tensors: Mapping[str, list[Tensor]]  # by entry, as `ClientRound` makes them: [members, ...]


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
    sums: Mapping[int, Weights]  # by task: each group's sum of weight x update
    pieces: Mapping[int, list[Piece]]  # by task


class Played(NamedTuple):
    """A round's outcome. The run takes on `state` only when the whole round has succeeded."""

    run: Run
    returned: Returned
    state: State
    diverged: bool
    row: dict[str, float]  # of metrics.csv


def given(value: Tensor | None, default: Any) -> Any:
    """An entry of a plan, on the host."""
    return default if value is None else value.cpu().numpy()
