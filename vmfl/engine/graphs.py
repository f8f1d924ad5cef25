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

    def __call__(self, fixed: Tensors, state: Tensors, table: None) -> Callable[..., Tensor]:
        direct = self._bind(fixed, state)

        def step(calls: list[tuple], past: int, *batch: Tensor) -> Tensor:
            (shape,) = calls
            if shape not in self._graphs:
                self._seen[shape] += 1
                if self._seen[shape] == 1 or len(self._graphs) == MOST_GRAPHS:
                    return direct(calls, past, *batch)
                held = [tensor.clone() for tensor in batch]
                self._graphs[shape] = held, capture(lambda: direct(calls, past, *held), self._pool)
            inputs, launch = self._graphs[shape]
            for target, tensor in zip(inputs, batch, strict=True):
                target.copy_(tensor)
            return launch().clone()

        return step
