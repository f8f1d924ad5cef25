"""The linear layers of a large frozen base, each as one product over the samples of all lanes.

Such a product reads the layer's weights once however many rows it has, so the lanes' activations need not fit in the
cache. A chunk is made wide enough to be worth that reading.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cpu import onednn
from vmfl.engine.fast.cpu.large_base import has_large_base
from vmfl.engine.intercept import Call, Rule
from vmfl.engine.model import Model
from vmfl.engine.predictor import Predictor
from vmfl.engine.step import Forward

_ACTIVATIONS_PER_BASE = 2  # a chunk's forward pass may make this many times the bytes of the base
_ROWS_A_SHAPE = 32  # oneDNN compiles and keeps a kernel for each shape, so the rows are rounded up


class _FrozenLinear(torch.autograd.Function):
    """Only its input has lanes and a gradient."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return onednn.linear(x, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.weight = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Many rows have no gradient: padding, and in a classifier's last layer all positions but one."""
        rows = gradient.flatten(0, -2)
        is_live = (rows.amax(1) != 0) | (rows.amin(1) != 0)
        count = (int(is_live.sum()) // _ROWS_A_SHAPE + 1) * _ROWS_A_SHAPE
        if count >= len(rows):
            result = onednn.product(rows, ctx.weight)
        else:
            live = is_live.argsort(descending=True, stable=True)[:count]
            result = rows.new_zeros(len(rows), ctx.weight.shape[1])
            result.index_copy_(0, live, onednn.product(rows.index_select(0, live), ctx.weight))
        return result.unflatten(0, gradient.shape[:-1]), None, None

    @staticmethod
    def vmap(info: Any, axes: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, int]:
        return _FrozenLinear.apply(x.movedim(axes[0], 0), weight, bias), 0


def _rule(model: Model, stacked: bool) -> Rule:
    base = model.factory.base
    assert base

    def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        frozen = base.holds(weight) and (bias is None or base.holds(bias))
        if frozen and input.dtype == weight.dtype == torch.float32 and input.dim() > 1:
            return _FrozenLinear.apply(input, weight, bias)
        return call(F.linear, input, weight, bias)

    return {F.linear: linear}


class FrozenBase(Acceleration):
    name = "frozen_base"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        model, extent = trainer.step.forward.model, trainer.extent
        self.used = has_large_base(model)
        if not self.used:
            return trainer
        each_lane = extent.rows * trainer.properties.activation_bytes + trainer.weight_bytes
        width = max(1, min(_ACTIVATIONS_PER_BASE * model.base_bytes // each_lane, extent.most_lanes))
        step = replace(trainer.step, forward=_with_rule(trainer.step.forward))
        return replace(trainer, step=step, width=trainer.width or width)

    def evaluation(self, predictor: Predictor) -> Predictor:
        self.used = has_large_base(predictor.forward.model)
        return replace(predictor, forward=_with_rule(predictor.forward)) if self.used else predictor


def _with_rule(forward: Forward) -> Forward:
    return replace(forward, rules=(*forward.rules, partial(_rule, forward.model)))


ACCELERATION = FrozenBase
