"""Keep freed memory in the process. glibc hands large blocks back, and the next step must fault them in again.

glibc adapts by itself: once a program has freed a block of up to 32 MiB, it serves blocks of that size from its heap,
and keeps twice as much free. Any large tensor has that effect, so all it takes is to free one. No option is set.
"""

import torch

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer


class KeepMemory(Acceleration):
    name = "keep_memory"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        torch.empty(2**25 - 2**13, dtype=torch.uint8)
        self.used = True
        return trainer


ACCELERATION = KeepMemory
