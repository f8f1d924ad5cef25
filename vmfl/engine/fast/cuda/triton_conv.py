"""The convolutions of all lanes in one kernel, channels-last throughout.

vmap makes them one convolution with a group for each lane, and in fp32 cuDNN then launches kernels group by group.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vmfl.data.feed import channels_first
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cpu.all_lanes import all_lanes
from vmfl.engine.fast.cpu.channels_last import channels_last, kernels_channels_last
from vmfl.engine.fast.cuda.products import Product
from vmfl.engine.fast.cuda.triton_rule import MOST_ENTRIES, TritonRule, is_shared, kernels_take
from vmfl.engine.fast.cuda.windows import Window
from vmfl.engine.intercept import Call, Rule
from vmfl.engine.step import Forward
from vmfl.engine.survey import ModelProperties

# These have other code for channels-last images, which vmap cannot follow.
_ASK_FOR_THE_LAYOUT = (
    *(F.batch_norm, F.group_norm, F.instance_norm),
    *(F.adaptive_avg_pool2d, F.interpolate, F.pixel_shuffle, F.pixel_unshuffle),
)


def _conv2d(
    stacked: bool,
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    ordinary = input.dim() == 4 and input.shape[1] == weight.shape[1] and groups == 1 and not isinstance(padding, str)
    if ordinary and kernels_take(input, weight, bias) and not is_shared(weight, stacked):
        window = Window.over(input.shape[1:], weight.shape[2:], stride, padding, dilation)
        if len(input) * len(weight) * window.out_height * window.out_width <= MOST_ENTRIES:
            return all_lanes(stacked, partial(_convolve, window), input, weight, bias)
    return call(F.conv2d, input, weight, bias, stride, padding, dilation, groups)


def _convolve(window: Window, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The channels move to the end and back, which moves nothing in memory between two such layers."""
    return Product.apply(x.movedim(2, -1), weight.movedim(2, -1), bias, window).movedim(-1, 2)


def _on_channels_first(function: Call, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return call(function, channels_first(input), *args, **kwargs)


class TritonConv(TritonRule):
    name = "triton_conv"
    functions = (F.conv2d,)

    def rule(self, stacked: bool) -> Rule:
        rule: dict = {F.conv2d: partial(_conv2d, stacked), Tensor.view: channels_last(stacked)[Tensor.view]}
        return rule | {function: partial(_on_channels_first, function) for function in _ASK_FOR_THE_LAYOUT if stacked}

    def with_rule(self, forward: Forward, properties: ModelProperties) -> Forward:
        forward = super().with_rule(forward, properties)
        return replace(forward, arrange_inputs=lambda x: x) if self.used else forward

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        trainer = super().training(trainer)
        return replace(trainer, allocate=kernels_channels_last) if self.used else trainer


ACCELERATION = TritonConv
