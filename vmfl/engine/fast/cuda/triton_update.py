"""Update a large linear layer in the kernel that computes its gradient, as `fused_linear` does on a CPU.

With small batches, a step's time goes into moving the lanes' weights to and from memory. Writing the gradient and
reading it again would move as much once more.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cpu.fused_linear import Factors, FusedLinear, FusedStep, Linear
from vmfl.engine.fast.cuda.products import add_weight_gradients
from vmfl.engine.fast.cuda.triton_linear import as_pixels, multiply
from vmfl.engine.fast.cuda.triton_rule import triton_works
from vmfl.engine.optimizers import LaneState
from vmfl.engine.step import Batch

_LARGE = 2**21  # weights of one layer, over the lanes of a round. Below that, the further small kernels cost more
_FEW_ROWS = 64  # in a lane's batch. With more, the arithmetic takes longer than the moving


class _Gradient(NamedTuple):
    factors: Factors

    def add_to(self, target: Tensor, scale: Tensor) -> None:
        add_weight_gradients(target, scale, as_pixels(self.factors.inputs), as_pixels(self.factors.grads))


class _Layer(Linear):
    def outputs(self, inputs: Tensor, bias: Tensor, state: LaneState, batch: Batch) -> Tensor:
        weight = state.weights[self.name].to(inputs.dtype)
        return multiply(inputs, weight, bias[:, 0].expand(weight.shape[:2]))

    def gradient(self, factors: Factors, state: LaneState, batch: Batch) -> _Gradient:
        return _Gradient(factors)


class TritonUpdate(FusedLinear):
    name = "triton_update"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        step, extent, layers = super().training(trainer).step, trainer.extent, dict[str, Linear]()
        if isinstance(step, FusedStep) and triton_works():
            for name, rows_each in step.found.rows.items():
                is_large = step.forward.model.params[name].numel() * extent.most_lanes >= _LARGE
                if is_large and rows_each * extent.rows <= _FEW_ROWS:
                    layers[name] = _Layer(name)
            step = replace(step, layers=layers)
        self.used = bool(layers)
        return replace(trainer, step=step) if self.used else trainer


ACCELERATION = TritonUpdate
