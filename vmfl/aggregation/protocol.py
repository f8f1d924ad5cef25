"""Aggregators: what the server makes of a cohort's updates, before the server rule takes its step."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from vmfl.utils.choices import Choice

if TYPE_CHECKING:
    from torch import Tensor

State = dict[str, "Tensor"]
ROW_COPIES = 3  # of a cohort's updates, while an aggregator that needs them all is at work
FAR = 1e15  # in every coordinate of a row that stands for an update which was not finite


class Aggregator(Choice):
    """Pure functions over the cohort's updates, which are not weighted. Only `aggregate` is required."""

    needs_f: ClassVar[bool] = False  # it cannot work without a number of faulty updates to assume
    f: int | None = Field(None, ge=0)  # None: a fifth of the cohort and at least 1, if the rule needs a number
    clip: float | None = Field(None, gt=0)  # first shorten each update that is longer than this
    mixing: bool = False  # then replace each update by the mean of its nearest ones

    @property
    def keeps_rows(self) -> bool:
        """Whether it needs all the cohort's updates at once."""
        return True

    def fewest(self, f: int) -> int:
        """The smallest cohort in which it can stand `f` faulty updates."""
        return 2 * f + 1

    def assumed(self, cohort: int) -> int:
        """The `f` for a cohort of this size."""
        if self.f is not None:
            return self.f
        return max(1, cohort // 5) if self.needs_f or self.mixing else (cohort - 1) // 2

    def init(self, params: Tensor) -> State:
        return {}

    def aggregate(self, state: State, updates: Tensor, f: int) -> tuple[State, Tensor]:
        """The next state and one update, from `updates` [cohort, parameters] of which `f` may be faulty."""
        raise NotImplementedError(f"{type(self).__name__} needs a method aggregate(self, state, updates, f)")


class Mean(Aggregator):
    """The weighted mean. Without `clip` and `mixing`, it is summed a chunk of clients at a time."""

    name = "mean"

    @property
    def keeps_rows(self) -> bool:
        return self.mixing or self.clip is not None

    def aggregate(self, state: State, updates: Tensor, f: int) -> tuple[State, Tensor]:
        return state, updates.mean(0)
