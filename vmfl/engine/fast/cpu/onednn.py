"""Matrix products through oneDNN, on processors where it is faster than PyTorch's default library, the BLAS.

On x86 the BLAS is Intel's MKL. On an AMD processor, oneDNN can be twice as fast as that in fp32. On an Intel one it can
be half as fast, so there the products stay as they are. The choice goes by the processor's maker and not by a
stopwatch, so that a command gives the same numbers every time.

A replay calls these in place of the ATen operations of the same names, so they keep to what TorchScript can compile.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cpu.fused_linear import FusedStep
from vmfl.engine.fast.cpu.replay import Rewriting
from vmfl.engine.fast.cpu.trace import Trace, aten

# oneDNN first repacks the weights. With AVX-512 it soon wins that time back, and without it only draws level.
_FEWEST_ROWS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 256
_MKL_ON_INTEL = torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities()["cpu_name"]


def suits_onednn(tensor: Tensor) -> bool:
    is_faster = torch.backends.mkldnn.is_available() and not _MKL_ON_INTEL
    return is_faster and tensor.is_cpu and tensor.dtype == torch.float32


def _is_large(a: Tensor, b: Tensor, fewest_rows: int = _FEWEST_ROWS) -> bool:
    """A stack of products is also copied together, which only a long inner axis or a larger size makes up for."""
    rows, inner = a.size(-2), a.size(-1)
    least = 1_000_000 if a.dim() == 2 or inner >= 96 else 2_000_000
    return rows * inner * b.size(-1) >= least and rows >= fewest_rows and inner >= (32 if a.dim() == 3 else 16)


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")


def mm(a: Tensor, b: Tensor) -> Tensor:
    return _onednn(a, b) if _is_large(a, b) else torch.mm(a, b)


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _onednn(a, b).add_(bias) if _is_large(a, b) else torch.addmm(bias, a, b)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    if a.stride(0) == 0 and b.mT.is_contiguous():  # the same inputs to all lanes of a linear layer
        return mm(a[0], b.mT.flatten(0, 1).t()).unflatten(1, [len(b), -1]).transpose(0, 1)
    if not _is_large(a, b):
        return torch.bmm(a, b)
    products = [_onednn(a[lane], b[lane]) for lane in range(len(a))]
    return products[0].unsqueeze(0) if len(a) == 1 else torch.stack(products)


def baddbmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return bmm(a, b).add_(bias) if _is_large(a, b) else torch.baddbmm(bias, a, b)


def baddbmm_(target: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """For a layer's update, `a` is transposed and so is copied, which only wide outputs make up for."""
    if a.size(1) * a.size(2) * b.size(2) < 4_000_000 or a.size(2) < 16 or b.size(2) < 256 or not _is_large(a, b):
        return target.baddbmm_(a, b)
    for lane in range(len(a)):
        target[lane].add_(_onednn(a[lane], b[lane]))
    return target


def product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices or two stacks of them, outside a replay."""
    return (mm if a.dim() == 2 else bmm)(a, b) if suits_onednn(a) else a @ b


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `F.linear`, for a large layer, outside a replay."""
    if suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


PRODUCTS: Mapping[Any, Callable[..., Tensor]] = {
    getattr(aten, function.__name__).default: function for function in (mm, addmm, bmm, baddbmm, baddbmm_)
}


class OneDnn(Rewriting):
    name = "onednn"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        if isinstance(trainer.step, FusedStep):
            trainer = replace(trainer, step=replace(trainer.step, matmul=product))
        return super().training(trainer)

    def rewrite(self, traces: Sequence[Trace], growth: float) -> bool:
        """Products that will be tiny are left as they are, which saves checking their size at each step."""
        larger, changed = traces[-1], False
        for i, op in enumerate(larger.ops):
            if op.function in PRODUCTS and not op.kwargs:
                a, b = (larger.tensors[value.number] for value in op.args[-2:])
                if suits_onednn(a) and a.shape[-2:].numel() * b.shape[-1] * growth >= 100_000:
                    changed = True
                    for trace in traces:
                        trace.ops[i] = trace.ops[i]._replace(function=PRODUCTS[op.function])
        return changed


ACCELERATION = OneDnn
