"""CUDA graphs: the hundreds of small kernels of a stacked step, captured once for each shape and launched as one.

A graph works on fixed addresses. So a chunk's state is copied into buffers that stay, and each batch into others.
Rates and dropout keys are tensors there, which the graph reads anew at each launch. Three rules keep this safe:

- Graphs are launched one after another, on the one stream that everything else runs on. They share a memory pool and
  a cuBLAS workspace, so no two may run at once.
- Destroying a graph frees that workspace under all the others (pytorch/pytorch#193402). So every graph of the process,
  even one whose capture failed, is held in one place, and they are only ever destroyed together.
- The garbage collector is off during a capture, since freeing a graph then would spoil it.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.engine.acceleration import Acceleration, Unsupported
from vmfl.engine.batches import Call, gather
from vmfl.engine.chunk import Chunk, ChunkTrainer, StepLoop, some_lanes
from vmfl.engine.optimizers import LaneState
from vmfl.engine.step import Batch, Step
from vmfl.utils.errors import brief
from vmfl.utils.nested import map_tensors, tensors_in

MOST_GRAPHS = 256  # for each task


class Captured(NamedTuple):
    launch: Callable[[], Tensor]  # returns the losses, which the next launch of any graph may overwrite
    batch: Batch  # what it reads


class Store:
    """All the graphs of this process, and the memory that they work on."""

    def __init__(self) -> None:
        self.graphs: list[Any] = []
        self.states: dict[Step, LaneState] = {}
        self.captured: dict[Step, dict[tuple, Captured]] = {}
        self._options: dict[str, Any] = {}

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record `work` without running it."""
        # On a stream of our own, so that destroying these graphs cannot harm any that the calling program has.
        self._options = self._options or {"pool": torch.cuda.graph_pool_handle(), "stream": torch.cuda.Stream()}
        self.graphs.append(graph := torch.cuda.CUDAGraph())
        back_on_this_stream = torch.cuda.stream(torch.cuda.current_stream())  # which a failed capture forgets
        with (
            back_on_this_stream,
            _no_collection(),
            torch.cuda.graph(graph, capture_error_mode="thread_local", **self._options),
        ):
            result = work()

        def launch() -> Tensor:
            graph.replay()
            return result

        return launch

    def clear(self) -> None:
        if self.graphs:
            torch.cuda.synchronize()
        self.captured.clear()
        self.graphs.clear()
        self.states.clear()
        self._options = {}


STORE = Store()


class GraphLoop(StepLoop):
    few_shapes = True

    def __call__(self, chunk: Chunk) -> list[Tensor]:
        trainer, lanes = chunk.trainer, chunk.lanes
        step, width = trainer.step, trainer.width or 1
        if step not in STORE.states:
            STORE.states[step] = map_tensors(lambda tensor: trainer.allocate(tensor, width), chunk.state)
        state = some_lanes(STORE.states[step], 0, len(lanes))
        torch._foreach_copy_(tensors_in(state), tensors_in(chunk.state))
        captured = STORE.captured.setdefault(step, {})

        def take_results(low: int, high: int) -> None:
            results, trained = ([one[low:high] for one in own.weights.values()] for own in (chunk.state, state))
            torch._foreach_copy_(results, trained)

        losses, at_work = [], len(lanes)
        for calls, batch in gather(trainer.feed, lanes, chunk.layout, chunk.inputs()):
            call = Call(*calls[0].tolist())
            if lanes.steps[at_work - 1] <= call.step:  # from now on, the lanes that have finished only fill the calls
                before, at_work = at_work, int(np.count_nonzero(lanes.steps > call.step))
                take_results(at_work, before)
            shape = call.high, call.rows, torch.backends.cuda.matmul.fp32_precision
            if call.low > 0 or (shape not in captured and len(captured) >= MOST_GRAPHS):  # shapes that seldom recur
                losses.append(step(some_lanes(state, call.low, call.high), batch))
                continue
            if shape not in captured:
                captured[shape] = _captured(step, some_lanes(state, 0, call.high), batch)
            for target, tensor in zip(tensors_in(captured[shape].batch), tensors_in(batch), strict=True):
                target.copy_(tensor)
            losses.append(captured[shape].launch().clone())
        take_results(0, at_work)
        return losses


def _captured(step: Step, state: LaneState, batch: Batch) -> Captured:
    """The step first runs on copies, so that libraries and caches set themselves up outside the graph."""

    def rehearse() -> None:
        step(*map_tensors(Tensor.clone, (state, batch)))

    rehearse()
    held = map_tensors(Tensor.clone, batch)
    try:
        with _refusing_to_wait():  # a failed capture can leave CUDA unusable, so find out beforehand
            rehearse()
        return Captured(STORE.capture(partial(step, state, held)), held)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Unsupported(CudaGraphs.name, f"its step cannot be captured ({brief(error)[:120]})") from error


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise an error wherever the host would wait for the device, which it cannot do during a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_collection() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CudaGraphs(Acceleration):
    name = "cuda_graphs"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        self.used = True
        return replace(trainer, loop=GraphLoop())

    def release(self) -> None:
        STORE.clear()
        torch.cuda.empty_cache()


ACCELERATION = CudaGraphs
