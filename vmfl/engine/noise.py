"""Dropout and other random layers, with their random numbers computed from a lane's key.

A client thus gets the same masks whether it trains alone or stacked, and on any device.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmfl.engine.intercept import Call, Rule
from vmfl.utils import keys


def keyed_noise(key: Tensor, stacked: bool = False) -> Rule:
    """The rule that replaces the random functions in one forward pass.

    An element's random number depends on its index and not on the tensor's shape. So padding a batch does not change
    it.
    """
    draws = itertools.count()

    def counters(shape: Sequence[int]) -> Tensor:
        counter = torch.full((), keys.derive("draw", next(draws)), device=key.device)
        for axis, size in enumerate(shape):
            counter = counter[..., None] + torch.arange(size, device=key.device) * keys.derive("axis", axis)
        return counter

    def keep_mask(shape: Sequence[int], p: float, dtype: torch.dtype) -> Tensor:
        image = len(shape) == 4  # drawn channels-last, as the activations lie
        *rest, last = [shape[axis] for axis in (0, 2, 3, 1)] if image else shape or (1,)
        words = keys.bits(key, counters([*rest, -(-last // 4)]))
        quarters = _Quarters.apply(words)[..., :last]
        # 1 where the 16 bits reach the threshold, else 0; clamping floats is faster than comparing and converting
        mask = quarters.float().sub_(round(p * 2**16) - 2**15 - 1).clamp_min_(0).clamp_max_(1)
        mask = mask.mul_(1 / (1 - p) if p < 1 else 0).to(dtype)
        return mask.permute(0, 3, 1, 2) if image else mask.reshape(shape)

    def dropout(
        spatial: int, call: Call, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return input
        shared = min(spatial, input.dim() - 2) if spatial == 2 else spatial  # Dropout2d reads 3 axes as N, C, L
        mask = keep_mask([*input.shape[: input.dim() - shared], *[1] * shared], p, input.dtype)
        return input.mul_(mask) if inplace else input * mask

    def like(normal: bool, call: Call, input: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        draw = keys.uniform(key, counters(input.shape))
        return (torch.special.ndtri(draw) if normal else draw).to(dtype or input.dtype)

    def bernoulli_(call: Call, input: Tensor, p: Tensor | float = 0.5, generator: Any = None) -> Tensor:
        """Stochastic depth draws into an empty tensor, which all lanes share inside vmap. So there it gets a new one.

        The shared one becomes NaN, so that a model which reads that instead fails its audit.
        """
        if generator is not None:
            return call(Tensor.bernoulli_, input, p, generator=generator)
        mask = (keys.uniform(key, counters(input.shape)) < p).to(input.dtype)
        if not stacked:
            return input.copy_(mask)
        input.fill_(torch.nan)
        return mask

    return {
        Tensor.bernoulli_: bernoulli_,
        F.dropout: partial(dropout, 0),
        F.dropout1d: partial(dropout, 1),
        F.dropout2d: partial(dropout, 2),
        F.dropout3d: partial(dropout, 3),
        torch.dropout: lambda call, input, p, train: dropout(0, call, input, p, train),
        torch.rand_like: partial(like, False),
        torch.randn_like: partial(like, True),
    }


class _Quarters(torch.autograd.Function):
    """Each 64-bit number as four of 16 bits. In torch 2.11, vmap has no rule of its own for that view."""

    @staticmethod
    def forward(words: Tensor) -> Tensor:
        return words.view(torch.int16)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Whole numbers have no gradient."""

    @staticmethod
    def vmap(info: Any, axes: Any, words: Tensor) -> tuple[Tensor, int]:
        return words.movedim(axes[0], 0).view(torch.int16), 0
