"""What the accelerations that run on Triton kernels have in common."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import torch
import triton
from torch import Tensor
from torch._C._functorch import is_batchedtensor

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.intercept import Rule
from vmfl.engine.predictor import Predictor
from vmfl.engine.step import Forward
from vmfl.engine.survey import ModelProperties

log = logging.getLogger("vmfl")
_FIRST_WITH_TF32 = 80  # compute capability 8.0: the A100
MOST_ENTRIES = 2**31 - 1  # of a tensor in one lane, since the kernels count them in 32 bits


@cache
def triton_works() -> bool:
    """It needs a C compiler, and our kernels need tensor cores that take TF32."""
    try:
        target = triton.runtime.driver.active.get_current_target()
    except Exception as error:
        log.debug("Triton does not work here", exc_info=error)
        return False
    return target.backend == "cuda" and target.arch >= _FIRST_WITH_TF32


def kernels_take(input: Tensor, *others: Tensor | None) -> bool:
    """Whether these are dense tensors on one device, and all in fp32 or all in bf16."""
    given = [tensor for tensor in (input, *others) if tensor is not None]
    alike = all((one.dtype, one.device, one.layout) == (input.dtype, input.device, torch.strided) for one in given)
    sized = not input.is_nested and all(0 < one.numel() <= MOST_ENTRIES for one in given)
    return alike and sized and input.dtype in (torch.float32, torch.bfloat16)


def is_shared(weight: Tensor, stacked: bool) -> bool:
    """Whether all lanes use the same frozen weight. vmap then makes one large batch of theirs, which is faster."""
    return stacked and not is_batchedtensor(weight)


class TritonRule(Acceleration):
    """Adds a rule to the forward pass of a model that calls one of `functions`."""

    functions: ClassVar[Collection[Any]]

    def rule(self, stacked: bool) -> Rule:
        raise NotImplementedError

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        forward = self.with_rule(trainer.step.forward, trainer.properties)
        return replace(trainer, step=replace(trainer.step, forward=forward))

    def evaluation(self, predictor: Predictor) -> Predictor:
        return replace(predictor, forward=self.with_rule(predictor.forward, predictor.properties))

    def with_rule(self, forward: Forward, properties: ModelProperties) -> Forward:
        self.used = any(call.function in self.functions for call in properties.calls) and triton_works()
        return replace(forward, rules=(*forward.rules, self.rule)) if self.used else forward
