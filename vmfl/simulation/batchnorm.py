"""BatchNorm statistics that suit the weights, for the model that is evaluated and saved.

A server rule moves only the parameters, so the clients' averaged statistics can lag far behind them.
"""

import numpy as np
import torch
from torch import Tensor

from vmfl.aggregation.server import FedAvg
from vmfl.data.feed import channels_first, upload
from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.model import Weights, layers_with_statistics, load_tensors
from vmfl.simulation.run import Run, State

SAMPLES = 2000
_BATCH_SIZE = 100


def statistics_used(run: Run, task: int) -> str | None:
    """`fresh` or `averaged`, or None for a model that keeps no statistics."""
    if not (run.training and layers_with_statistics(run.tasks[task].model.factory.original)):
        return None
    if run.methods[task].personalised or run.privacy:  # fresh statistics would come from all clients' samples
        return "averaged"
    setting, server = run.config.eval.batchnorm, run.rules[task].server
    plain_fedavg = type(server) is FedAvg and server.lr == 1
    return setting if setting != "auto" else "averaged" if plain_fedavg else "fresh"


def published_weights(run: Run, state: State, task: int) -> Weights:
    """The task's global model in `state`. Training goes on from the averaged statistics, whatever this returns."""
    weights = state.weights(task)
    if not (len(weights.buffers) and state.updated[task] and statistics_used(run, task) == "fresh"):
        return weights
    if run.fresh_buffers.get(task, (None,))[0] is not weights.params:  # several evaluations may use the same weights
        run.fresh_buffers[task] = weights.params, _fresh_buffers(run, weights, task)
    return weights._replace(buffers=run.fresh_buffers[task][1])


@torch.no_grad()
def _fresh_buffers(run: Run, weights: Weights, task: int) -> Tensor:
    model, feed = run.tasks[task].model, run.tasks[task].feeds["train"]
    module = run.modules[task]().to(run.device).train()
    load_tensors(module, model.tensors(weights))
    # A layer that the model itself keeps in evaluation mode is frozen on purpose.
    layers = [
        one for one in layers_with_statistics(module).values() if one.training and getattr(one, "momentum", 0) != 0
    ]
    module.eval()
    for layer in layers:
        layer.training = True

    held = run.population.training[task].samples
    picked = np.random.default_rng(0).choice(len(held), min(SAMPLES, len(held)), replace=False)
    batches = np.array_split(held[picked].astype(np.int64), -(-len(picked) // _BATCH_SIZE))
    with private_generators(run.device):
        seed_generators(0, run.device)
        for count, rows in enumerate(batches if len(picked) > 1 else (), 1):
            for layer in layers:
                layer.momentum = 1 / count  # type: ignore[assignment]  # which makes the plain mean over the batches
            module(channels_first(feed.shaped(feed.decode(upload(rows, feed.store)))))

    buffers = weights.buffers.clone()
    fresh, kept = model.views(model.weights_of(module)), model.views(weights._replace(buffers=buffers))
    for name in model.buffers:
        if name.endswith(("running_mean", "running_var")):
            kept[name].copy_(fresh[name])
    return buffers
