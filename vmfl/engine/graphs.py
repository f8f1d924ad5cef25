"""CUDA graphs: a whole step launched as one."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vmfl.engine.step import Tensors

MOST_GRAPHS = 256


def capture(work: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """Record `work` without running it. The result runs it, on the same memory each time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        result = work()

    def launch() -> Tensor:
        graph.replay()
        return result

    return launch


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


class Graphs:
    """Wraps a replay. A graph reads fixed addresses, so the lanes' tensors must come from `buffer`.

    Rates and keys are tensors that the graph reads anew at each launch. A shape runs without a graph the first time,
    which also warms up its kernels.
    """

    def __init__(self, bind: Callable[..., Callable[..., Tensor]], width: int) -> None:
        self._bind, self._width = bind, width
        self._pool = new_pool()
        self._buffers: dict[str, Tensor] = {}
        self._seen: Counter[tuple] = Counter()
        self._graphs: dict[tuple, tuple[list[Tensor], Callable[[], Tensor]]] = {}

    def buffer(self, name: str, lanes: int, make: Callable[[int], Tensor]) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = make(self._width)
        return self._buffers[name][:lanes]

    def __call__(self, fixed: Tensors, state: Tensors, lanes: int, rows: int) -> Callable[..., Tensor]:
        shape = fixed["lr"].storage_offset(), lanes, rows

        def step(past: int, count: int, *batch: Tensor) -> Tensor:
            if shape not in self._graphs:
                self._seen[shape] += 1
                if self._seen[shape] == 1 or len(self._graphs) == MOST_GRAPHS:
                    return self._bind(fixed, state, lanes, rows)(past, count, *batch)
                held = [tensor.clone() for tensor in batch]
                launch = capture(lambda: self._bind(fixed, state, lanes, rows)(past, count, *held), self._pool)
                self._graphs[shape] = held, launch
            inputs, launch = self._graphs[shape]
            for target, tensor in zip(inputs, batch, strict=True):
                target.copy_(tensor)
            return launch().clone()

        return step
