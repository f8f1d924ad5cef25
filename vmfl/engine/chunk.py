"""Take one chunk of lanes through all its steps. A chunk is the lanes that train at once.

Accelerations work by replacing the fields and methods of the classes here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, picker, upload
from vmfl.engine.batches import BatchLayout, Call, Inputs, decoded_inputs, gather, lay_out, plan_batches
from vmfl.engine.hooks import Own
from vmfl.engine.indexing import IN_NUMPY, Indexing
from vmfl.engine.lanes import Lanes
from vmfl.engine.model import Tensors
from vmfl.engine.optimizers import HYPER, LaneState
from vmfl.engine.step import Batch, Step
from vmfl.engine.survey import ModelProperties
from vmfl.engine.updates import Change, TrainedChunk, Updates, dense_changes
from vmfl.utils.nested import map_tensors


class Chunk:
    """Lanes in training, each with its own copy of the weights."""

    def __init__(self, trainer: "ChunkTrainer", starts: Tensors, lanes: Lanes, layout: BatchLayout, own: Own) -> None:
        """`starts` are the weights [groups, ...] that the lanes' groups start from."""
        self.trainer, self.lanes, self.layout = trainer, lanes, layout
        model, pick = trainer.step.forward.model, picker(lanes.group, trainer.feed.device)
        self._start_of = lambda name: own.weights[name] if name in own.weights else pick(starts[name])
        hyper = upload(np.array([lanes.hyper[name] for name in HYPER]), model.device).to(model.dtype)
        weights = {name: trainer.allocate(one, len(lanes)).copy_(self._start_of(name)) for name, one in starts.items()}
        state = trainer.step.optimizer.start(weights, model.params, dict(zip(HYPER, hyper, strict=True)), own.anchor)
        self.state = state._replace(notes=trainer.in_lanes(own.notes, len(lanes)))

    def inputs(self) -> Inputs:
        return decoded_inputs(self.trainer.feed, self.layout)

    def complete(self, call: Call, batch: Batch) -> Batch:
        """The batch with whatever else this call needs."""
        return batch

    def changes(self) -> Mapping[str, Change]:
        """Each tensor's trained minus starting value. Call it once, after the last step: it overwrites `state`."""
        moved = {name: weight.sub_(self._start_of(name)) for name, weight in self.state.weights.items()}
        return dense_changes(moved, self.trainer.step.forward.model.params)


class StepLoop:
    """Calls the stacked step for one batch after another."""

    few_shapes = False  # see `plan_batches`

    def __call__(self, chunk: Chunk) -> list[Tensor]:
        """The losses of all calls."""
        state_of = cache(lambda low, high: some_lanes(chunk.state, low, high))
        losses = []
        for calls, batch in gather(chunk.trainer.feed, chunk.lanes, chunk.layout, chunk.inputs()):
            call = Call(*calls[0].tolist())
            losses.append(chunk.trainer.step(state_of(call.low, call.high), chunk.complete(call, batch)))
        return losses


def some_lanes(state: LaneState, low: int, high: int) -> LaneState:
    """The state of some of the lanes. It is a view, so a step on it updates `state`."""
    return map_tensors(lambda tensor: tensor[low:high], state)


def empty_lanes(like: Tensor, lanes: int) -> Tensor:
    return like.new_empty(lanes, *like.shape[1:])


class Extent(NamedTuple):
    """How large a task's work can be. It sizes the chunks."""

    batch_size: int
    largest_client: int  # in samples
    most_lanes: int  # in a round
    chunk: int | None = None  # the user's limit on the lanes that are trained at once

    @property
    def rows(self) -> int:
        """Of the largest batch."""
        return min(self.batch_size, self.largest_client)


@dataclass(frozen=True, eq=False)
class ChunkTrainer:
    step: Step
    properties: ModelProperties
    feed: Feed
    extent: Extent
    weight_bytes: int  # that a lane keeps in place of the model's weights
    width: int | None = None  # the most lanes in a chunk; None until it is chosen
    allocate: Callable[[Tensor, int], Tensor] = empty_lanes  # memory for a tensor [groups, ...] in so many lanes
    begin: Callable[["ChunkTrainer", Tensors, Lanes, BatchLayout, Own], Chunk] = Chunk
    loop: StepLoop = StepLoop()  # noqa: RUF009 (it has no state)
    indexing: Indexing = IN_NUMPY

    def __call__(self, starts: Tensors, lanes: Lanes, own: Own = Own()) -> TrainedChunk:
        batches = plan_batches(
            lanes,
            self.extent.batch_size,
            pad=self.properties.paddable,
            fewest_rows=self.properties.fewest_rows,
            few_shapes=self.loop.few_shapes,
        )
        layout = lay_out(lanes, batches, self.feed.augment is not None, self.indexing)
        chunk = self.begin(self, starts, lanes, layout, own)
        losses = torch.cat([torch.empty(0, device=self.feed.device), *self.loop(chunk)])
        updates = Updates(chunk.changes(), self.step.forward.model.params, lanes.group)
        losses = losses.index_select(0, upload(layout.real, losses.device))
        return TrainedChunk(updates, layout.trained, layout.lane[layout.real], layout.item[layout.real], losses)

    def in_lanes(self, tensors: Any, lanes: int) -> Any:
        """Nested tensors [lanes or 1, ...] that are only read, in the memory layout that the step expects."""

        def laid_out(tensor: Tensor) -> Tensor:
            room = self.allocate(tensor, lanes)
            return tensor if (tensor.shape, tensor.stride()) == (room.shape, room.stride()) else room.copy_(tensor)

        return map_tensors(laid_out, tensors)

    @cached_property
    def in_fp32(self) -> "ChunkTrainer":
        """The same way of training, without bf16."""
        return replace(self, step=replace(self.step, forward=replace(self.step.forward, bf16=False)))
