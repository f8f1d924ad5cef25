"""Let one call of a policy decide for several runs of a sweep, through `vmap`.

Runs that can share such a call are *peers*. They have the same policy, which must set `takes_stacks`, and the same
numbers of clients, slots and rounds. Any other run forms a group of peers by itself.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.hooks import over_lanes
from vmfl.policies.protocol import View
from vmfl.simulation.constants import Constants
from vmfl.simulation.run import Run, State
from vmfl.utils import keys
from vmfl.utils.keys import Key
from vmfl.utils.nested import stacked, unstacked


def peer_key(run: Run, state: State, constants: Constants) -> Hashable:
    """Equal for runs that are peers in the round after `state`."""
    numbers = [None if isinstance(one, Tensor) else one for one in state.policy.values()]
    return constants.kind[run], state.round, *state.policy, *numbers


class PeerKey(NamedTuple):
    """A `Key` inside `vmap`, which gives each run the numbers of its own key."""

    values: list[int]
    run: Tensor  # this run's place in `values`

    def split(self, *purpose: int | str) -> "PeerKey":
        return PeerKey([keys.derive(value, *purpose) for value in self.values], self.run)

    def uniform(self, *shape: int) -> Tensor:
        draws = keys.uniform_rows(self.values, math.prod(shape), self.run.device)
        return draws.index_select(0, self.run[None]).reshape(shape)

    def at(self, ids: Tensor) -> Tensor:
        return keys.uniform(upload(np.array(self.values), self.run.device).gather(0, self.run[None])[0], ids)


@dataclass(frozen=True, eq=False)
class Peers:
    """Some peers, with their view and their policy's state. With several runs, every tensor is [runs, ...]."""

    runs: Sequence[Run]
    view: View
    policy_state: Any
    keys: list[int]  # of each run's selection in this round

    @classmethod
    def alone(cls, run: Run, state: State) -> "Peers":
        return cls([run], run.view(state), state.policy, [run.key("select")])

    @classmethod
    def of(cls, runs: Sequence[Run], states: Sequence[State], constants: Constants) -> "Peers":
        if len(runs) == 1:
            return cls.alone(runs[0], states[0])
        view = constants.first_view(runs)
        there = [run.availability().clients for run in runs]
        if any(own is not None for own in there):
            everybody = np.ones(len(runs[0].sizes), bool)
            marks = upload(np.stack([everybody if own is None else own for own in there]), runs[0].device)
            view = view._replace(eligible=view.eligible & marks[..., None])
        counts, losses, errors, policy = stacked([(one.counts, one.losses, one.errors, one.policy) for one in states])
        view = view._replace(round=states[0].round + 1, counts=counts, losses=losses, errors=errors)
        return cls(runs, view, policy, [run.key("select") for run in runs])

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(the policy's state, view, the round's key, *arguments)`, which is written for one run."""
        values, device = self.keys, self.runs[0].device
        if len(values) == 1:
            return function(self.policy_state, self.view, Key(values[0], device), *arguments)

        def one_run(state: Any, view: View, run: Tensor, *arguments: Any) -> Any:
            return function(state, view, PeerKey(values, run), *arguments)

        given = self.policy_state, self.view, torch.arange(len(values), device=device), *arguments
        return over_lanes(one_run, given, len(values), stacked=True)

    def each(self, value: Any) -> list[Any]:
        """Each run's part of what `call` has returned."""
        return unstacked(value, len(self.runs)) if self.runs[1:] else [value]
