"""A linear layer of all lanes in one kernel, bias included, and the gradients of its weight and bias in another.

A lane's batch has few rows, and cuBLAS's batched kernels for fp32 are made for many.
"""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from vmfl.engine.fast.cpu.all_lanes import all_lanes
from vmfl.engine.fast.cuda.products import Product
from vmfl.engine.fast.cuda.triton_rule import MOST_ENTRIES, TritonRule, is_shared, kernels_take
from vmfl.engine.fast.cuda.windows import Window
from vmfl.engine.intercept import Call, Rule


def _linear(stacked: bool, call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    ordinary = input.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    fits = ordinary and input.shape[:-1].numel() * len(weight) <= MOST_ENTRIES
    if fits and kernels_take(input, weight, bias) and not is_shared(weight, stacked):
        return all_lanes(stacked, _multiply, input, weight, bias)
    return call(F.linear, input, weight, bias)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As a convolution of images of one pixel."""
    lanes, out, features = weight.shape
    images, kernels = x.reshape(lanes, -1, 1, 1, features), weight.view(lanes, out, 1, 1, features)
    return Product.apply(images, kernels, bias, Window(channels=features)).view(*x.shape[:-1], out)


class TritonLinear(TritonRule):
    name = "triton_linear"
    functions = (F.linear,)

    def rule(self, stacked: bool) -> Rule:
        return {F.linear: partial(_linear, stacked)}


ACCELERATION = TritonLinear
