"""Keyed randomness: every draw is a hash of what it is for, so no generator has state to save or to share."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

_FEW_DRAWS = 2**13  # 64 KiB, which CUDA copies without waiting


def derive(*parts: int | str) -> int:
    """A signed 64-bit key for a purpose, such as (seed, "select", round)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


def bits(key: Any, counter: Any) -> Any:
    """64 random bits for each counter (SplitMix64). Works alike on int64 tensors and NumPy arrays, and broadcasts."""
    x = key + counter * (0x9E3779B97F4A7C15 - 2**64)
    x ^= (x >> 30) & (2**34 - 1)
    x *= 0xBF58476D1CE4E5B9 - 2**64
    x ^= (x >> 27) & (2**37 - 1)
    x *= 0x94D049BB133111EB - 2**64
    return x ^ (x >> 31) & (2**33 - 1)


def uniform(key: Any, counter: Any) -> Any:
    """A float64 strictly between 0 and 1 for each counter."""
    draws = bits(key, counter) & (2**52 - 1)
    draws = draws.astype(float) if isinstance(draws, np.ndarray) else draws.double()
    draws += 0.5
    draws *= 2.0**-52
    return draws


def uniform_rows(values: Sequence[int], count: int, device: torch.device | str) -> Tensor:
    """[keys, count]. NumPy is faster than PyTorch at this on a CPU, and for a few draws it saves a GPU 15 kernels."""
    column = np.array(values, np.int64)[:, None]
    if str(device) == "cpu" or len(values) * count <= _FEW_DRAWS:
        return torch.from_numpy(uniform(column, np.arange(count))).to(device, non_blocking=True)
    return uniform(torch.from_numpy(column).to(device, non_blocking=True), torch.arange(count, device=device))


def coarse_uniform(key: Tensor, count: int) -> Tensor:
    """[keys, count] in float32, strictly between 0 and 1. With 16 bits each, they take a quarter of the hashing."""
    words = bits(key[:, None], torch.arange(-(-count // 4), device=key.device))
    return words.view(torch.int16)[:, :count].float().add_(2**15 + 0.5).mul_(2**-16)


class Key(NamedTuple):
    """A source of random tensors. The same key gives the same numbers; `split` it for independent ones."""

    value: int
    device: torch.device | str = "cpu"

    def split(self, *purpose: int | str) -> Key:
        return Key(derive(self.value, *purpose), self.device)

    def uniform(self, *shape: int) -> Tensor:
        return uniform_rows([self.value], math.prod(shape), self.device).reshape(shape)

    def normal(self, *shape: int) -> Tensor:
        return torch.special.ndtri(self.uniform(*shape))

    def at(self, ids: Tensor) -> Tensor:
        """The uniform draw of each id, which does not depend on which other ids are asked for."""
        return uniform(self.value, ids)
