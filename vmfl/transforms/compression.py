"""Compression of the parameters' updates, taken as one vector. Buffers are sent whole."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.utils import keys
from vmfl.utils.choices import Choice, named
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class Compression(Choice):
    feedback: bool = False  # a client adds what it left out to its next update

    def bits(self, size: int) -> int:
        """That an update of this size is sent in."""
        raise NotImplementedError

    def decoded(self, updates: Tensor, key: Tensor) -> Tensor:
        """What the server gets of `updates` [clients, parameters]. `key` has an entry for each client."""
        raise NotImplementedError


class TopK(Compression):
    """Only the largest entries are sent, with error feedback (Stich et al., 2018)."""

    name = "topk"
    ratio: float = Field(0.01, gt=0, le=1)
    feedback: bool = True

    def count(self, size: int) -> int:
        return max(1, int(self.ratio * size + 1e-9))

    def bits(self, size: int) -> int:
        return self.count(size) * (32 + math.ceil(math.log2(size)))

    def decoded(self, updates: Tensor, key: Tensor) -> Tensor:
        sizes, count = updates.abs(), self.count(updates.shape[1])
        if sizes.is_cpu:  # NumPy's partition uses the CPU's vector instructions, and is many times faster
            (partitioned := sizes.clone()).numpy().partition(-count)
            least = partitioned[:, -count, None]
        else:
            least = sizes.topk(count, sorted=False).values.amin(1, keepdim=True)
        sent = sizes >= least
        if not sent.is_cpu or sent.count_nonzero() != count * len(sent):  # ties go to the lowest index
            above, level = sizes > least, sizes == least
            sent = above | (level & (level.cumsum(1) <= count - above.sum(1, keepdim=True)))
        return updates * sent


class Qsgd(Compression):
    """Each entry is rounded at random to a few levels, without bias (Alistarh et al., 2017)."""

    name = "qsgd"
    levels: int = Field(127, ge=1, le=32_767)
    bucket: int = Field(128, ge=1)  # entries that share a norm

    def bits(self, size: int) -> int:
        return size * math.ceil(math.log2(2 * self.levels + 1)) + 32 * -(-size // self.bucket)

    def decoded(self, updates: Tensor, key: Tensor) -> Tensor:
        size = updates.shape[1]
        bucket = min(self.bucket, size)
        buckets = torch.nn.functional.pad(updates, (0, -size % bucket)).unflatten(1, (-1, bucket))
        unit = (buckets.norm(dim=2, keepdim=True) / self.levels).clamp_min(torch.finfo(updates.dtype).tiny)
        draws = keys.coarse_uniform(key, buckets[0].numel()).view(buckets.shape)
        levels = (buckets / unit).add_(draws).floor_().clamp_(-self.levels, self.levels)
        return levels.mul_(unit).flatten(1)[:, :size]


COMPRESSIONS = named(TopK, Qsgd)
