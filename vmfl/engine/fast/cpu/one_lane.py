"""Train one lane at a time on each core, without vmap, for models that stacking would slow down.

Without vmap, a model keeps PyTorch's own kernels. Its fused LSTM kernel is faster than an LSTM that is unrolled for
many lanes, and a large convolution is faster alone than as one group of many. So is any convolution in three
dimensions, which `channels_last` does not cover. And where vmap has no rule for an operation, it would only loop over
the lanes.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cpu.channels_last import convolution_work
from vmfl.engine.survey import ROWS, ModelProperties

# In multiplications for one batch:
_LARGE_LSTM = 3_000_000
_LARGE_CONVOLUTIONS = 40_000_000


class OneLane(Acceleration):
    name = "one_lane"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        properties, rows, model = trainer.properties, trainer.extent.rows, trainer.step.forward.model
        # Lanes that keep less than a whole model share the rest, which they can only do side by side.
        sharing = trainer.weight_bytes < model.bytes_in_fp32
        large_convolutions = rows * convolution_work(properties) > _LARGE_CONVOLUTIONS and not sharing
        large_lstm = rows * _lstm_work(properties) > _LARGE_LSTM
        volumes = any(call.function in (F.conv3d, F.conv_transpose3d) for call in properties.calls)
        better_alone = properties.vmap_loops or large_convolutions or large_lstm or volumes
        self.used = better_alone and trainer.width in (None, 1)
        return replace(trainer, width=1) if self.used else trainer


def _lstm_work(properties: ModelProperties) -> int:
    """Multiplications for each sample. The tensors of a call are its inputs, two states, and then its weights."""
    shapes = [call.shapes for call in properties.calls if call.function is torch.lstm]
    return sum(x[:-1].numel() * sum(weight.numel() for weight in weights) for x, _, _, *weights in shapes) // ROWS


ACCELERATION = OneLane
