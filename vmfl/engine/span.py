"""A first dense layer, for small clients that go through their samples many times.

Under SGD that layer's weights stay in the span of where they started and of the client's samples:
`scale x start + mix @ samples`. So a lane trains `[mix, scale x identity]` in their place, on inputs that are worked
out once: each sample's products with all the client's samples, and with the rows of `start`. A step then costs by the
client's size and not by a sample's. Momentum, weight decay and the proximal term are linear, and apply unchanged.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, picker, upload
from vmfl.engine.kernels import product
from vmfl.engine.schedule import Lanes, round_up

# In multiplications of a lane's small products:
_STEP = 150_000  # what a step costs before it does anything, for each of the model's parameter tensors
_CHUNK = 20_000_000  # and a chunk


class Inlet(NamedTuple):
    """A dense layer that takes the flattened samples, where nothing else reads them."""

    name: str
    sample_shape: tuple[int, ...]


class Picks(NamedTuple):
    """The gradient of `mix`: each sample's output gradient, in the column of that sample."""

    grads: Tensor  # [lanes, rows, out]
    columns: Tensor  # [lanes, rows]


class Span:
    def __init__(self, feed: Feed, lanes: Lanes, starts: Tensor) -> None:
        """`starts` is [groups, out, in]. Clients of about one size are worked out together, and padded to it."""
        _, out, features = starts.shape
        self.size, self._starts, self._group = int(lanes.sizes.max()), starts, lanes.group
        self._parts: list[tuple[np.ndarray, Tensor]] = []  # some lanes, and their samples
        inputs = starts.new_zeros(len(lanes), self.size, self.size + out)
        padded = np.minimum(round_up(lanes.sizes, 4), self.size)
        for size in np.unique(padded).tolist():
            own = np.flatnonzero(padded == size)
            rows = lanes.samples[lanes.first[own, None] + np.minimum(np.arange(size), lanes.sizes[own, None] - 1)]
            decoded = feed.decode(upload(rows.astype(np.int64).ravel(), feed.store))
            samples, start = feed.shaped(decoded).reshape(len(own), size, features), self._start(own)
            inputs[own, :size, :size] = product(samples, samples.mT)
            inputs[own, :size, -out:] = product(samples.view(len(start), -1, features), start.mT).view(-1, size, out)
            self._parts.append((own, samples))
        self.inputs = inputs.flatten(0, 1)

    def first_mix(self) -> Tensor:
        """[out, size + out]"""
        out = self._starts.shape[1]
        return torch.cat([self._starts.new_zeros(out, self.size), torch.eye(out, device=self._starts.device)], 1)

    def square_norm(self, mixes: Tensor) -> Tensor:
        """Of what each lane's mix stands for."""
        squares = mixes.new_empty(len(mixes))
        for own, mixed in self._mixed(mixes):
            squares[own] = mixed.addcmul_(self._start(own), mixes[own, :1, self.size, None]).square().sum((1, 2))
        return squares

    def sums(self, mixes: Tensor, weight: Tensor) -> Tensor:
        """Of what the mixes stand for, [the lanes' groups, out, in]."""
        groups, slot = (upload(array, mixes.device) for array in np.unique(self._group, return_inverse=True))
        mixes = mixes * weight[:, None, None]
        scales = mixes.new_zeros(len(groups), 1, 1).index_add_(0, slot, mixes[:, :1, self.size, None])
        sums = self._starts.index_select(0, groups).mul_(scales)
        for own, mixed in self._mixed(mixes):
            sums.index_add_(0, slot[own], mixed)
        return sums

    def _start(self, own: np.ndarray) -> Tensor:
        return picker(self._group[own], self._starts.device)(self._starts)

    def _mixed(self, mixes: Tensor) -> Iterator[tuple[np.ndarray, Tensor]]:
        for own, samples in self._parts:
            yield own, product(mixes[..., : samples.shape[1]].index_select(0, upload(own, mixes.device)), samples)


class Spans(NamedTuple):
    """Every array is [lanes]. A chunk is padded to its largest client, so it holds one class of sizes."""

    classes: np.ndarray  # sizes up to 32, 128, 512 and so on; 0 where a span would not pay
    work: np.ndarray  # what the lane then costs, in ordinary samples
    bytes: np.ndarray  # and the memory that it takes


def choose_spans(lanes: Lanes, seen: np.ndarray, params: Mapping[str, torch.Size], name: str) -> Spans:
    """For the layer `name`, where a lane goes through `seen` samples. Lanes with none of them get no span."""
    (out, features), weights = params[name], sum(shape.numel() for shape in params.values())
    sizes = lanes.sizes.astype(float)
    setting_up = sizes * features * (3 * out + sizes / 5)

    def saving(padded: np.ndarray) -> np.ndarray:
        return seen * out * (2 * features - 2 * (padded + out)) - setting_up

    classes = np.ceil(np.log2(np.maximum(sizes / 8, 4)) / 2).astype(int) * (seen > 0) * (saving(sizes) > 0)
    largest, longest = np.zeros((2, classes.max() + 1))
    np.maximum.at(largest, classes, sizes)
    np.maximum.at(longest, classes, lanes.steps)
    padded = largest[classes]
    saved = saving(padded)
    pays = (np.bincount(classes, saved) > _STEP * len(params) * longest + _CHUNK)[classes]
    memory = 4 * sizes * features + 4 * padded * (padded + out) + 12 * weights
    return Spans(classes * pays, seen - saved / (3 * weights), memory)
