"""A first dense layer, for small clients that go through their samples many times.

Under SGD that layer's weights stay in the span of where they started and of the client's samples:
`scale x start + mix @ samples`. So a lane trains `[mix, scale x identity]` in their place, on inputs that are worked
out once: each sample's products with all the client's samples, and with the rows of `start`. A step then costs by the
client's size and not by a sample's. Momentum, weight decay and the proximal term are linear, and apply unchanged.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, upload
from vmfl.engine.kernels import product
from vmfl.engine.schedule import Lanes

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
    def __init__(self, feed: Feed, lanes: Lanes, start: Tensor) -> None:
        """`start` is [lanes or 1, out, in]. A smaller client repeats its last sample, whose mix stays 0."""
        self.size = int(lanes.sizes.max())
        rows = lanes.samples[lanes.first[:, None] + np.minimum(np.arange(self.size), lanes.sizes[:, None] - 1)]
        decoded = feed.decode(upload(rows.astype(np.int64).ravel(), feed.store))
        self.samples, self.start = feed.shaped(decoded).reshape(*rows.shape, -1), start
        from_start = product(self.samples.reshape(len(start), -1, start.shape[2]), start.mT).view(*rows.shape, -1)
        self.inputs = torch.cat([product(self.samples, self.samples.mT), from_start], 2).flatten(0, 1)

    def first_mix(self) -> Tensor:
        """[out, size + out]"""
        out = self.start.shape[1]
        return torch.cat([self.start.new_zeros(out, self.size), torch.eye(out, device=self.start.device)], 1)

    def weights(self, trained: Tensor) -> Tensor:
        """The lanes' own, from what they trained."""
        return product(trained[..., : self.size], self.samples).addcmul_(self.start, trained[:, :1, self.size, None])


class Spans(NamedTuple):
    """Every array is [lanes]. A chunk is padded to its largest client, so it holds one class of sizes."""

    classes: np.ndarray  # sizes within a factor of two; 0 where a span would not pay
    work: np.ndarray  # what the lane then costs, in ordinary samples
    bytes: np.ndarray  # and the memory that it takes


def choose_spans(lanes: Lanes, seen: np.ndarray, params: Mapping[str, torch.Size], name: str) -> Spans:
    """For the layer `name`, where a lane goes through `seen` samples. Lanes with none of them get no span."""
    (out, features), weights = params[name], sum(shape.numel() for shape in params.values())
    classes = np.maximum(np.ceil(np.log2(np.maximum(lanes.sizes, 1))), 5).astype(int) * (seen > 0)
    largest, longest = np.zeros((2, classes.max() + 1))
    np.maximum.at(largest, classes, lanes.sizes)
    np.maximum.at(longest, classes, lanes.steps)
    size = largest[classes]
    saved = seen * out * (2 * features - 1.5 * (size + out)) - size * features * (3 * out + size / 5)
    pays = (np.bincount(classes, saved) > _STEP * len(params) * longest + _CHUNK)[classes]
    return Spans(classes * pays, seen - saved / (2.5 * weights), 8 * size * (features + size + out) + 12 * weights)
