"""The hook through which rules replace the torch functions that a model's forward pass calls."""

import types
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Call = Callable[..., Any]
# A rule maps a torch function to its replacement, which gets `call` and then that function's arguments.
# `call(function, ...)` runs any torch function through the rules that come after it.
Rule = Mapping[Any, Call]

# Attention hands itself whole to any active mode. This twin skips that hand-over, so rules reach the layers inside.
_attention = F.multi_head_attention_forward
_open_attention = types.FunctionType(
    _attention.__code__,
    {**_attention.__globals__, "has_torch_function": lambda _: False},
    argdefs=_attention.__defaults__,
)


class Intercept(TorchFunctionMode):
    def __init__(self, *rules: Rule) -> None:
        super().__init__()
        self.rules = rules

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _attention:
            with self:
                return _open_attention(*args, **(kwargs or {}))
        return self._call(0, func, *args, **(kwargs or {}))

    def _call(self, first: int, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        for position in range(first, len(self.rules)):
            if func in self.rules[position]:
                return self.rules[position][func](partial(self._call, position + 1), *args, **kwargs)
        return func(*args, **kwargs)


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
