"""Keep each gradient in the same memory layout as its activation. A CPU's kernels are very slow on a mix of layouts.

The activations are channels-last, but flattening, averaging and slicing return their gradients channels-first. A
residual connection would then carry that layout back through the whole model.
"""

from typing import Any

import torch
from torch import Tensor

from vmfl.engine.fast.cpu.trace import aten
from vmfl.engine.work import Observer


class AlikeLayouts(Observer):
    """For the backward pass of images."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pair, schema = [arg for arg in args[:2] if isinstance(arg, Tensor) and arg.is_cpu], function._schema
        if function is aten.div.Scalar and pair and 0 in args[0].stride():  # a mean's gradient stays a broadcast
            distinct = args[0][tuple(slice(None if stride else 1) for stride in args[0].stride())]
            return function(distinct, args[1]).expand(args[0].shape)
        if len(pair) == 2 and pair[0].dim() == pair[1].dim() > 2 and not schema.is_mutable:
            elementwise = torch.Tag.pointwise in function.tags and pair[0].shape == pair[1].shape
            if elementwise or schema.name.endswith("_backward"):  # which takes a gradient, then an activation
                args = *_alike(args[0], args[1], either=elementwise), *args[2:]
        if function is aten.elu_backward.default:  # whose activation comes last
            args = _alike(args[0], args[-1], either=False)[0], *args[1:]
        if function is aten.native_batch_norm_backward.default and len(args[0]) == 1:
            # PyTorch's gradient for one channels-last sample can be wrong, and instance norm sees any batch as one.
            args = args[0].contiguous(), args[1].contiguous(), *args[2:]
        return function(*args, **(kwargs or {}))


def _alike(first: Tensor, second: Tensor, either: bool) -> tuple[Tensor, Tensor]:
    """With `first` in the layout of `second`, or with `either` the other way round if that keeps channels last."""
    axes = _innermost(first), _innermost(second)
    if None in axes or axes[0] == axes[1]:
        return first, second
    if not second.is_contiguous():
        return _laid_like(first, second), second
    return first, _laid_like(second, first) if either else second


def _innermost(tensor: Tensor) -> int | None:
    """The axis along which its numbers follow each other in memory; None for a broadcast."""
    strides = {axis: stride for axis, stride in enumerate(tensor.stride()) if tensor.shape[axis] > 1}
    return min(strides, key=strides.__getitem__) if strides and all(strides.values()) else None


def _laid_like(tensor: Tensor, other: Tensor) -> Tensor:
    order = sorted(range(other.dim()), key=other.stride().__getitem__, reverse=True)
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
