"""Keep freed memory in the process. glibc hands large blocks back, and the next step must fault them in again.

glibc has options against that, but they cannot be read or put back. Two ordinary allocations do as well:

- Once a program has freed a block of up to 32 MiB, glibc serves blocks of that size from its heaps.
- A heap shrinks only from its end. So each thread grows its heap, and holds on to the last block until the run is over.

None of that memory is written to, so only what the run then uses is ever resident.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer

_BLOCK_BYTES = 2**25 - 2**13
_BLOCKS = 24


class KeepMemory(Acceleration):
    name = "keep_memory"

    def __init__(self) -> None:
        self._last_blocks: dict[int, list[Tensor]] = {}  # by thread

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        self.used = True
        self._grow_this_threads_heap()
        return replace(trainer, allocate=partial(self._allocate, trainer.allocate))

    def release(self) -> None:
        self._last_blocks.clear()

    def _allocate(self, allocate: Callable[[Tensor, int], Tensor], like: Tensor, lanes: int) -> Tensor:
        if threading.get_ident() not in self._last_blocks:
            self._grow_this_threads_heap()
        return allocate(like, lanes)

    def _grow_this_threads_heap(self) -> None:
        kept = self._last_blocks[threading.get_ident()] = []
        with suppress(RuntimeError):  # there is a limit on the address space
            torch.empty(_BLOCK_BYTES, dtype=torch.uint8)
            kept += [torch.empty(_BLOCK_BYTES - 2**16, dtype=torch.uint8) for _ in range(_BLOCKS)][-1:]


ACCELERATION = KeepMemory
