"""Operations on a cohort's updates, [cohort, parameters], a block of columns at a time to bound the memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK = {"cpu": 2**17, "cuda": 2**26}  # entries


def column_blocks(updates: Tensor) -> tuple[Tensor, ...]:
    return updates.split(max(64, _BLOCK[updates.device.type] // len(updates)), 1)


def middle_mean(updates: Tensor, dropped: int) -> Tensor:
    """For each coordinate, the mean of its values without the `dropped` lowest and the `dropped` highest."""
    means = []
    for block in column_blocks(updates):
        values = block.T.clone(memory_format=torch.contiguous_format)
        if values.is_cpu:
            values.numpy().sort()  # NumPy's sort uses the CPU's vector instructions, and is many times faster
        else:
            values = values.sort().values
        means.append(values[:, dropped : len(updates) - dropped].mean(1))
    return torch.cat(means)


def median(updates: Tensor) -> Tensor:
    """With an even number of rows, the mean of the middle two."""
    return middle_mean(updates, (len(updates) - 1) // 2)


def square_distances(updates: Tensor) -> Tensor:
    """[cohort, cohort]. The products are summed in float64, since near neighbours leave little of them."""
    products = updates.new_zeros(len(updates), len(updates), dtype=torch.float64)
    for block in map(torch.Tensor.double, column_blocks(updates)):
        products.addmm_(block, block.T)
    squares = products.diagonal()
    return (squares[:, None] + squares - 2 * products).clamp_min(0)


def distances_to(updates: Tensor, point: Tensor) -> Tensor:
    """[cohort], in float64."""
    blocks = zip(column_blocks(updates), point.split(column_blocks(updates)[0].shape[1]), strict=True)
    return torch.stack([(block - part).norm(dim=1) for block, part in blocks]).double().norm(dim=0)


def clipped(updates: Tensor, longest: float) -> Tensor:
    """Each row that is longer than `longest` is scaled down to that length."""
    return updates * (longest / updates.norm(dim=1, keepdim=True)).clamp_max(1)


def mixed_with_neighbours(updates: Tensor, f: int) -> Tensor:
    """Nearest-neighbour mixing (Allouah et al., 2023): each row becomes the mean of all but its `f` farthest."""
    nearest = square_distances(updates).argsort(dim=1, stable=True)[:, : len(updates) - f]
    return updates.new_zeros(len(updates), len(updates)).scatter_(1, nearest, 1 / nearest.shape[1]) @ updates
