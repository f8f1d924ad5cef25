"""The lanes of some clients in one phase of local training, in a round or before they are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.lanes import Lanes
from vmfl.simulation import clock
from vmfl.simulation.run import Run, State
from vmfl.simulation.terms import Terms
from vmfl.utils import keys
from vmfl.utils.nested import stacked
from vmfl.utils.ragged import owners, ranges, slices, starts

ADAM_EPS = 1e-8


class Trainees(NamedTuple):
    """The clients of some runs that train a task."""

    runs: Sequence[Run]
    keys: Sequence[int]  # for each run
    counts: np.ndarray  # of each run's clients
    clients: np.ndarray  # run after run
    rounds: np.ndarray  # for each client: the round whose learning rate it has
    terms: Terms  # for each client


def lanes_of(trainees: Trainees, task: int) -> Lanes:
    """A lane for each client, with its run's whole local work. The lanes go run after run, a group for each."""
    runs, run_keys, counts, clients, _, terms = trainees
    name, run_of = runs[0].tasks[task].name, owners(counts)
    sizes, samples = _samples(trainees, task)
    hyper = {name: getattr(terms, name) for name in ("momentum", "weight_decay", "prox_mu", "clip")}
    return Lanes(
        client=clients,
        group=run_of,
        sizes=sizes,
        first=starts(sizes),
        samples=samples,
        steps=clock.full_steps(sizes, terms.batch_size, terms.epochs, terms.steps),
        key=keys.bits(np.array([keys.derive(key, name) for key in run_keys])[run_of], clients),
        weight=np.ones(len(clients)),
        loss_power=np.zeros(len(clients)),
        hyper=hyper | {"eps": np.full(len(clients), ADAM_EPS), "lr": _rates(trainees, task)},
        flipped=_flipped(trainees, task),
        number=np.arange(len(clients)),
    )


def _samples(trainees: Trainees, task: int) -> tuple[np.ndarray, np.ndarray]:
    """How many each client has, and their rows of the data set, end to end."""
    indexes = [run.population.training[task] for run in trainees.runs]
    clients = [trainees.clients[own] for own in slices(trainees.counts)]
    sizes = np.concatenate([index.sizes[own] for index, own in zip(indexes, clients, strict=True)])
    first = np.concatenate([index.first[own] for index, own in zip(indexes, clients, strict=True)])
    places, by_run = ranges(first, sizes), slices(np.add.reduceat(sizes, starts(trainees.counts)))
    return sizes, np.concatenate([index.samples[places[own]] for index, own in zip(indexes, by_run, strict=True)])


def _rates(trainees: Trainees, task: int) -> np.ndarray:
    """Worked out once for each run and round."""
    count = len(trainees.runs)
    pairs, pair_of = np.unique(trainees.rounds * count + owners(trainees.counts), return_inverse=True)
    return np.array([trainees.runs[pair % count].rate(task, pair // count) for pair in pairs.tolist()])[pair_of]


def _flipped(trainees: Trainees, task: int) -> np.ndarray:
    """See `Lanes.flipped`."""
    flipped = np.zeros(len(trainees.clients), np.int64)
    for run, own in zip(trainees.runs, slices(trainees.counts), strict=True):
        if (fault := run.rules[task].faulty) and fault.changes == "labels":
            flipped[own] = run.faulty[task][trainees.clients[own]] * (len(run.tasks[task].arrays.classes or ()) - 1)
    return flipped


def in_phase(lanes: Lanes, runs: Sequence[Run], counts: np.ndarray, task: int, number: int) -> Lanes:
    """The same lanes, with the steps and the pull of one phase. `counts` says how many lanes each run has.

    Each phase on one model shuffles the samples in its own way.
    """
    phases = runs[0].methods[task].phases
    own, shared = [run.methods[task].phases[number] for run in runs], phases[number].model == "shared"
    epochs = np.repeat([phase.epochs or 0 for phase in own], counts)
    steps = np.where(epochs > 0, epochs * -(-lanes.sizes // runs[0].terms.batch_size[task]), lanes.steps)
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
