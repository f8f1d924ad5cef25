"""Run image layers on all lanes at once, with the channels as the last axis in memory.

The lanes' images are treated as one image with lanes x channels channels, which this file calls *folded*. A convolution
of all lanes is then one grouped convolution, and a CPU's kernels are fastest on it when the channels come last.

vmap's own rules also fold the lanes into the channels for a convolution, but into the batch for pooling. So they copy
every activation between the two. The rules here keep one layout throughout.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer, empty_lanes
from vmfl.engine.fast.cpu import patches
from vmfl.engine.fast.cpu.all_lanes import all_lanes, as_new
from vmfl.engine.fast.cpu.batch_norm import batch_norm_by_columns
from vmfl.engine.fast.cpu.layouts import AlikeLayouts
from vmfl.engine.intercept import Call, Rule
from vmfl.engine.predictor import Predictor
from vmfl.engine.step import Forward
from vmfl.engine.survey import ROWS, ModelProperties

_MANY_PIXELS = 32  # in an image, from which on BatchNorm's sums are long enough to need care


@cache
def channels_last(stacked: bool) -> Rule:
    def folded(layer: Call, x: Tensor, *per_channel: Tensor | None) -> Tensor:
        """Apply `layer(lanes, x, *per_channel)` to [batch, lanes x channels, height, width]."""

        def run(x: Tensor, *rest: Tensor | None) -> Tensor:
            lanes = len(x)
            x = rearrange(x, "lane b c h w -> b h w (lane c)").contiguous().permute(0, 3, 1, 2)
            y = layer(lanes, x, *(t if t is None else t.flatten(0, 1) for t in rest))
            return rearrange(y, "b (lane c) h w -> lane b c h w", lane=lanes)

        return all_lanes(stacked, run, x, *per_channel)

    def conv2d(
        call: Call,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.dim() != 4:
            return call(F.conv2d, input, weight, bias, stride, padding, dilation, groups)
        if not isinstance(padding, str) and patches.pair(dilation) == (1, 1):
            stride, padding = patches.pair(stride), patches.pair(padding)
            rows, columns = map(patches.unused_taps, input.shape[2:], weight.shape[2:], stride, padding)
            if any(rows + columns):
                weight = all_lanes(stacked, partial(patches.cropped, rows, columns), weight)
                padding = padding[0] - rows[0], padding[1] - columns[0]
            if groups == 1 and patches.is_better_as_product(input.shape, weight.shape, stride, padding):
                return all_lanes(stacked, partial(patches.patch_product, stride, padding), input, weight, bias)
        return folded(
            lambda lanes, x, w, b: F.conv2d(x, w, b, stride, padding, dilation, lanes * groups), input, weight, bias
        )

    def conv1d(
        call: Call,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        x, w = input.unsqueeze(-2), weight.unsqueeze(-2)
        y = conv2d(call, x, w, bias, _row(stride, 1), _row(padding, 0), _row(dilation, 1), groups)
        return as_new(y.squeeze(-2))

    def conv_transpose2d(
        call: Call,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        def layer(lanes: int, x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
            return F.conv_transpose2d(x, w, b, stride, padding, output_padding, lanes * groups, dilation)

        if input.dim() != 4:
            return call(F.conv_transpose2d, input, weight, bias, stride, padding, output_padding, groups, dilation)
        return folded(layer, input, weight, bias)

    def pool(function: Call, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if input.dim() != 4:
            return call(function, input, *args, **kwargs)
        return folded(lambda _, x: function(x, *args, **kwargs), input)

    def max_pool1d(
        call: Call, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **kw: Any
    ) -> Tensor:
        window = _row(kernel_size, 1), _row(stride or kernel_size, 1), _row(padding, 0), _row(dilation, 1)
        return as_new(pool(F.max_pool2d, call, input.unsqueeze(-2), *window, **kw).squeeze(-2))

    def batch_norm(
        call: Call, input: Tensor, mean: Any, var: Any, weight: Any = None, bias: Any = None, **kwargs: Any
    ) -> Tensor:
        if input.dim() > 4:
            return call(F.batch_norm, input, mean, var, weight, bias, **kwargs)
        x = input.reshape(*input.shape[:2], *[1] * (4 - input.dim()), *input.shape[2:])
        norm = partial(F.batch_norm, **kwargs)
        if kwargs["training"] and x.shape[2:].numel() >= _MANY_PIXELS:
            norm = partial(batch_norm_by_columns, momentum=kwargs["momentum"], eps=kwargs["eps"])
        y = folded(lambda _, *tensors: norm(*tensors), x, mean, var, weight, bias)
        return as_new(y.reshape(input.shape))

    def group_norm(
        call: Call, input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        if input.dim() != 4:
            return call(F.group_norm, input.contiguous(), groups, weight, bias, eps)
        return folded(lambda lanes, x, w, b: F.group_norm(x, lanes * groups, w, b, eps), input, weight, bias)

    def instance_norm(
        call: Call, input: Tensor, running_mean: Any = None, running_var: Any = None, **kwargs: Any
    ) -> Tensor:
        if input.dim() != 4 or running_mean is not None or not kwargs["use_input_stats"]:
            return call(F.instance_norm, input, running_mean, running_var, **kwargs)
        centred = input - input.mean((2, 3), keepdim=True)
        scale = (centred.square().mean((2, 3), keepdim=True) + kwargs["eps"]).rsqrt()
        y = centred * (scale if kwargs["weight"] is None else scale * kwargs["weight"][:, None, None])
        return y if kwargs["bias"] is None else y + kwargs["bias"][:, None, None]

    def cat(call: Call, tensors: Sequence[Tensor], dim: int = 0, **kwargs: Any) -> Tensor:
        if dim != 1 or kwargs or any(tensor.dim() != 4 for tensor in tensors):
            return call(torch.cat, tensors, **{"dim": dim} if dim else {}, **kwargs)
        return all_lanes(stacked, _joined_channels, *tensors)

    def view(call: Call, input: Tensor, *shape: Any, **kwargs: Any) -> Tensor:
        """`x.view` after a convolution counts on a layout that it no longer has."""
        reinterprets = kwargs or isinstance(shape[0], torch.dtype)
        return input.view(*shape, **kwargs) if reinterprets else input.reshape(*shape)

    pools = (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d, F.interpolate)
    return {
        **{function: partial(pool, function) for function in pools},
        F.conv2d: conv2d,
        F.conv1d: conv1d,
        F.conv_transpose2d: conv_transpose2d,
        F.max_pool1d: max_pool1d,
        F.batch_norm: batch_norm,
        F.group_norm: group_norm,
        F.instance_norm: instance_norm,
        torch.cat: cat,
        Tensor.view: view,
    }


def _joined_channels(*parts: Tensor) -> Tensor:
    joined = torch.cat([rearrange(part, "lane b c h w -> b h w lane c") for part in parts], -1)
    return rearrange(joined, "b h w lane c -> lane b c h w")


def _row(value: Any, height: int) -> Any:
    """A setting of a one-dimensional layer, for images of one row."""
    return value if isinstance(value, str) else (height, patches.pair(value)[0])


def convolution_work(properties: ModelProperties) -> int:
    """The multiplications in the model's convolutions, for each sample."""
    calls = [call for call in properties.calls if call.function in (F.conv1d, F.conv2d)]
    return sum(call.result.numel() * call.shapes[1][1:].numel() for call in calls if call.result) // ROWS


def kernels_channels_last(like: Tensor, lanes: int) -> Tensor:
    if like.dim() != 5:
        return empty_lanes(like, lanes)
    _, out, channels, height, width = like.shape
    return like.new_empty(lanes, out, height, width, channels).permute(0, 1, 4, 2, 3)


class ChannelsLast(Acceleration):
    name = "channels_last"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        if not convolution_work(trainer.properties):
            return trainer
        step = replace(trainer.step, forward=self._with_rule(trainer.step.forward), around_backward=AlikeLayouts)
        return replace(trainer, step=step, allocate=kernels_channels_last)

    def evaluation(self, predictor: Predictor) -> Predictor:
        if not convolution_work(predictor.properties):
            return predictor
        return replace(predictor, forward=self._with_rule(predictor.forward))

    def _with_rule(self, forward: Forward) -> Forward:
        self.used = True
        return replace(forward, rules=(*forward.rules, channels_last), arrange_inputs=lambda x: x)


ACCELERATION = ChannelsLast
