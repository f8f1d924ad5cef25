"""Max-pooling of channels-last images, together with the ReLU that comes right before it.

For each output, the forward pass notes in one byte which pixel of its window won. The backward pass needs nothing
else, so it writes the large gradient once and never reads the large activations.
"""

# A kernel's annotations are for Triton's compiler, which takes no others.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from vmfl.engine.fast.cpu.all_lanes import all_lanes
from vmfl.engine.fast.cuda.triton_rule import TritonRule, kernels_take
from vmfl.engine.fast.cuda.windows import Window
from vmfl.engine.intercept import OTHERS, Call, Rule

_BLOCK = 512  # numbers for each program
_LARGEST_WINDOW = 25  # pixels: the kernels' loops over them are unrolled


@triton.jit
def _place(height: tl.constexpr, width: tl.constexpr, channels: tl.constexpr, BLOCK: tl.constexpr):
    """This program's places within one lane's images, and their sample, row, column and channel."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pixel = place // channels
    return place, pixel // (height * width), pixel // width % height, pixel % width, place % channels


@triton.jit(do_not_specialize=["batch"])
def _pool_kernel(images, results, winners, batch, W: tl.constexpr, RELU: tl.constexpr, BLOCK: tl.constexpr):
    place, sample, out_row, out_column, channel = _place(W.out_height, W.out_width, W.channels, BLOCK)
    earlier = tl.program_id(1).to(tl.int64) * batch  # the samples of the lanes before this one
    images += earlier * (W.height * W.width * W.channels)

    best = tl.full((BLOCK,), 0.0 if RELU else float("-inf"), tl.float32)
    winner = tl.full((BLOCK,), -1, tl.int8)  # stays so where the ReLU is shut
    for tap in tl.static_range(W.kernel_height * W.kernel_width):
        row = out_row * W.stride_down - W.padding_down + tap // W.kernel_width
        column = out_column * W.stride_across - W.padding_across + tap % W.kernel_width
        inside = (sample < batch) & (row >= 0) & (row < W.height) & (column >= 0) & (column < W.width)
        source = ((sample * W.height + row) * W.width + column) * W.channels + channel
        value = tl.load(images + source, inside, float("-inf")).to(tl.float32)
        wins = (value > best) | (value != value)  # as in PyTorch: the first of equals, and any NaN
        best, winner = tl.where(wins, value, best), tl.where(wins, tap, winner).to(tl.int8)
    target = earlier * (W.out_height * W.out_width * W.channels) + place
    tl.store(results + target, best, sample < batch)
    tl.store(winners + target, winner, sample < batch)


@triton.jit(do_not_specialize=["batch"])
def _unpool_kernel(gradients, winners, results, batch, W: tl.constexpr, BLOCK: tl.constexpr):
    """Each pixel adds up the gradients of the windows that it won."""
    place, sample, row, column, channel = _place(W.height, W.width, W.channels, BLOCK)
    earlier = tl.program_id(1).to(tl.int64) * batch
    first = earlier * (W.out_height * W.out_width * W.channels)
    row, column = row + W.padding_down, column + W.padding_across

    total = tl.zeros((BLOCK,), tl.float32)
    for up in tl.static_range((W.kernel_height + W.stride_down - 1) // W.stride_down):
        for left in tl.static_range((W.kernel_width + W.stride_across - 1) // W.stride_across):
            out_row, out_column = row // W.stride_down - up, column // W.stride_across - left
            down, across = row - out_row * W.stride_down, column - out_column * W.stride_across
            seen = (sample < batch) & (down < W.kernel_height) & (across < W.kernel_width)
            seen &= (out_row >= 0) & (out_row < W.out_height) & (out_column >= 0) & (out_column < W.out_width)
            source = first + (((sample * W.out_height + out_row) * W.out_width + out_column) * W.channels + channel)
            won = tl.load(winners + source, seen, -1) == down * W.kernel_width + across
            total += tl.where(won, tl.load(gradients + source, seen, 0.0), 0.0)
    tl.store(results + earlier * (W.height * W.width * W.channels) + place, total, sample < batch)


class _Pool(torch.autograd.Function):
    """Of images [lanes, batch, height, width, channels]."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, window: Window, relu: bool) -> Tensor:
        lanes, batch = images.shape[:2]
        results = images.new_empty(lanes, batch, window.out_height, window.out_width, window.channels)
        winners = torch.empty_like(results, dtype=torch.int8)
        grid = triton.cdiv(results[0].numel(), _BLOCK), lanes
        _pool_kernel[grid](images.contiguous(), results, winners, batch, window, relu, _BLOCK)
        ctx.save_for_backward(winners)
        ctx.window, ctx.shape = window, images.shape
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        results, (lanes, batch) = gradients.new_empty(ctx.shape), ctx.shape[:2]
        grid = triton.cdiv(results[0].numel(), _BLOCK), lanes
        _unpool_kernel[grid](gradients.contiguous(), *ctx.saved_tensors, results, batch, ctx.window, _BLOCK)
        return results, None, None


def _pool(window: Window, relu: bool, x: Tensor) -> Tensor:
    return _Pool.apply(x.movedim(2, -1), window, relu).movedim(-1, 2)


class TritonPool(TritonRule):
    name = "triton_pool"
    functions = (F.max_pool2d,)

    def rule(self, stacked: bool) -> Rule:
        """For one forward pass."""
        last_relu: dict[str, Tensor] = {}  # its input and its output, until any other function is called

        def relu(function: Call, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            last_relu.update(input=input, output=call(function, input, *args, **kwargs))
            return last_relu["output"]

        def max_pool2d(
            call: Call, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
            ceil_mode: bool = False, return_indices: bool = False,
        ) -> Tensor:  # fmt: skip
            if input.dim() == 4 and kernels_take(input) and not (ceil_mode or return_indices):
                window = Window.over(input.shape[1:], kernel_size, stride or kernel_size, padding, dilation)
                small = window.kernel_height * window.kernel_width <= _LARGEST_WINDOW
                if small and window.dilation_down == window.dilation_across == 1:
                    after_relu = input is last_relu.get("output")
                    source = last_relu["input"] if after_relu else input
                    return all_lanes(stacked, partial(_pool, window, after_relu), source)
            options = {"ceil_mode": ceil_mode, "return_indices": return_indices}
            return call(F.max_pool2d, input, kernel_size, stride, padding, dilation, **options)

        relus = {function: partial(relu, function) for function in (F.relu, torch.relu, Tensor.relu)}
        return relus | {F.max_pool2d: max_pool2d, OTHERS: last_relu.clear}


ACCELERATION = TritonPool
