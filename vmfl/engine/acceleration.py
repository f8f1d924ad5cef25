"""What an acceleration is: a plug-in that makes the stacked step faster, and changes nothing beyond rounding."""

from collections.abc import Collection
from typing import ClassVar, NamedTuple

import numpy as np

from vmfl.engine import fast
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.lanes import Lanes, Sorting
from vmfl.engine.predictor import Predictor


class Claim(NamedTuple):
    """The lanes of a round that an acceleration wants to train in its own way, and how to cut them into chunks."""

    lanes: np.ndarray  # [lanes] bool
    sorting: Sorting  # for all lanes; only the entries of the claimed ones count


class Acceleration:
    """Each task gets an instance. The methods are called in the order of `fast.ACCELERATIONS`, and none is required."""

    name: ClassVar[str]
    used = False  # set it once it has changed anything, for the run's summary

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        """Add a rule to the forward pass, or replace the step or the loop that calls it."""
        return trainer

    def evaluation(self, predictor: Predictor) -> Predictor:
        return predictor

    def claim(self, trainer: ChunkTrainer, lanes: Lanes, sorting: Sorting) -> Claim | None:
        """Which lanes of a round it wants to train in its own way. A later claim wins over an earlier one."""
        return None

    def trainer_for(self, trainer: ChunkTrainer, chunk: Lanes) -> ChunkTrainer:
        """For a chunk of claimed lanes. Each new object that this returns is audited, so keep and reuse them."""
        return trainer

    def release(self) -> None:
        """Give back the memory that it holds. It may be used again afterwards."""


class Unsupported(Exception):
    """An acceleration has found out, only on trying, that it cannot run this model."""

    def __init__(self, acceleration: str, reason: str) -> None:
        super().__init__(reason)
        self.acceleration = acceleration


def accelerations(device_type: str, without: Collection[str]) -> list[Acceleration]:
    return [make() for make in fast.load(device_type, without)]
