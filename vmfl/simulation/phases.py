"""The lanes of some clients in one phase of local training, in a round or before they are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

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


def lanes_of(run: Run, task: int, clients: np.ndarray, key: int, rounds: np.ndarray) -> Lanes:
    """For the run's whole local work, each at the learning rate of its entry in `rounds`."""
    local, fault, index = run.rules[task].local, run.rules[task].faulty, run.population.training[task]
    sizes, ones = index.sizes[clients], np.ones(len(clients))
    hyper = {"momentum": local.momentum, "weight_decay": local.weight_decay, "prox_mu": local.prox_mu}
    hyper |= {"eps": ADAM_EPS, "clip": local.clip or np.inf}
    rates = {round: run.rate(task, round) for round in set(rounds.tolist())}
    flipped = np.zeros(len(clients), np.int64)
    if fault and fault.changes == "labels":
        flipped += run.faulty[task][clients] * (len(run.tasks[task].arrays.classes or ()) - 1)
    return Lanes(
        client=clients,
        group=np.zeros_like(clients),
        sizes=sizes,
        first=starts(sizes),
        samples=index.samples[ranges(index.first[clients], sizes)],
        steps=clock.full_steps(sizes, run.batch_sizes[task], run.epochs[task], run.steps[task]),
        key=keys.bits(keys.derive(key, run.tasks[task].name), clients),
        weight=ones,
        loss_power=0 * ones,
        hyper={name: ones * value for name, value in hyper.items()}
        | {"lr": np.array([*map(rates.get, rounds.tolist())])},
        flipped=flipped,
    )


def in_phase(lanes: Lanes, run: Run, task: int, number: int) -> Lanes:
    """With that phase's steps and pull. Each phase on one model has shuffles and dropout masks of its own."""
    phases = run.methods[task].phases
    phase = phases[number]
    if phase.epochs is not None:
        lanes = replace(lanes, steps=phase.epochs * -(-lanes.sizes // run.batch_sizes[task]))
    if phase.pull or phase.model != "shared":
        pull = phase.pull + lanes.hyper["prox_mu"] * (phase.model == "shared")
        lanes = replace(lanes, hyper=lanes.hyper | {"prox_mu": pull})
    if any(earlier.model == phase.model for earlier in phases[:number]):
        lanes = replace(lanes, key=keys.bits(keys.derive("phase", number), lanes.key))
    return lanes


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
