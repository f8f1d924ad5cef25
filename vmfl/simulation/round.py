"""One round of a stack of runs, from state to state. A single run is a stack of one."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vmfl.simulation import sample_losses
from vmfl.simulation.aggregate import aggregate
from vmfl.simulation.constants import grouped
from vmfl.simulation.engines import Engines
from vmfl.simulation.fairness import with_fairness
from vmfl.simulation.peers import peer_key
from vmfl.simulation.records import Played, each_run, failing
from vmfl.simulation.run import Run
from vmfl.simulation.scores import evaluate
from vmfl.simulation.selection import assign, observe, probed
from vmfl.simulation.training import train_lanes


def advance(runs: Sequence[Run], engines: Engines, began: float) -> list[Played]:
    """Play each run's next round. A run that raises an error keeps its state from before, and the others go on."""
    peers = grouped(each_run(probed, runs, engines), lambda one: peer_key(one.run, one.state, engines.constants))
    assignments = _each_group(assign, peers, engines)
    returned = train_lanes(assignments, engines)
    played, totals = aggregate(returned, engines.constants)
    played = _each_group(observe, grouped(played, lambda one: id(one.returned.assignment.selection.peers)))
    played = with_fairness(played, totals, engines.constants)
    try:
        played = evaluate(played, engines)
    except Exception:  # such as a metric that refuses one run's outputs
        played = each_run(lambda one: evaluate([one], engines)[0], played)
    played = each_run(record, played, began)
    for one in played:
        sample_losses.remember(one.returned)
        for store in one.run.stores:
            store.commit()
        one.run.state, one.run.diverged = one.state, one.diverged
    return played


def _each_group(stage: Callable[..., list], groups: Iterable[Sequence[Any]], *arguments: Any) -> list[Any]:
    results = []
    for group in groups:
        with failing(*(one.run for one in group)):
            results += stage(group, *arguments)
    return results


def record(played: Played, began: float) -> Played:
    """Complete the round's row of metrics."""
    run, returned, state, figures = played.run, played.returned, played.state, dict[str, float]()
    for task, tally in zip(run.tasks, returned.tallies, strict=True):
        figures[f"{task.name}/slots"] = int(tally.slots)
        if tally.samples_with_loss:
            figures[f"{task.name}/train_loss"] = tally.loss / tally.samples_with_loss
    samples = int(sum(tally.samples for tally in returned.tallies))
    seconds = run.earlier_seconds + time.perf_counter() - began
    row = {"round": state.round, "seconds": seconds, "samples": samples, "sim_time": state.sim_time}
    if state.bytes:
        row["bytes_down"], row["bytes_up"] = state.bytes
    staleness = returned.assignment.staleness
    if staleness is not None and (arrived := returned.assignment.timeline.steps > 0).any():
        row["staleness"] = float(staleness[arrived].mean())
    row |= run.privacy.spent(state) if run.privacy else {}
    row |= figures | played.row
    return Played(run, returned, state.but(seconds=seconds, final=row), played.diverged, row)
