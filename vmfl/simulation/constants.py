"""What never changes in the runs of a stack: which of them can act together, and their tables, stacked once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vmfl.fpc import Reference
from vmfl.policies import padded
from vmfl.policies.protocol import Policy, View
from vmfl.simulation.clock import Fleet
from vmfl.simulation.run import Run
from vmfl.simulation.terms import Terms
from vmfl.utils.nested import stacked

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return [*groups.values()]


class Clients(NamedTuple):
    """Those of some peers, on the host."""

    sizes: np.ndarray  # [runs, clients, tasks]
    fleet: Fleet  # [runs, clients]
    terms: Terms  # [runs, tasks]


class Constants:
    """The tables are stacked for each set of runs that is asked for."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._room = 4 * len(runs)
        self._kept: dict[tuple, Any] = {}
        # Comparing settings takes long, so a number stands for those that runs must share to act together.
        self.kind = _numbered(grouped(runs, _lasting_peer_key))  # runs of one kind can be peers
        self.server_kind = [_server_kinds(runs, task) for task in range(len(runs[0].tasks))]

    def first_view(self, runs: Sequence[Run]) -> View:
        """Of peers. Under other policies, a view may have other label counts."""
        return self._once("view", runs, lambda: stacked([run.first_view for run in runs]))

    def reference(self, runs: Sequence[Run]) -> Reference:
        return self._once("reference", runs, lambda: stacked([run.first_view.reference for run in runs]))

    def clients(self, runs: Sequence[Run]) -> Clients:
        def stack() -> Clients:
            fleet = Fleet(*map(_stacked_arrays, zip(*(run.fleet for run in runs), strict=True)))
            terms = Terms(*map(_stacked_arrays, zip(*(run.terms for run in runs), strict=True)))
            return Clients(_stacked_arrays([run.sizes for run in runs]), fleet, terms)

        return self._once("clients", runs, stack)

    def _once(self, what: str, runs: Sequence[Run], stack: Callable[[], T]) -> T:
        key = what, *runs
        if key not in self._kept:
            if sum(len(one) - 1 for one in self._kept) > self._room:
                self._kept.clear()  # runs have ended, so some sets will not come again
            self._kept[key] = stack()
        return self._kept[key]


def _lasting_peer_key(run: Run) -> Hashable:
    config, view = run.config, run.first_view
    if not run.policy.declares("takes_stacks") or config.asynchrony or len(run.sizes) > padded.MOST_CLIENTS:
        return id(run)
    return run.policy, config.stragglers, len(run.sizes), view.slots, view.participation, view.rounds


def _server_kinds(runs: Sequence[Run], task: int) -> dict[Run, int]:
    """Only of the *ordinary* runs: those in which a built-in server rule gets the weighted mean of the updates."""

    def is_ordinary(run: Run) -> bool:
        method = run.methods[task]
        changed = run.privacy or run.config.asynchrony or method.keeps_rows or method.private or method.has("combine")
        own_sum = run.policy.overrides(Policy, "send", "combine")
        return run.rules[task].server.declares("takes_stacks") and not (changed or own_sum)

    ordinary = [run for run in runs if run.training and is_ordinary(run)]
    return _numbered(grouped(ordinary, lambda run: run.rules[task].server))


def _numbered(groups: Sequence[Sequence[Run]]) -> dict[Run, int]:
    return {run: number for number, group in enumerate(groups) for run in group}


def _stacked_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A single one is not copied, since it may have a million clients."""
    return np.stack(arrays) if arrays[1:] else arrays[0][None]
