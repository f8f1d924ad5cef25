"""Let lanes use a linear layer without a copy of their own. This is for clients that see few samples, under plain SGD.

Each step of SGD adds `-lr x output_gradients.T @ inputs` to a linear layer's weights. So after some steps, a lane's
layer is the global one plus `past_gradients.T @ past_inputs`, where the past gradients include the factor -lr. These
two *factors* have a row for each sample seen so far. With few samples, they are smaller than the layer.

The lane then keeps only the factors. To get the layer's outputs, all lanes multiply their inputs by the global weights
in one large product, and each adds a small correction from its own factors.

FedProx pulls the layer back towards the global one. Each step then scales the past gradients by 1 - lr x mu.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.engine.acceleration import Acceleration, Claim
from vmfl.engine.batches import BatchLayout, Call
from vmfl.engine.chunk import Chunk, ChunkTrainer
from vmfl.engine.fast.cpu.fused_linear import Factors, FusedStep, Linear
from vmfl.engine.hooks import Own
from vmfl.engine.lanes import Lanes, Sorting
from vmfl.engine.model import Tensors
from vmfl.engine.optimizers import LaneState, by_lane
from vmfl.engine.step import Batch
from vmfl.engine.updates import Change, Mixing

_FEWEST_LANES_A_GROUP = 4  # only the lanes of one group share weights, so smaller groups would leave chunks half empty


@dataclass(frozen=True)
class SharedLinear(Linear):
    """A layer whose weights the lanes share.

    Its entry in `Batch.extra` has five tensors: the shared weights, the two factors of the earlier steps, and the two
    places to which this step writes its own.
    """

    rows: int  # of its input for each sample
    proximal: bool

    def outputs(self, inputs: Tensor, bias: Tensor, state: LaneState, batch: Batch) -> Tensor:
        weight, past_grads, past_inputs = (tensor.to(inputs.dtype) for tensor in batch.extra[self.name][:3])
        shared = (inputs.flatten(0, 1) @ weight.T).unflatten(0, inputs.shape[:2])
        return torch.baddbmm(bias, inputs @ past_inputs.mT, past_grads).add_(shared)

    def gradient(self, factors: Factors, state: LaneState, batch: Batch) -> None:
        _, past_grads, _, new_grads, new_inputs = batch.extra[self.name]
        if self.proximal:
            past_grads.mul_(by_lane(1 - state.hyper["lr"] * state.hyper["prox_mu"], past_grads))
        new_grads.copy_(factors.grads * by_lane(-state.hyper["lr"], new_grads))
        new_inputs.copy_(factors.inputs)

    def example(self, weights: dict[str, Tensor], batch: Batch, length: int) -> Batch:
        weight, lanes = weights.pop(self.name)[0], len(batch.keys)
        history = self.history(weight, lanes, 17 * length)
        extra = self.extra(weight, history, slice(None), length, len(batch.y) // lanes)
        return batch._replace(extra={**batch.extra, self.name: extra})

    def history(self, weight: Tensor, lanes: int, samples: int) -> Factors:
        """Room for the factors of so many samples."""
        return Factors(*(weight.new_zeros(lanes, samples * self.rows, size) for size in weight.shape))

    def extra(self, weight: Tensor, history: Factors, lanes: slice, past: int, samples: int) -> list[Tensor]:
        seen, new = past * self.rows, samples * self.rows
        return [weight, *(one[lanes, :seen] for one in history), *(one[lanes, seen : seen + new] for one in history)]


class FactoredChange(NamedTuple):
    """The layer's update, kept as its two factors until someone needs it as weights."""

    factors: Factors
    matmul: Callable[[Tensor, Tensor], Tensor]

    def stored(self) -> Sequence[Tensor]:
        return self.factors

    def square_norm(self) -> Tensor:
        grads, inputs = self.factors
        return ((grads @ grads.mT) * (inputs @ inputs.mT)).sum((1, 2))

    def weighted_sum(self, mixing: Mixing) -> Tensor:
        """The lanes are of one group, so their sum is one large product."""
        grads, inputs = self.factors
        return self.matmul((grads * by_lane(mixing.weight, grads)).flatten(0, 1).T, inputs.flatten(0, 1))[None]

    def dense(self) -> Tensor:
        return self.factors.grads.mT @ self.factors.inputs


class SharingChunk(Chunk):
    def __init__(self, trainer: ChunkTrainer, starts: Tensors, lanes: Lanes, layout: BatchLayout, own: Own) -> None:
        assert isinstance(trainer.step, FusedStep)
        self._matmul = trainer.step.matmul
        self._layers = {name: one for name, one in trainer.step.layers.items() if isinstance(one, SharedLinear)}
        super().__init__(
            trainer, {name: one for name, one in starts.items() if name not in self._layers}, lanes, layout, own
        )
        self._weights = {name: starts[name][lanes.group[0]] for name in self._layers}
        self._room = int(layout.calls[:, -1].max(initial=0))  # for each step
        samples = int(lanes.steps[0]) * self._room
        self._history = {
            name: one.history(self._weights[name], len(lanes), samples) for name, one in self._layers.items()
        }

    def complete(self, call: Call, batch: Batch) -> Batch:
        window = slice(call.low, call.high), call.step * self._room, call.rows
        extra = {
            name: one.extra(self._weights[name], self._history[name], *window) for name, one in self._layers.items()
        }
        return batch._replace(extra=extra)

    def changes(self) -> Mapping[str, Change]:
        return {**super().changes(), **{name: FactoredChange(one, self._matmul) for name, one in self._history.items()}}


class SharedWeights(Acceleration):
    name = "shared_weights"

    def __init__(self) -> None:
        self._trainers: dict[tuple[str, ...], ChunkTrainer] = {}  # by the layers that they share

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        """Lighter lanes make room for more in a chunk."""
        samples, shapes = trainer.extent.largest_client, trainer.step.forward.model.params
        layers = shareable(trainer, samples)
        saved = sum(shapes[name].numel() - samples * rows * sum(shapes[name]) for name, rows in layers.items())
        return replace(trainer, weight_bytes=trainer.weight_bytes - 4 * saved)

    def claim(self, trainer: ChunkTrainer, lanes: Lanes, sorting: Sorting) -> Claim | None:
        if (lanes.group != lanes.group[0]).any() and not usually_shared(trainer, lanes):
            return None
        return Claim(np.ones(len(lanes), bool), sorting._replace(kind=lanes.group))

    def trainer_for(self, trainer: ChunkTrainer, chunk: Lanes) -> ChunkTrainer:
        layers = shareable(trainer, int(chunk.steps[0] * min(chunk.sizes.max(), trainer.extent.batch_size)))
        if not (layers and isinstance(trainer.step, FusedStep)):
            return trainer
        if (names := tuple(layers)) not in self._trainers:
            step = trainer.step.with_layers(
                *(SharedLinear(name, rows, trainer.step.optimizer.proximal) for name, rows in layers.items())
            )
            self._trainers[names] = replace(trainer, step=step, begin=SharingChunk)
        self.used = True
        return self._trainers[names]


def shareable(trainer: ChunkTrainer, samples: int) -> dict[str, int]:
    """The layers whose factors are still smaller than the layer after this many samples.

    Each name maps to the number of input rows that one sample gives that layer.
    """
    step, shapes = trainer.step, trainer.step.forward.model.params
    layers = step.found.rows if isinstance(step, FusedStep) else {}
    small = {name: rows for name, rows in layers.items() if samples * rows * sum(shapes[name]) < shapes[name].numel()}
    return {
        name: rows for name, rows in small.items() if step.optimizer.is_plain(name) and step.hooks.leaves_alone(name)
    }


def usually_shared(trainer: ChunkTrainer, lanes: Lanes) -> Mapping[str, int]:
    """The layers that the median lane of a round would share."""
    groups = len(np.unique(lanes.group))
    if groups > 1 and len(lanes) < _FEWEST_LANES_A_GROUP * groups:
        return {}
    return shareable(trainer, int(np.median(lanes.seen(trainer.extent.batch_size))))


ACCELERATION = SharedWeights
