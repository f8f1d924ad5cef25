"""Triton kernels for a convolution and its two gradients, in which each lane has its own weights.

A convolution is a matrix product. One factor is the weights. The other has a row for each output pixel, and that row
is the *patch* of the image that the pixel sees. The kernels read the patches straight from the images, so that matrix
is never built. A linear layer is the same product over images of one pixel.

Images are [lanes, batch, height, width, channels], and weights [lanes, out, height, width, in]. Both are contiguous.
Nothing is chosen by a stopwatch and no sum uses atomic additions, so the same call always gives the same bits.
"""

# A kernel's annotations are for Triton's compiler, which takes no others.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from vmfl.engine.fast.cuda.windows import Window


class Tile(NamedTuple):
    """How much of a product one program holds at a time."""

    pixels: int
    entries: int  # of a patch
    outputs: int  # channels
    warps: int  # groups of 32 threads
    stages: int  # tiles that are on their way from memory at once


@triton.jit
def _patches(images, pixel, pixels, entry, W: tl.constexpr):
    """[pixel, entry]: these entries of the patches of these output pixels, with 0 outside the image."""
    sample = pixel // (W.out_height * W.out_width)
    top = pixel // W.out_width % W.out_height * W.stride_down - W.padding_down
    left = pixel % W.out_width * W.stride_across - W.padding_across
    down = entry // (W.kernel_width * W.channels) * W.dilation_down
    across = entry // W.channels % W.kernel_width * W.dilation_across
    row, column = top[:, None] + down[None, :], left[:, None] + across[None, :]

    inside = (pixel < pixels)[:, None] & (entry < W.entries)[None, :]
    if W.overhangs:
        inside &= (row >= 0) & (row < W.height * W.gap_down) & (column >= 0) & (column < W.width * W.gap_across)
    if W.gap_down * W.gap_across == 1:  # one term for the pixel and one for the entry, which saves arithmetic
        corner = ((sample * W.height + top) * W.width + left) * W.channels
        place = corner[:, None] + ((down * W.width + across) * W.channels + entry % W.channels)[None, :]
    else:
        inside &= (row % W.gap_down == 0) & (column % W.gap_across == 0)
        place = (sample[:, None] * W.height + row // W.gap_down) * W.width + column // W.gap_across
        place = place * W.channels + (entry % W.channels)[None, :]
    return tl.load(images + place, inside, 0.0)


@triton.jit(do_not_specialize=["batch", "tiles"])
def _outputs_kernel(
    images, weights, biases, results, batch, tiles,
    W: tl.constexpr, OUT: tl.constexpr, BACKWARD: tl.constexpr, PRECISION: tl.constexpr,
    PIXELS: tl.constexpr, ENTRIES: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """results[lane, part, pixel, out] = the patches times the weights, summed over one part of a patch's entries."""
    output_tiles: tl.constexpr = (OUT + OUTPUTS - 1) // OUTPUTS
    part, lane = tl.program_id(1), tl.program_id(2).to(tl.int64)
    pixel = tl.program_id(0) // output_tiles * PIXELS + tl.arange(0, PIXELS)
    out = tl.program_id(0) % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    pixels = batch * (W.out_height * W.out_width)
    images += lane * batch * (W.height * W.width * W.channels)
    weights += lane * (OUT * W.entries)

    total = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for tile in range(part * tiles, (part + 1) * tiles):
        entry = tile * ENTRIES + tl.arange(0, ENTRIES)
        if BACKWARD:  # the weights' `in` and `out` have changed places
            taps: tl.constexpr = W.kernel_height * W.kernel_width
            place = ((entry % W.channels * taps + entry // W.channels) * OUT)[:, None] + out[None, :]
        else:
            place = entry[:, None] + out[None, :] * W.entries
        weight = tl.load(weights + place, (entry < W.entries)[:, None] & (out < OUT)[None, :], 0.0)
        total = tl.dot(_patches(images, pixel, pixels, entry, W), weight, total, input_precision=PRECISION)
    if biases is not None:
        total += tl.load(biases + lane * OUT + out, (out < OUT) & (part == 0), 0.0)[None, :]
    results += (lane * tl.num_programs(1) + part) * pixels * OUT
    tl.store(results + pixel[:, None] * OUT + out[None, :], total, (pixel < pixels)[:, None] & (out < OUT)[None, :])


@triton.jit(do_not_specialize=["batch", "tiles"])
def _weight_gradient_kernel(
    images, gradients, results, batch, tiles,
    W: tl.constexpr, OUT: tl.constexpr, LENGTH: tl.constexpr, PRECISION: tl.constexpr,
    PIXELS: tl.constexpr, ENTRIES: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """results[lane, part] = the weights' gradient and then the bias's, summed over one part of the pixels."""
    entry_tiles: tl.constexpr = (W.entries + ENTRIES - 1) // ENTRIES
    part, lane = tl.program_id(1), tl.program_id(2).to(tl.int64)
    entry = tl.program_id(0) % entry_tiles * ENTRIES + tl.arange(0, ENTRIES)
    out = tl.program_id(0) // entry_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    pixels = batch * (W.out_height * W.out_width)
    images += lane * batch * (W.height * W.width * W.channels)
    gradients += lane * pixels * OUT

    total = tl.zeros((OUTPUTS, ENTRIES), tl.float32)
    for_bias = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for tile in range(part * tiles, (part + 1) * tiles):
        pixel = tile * PIXELS + tl.arange(0, PIXELS)
        real = (pixel < pixels)[:, None] & (out < OUT)[None, :]
        gradient = tl.load(gradients + pixel[:, None] * OUT + out[None, :], real, 0.0)
        total = tl.dot(tl.trans(gradient), _patches(images, pixel, pixels, entry, W), total, input_precision=PRECISION)
        for_bias += gradient
    results += (lane * tl.num_programs(1) + part) * LENGTH
    real = (out < OUT)[:, None] & (entry < W.entries)[None, :]
    tl.store(results + out[:, None] * W.entries + entry[None, :], total, real)
    if tl.program_id(0) % entry_tiles == 0:
        tl.store(results + OUT * W.entries + out, tl.sum(for_bias, 0), out < OUT)


def _outputs(images: Tensor, weights: Tensor, biases: Tensor | None, window: Window, backward: bool) -> Tensor:
    """With `backward`, `images` are the outputs' gradients, and the results are the inputs' gradients."""
    (lanes, batch), out = images.shape[:2], weights.shape[-1 if backward else 1]
    pixels = batch * window.out_height * window.out_width
    tile = _tile_for_outputs(pixels, window, out, backward)
    programs = triton.cdiv(pixels, tile.pixels) * triton.cdiv(out, tile.outputs)
    parts, tiles = _parts(triton.cdiv(window.entries, tile.entries), lanes * programs, enough=512, shortest=4)
    results = images.new_empty(lanes, parts, batch, window.out_height, window.out_width, out)
    _outputs_kernel[programs, parts, lanes](
        images, weights, biases, results, batch, tiles, window, out, backward, _precision(), *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return _summed(results)


def _weight_gradients(images: Tensor, gradients: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Those of the weights and of the bias."""
    (lanes, batch), out = images.shape[:2], gradients.shape[-1]
    pixels, size = batch * window.out_height * window.out_width, out * window.entries
    tile = _tile_for_weight_gradients(pixels, window, out)
    programs = triton.cdiv(window.entries, tile.entries) * triton.cdiv(out, tile.outputs)
    parts, tiles = _parts(triton.cdiv(pixels, tile.pixels), lanes * programs, enough=2048, shortest=8)
    results = images.new_empty(lanes, parts, size + out)
    _weight_gradient_kernel[programs, parts, lanes](
        images, gradients, results, batch, tiles, window, out, size + out, _precision(), *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    of_weights, of_bias = _summed(results).split([size, out], 1)
    return of_weights.view(lanes, out, window.kernel_height, window.kernel_width, -1), of_bias


def _tile_for_outputs(pixels: int, window: Window, out: int, backward: bool) -> Tile:
    """The sizes here and below were the fastest, or near it, of those tried on an H200.

    A thread loads four channels at once. Where they do not come in fours, loading ahead costs more than it gains.
    """
    if window.channels % 4 and out <= 32:
        return Tile(_fit(pixels, 256), 16, _fit(out, 32), warps=4, stages=1)
    in_fours = window.channels % 4 == 0 and (out % 4 == 0 or not backward)
    return Tile(_fit(pixels, 128), 32, _fit(out, 64), warps=4, stages=3 if in_fours else 1)


def _tile_for_weight_gradients(pixels: int, window: Window, out: int) -> Tile:
    if pixels <= 64:  # so short a sum that writing the result is most of the work
        return Tile(_fit(pixels, 32), _fit(window.entries, 128), 16, warps=4, stages=1)
    if out <= 16:
        return Tile(16, _fit(window.entries, 128), 16, warps=2, stages=1)
    return Tile(32, _fit(window.entries, 64), _fit(out, 64), warps=1 if window.entries <= 32 else 2, stages=2)


def _fit(size: int, most: int) -> int:
    """The side of a tile: a power of two, and at least the 16 that the tensor cores take."""
    return min(max(triton.next_power_of_2(size), 16), most)


def _parts(tiles: int, programs: int, enough: int, shortest: int) -> tuple[int, int]:
    """Into how many parts a sum over so many tiles is cut, and the tiles in each.

    Parts run side by side. They are made until there are `enough` programs to fill a GPU, or each has `shortest` tiles.
    """
    wanted = max(1, min(enough // programs, tiles // shortest))
    each = triton.cdiv(tiles, wanted)
    return triton.cdiv(tiles, each), each


def _summed(parts: Tensor) -> Tensor:
    return parts.sum(1) if parts.shape[1] > 1 else parts.squeeze(1)


def _precision() -> str:
    """tf32x3 splits each fp32 factor into two TF32 numbers, and adds three products: that is as exact as fp32."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


class Product(torch.autograd.Function):
    """[lanes, batch, out height, out width, out], from images, weights, and biases [lanes, out] or None."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weights: Tensor, biases: Tensor | None, window: Window) -> Tensor:
        images, weights = images.contiguous(), weights.contiguous()
        ctx.save_for_backward(images, weights)
        ctx.window = window
        return _outputs(images, weights, None if biases is None else biases.contiguous(), window, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        (images, weights), gradients = ctx.saved_tensors, gradients.contiguous()
        of_images = of_weights = of_bias = None
        if ctx.needs_input_grad[0]:
            of_images = _outputs(gradients, weights, None, ctx.window.backward(weights.shape[1]), backward=True)
        if any(ctx.needs_input_grad[1:]):
            of_weights, of_bias = _weight_gradients(images, gradients, ctx.window)
        return of_images, of_weights, of_bias if ctx.needs_input_grad[2] else None, None
