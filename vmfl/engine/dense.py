"""Dense layers whose gradient is never built: it stays the product of the layer's inputs and output gradients.

Such a gradient is added straight into the lane's weights. Or, while a lane has seen few samples, the lane keeps no
weights at all, only those two factors: its layer is then `shared + past_grads.T @ past_inputs`.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from vmfl.engine.intercept import Call, Rule, all_lanes
from vmfl.engine.kernels import product


class Factors(NamedTuple):
    """A matrix [lanes, out, in] as a sum of outer products."""

    grads: Tensor  # [lanes, rows, out]
    inputs: Tensor  # [lanes, rows, in]

    def square_norm(self) -> Tensor:
        return ((self.grads @ self.grads.mT) * (self.inputs @ self.inputs.mT)).sum((1, 2))

    def weighted_sum(self, weight: Tensor) -> Tensor:
        """The sum over lanes, as one large product."""
        return product((self.grads * weight[:, None, None]).flatten(0, 1).T, self.inputs.flatten(0, 1))


class Tap(NamedTuple):
    """What a forward pass leaves of one layer: its inputs, and where autograd will find its output gradients."""

    inputs: Tensor
    outputs: GradientEdge


def factored(
    stacked: bool,
    dtype: torch.dtype,
    names: Mapping[int, str],
    weights: Mapping[str, Tensor],
    past: Mapping[str, Factors],
    given: Mapping[str, Tensor],
    taps: dict[str, Tap],
) -> Rule:
    """Run the layers in `names` (by the id of one lane's weight) from `weights` and `past`, and fill in `taps`.

    A layer in `given` takes those inputs instead of its own, and keeps their precision.
    """

    def layer(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = given[name] if name in given else x.reshape(len(x), -1, x.shape[-1]).to(dtype)
        weight = weights[name].to(rows.dtype)
        bias = rows.new_zeros(1, 1, 1) if bias is None else bias[:, None].to(rows.dtype)
        if not bias.requires_grad:  # so that the outputs have a gradient even in a first layer
            bias = bias.detach().requires_grad_()
        if name in past:
            grads, inputs = (factor.to(dtype) for factor in past[name])
            shared = (rows.flatten(0, 1) @ weight.T).unflatten(0, rows.shape[:2])
            y = torch.baddbmm(bias, rows @ inputs.mT, grads).add_(shared)
        else:
            y = torch.baddbmm(bias, rows, weight.mT)
        taps[name] = Tap(rows.detach(), get_gradient_edge(y))
        return y.to(dtype).view(*x.shape[:-1], -1)

    def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if id(weight) not in names:
            return call(F.linear, input, weight, bias)
        return all_lanes(stacked, partial(layer, names[id(weight)]), input, bias)

    return {F.linear: linear}
