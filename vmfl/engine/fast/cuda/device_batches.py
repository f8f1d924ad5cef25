"""Shuffles a large chunk's samples and lays out its batches on the GPU. The batches are the same as from the host.

The host then has work for each step of each lane, but none for each sample.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.acceleration import Acceleration, Claim
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.indexing import Indexing
from vmfl.engine.lanes import Lanes, Sorting
from vmfl.utils.ragged import starts

FEWEST_SAMPLES = 2**15  # in a chunk: an estimate of where NumPy's work outweighs launching these kernels


class OnDevice(Indexing):
    """Every result's length is known on the host, so nothing here waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last: tuple[np.ndarray, Tensor] | None = None

    def put(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def put_samples(self, samples: np.ndarray) -> Tensor:
        if not self._last or self._last[0] is not samples:
            self._last = samples, self.put(samples)
        return self._last[1]

    def counting(self, counts: np.ndarray) -> tuple[Tensor, Tensor]:
        total, (repeats, first) = int(counts.sum()), self.put(np.array([counts, starts(counts)]))
        owners = torch.repeat_interleave(repeats, output_size=total)
        return owners, torch.arange(total, device=self.device) - first[owners]

    def places_of(self, marks: Tensor, count: int) -> Tensor:
        return marks.nonzero_static(size=count)[:, 0]

    def sorted_by(self, values: Tensor, keys: Tensor) -> Tensor:
        return values[keys.argsort(stable=True)]


class DeviceBatches(Acceleration):
    name = "device_batches"

    def __init__(self) -> None:
        self._on_device = cache(lambda trainer: replace(trainer, indexing=OnDevice(trainer.feed.device)))

    def claim(self, trainer: ChunkTrainer, lanes: Lanes, sorting: Sorting) -> Claim | None:
        """Data that is streamed must be gathered on the host, which would have to wait for its rows."""
        applies = trainer.feed.store == trainer.feed.device and _is_large(trainer, lanes)
        return Claim(np.ones(len(lanes), bool), sorting) if applies else None

    def trainer_for(self, trainer: ChunkTrainer, chunk: Lanes) -> ChunkTrainer:
        if not _is_large(trainer, chunk):
            return trainer
        self.used = True
        return self._on_device(trainer)


def _is_large(trainer: ChunkTrainer, lanes: Lanes) -> bool:
    return int(lanes.seen(trainer.extent.batch_size).sum()) >= FEWEST_SAMPLES


ACCELERATION = DeviceBatches
