"""The updates of a chunk's lanes, and how they are added to weighted sums.

There is one sum for each *group*: the lanes that started from the same weights, usually those of one run.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.indexing import Array
from vmfl.engine.lanes import Lanes
from vmfl.engine.optimizers import lane_sums
from vmfl.utils.nested import tensors_in
from vmfl.utils.ragged import starts

LOSS_FLOOR = 1e-8


class Mixing(NamedTuple):
    """How the lanes of a chunk enter the sums of their groups."""

    weight: Tensor  # [lanes]
    matrix: Tensor  # [the chunk's groups, lanes]: each lane's weight, in the row of its group


class Change(Protocol):
    """Trained minus start, of one parameter or buffer, for every lane of a chunk. It need not be stored as such."""

    def stored(self) -> Sequence[Tensor]:
        """The tensors [lanes, ...] that it is made of. Where they are zero, so is the change."""

    def square_norm(self) -> Tensor:
        """[lanes]"""

    def weighted_sum(self, mixing: Mixing) -> Tensor:
        """[the chunk's groups, ...]"""

    def dense(self) -> Tensor:
        """[lanes, ...]"""


class DenseChange(NamedTuple):
    values: Tensor  # [lanes, ...]
    summed_in: torch.dtype

    def stored(self) -> Sequence[Tensor]:
        return [self.values] if self.values.is_floating_point() else []

    def square_norm(self) -> Tensor:
        return torch.linalg.vector_norm(_rows(self.values), dim=1, dtype=self.summed_in).square()

    def weighted_sum(self, mixing: Mixing) -> Tensor:
        total = mixing.matrix.to(self.summed_in) @ _rows(self.values).to(self.summed_in)
        return total.as_strided((len(total), *self.values.shape[1:]), (total.stride(0), *self.values.stride()[1:]))

    def dense(self) -> Tensor:
        return self.values


def dense_changes(values: Mapping[str, Tensor], params: Collection[str]) -> dict[str, Change]:
    """Buffers are summed in float64, which keeps counters exact."""
    return {
        name: DenseChange(one, torch.promote_types(one.dtype, torch.float32 if name in params else torch.float64))
        for name, one in values.items()
    }


@dataclass(frozen=True)
class Updates:
    """The updates of a chunk's lanes."""

    changes: Mapping[str, Change]
    params: Collection[str]  # the names in `changes` that are not buffers
    group: np.ndarray  # [lanes]

    @property
    def groups(self) -> np.ndarray:
        return np.unique(self.group)

    def norms(self) -> Tensor:
        """[lanes], over all parameters."""
        return torch.stack([self.changes[name].square_norm().double() for name in self.params]).sum(0).abs().sqrt()

    def weighted_sum(self, weight: Tensor) -> dict[str, Tensor]:
        """For each of `groups`, the sum of its lanes' updates times `weight` [lanes]."""
        mixing = Mixing(weight, upload(self.groups[:, None] == self.group, weight.device) * weight)
        return {name: change.weighted_sum(mixing) for name, change in self.changes.items()}

    def dense(self, lane: int, device: torch.device) -> dict[str, Tensor]:
        """One lane's update as ordinary tensors."""
        sums = self.weighted_sum(upload(np.eye(len(self.group))[lane], device))
        return {name: total[np.searchsorted(self.groups, self.group[lane])] for name, total in sums.items()}

    def clear_non_finite(self) -> Tensor:
        """Which lanes' updates were finite. A weight of 0 would not keep the others out, since 0 x NaN is NaN."""
        pieces = [_rows(tensor) for change in self.changes.values() for tensor in change.stored()]
        finite = _all_finite(pieces)
        if not (finite.is_cpu and finite.all()):  # asking a GPU would wait for it
            for piece in pieces:
                piece.nan_to_num_(0, 0, 0)
        return finite


class TrainedChunk(NamedTuple):
    updates: Updates
    counts: np.ndarray  # [lanes]: the samples that each has trained on
    # The next three have an entry for each of those samples, in the order of the steps.
    lane: Array
    item: Array  # which of that lane's samples
    losses: Tensor
    kept: Any = None  # nested tensors [lanes, ...] that outlive the chunk, such as the clients' new state


class LaneResults(NamedTuple):
    """Every tensor is [lanes], in float64."""

    samples: Tensor  # trained on, each epoch counted
    weight: Tensor  # in the sum; 0 if the lane is left out
    loss: Tensor  # the mean over those samples
    square_loss: Tensor  # the mean of their squared losses
    norm: Tensor  # of the update, if that was asked for
    finite: Tensor  # 1 if the update and its weight are finite, else 0


class Folded(NamedTuple):
    groups: np.ndarray
    sums: dict[str, Tensor]  # [groups, ...]: the sum of weight x (trained - start)
    lanes: LaneResults
    sample_losses: Tensor | None  # the lanes' samples end to end: each one's last loss, NaN if it was not reached
    kept: Any


def fold(lanes: Lanes, trained: TrainedChunk, norms: bool, sample_losses: bool) -> Folded:
    """Reduce a chunk to its weighted sums and a few numbers for each lane.

    The lanes' weights can then be freed, so memory depends on the size of a chunk and not on that of the cohort.
    """
    updates, losses, device = trained.updates, trained.losses, trained.losses.device
    samples, weight, power = upload(np.array([trained.counts, lanes.weight, lanes.loss_power], float), device)
    lane = upload(trained.lane, device)
    loss, square_loss = (
        torch.zeros_like(samples).index_put_((lane,), values, accumulate=True) / samples
        for values in (losses.double(), losses.double().square())
    )

    weight = weight * (loss.clamp_min(0) + LOSS_FLOOR) ** power
    finite = _all_finite([loss, weight, *tensors_in(trained.kept)]) | (samples == 0)
    if updates.changes:
        finite &= updates.clear_non_finite()
    clipping = lanes.max_norm is not None and bool(np.isfinite(lanes.max_norm).any())
    norm = updates.norms() if updates.params and (norms or clipping) else torch.zeros_like(weight)
    if clipping and lanes.max_norm is not None:
        weight = weight * (upload(lanes.max_norm, device) / norm).nan_to_num(0, 1).clamp_max(1)
    weight = torch.where(finite & (samples > 0), weight, 0)
    results = LaneResults(samples, weight, loss, square_loss, norm, finite.double())

    latest = None
    if sample_losses:
        sample = upload(starts(lanes.sizes), device)[lane] + upload(trained.item, device)
        last = torch.full((int(lanes.sizes.sum()),), -1, device=device)
        last.scatter_reduce_(0, sample, torch.arange(len(losses), device=device), "amax")
        latest = torch.cat([losses, losses.new_full((1,), torch.nan)])[last]
    return Folded(updates.groups, updates.weighted_sum(weight), results, latest, trained.kept)


def _all_finite(pieces: Sequence[Tensor]) -> Tensor:
    """[lanes], from tensors [lanes, ...]. A sum is finite only if all its terms are."""
    return torch.stack([lane_sums(piece).float() for piece in pieces]).sum(0).isfinite()


def _rows(tensor: Tensor) -> Tensor:
    """[lanes, entries], with each lane's entries in the order they lie in memory."""
    size = tensor.shape[1:].numel()
    return tensor.as_strided((len(tensor), size), (tensor.stride(0) if len(tensor) > 1 else size, 1))
