"""BatchNorm in training on channels-last images, as exact as PyTorch's is on channels-first ones.

PyTorch's channels-last kernel adds up all of a channel's pixels one by one in fp32. On images with a plain background
the rounding then leans one way, and can put a gradient off by 1%. Here each column of pixels is summed apart.
"""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor


def batch_norm_by_columns(
    x: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float
) -> Tensor:
    """Like `F.batch_norm` in training, for `x` [batch, channels, height, width]."""
    columns = rearrange(x.detach(), "b c h w -> (b h) (w c)")
    means, variances = (one.view(x.shape[3], -1) for one in torch.batch_norm_update_stats(columns, None, None, 0.0))
    mean = means.mean(0)
    deviations = means - mean
    variance = variances.addcmul(deviations, deviations).mean(0)
    if running_mean is not None:
        count = x.new_full((), x.numel() // x.shape[1])  # a tensor, so that a replay need not know `count - 1`
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * (count / (count - 1)), momentum)
    return _Normalize.apply(x, weight, bias, mean, variance, eps)


class _Normalize(torch.autograd.Function):
    """With the batch's own statistics, which the gradient takes into account."""

    @staticmethod
    def forward(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, weight, _, mean, variance, ctx.eps = inputs
        ctx.save_for_backward(x, weight, mean, variance)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, mean, variance = ctx.saved_tensors
        statistics, wanted = (mean, (variance + ctx.eps).rsqrt()), ctx.needs_input_grad[:3]
        found = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, *statistics, True, ctx.eps, wanted
        )
        return *found, None, None, None
