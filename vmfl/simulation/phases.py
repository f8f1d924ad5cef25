"""The lanes of some clients in one phase of local training, in a round or before they are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.lanes import Lanes
from vmfl.simulation import clock
from vmfl.simulation.run import Run, State
from vmfl.utils import keys
from vmfl.utils.nested import stacked
from vmfl.utils.ragged import ranges, starts

ADAM_EPS = 1e-8


class Trainees(NamedTuple):
    """One run's clients that train a task. The arrays have an entry for each."""

    run: Run
    clients: np.ndarray
    key: int
    rounds: np.ndarray  # whose learning rate it has


def lanes_of(parts: Sequence[Trainees], task: int) -> Lanes:
    """A lane for each client, with its run's whole local work. The lanes go run after run, a group for each."""
    counts, name = [len(part.clients) for part in parts], parts[0].run.tasks[task].name
    indexes, settings = (
        [part.run.population.training[task] for part in parts],
        [part.run.rules[task].local for part in parts],
    )
    clients, ones = np.concatenate([part.clients for part in parts]), np.ones(sum(counts))

    def by_lane(by_run: Any) -> np.ndarray:
        return np.repeat(np.array(by_run), counts, axis=0)

    sizes = [index.sizes[part.clients] for part, index in zip(parts, indexes, strict=True)]
    own = zip(parts, indexes, sizes, strict=True)
    samples = np.concatenate([index.samples[ranges(index.first[part.clients], size)] for part, index, size in own])
    work = by_lane([(one.batch_size, one.epochs, one.steps or 0) for one in settings]).T
    hyper = by_lane([(one.momentum, one.weight_decay, one.prox_mu, one.clip or np.inf, ADAM_EPS) for one in settings])
    return Lanes(
        client=clients,
        group=by_lane(range(len(parts))),
        sizes=(all_sizes := np.concatenate(sizes)),
        first=starts(all_sizes),
        samples=samples,
        steps=clock.full_steps(all_sizes, *work),
        key=keys.bits(by_lane([keys.derive(part.key, name) for part in parts]), clients),
        weight=ones,
        loss_power=0 * ones,
        hyper=dict(zip(("momentum", "weight_decay", "prox_mu", "clip", "eps"), hyper.T, strict=True))
        | {"lr": np.concatenate([_rates(part, task) for part in parts])},
        flipped=np.concatenate([_flipped(part, task) for part in parts]),
        number=np.arange(len(clients)),
    )


def _rates(part: Trainees, task: int) -> list[float]:
    rounds = part.rounds.tolist()
    rates = {round: part.run.rate(task, round) for round in set(rounds)}
    return [rates[round] for round in rounds]


def _flipped(part: Trainees, task: int) -> np.ndarray:
    """See `Lanes.flipped`."""
    run, fault = part.run, part.run.rules[task].faulty
    if fault and fault.changes == "labels":
        return run.faulty[task][part.clients] * (len(run.tasks[task].arrays.classes or ()) - 1)
    return np.zeros(len(part.clients), np.int64)


def in_phase(lanes: Lanes, runs: Sequence[Run], counts: Sequence[int], task: int, number: int) -> Lanes:
    """The same lanes, with the steps and the pull of one phase. `counts` says how many lanes each run has.

    Each phase on one model shuffles the samples in its own way.
    """
    phases = runs[0].methods[task].phases
    own, shared = [run.methods[task].phases[number] for run in runs], phases[number].model == "shared"
    epochs = np.repeat([phase.epochs or 0 for phase in own], counts)
    steps = np.where(epochs > 0, epochs * -(-lanes.sizes // runs[0].batch_sizes[task]), lanes.steps)
    pull = np.repeat([phase.pull for phase in own], counts) + lanes.hyper["prox_mu"] * shared
    again = any(earlier.model == phases[number].model for earlier in phases[:number])
    key = keys.bits(keys.derive("phase", number), lanes.key) if again else lanes.key
    return replace(lanes, steps=steps, hyper=lanes.hyper | {"prox_mu": pull}, key=key)


def stacked_states(states: Sequence[State], task: int) -> list[Tensor]:
    """The tensors of the algorithm's server state, [runs, ...]."""
    return stacked([state.algorithms[task] for state in states])


def joined(pieces: Sequence[tuple[np.ndarray, Mapping[str, Tensor]]], lanes: int) -> dict[str, Tensor]:
    """Tensors [lanes, ...], from those of some lanes at a time. Every lane must be in one piece."""
    whole = {name: one.new_empty(lanes, *one.shape[1:]) for name, one in pieces[0][1].items()}
    for index, tensors in pieces:
        for name, tensor in tensors.items():
            whole[name].index_copy_(0, upload(index, tensor.device), tensor)
    return whole
