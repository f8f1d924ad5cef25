"""Update a linear layer without ever storing its gradient.

The gradient of a linear layer's weights is `output_gradients.T @ inputs`. Autograd would write that product to a new
tensor, and the optimiser would read it again. Here autograd only gives the output gradients, and one call adds the
product straight into the lanes' weights. That saves writing and reading a tensor as large as they are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cpu.all_lanes import all_lanes
from vmfl.engine.fast.cpu.linear_layers import LinearLayers, find_linear_layers
from vmfl.engine.intercept import Call
from vmfl.engine.model import Tensors
from vmfl.engine.optimizers import Gradient, LaneState
from vmfl.engine.step import Batch, Step


class Factors(NamedTuple):
    """A matrix [lanes, out, in] that has not been multiplied out: it is `grads.mT @ inputs`."""

    grads: Tensor  # [lanes, rows, out]
    inputs: Tensor  # [lanes, rows, in]

    def add_to(self, target: Tensor, scale: Tensor) -> None:
        pair = (self.grads * scale).mT, self.inputs.float()
        if target.shape[2] < 16:  # MKL would add the rows to so narrow a target one by one, and round each away
            target.add_(torch.bmm(*pair))
        else:
            target.baddbmm_(*pair)


@dataclass(frozen=True)
class Linear:
    """A layer of which each lane has its own weights. Other accelerations keep the weights in other ways."""

    name: str  # of its weight

    def samples(self, batch: Batch) -> Tensor:
        """What the module is given."""
        return batch.x

    def inputs(self, x: Tensor, dtype: torch.dtype, batch: Batch) -> Tensor:
        """[lanes, rows, in], from the `x` [lanes, ..., in] that the module gives the layer."""
        return x.reshape(len(x), -1, x.shape[-1]).to(dtype)

    def outputs(self, inputs: Tensor, bias: Tensor, state: LaneState, batch: Batch) -> Tensor:
        """[lanes, rows, out]"""
        return torch.baddbmm(bias, inputs, state.weights[self.name].to(inputs.dtype).mT)

    def gradient(self, factors: Factors, state: LaneState, batch: Batch) -> Gradient | None:
        """What the optimiser is to apply."""
        return factors

    def example(self, weights: dict[str, Tensor], batch: Batch, length: int) -> Batch:
        """Turn an ordinary step's weights (in place) and batch into ones for this layer, for recording a step.

        `length` is that of whatever a lane keeps in place of the weights.
        """
        return batch


@dataclass(frozen=True, eq=False)
class FusedStep(Step):
    """The stacked step, with the `layers` run by this file and not by `F.linear`."""

    found: LinearLayers = field(kw_only=True)
    layers: Mapping[str, Linear] = field(kw_only=True)
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul  # for the layers' large products outside a step

    def gradients(self, state: LaneState, batch: Batch) -> tuple[Tensor, Mapping[str, Gradient | None]]:
        model, stacked = self.forward.model, self.forward.stacked
        dtype = torch.bfloat16 if self.forward.bf16 else torch.float32
        params = {
            name: state.weights[name].detach().requires_grad_() for name in self.trained if name not in self.layers
        }
        # The module gets NaN in place of the layers' weights, so that any other use of them would show.
        stand_ins = {name: batch.share.new_full((), torch.nan).expand(model.params[name]) for name in self.layers}
        layer_of = {id(stand_in): self.layers[name] for name, stand_in in stand_ins.items()}
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, GradientEdge] = {}

        def run(layer: Linear, x: Tensor, bias: Tensor | None) -> Tensor:
            rows = layer.inputs(x, dtype, batch)
            bias = rows.new_zeros(1, 1, 1) if bias is None else bias[:, None].to(rows.dtype)
            if not bias.requires_grad:  # so that the outputs have a gradient even in a first layer
                bias = bias.detach().requires_grad_()
            y = layer.outputs(rows, bias, state, batch)
            inputs[layer.name], outputs[layer.name] = rows.detach(), get_gradient_edge(y)
            return y.to(dtype).view(*x.shape[:-1], -1)

        def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            if id(weight) not in layer_of:
                return call(F.linear, input, weight, bias)
            return all_lanes(stacked, partial(run, layer_of[id(weight)]), input, bias)

        def forward(tensors: Tensors, x: Tensor, key: Tensor) -> Tensor:
            return self.forward({**tensors, **stand_ins}, x, key, {F.linear: linear})

        given = batch
        for layer in self.layers.values():
            given = given._replace(x=layer.samples(given))
        fixed = {name: state.weights[name] for name in (*model.buffers, *sorted(self.optimizer.frozen))}
        losses = self.losses(params | fixed, given, forward, state.notes)
        found: Sequence = self.backward(losses, batch, [*outputs.values(), *params.values()])
        # The layers come first: their inputs may be a view of a parameter, which the optimiser updates in place.
        gradients = dict(zip([*outputs, *params], found, strict=True))
        for name in outputs:
            if gradients[name] is not None:
                gradients[name] = self.layers[name].gradient(Factors(gradients[name], inputs[name]), state, batch)
        return losses, gradients

    def with_layers(self, *layers: Linear) -> "FusedStep":
        return replace(self, layers={**self.layers, **{layer.name: layer for layer in layers}})


class FusedLinear(Acceleration):
    name = "fused_linear"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        if trainer.step.hooks.needs_gradients or trainer.step.optimizer.clipped:
            return trainer
        rows, first = find_linear_layers(trainer.step.forward.model, trainer.feed)
        rows = {name: count for name, count in rows.items() if name in trainer.step.trained}
        found = LinearLayers(rows, first if first in rows else None)
        self.used = bool(found.rows)
        step = FusedStep(**vars(trainer.step), found=found, layers={name: Linear(name) for name in found.rows})
        return replace(trainer, step=step) if self.used else trainer


ACCELERATION = FusedLinear
