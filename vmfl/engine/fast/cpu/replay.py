"""Record the tensor operations of a step once, and then repeat them with no vmap, autograd or modules in between.

For a small model, most of a step's time goes to those layers of PyTorch and not to arithmetic. Yet every step ends up
calling the same low-level operations. `trace.py` records them, and `straight_line.py` writes a function that calls them
directly. That function is the *replay*, and one call of it takes many steps.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import channels_first
from vmfl.engine.acceleration import Acceleration, Unsupported
from vmfl.engine.batches import Call, gather
from vmfl.engine.chunk import Chunk, ChunkTrainer, StepLoop, some_lanes
from vmfl.engine.fast.cpu.fused_linear import FusedStep
from vmfl.engine.fast.cpu.input_table import InputTable
from vmfl.engine.fast.cpu.large_base import has_large_base
from vmfl.engine.fast.cpu.straight_line import Replayed, Rewrite, straight_line
from vmfl.engine.fast.cpu.trace import Untraceable
from vmfl.engine.model import Tensors
from vmfl.engine.optimizers import HYPER, LaneState
from vmfl.engine.predictor import Predictor
from vmfl.engine.step import Batch
from vmfl.utils.nested import map_tensors, tensors_in
from vmfl.utils.ragged import ranges, starts

_TABLE_BYTES = 2**25
_RECORDING = threading.Lock()


@dataclass(frozen=True, eq=False)
class Recorder:
    """Keeps the replays that have been recorded. Other accelerations add `rewrites` of the recorded operations."""

    rewrites: tuple[Rewrite, ...] = ()
    _replays: dict[Any, Replayed] = field(default_factory=dict, init=False)

    def replay(self, key: Any, function: Callable, example: Callable, rows: int) -> Replayed:
        if key not in self._replays:
            with _RECORDING:
                try:
                    self._replays[key] = self._replays.get(key) or straight_line(function, example, self.rewrites, rows)
                except Untraceable as error:
                    raise Unsupported(Replay.name, f"its step cannot be recorded: {error}") from error
        return self._replays[key]


class ReplayLoop(Recorder, StepLoop):
    @torch.enable_grad()  # without it, oneDNN's LSTM keeps nothing for the backward pass
    def __call__(self, chunk: Chunk) -> list[Tensor]:
        trainer, layout = chunk.trainer, chunk.layout
        replayed = self.replay(trainer, trainer.step, partial(_example, trainer), trainer.extent.batch_size)
        state, state_of = tensors_in(chunk.state), cache(partial(some_lanes, chunk.state))
        # A recording says nothing about code that treats an axis of size 1 apart, so lone samples are not replayed.
        many_rows = layout.calls[:, -1] > 1
        all_alike = type(chunk).complete is Chunk.complete  # no call needs anything of its own
        table = _table(chunk) if all_alike else None
        inputs = table.row_numbers(layout) if table else chunk.inputs()
        losses = []
        for calls, batch in gather(trainer.feed, chunk.lanes, layout, inputs, many_rows & all_alike):
            call = Call(*calls[0].tolist())
            batch = chunk.complete(call, batch)
            if call.rows > 1:
                losses.append(replayed(state, table and table.values, _repeats(calls), tensors_in(batch)))
            else:
                batch = batch._replace(x=table.values[batch.x]) if table else batch
                losses.append(trainer.step(state_of(call.low, call.high), batch))
        return losses


@dataclass(frozen=True, eq=False)
class ReplayedPredict(Recorder):
    eager: Callable[..., Any] = field(kw_only=True)

    def __call__(self, predictor: Predictor, tensors: Tensors, x: Tensor, stacked: bool) -> Any:
        if len(x) == 1:
            return self.eager(predictor, tensors, x, stacked)

        def example(lanes: int, rows: int, length: int) -> tuple[Tensors, Tensor]:
            predictor.forward.model.instance(training=False)  # made now, or the recording would hold its making
            own = {name: torch.stack([one[0]] * lanes) if stacked else one.clone() for name, one in tensors.items()}
            return own, predictor.feed.example(rows)[0]

        replayed = self.replay(stacked, partial(self.eager, predictor, stacked=stacked), example, predictor.rows)
        state = [*tensors.values()]
        return replayed(state, None, [(0, len(state[0]) if stacked else 1, len(x), 1)], [x])


class Replay(Acceleration):
    name = "replay"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        # A recording would freeze whatever the model computes from the size of its batch.
        self.used = not (trainer.properties.reads_batch_size or has_large_base(trainer.step.forward.model))
        return replace(trainer, loop=ReplayLoop()) if self.used else trainer

    def evaluation(self, predictor: Predictor) -> Predictor:
        properties = predictor.properties
        self.used = not (properties.output_shape is None or properties.reads_batch_size or properties.draws_in_eval)
        self.used = self.used and not has_large_base(predictor.forward.model)
        return replace(predictor, predict=ReplayedPredict(eager=predictor.predict)) if self.used else predictor


class Rewriting(Acceleration):
    """An acceleration that changes the recorded operations, in training and in evaluation alike."""

    def rewrite(self, traces: Sequence[Any], growth: float) -> bool:
        """See `Rewrite`. It returns whether it changed anything."""
        raise NotImplementedError

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        return replace(trainer, loop=self._added_to(trainer.loop))

    def evaluation(self, predictor: Predictor) -> Predictor:
        return replace(predictor, predict=self._added_to(predictor.predict))

    def _added_to(self, recorder: Any) -> Any:
        def rewrite(traces: Sequence[Any], growth: float) -> None:
            before, self.used = self.used, True  # should it raise an error, it is then among the suspects
            self.used = self.rewrite(traces, growth) or before

        return replace(recorder, rewrites=(*recorder.rewrites, rewrite)) if isinstance(recorder, Recorder) else recorder


def _example(trainer: ChunkTrainer, lanes: int, rows: int, length: int) -> tuple[LaneState, Batch]:
    """The arguments of a step of these sizes."""
    step, model = trainer.step, trainer.step.forward.model
    step.make_modules()  # now, or the recording would hold their making
    lanes = lanes if step.forward.stacked else 1
    x, y = trainer.feed.example(lanes * rows)
    batch = Batch(x, y, torch.ones(len(x)), torch.arange(lanes))
    start = model.initial_tensors()
    weights = {name: trainer.allocate(tensor[None], lanes).copy_(tensor) for name, tensor in start.items()}
    for layer in step.layers.values() if isinstance(step, FusedStep) else ():
        batch = layer.example(weights, batch, length)
    hyper = {name: torch.ones(lanes, dtype=model.dtype) for name in HYPER}
    notes = trainer.in_lanes(map_tensors(lambda tensor: tensor[None].clone(), step.hooks.notes), lanes)
    return step.optimizer.start(weights, model.params, hyper)._replace(notes=notes), batch


def _table(chunk: Chunk) -> InputTable | None:
    """The chunk's own table, or its decoded samples if they are used several times. A step then looks up its batch."""
    trainer, lanes, feed = chunk.trainer, chunk.lanes, chunk.trainer.feed
    if table := getattr(chunk, "table", None):
        return table
    samples = int(lanes.sizes.sum())
    reused = lanes.seen(trainer.extent.batch_size).sum() > 2 * samples and not feed.augment
    # Rows that are looked up come out channels-first, so that must be the layout which the step was recorded with.
    as_recorded = feed.shaped(feed.x).is_contiguous() and trainer.step.forward.arrange_inputs is channels_first
    if not (reused and as_recorded and samples * feed.sample_bytes <= _TABLE_BYTES):
        return None
    rows = lanes.samples[ranges(lanes.first, lanes.sizes)].astype(np.int64, copy=False)
    return InputTable(feed.shaped(feed.decode(torch.from_numpy(rows))), starts(lanes.sizes))


def _repeats(calls: np.ndarray) -> list[tuple[int, int, int, int]]:
    """(low, lanes, rows, count) for each stretch of calls that have the same lanes and rows."""
    if len(calls) == 1:
        _, low, high, rows = calls[0].tolist()
        return [(low, high - low, rows, 1)]
    heads = np.flatnonzero(np.diff(calls[:, 1:], axis=0, prepend=-1).any(1))
    _, low, high, rows = calls[heads].T
    return [*map(tuple, np.stack([low, high - low, rows, np.diff(heads, append=len(calls))], 1).tolist())]


ACCELERATION = Replay
