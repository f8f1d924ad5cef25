"""Cross-entropy in one kernel and its gradient in another, where PyTorch launches about eight.

A small model's step is a chain of kernels that each take a few microseconds, whatever they do. So their number counts.
"""

# A kernel's annotations are for Triton's compiler, which takes no others.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import _engine_run_backward

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cuda.triton_rule import kernels_take, triton_works
from vmfl.engine.losses import cross_entropy
from vmfl.engine.step import Batch, Step

_BLOCK = 512  # outputs for each program, unless one sample has more
_MOST_CLASSES = 4096


@triton.jit(do_not_specialize=["samples"], do_not_specialize_on_alignment=["targets", "shares"])
def _cross_entropy_kernel(
    outputs, targets, shares, results, samples, CLASSES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Each sample's loss. Given `shares`, the gradient of the sum of share x loss instead."""
    sample, label = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    place, real = sample[:, None] * CLASSES + label[None, :], (sample < samples)[:, None] & (label < CLASSES)[None, :]
    logits = tl.where(label[None, :] < CLASSES, tl.load(outputs + place, real, 0.0), float("-inf"))
    target = tl.load(targets + sample, sample < samples, -1)
    is_target = label[None, :] == target[:, None]

    shifted = logits - tl.max(logits, 1)[:, None]
    total = tl.sum(tl.exp(shifted), 1)
    if shares is None:
        loss = tl.log(total) - tl.sum(tl.where(is_target, shifted, 0.0), 1)
        tl.store(results + sample, tl.where(target >= 0, loss, 0.0), sample < samples)
    else:
        share = tl.load(shares + sample, target >= 0, 0.0)
        tl.store(results + place, (tl.exp(shifted) / total[:, None] - is_target) * share[:, None], real)


def _launch(outputs: Tensor, targets: Tensor, shares: Tensor | None, results: Tensor) -> Tensor:
    samples, classes = outputs.shape
    columns = triton.next_power_of_2(classes)
    rows = max(1, _BLOCK // columns)
    _cross_entropy_kernel[(triton.cdiv(samples, rows),)](
        outputs, targets, shares, results, samples, classes, rows, columns
    )
    return results


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(outputs, targets)
        return _launch(outputs, targets, None, outputs.new_empty(len(outputs)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, shares: Tensor) -> tuple[Tensor, None]:
        outputs, targets = ctx.saved_tensors
        return _launch(outputs, targets, shares.contiguous(), torch.empty_like(outputs)), None


def _cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    one_label_each = outputs.dim() == 2 and targets.shape == outputs.shape[:1] and targets.dtype == torch.int64
    in_vmap = torch._C._are_functorch_transforms_active()
    if one_label_each and outputs.shape[1] <= _MOST_CLASSES and kernels_take(outputs) and not in_vmap:
        return _CrossEntropy.apply(outputs.contiguous(), targets.contiguous())
    return cross_entropy(outputs, targets)


class _ShortStep(Step):
    def backward(self, losses: Tensor, batch: Batch, sources: Sequence[Any]) -> Sequence[Tensor | None]:
        """Straight from the shares, which saves the two kernels that sum the losses and make that sum's gradient."""
        options = {"keep_graph": False, "create_graph": False, "allow_unreachable": True, "accumulate_grad": False}
        with self.around_backward():
            return _engine_run_backward((losses,), (batch.share,), inputs=tuple(sources), **options)


class TritonLoss(Acceleration):
    name = "triton_loss"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        step = trainer.step
        self.used = step.loss.function is cross_entropy and triton_works()
        step = replace(_ShortStep(**vars(step)), loss=replace(step.loss, function=_cross_entropy))
        return replace(trainer, step=step) if self.used else trainer


ACCELERATION = TritonLoss
