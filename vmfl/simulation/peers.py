"""Let one call of a policy decide for several runs of a sweep, through `vmap`.

Runs that can share such a call are *peers*. They have the same policy, which must set `takes_stacks`, and the same
numbers of clients, slots and rounds. Any other run forms a group of peers by itself.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.hooks import over_lanes
from vmfl.fpc import Reference
from vmfl.policies import padded
from vmfl.policies.protocol import View
from vmfl.simulation.run import Run, State
from vmfl.utils import keys
from vmfl.utils.keys import Key
from vmfl.utils.nested import stacked, unstacked

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return [*groups.values()]


def peer_key(run: Run, state: State) -> Hashable:
    """Equal for runs that are peers in the round after `state`."""
    config = run.config
    if not run.policy.declares("takes_stacks") or config.asynchrony or len(run.sizes) > padded.MOST_CLIENTS:
        return id(run)
    view, numbers = run.first_view, [None if isinstance(one, Tensor) else one for one in state.policy.values()]
    sizes = len(run.sizes), view.slots, view.participation, view.rounds, state.round
    return run.policy, config.stragglers, sizes, *state.policy, *numbers


class PeerKey(NamedTuple):
    """A `Key` inside `vmap`, which gives each run the numbers of its own key."""

    values: list[int]
    run: Tensor  # this run's place in `values`

    def split(self, *purpose: int | str) -> "PeerKey":
        return PeerKey([keys.derive(value, *purpose) for value in self.values], self.run)

    def uniform(self, *shape: int) -> Tensor:
        return self.at(torch.arange(int(np.prod(shape)), device=self.run.device)).reshape(shape)

    def at(self, ids: Tensor) -> Tensor:
        return keys.uniform(upload(np.array(self.values), self.run.device).gather(0, self.run[None])[0], ids)


@dataclass(frozen=True, eq=False)
class Peers:
    """Some peers, with their view and their policy's state. With several runs, every tensor is [runs, ...]."""

    runs: Sequence[Run]
    view: View
    policy_state: Any

    @classmethod
    def of(cls, runs: Sequence[Run], states: Sequence[State], constants: "Constants") -> "Peers":
        if len(runs) == 1:
            return cls(runs, runs[0].view(states[0]), states[0].policy)
        view = constants.first_view(runs)
        there = [run.availability().clients for run in runs]
        if any(own is not None for own in there):
            everybody = np.ones(len(runs[0].sizes), bool)
            marks = upload(np.stack([everybody if own is None else own for own in there]), runs[0].device)
            view = view._replace(eligible=view.eligible & marks[..., None])
        counts, losses, errors, policy = stacked([(one.counts, one.losses, one.errors, one.policy) for one in states])
        return cls(runs, view._replace(round=states[0].round + 1, counts=counts, losses=losses, errors=errors), policy)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(the policy's state, view, the round's key, *arguments)`, which is written for one run."""
        values, device = [run.key("select") for run in self.runs], self.runs[0].device
        if len(values) == 1:
            return function(self.policy_state, self.view, Key(values[0], device), *arguments)

        def one_run(state: Any, view: View, run: Tensor, *arguments: Any) -> Any:
            return function(state, view, PeerKey(values, run), *arguments)

        given = self.policy_state, self.view, torch.arange(len(values), device=device), *arguments
        return over_lanes(one_run, given, len(values), stacked=True)

    def each(self, value: Any) -> list[Any]:
        """Each run's part of what `call` has returned."""
        return unstacked(value, len(self.runs)) if self.runs[1:] else [value]


class Constants:
    """What never changes in a run's view, stacked once for each set of runs that is asked for."""

    def __init__(self, runs: int) -> None:
        self._room = 3 * runs
        self._kept: dict[tuple, Any] = {}

    def first_view(self, runs: Sequence[Run]) -> View:
        """Of peers. Under other policies, a view may have other label counts."""
        return self._stacked("view", runs, [run.first_view for run in runs])

    def reference(self, runs: Sequence[Run]) -> Reference:
        return self._stacked("reference", runs, [run.first_view.reference for run in runs])

    def _stacked(self, what: str, runs: Sequence[Run], values: list[Any]) -> Any:
        key = what, *map(id, runs)
        if key not in self._kept:
            if (
                sum(len(one) - 1 for one in self._kept) > self._room
            ):  # runs have ended, so some sets will not come again
                self._kept.clear()
            self._kept[key] = stacked(values)
        return self._kept[key]
