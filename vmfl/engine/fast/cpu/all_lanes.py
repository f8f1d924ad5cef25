"""A way out of `vmap` for one layer.

Inside `vmap`, code sees the tensors of one lane. `all_lanes` hands a function the real tensors behind them, which have
an axis for the lanes. An acceleration can then run that layer in its own way.
"""

from typing import Any

import torch
from torch import Tensor

from vmfl.engine.intercept import Call


def as_new(view: Tensor) -> Tensor:
    """A view that autograd takes for a tensor of its own. Changing a view in place costs copies on the way back."""
    return torch.ops.aten._unsafe_view(view, view.shape)


class _AllLanes(torch.autograd.Function):
    @staticmethod
    def forward(function: Call, *tensors: Tensor | None) -> Tensor:
        return as_new(function(*(None if tensor is None else tensor[None] for tensor in tensors)).squeeze(0))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save: autograd records the operations inside `vmap` below."""

    @staticmethod
    def vmap(info: Any, axes: Any, function: Call, *tensors: Tensor | None) -> tuple[Tensor, int]:
        def lanes_first(tensor: Tensor, axis: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

        given = (t if t is None else lanes_first(t, axis) for t, axis in zip(tensors, axes[1:], strict=True))
        return as_new(function(*given)), 0


def all_lanes(stacked: bool, function: Call, *tensors: Tensor | None) -> Tensor:
    """From inside one lane's forward pass, call `function` once on the tensors of all lanes, with the lanes first."""
    return (_AllLanes.apply if stacked else _AllLanes.forward)(function, *tensors)
