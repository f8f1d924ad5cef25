"""Run a convolution and the max-pooling after it on a few samples at a time. Those few are a *tile*.

The convolution's outputs for a whole batch may not fit in the CPU's cache. Those of a tile do, so the pooling finds
them there.

`tiled` changes a trace so that it calls the functions of this file. They become part of a replay, so they may use only
what TorchScript can compile.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vmfl.engine.fast.cpu.replay import Rewriting
from vmfl.engine.fast.cpu.trace import Op, Trace, aten, changed_by

Ints = list[int]
Geometry = tuple[Ints, Ints, Ints, bool, Ints, int]  # stride, padding, dilation, transposed, output padding, groups
Window = tuple[Ints, Ints, Ints, Ints, bool]  # the pooling's size, stride, padding, dilation and ceil mode
Pooling = tuple[Tensor, Window]  # with the indices of the maxima


def tiled(trace: Trace) -> None:
    """Backward first: until it is rewritten, it reads the convolution's outputs too."""
    trace.ops = [_backward_op(trace, op) for op in trace.ops]
    _fuse(trace, aten.max_pool2d_with_indices_backward.default, conv_backward, _unpooling_op)
    _fuse(trace, aten.convolution.default, aten.max_pool2d_with_indices.default, _forward_op)


def _fuse(trace: Trace, first: object, second: object, join: Callable[[Trace, Op, Op], Op]) -> None:
    """Join each such pair of neighbours, where only the second reads what the first makes."""
    readers = Counter(value for op in trace.ops for value in op.inputs)
    for i in reversed(range(len(trace.ops) - 1)):
        one, other = trace.ops[i : i + 2]
        if (one.function, other.function) == (first, second) and (between := one.outputs[0]) == other.args[0]:
            tensor = trace.tensors[other.args[0].number]
            if between and readers[between] == 1 and tensor.dim() == 4:
                trace.ops[i : i + 2] = [join(trace, one, other)]


def _forward_op(trace: Trace, conv: Op, pool: Op) -> Op:
    sizes = [list(trace.tensors[value.number].shape) for value in (*conv.outputs, pool.outputs[0]) if value]
    window = (*pool.args[1:], *([], [0], [1], False)[len(pool.args) - 2 :])
    return pool._replace(function=conv_pool, args=(*conv.args[:3], conv.args[3:], window, *sizes))


def _backward_op(trace: Trace, op: Op) -> Op:
    if op.function is not aten.convolution_backward.default or not op.args[10][1]:  # or its weights are frozen
        return op
    grad = trace.tensors[op.args[0].number]
    if grad.dim() != 4:
        return op
    geometry, (inputs_too, _, bias_too) = op.args[4:10], op.args[10]
    args = *op.args[:3], geometry, list(grad.shape), inputs_too, bias_too, None
    return op._replace(function=conv_backward, args=args)


def _unpooling_op(trace: Trace, pool: Op, conv: Op) -> Op:
    grad, _, *window, indices = pool.args
    return conv._replace(args=(grad, *conv.args[1:-1], (indices, tuple(window))))


def _tile(size: Ints, weight: Tensor, most: int) -> int:
    """Samples at a time. Each call copies the weights into its own layout, so large weights need large tiles."""
    room = max(2**20 // weight.element_size(), 8 * weight.numel())
    tiles = max(-(-size[0] // most), int(round(size[0] * size[1] * size[2] * size[3] / room)))  # noqa: RUF046
    return -(-size[0] // tiles)


def _new(like: Tensor, size: Ints, dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def conv_pool(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, window: Window, between: Ints, size: Ints
) -> tuple[Tensor, Tensor]:
    pooled, indices = _new(x, size, x.dtype), _new(x, size, torch.int64)
    tile = _tile(between, weight, len(x))
    for part, out, where in zip(x.split(tile), pooled.split(tile), indices.split(tile)):  # noqa: B905
        y = torch.convolution(part, weight, bias, *geometry)
        aten.max_pool2d_with_indices(y, *window, out=out, indices=where)
    return pooled, indices


def conv_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    size: Ints,
    inputs_too: bool,
    bias_too: bool,
    pooling: Pooling | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`size` is that of the convolution's outputs. With `pooling`, `grad` is the gradient of the pooled ones.

    A plain sum of `grad` gives the bias's gradient several times faster than oneDNN does.
    """
    tile = len(x) if pooling is None else _tile(size, weight, len(x))
    to_x: list[Tensor] = []
    to_kernel = weight
    for first in range(0, len(x), tile):
        part, y = x[first : first + tile], grad[first : first + tile]
        if pooling is not None:
            like = _new(x, [len(part), size[1], size[2], size[3]], x.dtype)  # only its shape is read
            y = aten.max_pool2d_with_indices_backward(y, like, *pooling[1], pooling[0][first : first + tile])
        to_part, more, _ = aten.convolution_backward(y, part, weight, None, *geometry, [inputs_too, True, False])
        to_x.append(to_part if inputs_too else part)
        to_kernel = to_kernel.float().add_(more) if first else more
    return (
        torch.cat(to_x) if inputs_too and len(to_x) > 1 else to_x[0],
        to_kernel.to(x.dtype),
        grad.sum([0, 2, 3]) if bias_too else grad,
    )


class Tiles(Rewriting):
    name = "tiles"

    def rewrite(self, traces: Sequence[Trace], growth: float) -> bool:
        return changed_by(tiled, traces)


ACCELERATION = Tiles
