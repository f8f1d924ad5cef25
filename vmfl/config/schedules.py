"""How the local learning rate changes over the rounds."""

import math
from typing import Annotated, Any

from pydantic import Field, field_validator

from vmfl.utils.choices import Choice, named


class Schedule(Choice):
    warmup: int = Field(0, ge=0)  # the rate first climbs in a line, and is whole in this round

    def share(self, round: int, rounds: int) -> float:
        """Of `local.lr`, in this round of so many. Rounds count from 1."""
        return round / self.warmup if round <= self.warmup else self.after_warmup(round, rounds)

    def after_warmup(self, round: int, rounds: int) -> float:
        return 1.0


class Constant(Schedule):
    """The same rate in every round."""

    name = "constant"


class Warmup(Schedule):
    """A climb to the whole rate, which then stays."""

    name = "warmup"
    warmup: int = Field(5, ge=0)


class Cosine(Schedule):
    """Half a cosine wave, from the whole rate down to a floor that it would reach after the last round."""

    name = "cosine"
    floor: float = Field(0, ge=0, le=1)  # as a share of the rate
    rounds: int | None = Field(None, ge=1)  # None: those of the run

    def after_warmup(self, round: int, rounds: int) -> float:
        rounds = self.rounds or rounds
        done = min(1, (round - 1 - self.warmup) / max(1, rounds - self.warmup))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * done)) / 2


class Steps(Schedule):
    """The rate is multiplied by a factor after each of some rounds."""

    name = "step"
    at: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=1)
    factor: float = Field(0.1, gt=0)

    @field_validator("at", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return given if isinstance(given, (list, tuple)) else [given]

    def after_warmup(self, round: int, rounds: int) -> float:
        return self.factor ** sum(round > one for one in self.at)


SCHEDULES = named(Constant, Warmup, Cosine, Steps)
