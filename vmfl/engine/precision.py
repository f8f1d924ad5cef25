"""bf16 activations over fp32 weights. torch.autocast is no help here: under vmap it can silently stay in fp32."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vmfl.engine.intercept import Call, Rule

_LOWERED = (
    *(F.linear, F.bilinear, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm),
    *(F.layer_norm, F.rms_norm, F.prelu, F.scaled_dot_product_attention),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
)
_KEPT = F.batch_norm, F.group_norm, F.instance_norm, F.local_response_norm, F.avg_pool3d, F.adaptive_avg_pool3d


def _lowered(function: Call, call: Call, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda t: t.bfloat16() if t.is_floating_point() else t, (args, kwargs))
    return call(function, *args, **kwargs)


def _kept(function: Call, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In fp32, with the result in the type of `input`."""
    args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
    return call(function, input.float(), *args, **kwargs).to(input.dtype)


def _convolution(function: Call, call: Call, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A CPU takes ten times as long over a depthwise convolution's gradient in bf16."""
    depthwise = weight.is_cpu and weight.shape[1] == 1 and input.shape[1 - weight.dim()] > 1
    return (_kept if depthwise else _lowered)(function, call, input, weight, *args, **kwargs)


BF16: Rule = (
    {function: partial(_lowered, function) for function in _LOWERED}
    | {function: partial(_kept, function) for function in _KEPT}
    | {function: partial(_convolution, function) for function in (F.conv1d, F.conv2d)}
)
