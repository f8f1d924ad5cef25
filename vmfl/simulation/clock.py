"""The simulated clock: how long each client's work takes, and who finishes. All on the host."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from vmfl.config.devices import Devices, Stragglers
from vmfl.utils import keys
from vmfl.utils.ragged import counting, owners


class Status(IntEnum):
    completed = 0
    late = 1
    dropped = 2
    diverged = 3


class Fleet(NamedTuple):
    """Every array is [clients]."""

    speed: np.ndarray
    bandwidth: np.ndarray
    availability: np.ndarray
    dropout: np.ndarray

    @classmethod
    def of(cls, columns: dict[str, np.ndarray], devices: Devices) -> "Fleet":
        defaults = devices.model_dump(exclude={"trace"}) | {"bandwidth": devices.bandwidth or np.inf}
        shape = columns["speed"].shape
        return cls(**{k: np.broadcast_to(np.asarray(v, float), shape) for k, v in (defaults | columns).items()})

    def take(self, index: Any) -> "Fleet":
        return Fleet(*(column[index] for column in self))


class Work(NamedTuple):
    """What a cohort is asked to do. Every array is [cohort]."""

    clients: np.ndarray
    tasks: np.ndarray
    sizes: np.ndarray
    batch_size: np.ndarray
    epochs: np.ndarray
    steps: np.ndarray  # where positive, instead of the epochs
    cost: np.ndarray  # of a sample
    transfer: np.ndarray  # bytes, down and up together
    deadline: np.ndarray
    extra: np.ndarray  # samples that it trains on in other phases


class Timeline(NamedTuple):
    steps: np.ndarray  # [cohort]: 0 unless it completes
    duration: np.ndarray  # [cohort]
    status: np.ndarray  # [cohort]
    elapsed: np.ndarray  # [runs]


def processed(steps: np.ndarray, sizes: np.ndarray, batch_size: np.ndarray) -> np.ndarray:
    """The samples in so many steps, where each epoch ends on a short batch."""
    epochs, batches = np.divmod(steps, np.maximum(-(-sizes // batch_size), 1))
    return epochs * sizes + batches * batch_size


def full_steps(sizes: np.ndarray, batch_size: np.ndarray, epochs: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.where(steps > 0, steps * (sizes > 0), epochs * -(-sizes // batch_size))


def duration(
    samples: np.ndarray, cost: np.ndarray, transfer: np.ndarray, fleet: Fleet, clients: np.ndarray
) -> np.ndarray:
    """Computing, and the transfers both ways."""
    return cost * samples / fleet.speed[clients] + transfer / fleet.bandwidth[clients]


def play(
    work: Work,
    fleet: Fleet,
    counts: np.ndarray,
    stragglers: Stragglers,
    run_keys: Sequence[int],
    partial: bool = False,
    quorums: np.ndarray | None = None,
) -> Timeline:
    """A round of several runs. Each lasts until its last awaited client, or until the deadline that cuts one off.

    `work` and `fleet` have the runs' cohorts end to end, whose lengths are `counts`. `quorums` is [runs, tasks].
    """
    run, everyone = owners(counts), np.arange(len(work.clients))
    client_keys = keys.bits(np.array(run_keys, np.int64)[run], work.clients)
    straggles, effort, leaves, when = keys.uniform(client_keys, np.arange(4)[:, None])
    # Partial work comes in units: epochs, or single steps if their number is fixed.
    units = np.where(work.steps > 0, work.steps, work.epochs)
    unit = full_steps(work.sizes, work.batch_size, work.epochs, work.steps) // units
    straggling = (straggles < stragglers.share) & (units > 1)
    units = np.where(straggling, 1 + (effort * (units - 1)).astype(np.int64), units)

    def time(units: np.ndarray) -> np.ndarray:
        samples = processed(units * unit, work.sizes, work.batch_size)
        return duration(samples + work.extra, work.cost, work.transfer, fleet, everyone)

    limit = work.deadline * (1 + 1e-9)  # work that was sized to fit must not miss by rounding
    if partial:
        transfer = time(0 * units)
        fitting = np.floor((limit - transfer) / np.maximum(time(units) - transfer, 1e-300) * units)
        units = np.clip(fitting, 1, units).astype(np.int64)
    gone = leaves < fleet.dropout
    durations = time(units) * np.where(gone, when, 1)
    dropped = gone | (straggling & stragglers.drop) | (work.sizes == 0)
    ends = np.minimum(durations, work.deadline)
    late = durations > limit
    if quorums is not None:
        teams = run * quorums.shape[1] + work.tasks
        not_awaited, last_end = _await_quorums(teams, quorums.flatten(), ~(dropped | late), durations, ends)
        late[not_awaited], ends = True, np.minimum(ends, last_end[teams])
    status = np.where(dropped, Status.dropped, np.where(late, Status.late, Status.completed))
    steps, elapsed = units * unit * (status == Status.completed), np.zeros(len(counts))
    np.maximum.at(elapsed, run, ends)
    return Timeline(steps, durations, status, elapsed)


def _await_quorums(
    teams: np.ndarray, wanted: np.ndarray, returning: np.ndarray, durations: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A team is one run's clients of one task, and the server awaits only the `wanted` fastest of each.

    Returns the clients that come too late for that, and when each team's quorum is reached: never, if too few return.
    """
    order = np.flatnonzero(returning)
    order = order[np.lexsort((durations[order], teams[order]))]
    counts = np.bincount(teams[order], minlength=len(wanted))
    team, place = counting(counts)
    awaited, reached = place < wanted[team], np.where(counts >= wanted, 0, np.inf)
    np.maximum.at(reached, team[awaited], ends[order[awaited]])
    return order[~awaited], reached
