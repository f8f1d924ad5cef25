"""The stacked step: one step of local training for many lanes at once.

Each lane has its own weights and its own batch. `functional_call` runs the user's module with one lane's weights, and
`vmap` turns that into operations over all lanes. The lanes do not interact, so the gradient of the sum of their losses
gives each lane its own gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call, vmap

from vmfl.data.feed import channels_first
from vmfl.engine.batching import batchable
from vmfl.engine.intercept import Intercept, Rule
from vmfl.engine.losses import Loss
from vmfl.engine.model import Model, Tensors
from vmfl.engine.noise import keyed_noise
from vmfl.engine.optimizers import Gradient, LaneState, Optimizer
from vmfl.engine.precision import BF16


class Batch(NamedTuple):
    """The lanes' batches for one step, one after another. Each has the same number of rows."""

    x: Tensor  # [lanes x rows, ...]
    y: Tensor  # [lanes x rows, ...]
    share: Tensor  # [lanes x rows]: a sample's weight in its lane's mean loss, which is 0 for padding
    keys: Tensor  # [lanes]: what each lane's dropout masks are drawn from
    extra: Mapping[str, Sequence[Tensor]] = {}  # for an acceleration's own use


@dataclass(frozen=True, eq=False)
class Forward:
    """The forward pass of one lane."""

    model: Model
    stacked: bool = True  # whether it runs inside `vmap`, which a single lane can do without
    bf16: bool = False
    rules: tuple[Callable[[bool], Rule], ...] = ()  # from accelerations: each is given `stacked`
    arrange_inputs: Callable[[Tensor], Tensor] = channels_first

    def __call__(self, tensors: Tensors, x: Tensor, key: Tensor, *first: Rule, training: bool = True) -> Any:
        """The outputs for the batch `x`. A rule replaces some torch functions while the module runs."""
        rules = [*first, batchable(self.stacked), keyed_noise(key), BF16 if self.bf16 else {}]
        rules += [make(self.stacked) for make in self.rules]
        module, slots, x = self.model.instance(training), self.model.slots(tensors), self.arrange_inputs(x)
        with Intercept(*rules):
            outputs = functional_call(module, slots, (x,), tie_weights=False)
        self.model.keep_assigned_buffers(slots, tensors)
        return outputs


@dataclass(frozen=True, eq=False)
class Step:
    forward: Forward
    loss: Loss
    optimizer: Optimizer
    around_backward: Callable[[], AbstractContextManager] = nullcontext  # from accelerations

    @torch.enable_grad()
    def __call__(self, state: LaneState, batch: Batch) -> Tensor:
        """Update `state` in place, and return each sample's loss, [lanes x rows]."""
        self.forward.model.instance(training=True)  # a thread's first call makes it, which vmap would not allow
        losses, gradients = self.gradients(state, batch)
        self.optimizer.step(gradients, state)
        return losses.detach()

    def gradients(self, state: LaneState, batch: Batch) -> tuple[Tensor, Mapping[str, Gradient | None]]:
        params = {name: state.weights[name].detach().requires_grad_() for name in self.forward.model.params}
        losses = self.losses(state.weights | params, batch, self.forward)
        return losses, dict(zip(params, self.backward(losses, batch, [*params.values()]), strict=True))

    def losses(self, tensors: Tensors, batch: Batch, forward: Callable[[Tensors, Tensor, Tensor], Any]) -> Tensor:
        """Each sample's loss under its own lane's `tensors`, which are [lanes, ...]."""

        def one_lane(tensors: Tensors, x: Tensor, y: Tensor, key: Tensor) -> Tensor:
            outputs = forward(tensors, x, key)
            return outputs if self.loss.builtin else self.loss(outputs, y)

        if self.forward.stacked:
            x, y = (tensor.unflatten(0, (len(batch.keys), -1)) for tensor in (batch.x, batch.y))
            results = vmap(one_lane)(tensors, x, y, batch.keys).flatten(0, 1)
        else:
            results = one_lane({name: t.squeeze(0) for name, t in tensors.items()}, batch.x, batch.y, batch.keys[0])
        # A built-in loss treats each sample apart, so it can take all the lanes' outputs as one batch.
        return self.loss(results, batch.y) if self.loss.builtin else results

    def backward(self, losses: Tensor, batch: Batch, sources: Sequence[Any]) -> Sequence[Tensor | None]:
        """The gradients of the sum of `share` x `losses`. A parameter that the model did not use gets None."""
        losses.register_hook(lambda _: batch.share)  # as `grad_outputs` would do, but that imports SymPy
        with self.around_backward():
            return torch.autograd.grad(losses.sum(), sources, allow_unused=True)
