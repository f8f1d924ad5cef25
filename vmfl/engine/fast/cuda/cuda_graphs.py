"""CUDA graphs: the hundreds of small kernels of a stacked step, captured once for each shape and launched as one.
Where a step is short, one graph holds several steps.

A graph works on fixed addresses. So a chunk's state is copied into buffers that stay, and each batch into others.
Rates and dropout keys are tensors there, which the graph reads anew at each launch. Three rules keep this safe:

- Graphs are launched one after another, on the one stream that everything else runs on. They share a memory pool and
  a cuBLAS workspace, so no two may run at once.
- Destroying a graph frees that workspace under all the others (pytorch/pytorch#193402). So every graph of the process,
  even one whose capture failed, is held in one place, and they are only ever destroyed together.
- The garbage collector is off during a capture, since freeing a graph then would spoil it.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.engine.acceleration import Acceleration, Unsupported
from vmfl.engine.batches import Call, gather
from vmfl.engine.chunk import Chunk, ChunkTrainer, StepLoop, some_lanes
from vmfl.engine.optimizers import LaneState
from vmfl.engine.step import Batch, Step
from vmfl.engine.work import Observer
from vmfl.utils import collector
from vmfl.utils.errors import brief
from vmfl.utils.nested import map_tensors, tensors_in
from vmfl.utils.ragged import owners

MOST_SHAPES = 256  # that are captured for each task
_MOST_STEPS = 16  # in one graph
_OPERATIONS_IN_A_GRAPH = 200  # of several steps. Beside so many, the fixed cost of a launch no longer matters
_ALIGNMENT = 256  # numbers


class Captured(NamedTuple):
    launch: Callable[[], Tensor]  # returns the losses, which the next launch of any graph may overwrite
    inputs: list[Tensor]  # the batches that it reads: each tensor is [steps, ...]


class StepGraphs:
    """The graphs of one step, and the state of the lanes that they all work on."""

    def __init__(self, step: Step, state: LaneState) -> None:
        self.step, self.state = step, state
        self.captured: dict[tuple, dict[int, Captured]] = {}  # by shape, and then by the number of steps
        self.most_steps = 1  # in a graph, until a rehearsal has shown how long a step is

    def run(self, call: Call, count: int, batch: Batch) -> Tensor:
        """Take `count` steps of the same shape, whose batches lie end to end. Returns their losses."""
        batches = map_tensors(lambda tensor: tensor.unflatten(0, (count, -1)), batch)
        shape = call.high, call.rows, torch.backends.cuda.matmul.fp32_precision
        if call.low > 0 or (shape not in self.captured and len(self.captured) >= MOST_SHAPES):  # these seldom recur
            return _steps(self.step, some_lanes(self.state, call.low, call.high), batches)
        if shape not in self.captured:
            self._rehearse(some_lanes(self.state, 0, call.high), map_tensors(itemgetter(0), batches))
            self.captured[shape] = {}
        if count not in self.captured[shape]:
            held = map_tensors(_aligned_like, batches)
            with _as_unsupported():
                launch = STORE.capture(partial(_steps, self.step, some_lanes(self.state, 0, call.high), held))
            self.captured[shape][count] = Captured(launch, tensors_in(held))

        graph = self.captured[shape][count]
        for target, tensor in zip(graph.inputs, tensors_in(batches), strict=True):
            target.copy_(tensor)
        return graph.launch().clone()

    def _rehearse(self, state: LaneState, batch: Batch) -> None:
        """Run the step on copies, so that libraries and caches set themselves up outside any graph."""
        copies = map_tensors(Tensor.clone, (state, batch))
        self.step(*copies)
        # A failed capture can leave CUDA unusable, so find out beforehand.
        with _as_unsupported(), _refusing_to_wait(), _Counter() as counter:
            self.step(*copies)
        fitting = min(max(_OPERATIONS_IN_A_GRAPH // counter.operations, 1), _MOST_STEPS)
        self.most_steps = 2 ** (fitting.bit_length() - 1)


class _Counter(Observer):
    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += not function.is_view
        return function(*args, **(kwargs or {}))


class Store:
    """All the graphs of this process, and the memory that they work on."""

    def __init__(self) -> None:
        self.graphs: list[Any] = []
        self.steps: dict[Step, StepGraphs] = {}
        self._options: dict[str, Any] = {}

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record `work` without running it."""
        # On a stream of our own, so that destroying these graphs cannot harm any that the calling program has.
        self._options = self._options or {"pool": torch.cuda.graph_pool_handle(), "stream": torch.cuda.Stream()}
        self.graphs.append(graph := torch.cuda.CUDAGraph())
        back_on_this_stream = torch.cuda.stream(torch.cuda.current_stream())  # which a failed capture forgets
        with (
            back_on_this_stream,
            collector.paused(),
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
        self.graphs.clear()
        self.steps.clear()
        self._options = {}


STORE = Store()


class GraphLoop(StepLoop):
    few_shapes = True

    def __call__(self, chunk: Chunk) -> list[Tensor]:
        trainer, lanes, layout = chunk.trainer, chunk.lanes, chunk.layout
        if trainer.step not in STORE.steps:
            state = map_tensors(lambda tensor: trainer.allocate(tensor, trainer.width or 1), chunk.state)
            STORE.steps[trainer.step] = StepGraphs(trainer.step, state)
        graphs = STORE.steps[trainer.step]
        _copy_lanes(graphs.state, chunk.state, 0, len(lanes))

        at_work = lanes.at_work(layout.calls[:, 0])
        stretch = _stretches(layout.calls, at_work, graphs.most_steps)
        losses, done, unfinished = [], 0, len(lanes)
        for calls, batch in gather(trainer.feed, lanes, layout, chunk.inputs(), stretch=stretch):
            if at_work[done] < unfinished:  # from now on, the lanes that have finished only fill the calls
                _copy_lanes(chunk.state, graphs.state, at_work[done], unfinished)
            unfinished, done = at_work[done], done + len(calls)
            losses.append(graphs.run(Call(*calls[0].tolist()), len(calls), batch))
        _copy_lanes(chunk.state, graphs.state, 0, unfinished)
        return losses


def _copy_lanes(target: LaneState, source: LaneState, low: int, high: int) -> None:
    targets, sources = ([tensor[low:high] for tensor in tensors_in(state)] for state in (target, source))
    torch._foreach_copy_(targets, sources)


def _stretches(calls: np.ndarray, at_work: np.ndarray, most: int) -> np.ndarray:
    """For each call, a number that it shares with the other calls of its graph.

    A graph's calls have one shape, and no lane finishes between them. Their count is a power of two, so that a few
    graphs serve all counts: 22 like calls become 16, 4 and 2.
    """
    kinds = np.column_stack([calls[:, 1:], at_work])
    heads = np.flatnonzero(np.diff(kinds, axis=0, prepend=-1).any(1))
    counts = []
    for alike in np.diff(heads, append=len(calls)).tolist():
        whole, rest = divmod(alike, most)
        counts += [most] * whole + [2**bit for bit in reversed(range(rest.bit_length())) if rest & 2**bit]
    return owners(np.array(counts, int))


def _steps(step: Step, state: LaneState, batches: Batch) -> Tensor:
    """Take a step for each of `batches`, whose tensors are [steps, ...]. Returns the losses, end to end."""
    losses = [step(state, map_tensors(itemgetter(number), batches)) for number in range(len(batches.keys))]
    return torch.cat(losses) if losses[1:] else losses[0]


def _aligned_like(tensor: Tensor) -> Tensor:
    """Zeros [steps, ...] in which each step's part is aligned like a new tensor: libraries pick kernels by that."""
    one = torch.empty_like(tensor[0], device="meta")
    apart = -(-one.numel() // _ALIGNMENT) * _ALIGNMENT
    return tensor.new_zeros(len(tensor) * apart).as_strided(tensor.shape, (apart, *one.stride()))


@contextmanager
def _as_unsupported() -> Iterator[None]:
    try:
        yield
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


class CudaGraphs(Acceleration):
    name = "cuda_graphs"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        self.used = True
        return replace(trainer, loop=GraphLoop())

    def release(self) -> None:
        STORE.clear()
        torch.cuda.empty_cache()


ACCELERATION = CudaGraphs
