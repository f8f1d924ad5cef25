"""Train a first linear layer with one number for each of the client's samples, instead of one for each feature.

The gradient of a linear layer's weights is `output_gradients.T @ inputs`. In a first layer, the inputs are the client's
own samples, and are the same in every epoch. So SGD only ever adds multiples of those samples to the layer's rows.
After any number of steps, the weights are therefore

    scale x start + mix @ samples

where `start` [out, features] is the global layer, `samples` is [size, features], and `mix` is [out, size]. In the words
of linear algebra, the weights stay in the span of the start and the samples.

A lane trains the matrix `[mix, scale x identity]` in place of the weights. To get the layer's outputs from that, it
needs each sample's dot products with all the client's samples, and with the rows of `start`. Those are computed once a
round. For a client with 50 images of 784 pixels and a layer of 10 outputs, a step then works on 60 columns instead of
784. That pays for small clients with many epochs.

Momentum, weight decay and the proximal term are linear in the weights, so they apply to the small matrix unchanged.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, picker
from vmfl.engine.acceleration import Acceleration, Claim
from vmfl.engine.batches import BatchLayout, Inputs, round_up
from vmfl.engine.chunk import Chunk, ChunkTrainer
from vmfl.engine.fast.cpu.fused_linear import Factors, FusedStep, Linear
from vmfl.engine.fast.cpu.input_table import InputTable
from vmfl.engine.fast.cpu.shared_weights import usually_shared
from vmfl.engine.hooks import Own
from vmfl.engine.lanes import Lanes, Sorting
from vmfl.engine.model import Tensors
from vmfl.engine.optimizers import LaneState, by_lane
from vmfl.engine.path import CACHE_BYTES
from vmfl.engine.step import Batch
from vmfl.engine.updates import Change, DenseChange, Mixing

# Fixed costs, counted as the number of multiplications that would take as long:
_STEP = 150_000  # what a step costs before it does anything, for each of the model's parameter tensors
_CHUNK = 20_000_000  # what it costs to set up a chunk
_WIDTHS = 4  # lanes in a span are so light that a chunk takes this many times more


class MixGradient(NamedTuple):
    """The gradient of `mix`. Each sample's output gradient is added to that sample's column."""

    grads: Tensor  # [lanes, rows, out]
    columns: Tensor  # [lanes, rows]

    def add_to(self, target: Tensor, scale: Tensor) -> None:
        target.scatter_add_(2, self.columns[:, None].expand(-1, target.shape[1], -1), (self.grads * scale).mT)


@dataclass(frozen=True)
class SpanLinear(Linear):
    """The first layer, while a lane trains the small matrix in place of its weights.

    `Batch.x` then holds the samples' dot products and not the samples. The layer's entry in `Batch.extra` says which
    column of `mix` belongs to each sample.
    """

    sample_shape: tuple[int, ...]

    def samples(self, batch: Batch) -> Tensor:
        return batch.x.new_full((), torch.nan).expand(len(batch.x), *self.sample_shape)

    def inputs(self, x: Tensor, dtype: torch.dtype, batch: Batch) -> Tensor:
        return batch.x.unflatten(0, (len(x), -1))  # in fp32 always, since the products nearly cancel

    def gradient(self, factors: Factors, state: LaneState, batch: Batch) -> MixGradient:
        return MixGradient(factors.grads, batch.extra[self.name][0].view(len(factors.grads), -1))

    def example(self, weights: dict[str, Tensor], batch: Batch, length: int) -> Batch:
        weights[self.name] = batch.share.new_zeros(*weights[self.name].shape[:2], length)
        columns = torch.zeros(len(batch.y), dtype=torch.int64)
        return batch._replace(x=batch.share.new_zeros(len(batch.y), length), extra={self.name: [columns]})


class Basis:
    """The samples and the start of each lane of a chunk, and their dot products, which are the layer's new inputs."""

    def __init__(self, feed: Feed, lanes: Lanes, starts: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`starts` is [groups, out, in]. Clients of about one size are worked out together, and padded to it."""
        _, out, features = starts.shape
        self.size, self.starts, self.group, self._matmul = int(lanes.sizes.max()), starts, lanes.group, matmul
        self._parts: list[tuple[np.ndarray, Tensor]] = []  # some lanes, and their samples
        self.products = starts.new_zeros(len(lanes), self.size, self.size + out)
        padded = np.minimum(round_up(lanes.sizes, 4), self.size)
        for size in np.unique(padded).tolist():
            own = np.flatnonzero(padded == size)
            rows = lanes.samples[lanes.first[own, None] + np.minimum(np.arange(size), lanes.sizes[own, None] - 1)]
            decoded = feed.decode(torch.from_numpy(rows.astype(np.int64).ravel()))
            samples, start = feed.shaped(decoded).reshape(len(own), size, features), self.start_of(own)
            with_start = matmul(samples.view(len(start), -1, features), start.mT)
            self.products[own, :size, :size] = matmul(samples, samples.mT)
            self.products[own, :size, -out:] = with_start.view(-1, size, out)
            self._parts.append((own, samples))

    def first_mix(self) -> Tensor:
        """The small matrix before training, [groups, out, size + out]: `mix` is 0 and `scale` is 1."""
        groups, out, _ = self.starts.shape
        return torch.cat([self.starts.new_zeros(out, self.size), torch.eye(out)], 1).expand(groups, -1, -1)

    def start_of(self, lanes: np.ndarray) -> Tensor:
        return picker(self.group[lanes], self.starts.device)(self.starts)

    def mixed_samples(self, mixes: Tensor) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Some lanes at a time, with their `mix @ samples`."""
        for own, samples in self._parts:
            yield own, self._matmul(mixes[..., : samples.shape[1]].index_select(0, torch.from_numpy(own)), samples)


class SpanChange(NamedTuple):
    """The layer's update, kept as the change of the small matrix until someone needs it as weights."""

    mixes: Tensor  # [lanes, out, size + out]: how far each lane's matrix has moved
    basis: Basis

    def stored(self) -> Sequence[Tensor]:
        return [self.mixes]

    def square_norm(self) -> Tensor:
        return self.dense().square_().sum((1, 2))

    def dense(self) -> Tensor:
        scales = self.mixes[:, :1, self.basis.size, None]
        changes = self.mixes.new_empty(len(self.mixes), *self.basis.starts.shape[1:])
        for own, mixed in self.basis.mixed_samples(self.mixes):
            changes[own] = mixed.addcmul_(self.basis.start_of(own), scales[own])
        return changes

    def weighted_sum(self, mixing: Mixing) -> Tensor:
        groups, slot = map(torch.from_numpy, np.unique(self.basis.group, return_inverse=True))
        mixes = self.mixes * by_lane(mixing.weight, self.mixes)
        scales = mixes.new_zeros(len(groups), 1, 1).index_add_(0, slot, mixes[:, :1, self.basis.size, None])
        sums = self.basis.starts.index_select(0, groups).mul_(scales)
        for own, mixed in self.basis.mixed_samples(mixes):
            sums.index_add_(0, slot[own], mixed)
        return sums


class SpanChunk(Chunk):
    def __init__(self, trainer: ChunkTrainer, starts: Tensors, lanes: Lanes, layout: BatchLayout, own: Own) -> None:
        assert isinstance(trainer.step, FusedStep) and trainer.step.found.first
        self._name = name = trainer.step.found.first
        self._basis = basis = Basis(trainer.feed, lanes, starts[name], trainer.step.matmul)
        super().__init__(trainer, {**starts, name: basis.first_mix()}, lanes, layout, own)
        columns = {name: torch.from_numpy(layout.item)}
        self.table = InputTable(basis.products.flatten(0, 1), np.arange(len(lanes)) * basis.size, columns)

    def inputs(self) -> Inputs:
        return self.table.looked_up(self.layout)

    def changes(self) -> Mapping[str, Change]:
        changes = super().changes()
        moved = changes[self._name]
        assert isinstance(moved, DenseChange)
        return {**changes, self._name: SpanChange(moved.values, self._basis)}


class Span(Acceleration):
    name = "span"
    _trainer: ChunkTrainer | None = None

    def claim(self, trainer: ChunkTrainer, lanes: Lanes, sorting: Sorting) -> Claim | None:
        step, shapes = trainer.step, trainer.step.forward.model.params
        if not (isinstance(step, FusedStep) and step.found.first) or trainer.feed.augment or step.optimizer.adam:
            return None
        if step.hooks.loss or not step.hooks.leaves_alone(step.found.first):  # a loss may read the samples
            return None
        name, seen = step.found.first, lanes.seen(trainer.extent.batch_size)
        if name in usually_shared(trainer, lanes):  # which is cheaper still, for the lanes that can
            seen = seen * (seen * sum(shapes[name]) >= shapes[name].numel())
        estimate = estimate_spans(lanes, seen, shapes, name)
        width = np.clip(CACHE_BYTES // estimate.bytes.astype(int), 1, _widest(trainer))
        return Claim(estimate.classes > 0, Sorting(estimate.classes, width, estimate.work.astype(int)))

    def trainer_for(self, trainer: ChunkTrainer, chunk: Lanes) -> ChunkTrainer:
        assert isinstance(trainer.step, FusedStep) and trainer.step.found.first
        if self._trainer is None:
            layer = SpanLinear(trainer.step.found.first, trainer.feed.shaped(trainer.feed.x).shape[1:])
            self._trainer = replace(trainer, step=trainer.step.with_layers(layer), begin=SpanChunk)
        self.used = True
        return self._trainer


def _widest(trainer: ChunkTrainer) -> int:
    width = trainer.width or 1
    return _WIDTHS * width if trainer.step.forward.stacked and not trainer.extent.chunk else width


class Estimate(NamedTuple):
    """Whether this acceleration pays for each lane, and what the lane then costs. Every array is [lanes].

    A chunk is padded to its largest client. So lanes are put into classes of similar size, and a chunk holds one class.
    """

    classes: np.ndarray  # 1 for sizes up to 32, 2 up to 128, 3 up to 512 and so on; 0 where a span would not pay
    work: np.ndarray  # what the lane then costs, in ordinary samples
    bytes: np.ndarray  # and the memory that it takes


def estimate_spans(lanes: Lanes, seen: np.ndarray, params: Mapping[str, torch.Size], name: str) -> Estimate:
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
    return Estimate(classes * pays, seen - saved / (3 * weights), memory)


ACCELERATION = Span
