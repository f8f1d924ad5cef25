"""A convolution's gradients in half the multiplications or fewer, by Winograd's minimal filtering along the height.

Four rows of outputs and the rows that they read become 6 points (8 for a kernel of height 5), and each point takes a
kernel of height 1. The points are further groups of one convolution. The forward pass stays direct, since rounding
there would move the exact zeros and ties on which ReLU and max-pooling decide.

A replay calls the functions from `_apply` on, so they keep to what TorchScript can compile.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from vmfl.engine.trace import aten

_ROWS = 4
_POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # and infinity
_PIXELS = 2**13  # that the tables cover, in whole samples

# A convolution's arguments after its tensors: stride, padding, dilation, transposed, output padding, groups.
Geometry = tuple[list[int], list[int], list[int], bool, list[int], int]
# A sparse map from pixels to pixels, as `embedding_bag` takes it: indices, offsets and weights, each [samples, ...].
Map = tuple[Tensor, Tensor, Tensor]
Tables = tuple[Tensor, Map, Map, Map]  # from kernels, inputs and outputs to points, and from points back to inputs


def tables(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tables | None:
    """For any number of such samples and lanes; None where the direct way is as fast."""
    stride, padding, dilation, transposed, _, groups = geometry
    _, channels, taps, _ = weight.shape
    plain = x.dtype == torch.float32 and {*stride, *dilation} == {1} and not transposed and taps in (3, 5)
    if not plain or min(channels, len(weight) // groups) < 24:
        return None
    return _tables(x.shape[2:], grad.shape[2:], taps, padding[0])


@lru_cache(16)
def _tables(size: torch.Size, out_size: torch.Size, taps: int, padding: int) -> Tables | None:
    """Every trace of a model asks for them, and many of its layers have the same."""
    (height, width), (out_height, out_width) = size, out_size
    tiles, points = -(-out_height // _ROWS), _ROWS + taps - 1
    if tiles * points > 0.6 * out_height * taps:
        return None

    def powers(count: int) -> np.ndarray:
        return np.vstack([_POINTS[: points - 1, None] ** np.arange(count), np.eye(count)[-1]])

    samples = max(1, _PIXELS // (height * width))
    inputs = _entries(np.linalg.inv(powers(points)).T.round(12), tiles, height, width, padding, samples)
    outputs = _entries(powers(_ROWS), tiles, out_height, out_width, 0, samples)
    return (
        torch.tensor(powers(taps)).float(),
        _map(*inputs, samples * tiles * width * points, samples),
        _map(*outputs, samples * tiles * out_width * points, samples),
        _map(inputs[1], inputs[0], inputs[2], samples * height * width, samples),
    )


def _entries(
    matrix: np.ndarray, tiles: int, height: int, width: int, padding: int, samples: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of `matrix` [points, rows] applied to every tile: places in [sample, tile, column, point], pixels and values."""
    sample, tile, column, entry = np.indices((samples, tiles, width, int(np.count_nonzero(matrix)))).reshape(4, -1)
    point, row = (index[entry] for index in matrix.nonzero())
    values, row = matrix[point, row], row + tile * _ROWS - padding
    inside = (row >= 0) & (row < height)
    places = ((sample * tiles + tile) * width + column) * len(matrix) + point
    return places[inside], ((sample * height + row) * width + column)[inside], values[inside]


def _map(targets: np.ndarray, sources: np.ndarray, values: np.ndarray, size: int, samples: int) -> Map:
    order = targets.argsort(kind="stable")
    arrays = sources[order], np.searchsorted(targets[order], np.arange(size)), values[order]
    indices, offsets, weights = (torch.tensor(array).view(samples, -1) for array in arrays)
    return indices.int(), offsets.int(), weights.float()


def _apply(table: Map, x: Tensor, channels: int, width: int, depth: int) -> Tensor:
    """To images whose pixels hold a multiple of `channels`, giving images of that `width` with `depth` times them."""
    indices, offsets, weights = table
    count, pixels = len(x), x.permute(0, 2, 3, 1).reshape(-1, channels)
    mapped = aten._embedding_bag_forward_only(
        pixels, indices[:count].flatten(), offsets[:count].flatten(), False, 0, False, weights[:count].flatten()
    )[0]
    return mapped.view(count, -1, width, depth * channels).permute(0, 3, 1, 2)


def to_points(weight: Tensor, tables: Tables) -> Tensor:
    """[points x out, in, 1, width]"""
    rows = tables[0] @ weight.permute(2, 0, 3, 1).flatten(1)
    return rows.view(-1, 1, weight.size(3), weight.size(1)).permute(0, 3, 1, 2)


def from_points(grad: Tensor, tables: Tables) -> Tensor:
    """The transpose of `to_points`."""
    rows = tables[0].t() @ grad.permute(0, 2, 3, 1).reshape(len(tables[0]), -1)
    return rows.view(len(rows), -1, grad.size(3), grad.size(1)).permute(1, 3, 0, 2)


def gradients(
    grad: Tensor, x: Tensor, kernel: Tensor, geometry: Geometry, inputs_too: bool, tables: Tables
) -> tuple[Tensor, Tensor]:
    """Of `x`, and of the `kernel` from `to_points`."""
    points, ones = len(tables[0]), [1, 1]
    grad = _apply(tables[2], grad, grad.size(1), grad.size(3), points)
    inputs = _apply(tables[1], x, x.size(1), x.size(3), points)
    padding, groups = [0, geometry[1][-1]], points * geometry[5]
    found = aten.convolution_backward(
        grad, inputs, kernel, None, ones, padding, ones, False, [0, 0], groups, [inputs_too, True, False]
    )
    return _apply(tables[3], found[0], x.size(1), x.size(3), 1) if inputs_too else x, found[1]
