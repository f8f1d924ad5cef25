"""What the stages of a round hand on to each other."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from vmfl.engine.model import Weights
from vmfl.policies.protocol import Cohort, Plan, Probe, View
from vmfl.run import Run
from vmfl.system import Timeline, Work


class Turn:
    """One run's round, filled in stage by stage. Arrays are [cohort]."""

    run: Run
    probes: Collection[Probe]
    view: View
    cohort: Cohort
    work: Work
    plan: Plan
    kept: np.ndarray | None  # [samples of the cohort]
    timeline: Timeline
    sent: dict[int, Tensor]  # by task: the parameters that its groups start from
    samples: np.ndarray
    weight: np.ndarray
    loss: np.ndarray
    square_loss: np.ndarray
    norm: np.ndarray
    row: dict[str, float]

    def __init__(self, run: Run) -> None:
        self.run, self.row = run, {}
        self.sums: dict[int, Weights] = {}
        self.undo: list[Callable[[], object]] = [
            partial(setattr, run, name, getattr(run, name)) for name in ("state", "diverged")
        ]

    def roll_back(self) -> None:
        """Leave the run as it was before this round."""
        for step in reversed(self.undo):
            step()


def given(value: Tensor | None, default: Any) -> Any:
    """An entry of a plan, on the host."""
    return default if value is None else value.cpu().numpy()
