"""A *fast path* is one task's stacked step, with some accelerations plugged in. It decides how lanes become chunks."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from vmfl.engine.acceleration import Acceleration, accelerations
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.lanes import Lanes, Sorting, chunk_cost, cut_into_chunks

CACHE_BYTES = 48 * 2**20  # what a chunk should keep within on a CPU
MOST_LANES = {"cpu": 64, "cuda": 1024}


class ChunkTask(NamedTuple):
    trainer: ChunkTrainer
    lanes: np.ndarray  # their numbers among those of the round
    kind: int  # lanes of one kind may share a chunk
    cost: float


class FastPath:
    def __init__(self, bare: ChunkTrainer, without: Collection[str], width: int | None) -> None:
        """`bare` has no accelerations. Without a `width`, it is chosen to fit the device."""
        self.bare, self.without = bare, tuple(without)
        self.accelerations = accelerations(bare.feed.device.type, without)
        trainer = replace(bare, width=width)
        for acceleration in self.accelerations:
            trainer = acceleration.training(trainer)
        self.width = trainer.width or fitting_width(trainer)
        step = replace(trainer.step, forward=replace(trainer.step.forward, stacked=self.width > 1))
        self.trainer = replace(trainer, step=step, width=self.width)

    @property
    def used(self) -> list[str]:
        return [acceleration.name for acceleration in self.accelerations if acceleration.used]

    def divide(self, lanes: Lanes, workers: int) -> list[ChunkTask]:
        """Cut a round's lanes into chunks, each with the trainer for it."""
        trainer, seen = self.trainer, lanes.seen(self.trainer.extent.batch_size)
        sorting = Sorting(kind=np.zeros(len(lanes), int), width=np.full(len(lanes), self.width), work=seen)
        owners: list[Acceleration | None] = [None]
        owner = np.zeros(len(lanes), int)
        for acceleration in self.accelerations:
            if claim := acceleration.claim(trainer, lanes, sorting):
                owner[claim.lanes] = len(owners)
                owners.append(acceleration)
                sorting = Sorting(*np.where(claim.lanes, claim.sorting, sorting))
        sorting = sorting._replace(kind=sorting.kind * len(owners) + owner)

        bytes_each = trainer.properties.activation_bytes + trainer.feed.sample_bytes
        tasks = []
        for index in cut_into_chunks(lanes, sorting, seen, workers):
            claimant = owners[owner[index[0]]]
            own = claimant.trainer_for(trainer, lanes.take(index)) if claimant else trainer
            tasks.append(ChunkTask(own, index, sorting.kind[index[0]], chunk_cost(index, sorting, seen) * bytes_each))
        return tasks

    def release(self) -> None:
        for acceleration in self.accelerations:
            acceleration.release()


def fitting_width(trainer: ChunkTrainer) -> int:
    """As many lanes as keep a CPU's cache warm, or fill a quarter of a GPU's memory.

    It goes by all of the GPU's memory and not by what is free, so that a command gives the same numbers every day.
    """
    device, extent = trainer.feed.device, trainer.extent
    weights = trainer.weight_bytes * (1 + trainer.step.optimizer.copies)
    activations = extent.rows * (trainer.properties.activation_bytes + trainer.feed.sample_bytes)
    if device.type == "cuda":
        fitting = torch.cuda.mem_get_info(device)[1] // 4 // (6 * weights + 6 * activations)
        width = 1 << max(fitting.bit_length() - 1, 0)
    else:
        # A few large lanes already outweigh a step's fixed cost.
        width = min(CACHE_BYTES // (weights + activations), max(5, CACHE_BYTES // (2 * activations)))
    return max(1, min(width, extent.most_lanes, MOST_LANES[device.type]))
