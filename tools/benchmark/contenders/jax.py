"""FedAvg as a JAX user writes it by hand: a round is one compiled function, a loop of steps over all its clients.

It keeps no record but the weights. The host lays out the next round's batches while the device works on this one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import nn

from ..common import Simulation
from ..job import Job, Outcome


def forward(layers: nn.Module, params: Sequence[Array], x: Array, key: Array) -> Array:
    """What the `nn.Sequential` computes in training."""
    remaining = iter(params)
    for position, layer in enumerate(layers.children()):
        match layer:
            case nn.Linear():
                x = x @ next(remaining).T + next(remaining)
            case nn.Conv2d():
                x = lax.conv_general_dilated(x, next(remaining), layer.stride, [(side, side) for side in layer.padding])
                x += next(remaining)[:, None, None]
            case nn.MaxPool2d():
                window = (1, 1, layer.kernel_size, layer.kernel_size)
                x = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
            case nn.Dropout():
                x = x * jax.random.bernoulli(jax.random.fold_in(key, position), 1 - layer.p, x.shape) / (1 - layer.p)
            case nn.ReLU():
                x = jax.nn.relu(x)
            case nn.Flatten():
                x = x.reshape(len(x), -1)
            case _:
                raise NotImplementedError(f"{layer} is not written in JAX")
    return x


def play_round(
    layers: nn.Module, lr: float, params: list[Array], x: Array, y: Array, key: Array,
    rows: Array, share: Array, steps: Array, weight: Array,
) -> list[Array]:  # fmt: skip
    """See `lay_out` for the last four. A client that has finished has batches of no weight, and so stays as it is."""

    def loss(params: list[Array], rows: Array, share: Array, key: Array) -> Array:
        chances = jax.nn.log_softmax(forward(layers, params, x[rows], key))
        return -jnp.sum(jnp.take_along_axis(chances, y[rows, None], 1)[:, 0] * share)

    def step(number: Array, clients: list[Array]) -> list[Array]:
        keys = jax.random.split(jax.random.fold_in(key, number), len(weight))
        gradients = jax.vmap(jax.grad(loss))(clients, rows[number], share[number], keys)
        return [own - lr * gradient for own, gradient in zip(clients, gradients, strict=True)]

    clients = [jnp.broadcast_to(param, (len(weight), *param.shape)) for param in params]
    return [jnp.tensordot(weight, own, 1) for own in lax.fori_loop(0, steps, step, clients)]


def lay_out(simulation: Simulation, cohort: list[int], sizes: np.ndarray, rng: np.random.Generator) -> tuple:
    """The samples and their shares of the loss [steps, clients, batch], the steps needed, and the clients' weights.

    The arrays have room for the largest client of all, so that one compiled function serves every round.
    """
    epochs, size = simulation.workload.epochs, simulation.workload.batch_size
    batches, first = -(-sizes // size), np.cumsum(sizes) - sizes
    rows = np.full((len(cohort), epochs * batches.max() * size), -1, np.int32)
    for own, client in zip(rows, cohort, strict=True):
        by_epoch = own[: epochs * batches[client] * size].reshape(epochs, -1)
        by_epoch[:, : sizes[client]] = first[client] + rng.random((epochs, sizes[client])).argsort(1)
    rows = rows.reshape(len(cohort), -1, size).swapaxes(0, 1)
    real = (rows >= 0).astype(np.float32)
    share = real / np.maximum(real.sum(2, keepdims=True), 1)
    return rows, share, epochs * batches[cohort].max(), (sizes[cohort] / sizes[cohort].sum()).astype(np.float32)


def run(job: Job) -> Outcome:
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as for the others
    simulation = Simulation(replace(job, device="cpu"))  # PyTorch only loads the data, and scores the final weights
    x, y = (jnp.asarray(part.numpy()) for part in simulation.split("train"))
    params = [jnp.array(param.detach().numpy()) for param in simulation.parameters]
    compiled = jax.jit(partial(play_round, simulation.model, job.workload.lr))

    sizes, rng = np.array(simulation.sizes), np.random.default_rng(0)
    layouts = (lay_out(simulation, cohort, sizes, rng) for cohort in simulation.cohorts)
    layout = next(layouts)
    for key in list(jax.random.split(jax.random.key(0), len(simulation.cohorts))):
        params = compiled(params, x, y, key, *layout)
        layout = next(layouts, ())
        jax.block_until_ready(params)
        simulation.end_round()

    for param, trained in zip(simulation.parameters, params, strict=True):
        param.detach().copy_(torch.from_numpy(np.array(trained)))
    return simulation.outcome((jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0))
