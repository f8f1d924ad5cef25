"""A convolution and the max-pooling after it, a few samples at a time, so that what lies between stays in the cache.

`tiled` rewrites a trace. A replay calls the functions that it puts in, so they keep to what TorchScript can compile.
"""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from vmfl.engine.kernels import Geometry
from vmfl.engine.trace import Op, Trace, aten

Ints = list[int]
Window = tuple[Ints, Ints, Ints, Ints, bool]  # the pooling's size, stride, padding, dilation and ceil mode


def tiled(trace: Trace) -> None:
    """Backward first: until it is rewritten, it reads the convolution's outputs too."""
    _fuse(trace, aten.max_pool2d_with_indices_backward.default, aten.convolution_backward.default, _backward_op)
    _fuse(trace, aten.convolution.default, aten.max_pool2d_with_indices.default, _forward_op)


def _fuse(trace: Trace, first: object, second: object, join: Callable[[Trace, Op, Op], Op | None]) -> None:
    """Join each such pair of neighbours, where only the second reads what the first makes."""
    readers = Counter(value for op in trace.ops for value in op.inputs)
    for i in reversed(range(len(trace.ops) - 1)):
        one, other = trace.ops[i : i + 2]
        if (one.function, other.function) == (first, second) and (between := one.outputs[0]) == other.args[0]:
            tensor = trace.tensors[other.args[0].number]
            fits = between and readers[between] == 1 and tensor.is_cpu and tensor.dim() == 4
            if fits and (joined := join(trace, one, other)):
                trace.ops[i : i + 2] = [joined]


def _forward_op(trace: Trace, conv: Op, pool: Op) -> Op:
    sizes = [list(trace.tensors[value.number].shape) for value in (*conv.outputs, pool.outputs[0]) if value]
    window = (*pool.args[1:], *([], [0], [1], False)[len(pool.args) - 2 :])
    return pool._replace(function=conv_pool, args=(*conv.args[:3], conv.args[3:], window, *sizes))


def _backward_op(trace: Trace, pool: Op, conv: Op) -> Op | None:
    if not conv.args[10][1]:  # its weights are frozen
        return None
    grad, between, *window, indices = pool.args
    size = list(trace.tensors[between.number].shape)
    args = grad, indices, *conv.args[1:3], conv.args[4:10], tuple(window), size, conv.args[10][0]
    return conv._replace(function=conv_pool_backward, args=args)


def _tile(size: Ints, weight: Tensor) -> int:
    """Samples at a time. Each call copies the weights into its own layout, so large weights need large tiles."""
    room = max(2**20 // weight.element_size(), 8 * weight.numel())
    tiles = max(1, round(size[0] * size[1] * size[2] * size[3] / room))
    return int(-(-size[0] // tiles))


def _new(like: Tensor, size: Ints, dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def conv_pool(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, window: Window, between: Ints, size: Ints
) -> tuple[Tensor, Tensor]:
    pooled, indices = _new(x, size, x.dtype), _new(x, size, torch.int64)
    tile = _tile(between, weight)
    for part, out, where in zip(x.split(tile), pooled.split(tile), indices.split(tile)):  # noqa: B905
        y = torch.convolution(part, weight, bias, *geometry)
        aten.max_pool2d_with_indices(y, *window, out=out, indices=where)
    return pooled, indices


def conv_pool_backward(
    grad: Tensor,
    indices: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    window: Window,
    between: Ints,
    inputs_too: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The bias's gradient comes from the pooled gradient, which has the same sums in far fewer numbers."""
    tile = _tile(between, weight)
    to_x: list[Tensor] = []
    to_weight = torch.zeros_like(weight, dtype=torch.float32)
    for part, pooled, where in zip(x.split(tile), grad.split(tile), indices.split(tile)):  # noqa: B905
        y = _new(x, [len(part), between[1], between[2], between[3]], x.dtype)  # only its shape is read
        y = aten.max_pool2d_with_indices_backward(pooled, y, *window, where)
        found = aten.convolution_backward(y, part, weight, None, *geometry, [inputs_too, True, False])
        to_x.append(found[0] if inputs_too else part)
        to_weight.add_(found[1])
    return torch.cat(to_x) if inputs_too and len(to_x) > 1 else to_x[0], to_weight.to(x.dtype), grad.sum([0, 2, 3])
