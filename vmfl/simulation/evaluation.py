"""Measurements of the global models: their scores on some samples, and the probes that policies ask for."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.evaluator import Scored
from vmfl.policies.protocol import Probe
from vmfl.simulation.batchnorm import published_weights
from vmfl.simulation.engines import Engines
from vmfl.simulation.run import Run, State

ERROR_PROBE_SAMPLES = 2000


def probe(run: Run, probes: Collection[Probe], engines: Engines) -> State:
    """The run's state, with fresh measurements of its global models. Probes see training data only."""
    state, indexes = run.state, list(enumerate(run.population.training))
    if "client_losses" in probes:
        columns = [client_means(losses_on(run, task, index.samples, engines), index) for task, index in indexes]
        state = state.but(losses=torch.stack(columns, 1))
    if "errors" in probes:
        errors = []
        for task, index in indexes:
            samples = index.samples[:: -(-len(index.samples) // ERROR_PROBE_SAMPLES)]
            (scores,) = sample_scores([(run, state)], task, "train", samples, engines)
            errors.append(1 - scores["accuracy"].double().mean())
        state = state.but(errors=torch.stack(errors))
    return state


def losses_on(run: Run, task: int, samples: np.ndarray, engines: Engines) -> Tensor:
    """The global model's loss on each of these training samples."""
    return sample_scores([(run, run.state)], task, "train", samples, engines)[0]["loss"]


def sample_scores(
    runs: Sequence[tuple[Run, State]], number: int, split: str, samples: np.ndarray, engines: Engines
) -> list[dict[str, Tensor]]:
    task = runs[0][0].tasks[number]
    models = [Scored(published_weights(run, state, number), run.modules[number], state.round) for run, state in runs]
    return engines.evaluators[number].scores(
        models, task.feeds[split], samples, task.metrics, engines.workers, task.custom
    )


def client_means(values: Tensor, index: ClientIndex) -> Tensor:
    """[clients]; NaN for a client without samples."""
    lengths = upload(index.sizes, values.device)
    return torch.segment_reduce(values.double(), "sum", lengths=lengths, unsafe=True) / lengths
