"""The stacked step: one step of local training for many lanes at once.

Each lane has its own weights and its own batch. `functional_call` runs the user's module with one lane's weights, and
`vmap` turns that into operations over all lanes. The lanes do not interact, so the gradient of the sum of their losses
gives each lane its own gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call, vmap

from vmfl.data.feed import channels_first
from vmfl.engine.batching import batchable
from vmfl.engine.hooks import Hooks, Pass, over_lanes, watching
from vmfl.engine.intercept import Intercept, Rule
from vmfl.engine.losses import Loss, as_expected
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
        rules = [*first, batchable(self.stacked), keyed_noise(key, self.stacked), BF16 if self.bf16 else {}]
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
    hooks: Hooks = Hooks()

    @torch.enable_grad()
    def __call__(self, state: LaneState, batch: Batch) -> Tensor:
        """Update `state` in place, and return each sample's loss, [lanes x rows]."""
        self.make_modules()
        hooks = self.hooks
        losses, gradients = self.gradients(state, batch._replace(x=batch.x.clone()) if hooks.second_pass else batch)
        if hooks.second_pass:  # on copies of the buffers, which only the first pass updates
            buffers = {name: state.weights[name].clone() for name in self.forward.model.buffers}
            moved = self._hooked(hooks.second_pass, state, gradients)
            _, gradients = self.gradients(state._replace(weights={**state.weights, **buffers, **moved}), batch)
        if hooks.correct:
            gradients = self._hooked(hooks.correct, state, gradients)
        self.optimizer.step(gradients, state)
        for name, nudge in self._hooked(hooks.nudge, state).items() if hooks.nudge else ():
            state.weights[name].add_(nudge)
        return losses.detach()

    def make_modules(self) -> None:
        """A thread's first call makes its copies of the module, which vmap would not allow."""
        for training in (True, False) if self.hooks.loss else (True,):
            self.forward.model.instance(training)

    @property
    def trained(self) -> list[str]:
        return [name for name in self.forward.model.params if name not in self.optimizer.frozen]

    def gradients(self, state: LaneState, batch: Batch) -> tuple[Tensor, Mapping[str, Gradient | None]]:
        params = {name: state.weights[name].detach().requires_grad_() for name in self.trained}
        losses = self.losses(state.weights | params, batch, self.forward, state.notes)
        return losses, dict(zip(params, self.backward(losses, batch, [*params.values()]), strict=True))

    def losses(self, tensors: Tensors, batch: Batch, forward: Callable[..., Any], notes: Any = None) -> Tensor:
        """Each sample's loss under its own lane's `tensors`, which are [lanes, ...]."""
        if self.hooks.loss:
            x, y = (tensor.unflatten(0, (len(batch.keys), -1)) for tensor in (batch.x, batch.y))
            arguments = dict(tensors), notes, x, y, batch.keys
            return over_lanes(partial(self._changed_losses, forward), arguments, len(x), self.forward.stacked).flatten()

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

    def _changed_losses(
        self, forward: Callable[..., Any], tensors: Tensors, notes: Any, x: Tensor, y: Tensor, key: Tensor
    ) -> Tensor:
        """For one lane. They have the values of the task's losses, which are logged, and the gradient of the hook's."""
        model, hooks = self.forward.model, self.hooks
        assert hooks.loss

        def run(weights: Tensors, training: bool = False) -> Pass:
            with watching(model.instance(training).get_submodule("0"), hooks.layer) as seen:
                given = weights, x.clone(), key  # the module may write to its inputs
                outputs = forward(*given) if training else self.forward(*given, training=False)
            return as_expected(Pass(outputs, *seen))

        own = run(tensors, training=True)
        losses, params = self.loss(own.outputs, y), {name: tensors[name] for name in model.params if name in tensors}
        changed = hooks.loss(params, notes, x, y, losses, own, run)
        return losses.detach() + (changed - changed.detach()).to(losses.dtype)

    @torch.no_grad()
    def _hooked(self, hook: Callable[..., Any], state: LaneState, *gradients: Mapping[str, Any]) -> dict[str, Tensor]:
        """What a hook returns for the trained parameters of all lanes."""
        params = {name: state.weights[name] for name in self.forward.model.params}
        dense = [{name: one.to_dense() for name, one in given.items() if one is not None} for given in gradients]
        found = over_lanes(hook, (params, state.notes, *dense), len(state.hyper["lr"]), self.forward.stacked)
        return {name: found[name] for name in self.trained if name in found}
