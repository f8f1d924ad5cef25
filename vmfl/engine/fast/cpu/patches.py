"""Convolutions that are faster as a matrix product, and kernels of which only a part ever meets the image.

A *patch* is the pixels that a kernel covers at one position. With the patches as the rows of a matrix, a convolution is
that matrix times the weights. Every tensor here has the lanes first, and lies channels-last.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

Pair = tuple[int, int]  # for the height and the width
_MANY_CHANNELS = 64
_CHANNELS_A_PIXEL = 16


def pair(setting: Any) -> Pair:
    """A layer's setting, which may be one number for both axes."""
    return (setting[0], setting[-1]) if isinstance(setting, Sequence) else (setting, setting)


def output_size(size: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> int:
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def unused_taps(size: int, kernel: int, stride: int, padding: int) -> Pair:
    """How many of a kernel's first and last entries along one axis only ever meet padding, as on a very small image."""
    outputs = output_size(size, kernel, stride, padding)
    first, last = max(0, padding - (outputs - 1) * stride), min(kernel, size + padding)
    same_size = output_size(size, last - first, stride, padding - first) == outputs
    return (first, kernel - last) if same_size and first < last else (0, 0)


def cropped(rows: Pair, columns: Pair, weight: Tensor) -> Tensor:
    """Without so many first and last taps. It is cut channels-last, so that the gradient comes back that way."""
    return F.pad(weight.movedim(2, -1), [0, 0, *(-count for count in (*columns, *rows))]).movedim(-1, 2)


def is_better_as_product(image: torch.Size, weight: torch.Size, stride: Pair, padding: Pair) -> bool:
    """For one lane's shapes. There are three cases.

    - The patches do not overlap, so they take no more memory than the image.
    - There are many weights and few pixels. PyTorch's convolution rearranges the weights, which then takes longer
      than the multiplying.
    - The kernel is as wide as the image, as over the word vectors of a sentence. Channels-last, PyTorch's gradient of
      that is ten times slower.
    """
    out, channels, *kernel = weight
    height, width = map(output_size, image[2:], kernel, stride, padding)
    few_pixels = channels >= _MANY_CHANNELS and out >= _CHANNELS_A_PIXEL * height * width
    whole_rows = kernel[1] == image[3] > width == 1
    return stride == tuple(kernel) != (1, 1) or few_pixels or whole_rows


def patch_product(stride: Pair, padding: Pair, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `F.conv2d`."""
    patches = _patches(x.movedim(2, -1), weight.shape[3:], stride, padding)
    rows = rearrange(patches, "lane b h w i j c -> lane (b h w) (i j c)")
    y = rearrange(weight, "lane out c i j -> lane out (i j c)") @ rows.mT  # so its gradient lies as the weight does
    y = (y if bias is None else y + bias[..., None]).mT.contiguous()
    return rearrange(y, "lane (b h w) out -> lane b out h w", h=patches.shape[2], w=patches.shape[3])


def _patches(x: Tensor, kernel: Sequence[int], stride: Pair, padding: Pair) -> Tensor:
    """From [lanes, batch, height, width, channels] to [lanes, batch, rows, columns, *kernel, channels]."""
    if kernel[1] == x.shape[3] and not padding[1]:  # a row can then be moved whole, like one pixel
        x, kernel = x.flatten(3).unsqueeze(3), (kernel[0], 1)
    around = padding[1], padding[1], padding[0], padding[0]
    if stride[0] >= kernel[0] and stride[1] >= kernel[1]:
        return F.pad(x, (0, 0, *around)).unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1]).movedim(4, -1)
    # The gradient of `unfold` is slow where patches overlap, so their pixels are looked up by number instead.
    count = x.shape[2] * x.shape[3]
    numbers = F.pad(torch.arange(count).view(x.shape[2:4]), around, value=count)
    numbers = numbers.unfold(0, kernel[0], stride[0]).unfold(1, kernel[1], stride[1])
    pixels = F.pad(rearrange(x, "lane b h w c -> (lane b) (h w) c"), (0, 0, 0, 1))  # the last stands for all padding
    return pixels.index_select(1, numbers.flatten()).view(*x.shape[:2], *numbers.shape, -1)
