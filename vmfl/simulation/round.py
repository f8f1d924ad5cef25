"""One round of a stack of runs, from state to state. A single run is a stack of one."""

import time
from collections.abc import Sequence

from vmfl.simulation import sample_losses
from vmfl.simulation.aggregate import aggregate
from vmfl.simulation.constants import grouped
from vmfl.simulation.engines import Engines
from vmfl.simulation.feedback import observe
from vmfl.simulation.outcome import outcomes
from vmfl.simulation.peers import peer_key
from vmfl.simulation.records import Played, Returned, each_run, end_to_end, failing
from vmfl.simulation.run import Run
from vmfl.simulation.scores import evaluate
from vmfl.simulation.selection import assign, probed
from vmfl.simulation.training import train_lanes


def advance(runs: Sequence[Run], engines: Engines, began: float) -> tuple[list[Played], Returned | None]:
    """Play each run's next round. A run that raises an error keeps its state from before, and the others go on."""
    constants, assignments = engines.constants, []
    for peers in grouped(each_run(probed, runs, engines), lambda one: peer_key(one.run, one.state, constants)):
        with failing(*(one.run for one in peers)):
            assignments.append(assign(peers, engines))
    if not assignments:
        return [], None

    returned = train_lanes(end_to_end(assignments), engines)
    stepped = aggregate(returned, constants)
    observed = observe(returned)
    played = outcomes(returned, stepped, observed, constants)
    try:
        played = evaluate(played, engines)
    except Exception:  # such as a metric that refuses one run's outputs
        played = each_run(lambda one: evaluate([one], engines)[0], played)
    played = each_run(_completed, played, began)

    for one in played:
        sample_losses.remember(returned, one.place)
        for store in one.run.stores:
            store.commit()
        one.run.state, one.run.diverged = one.state, one.diverged
    return played, returned


def _completed(played: Played, began: float) -> Played:
    """Add the time and the privacy spent to the row of metrics, and the row to the state."""
    run, state = played.run, played.state
    seconds = run.earlier_seconds + time.perf_counter() - began
    row = {"round": state.round, "seconds": seconds, **played.row}
    if run.privacy:
        row |= run.privacy.spent(state)
    return Played(run, played.place, state.but(seconds=seconds, final=row), played.diverged, row)
