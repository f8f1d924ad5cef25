"""The precision of products and convolutions, which follows the configuration alone.

bf16 is a rule over fp32 weights. torch.autocast is no help here: under vmap it can silently stay in fp32.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmfl.engine.intercept import Call, Rule
from vmfl.utils.nested import map_tensors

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
    args, kwargs = map_tensors(lambda t: t.bfloat16() if t.is_floating_point() else t, (args, kwargs))
    return call(function, *args, **kwargs)


def accept_bf16(module: nn.Module) -> nn.Module:
    """Its recurrent layers would refuse bf16 inputs before `BF16` can lower their weights to match."""
    for child in module.modules():
        if isinstance(child, nn.RNNBase):
            vars(child)["check_input"] = partial(_check_as_float, child.check_input)
    return module


def _check_as_float(check: Call, x: Tensor, sizes: Any) -> None:
    check(x.float() if x.dtype == torch.bfloat16 else x, sizes)


def _kept(function: Call, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In fp32, with the result in the type of `input`."""
    args, kwargs = map_tensors(Tensor.float, (args, kwargs))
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


@contextmanager
def tensor_float32(allowed: bool) -> Iterator[None]:
    """Whether a GPU may round the factors of fp32 products to TF32's 10 bits. A CPU is kept to true fp32.

    PyTorch's own default allows it in convolutions, and the calling program may have changed any of these switches.
    """
    backends: Any = torch.backends
    on_gpu = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    on_cpu = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    with ExitStack() as restore:
        for switch in (*on_gpu, *on_cpu):
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # cuDNN also has an older switch, which `torch.backends.cudnn.flags` requires to agree with the newer ones.
        restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.conv.fp32_precision == "tf32")
        backends.cudnn.allow_tf32 = allowed
        for switch in (*on_gpu, *on_cpu):
            switch.fp32_precision = "tf32" if allowed and switch in on_gpu else "ieee"
        yield


def without_tf32(device: torch.device) -> AbstractContextManager:
    """For one piece of work. On a CPU it changes nothing, so other threads may run beside it."""
    return tensor_float32(False) if device.type == "cuda" else nullcontext()
