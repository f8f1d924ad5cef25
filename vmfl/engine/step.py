"""One local step of every lane: forward through vmap and functional_call, backward, and the update.

With no `Form` option set this is eager vmap; with `stacked` off as well, it is the module itself.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from vmfl.engine.batching import batchable
from vmfl.engine.dense import Factors, Tap, factored
from vmfl.engine.images import channels_first, channels_last, relu_after_pooling
from vmfl.engine.intercept import Intercept, Rule
from vmfl.engine.layouts import AlikeLayouts, SoundBatchNorm
from vmfl.engine.losses import Loss
from vmfl.engine.model import Model
from vmfl.engine.noise import keyed_noise
from vmfl.engine.optimizers import Gradient, Optimizer, by_lane
from vmfl.engine.precision import BF16
from vmfl.engine.span import Inlet, Picks

# vmap loops over the lanes inside an operation that it has no rule for, and says so at length each time.
NO_BATCHING_RULE = "There is a performance drop because we have not yet implemented the batching rule"
warnings.filterwarnings("ignore", NO_BATCHING_RULE)
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")

Tensors = Mapping[str, Tensor]
# bind(fixed, state) gives the step for those lanes. The step takes a batch, updates `state`, and returns the losses.
Bind = Callable[[Tensors, Tensors], Callable[..., Tensor]]


@dataclass(frozen=True)
class Form:
    """How a model is run. Only `bf16` changes the numbers beyond rounding."""

    stacked: bool = True  # through vmap; otherwise there is one lane
    noisy: bool = True  # the model draws random numbers, which come from the lanes' keys
    bf16: bool = False
    images: bool = False  # see images.py
    unfold: bool = False
    relu_in_place: bool = True
    dense: tuple[str, ...] = ()  # see dense.py
    shared: tuple[str, ...] = ()  # those of `dense` whose weights all lanes share
    inlet: Inlet | None = None  # the one of `dense` that is trained in a span: see span.py


def forward(
    model: Model, form: Form, tensors: Tensors, x: Tensor, key: Tensor, *first: Rule, training: bool = True
) -> Any:
    """One lane's outputs."""
    rules = list(first)
    if form.noisy or form.stacked or form.dense:
        rules += [batchable(form.stacked), keyed_noise(key)]
    if form.bf16:
        rules.append(BF16)
    if form.images:
        rules += [relu_after_pooling(form.relu_in_place), channels_last(form.stacked, form.unfold)]
    with Intercept(*rules) if rules else nullcontext():
        return model(tensors, x if form.images else channels_first(x), training)


@dataclass(frozen=True)
class Step:
    model: Model
    loss: Loss
    optimizer: Optimizer
    form: Form

    def __call__(self, fixed: Tensors, state: Tensors) -> Callable[..., Tensor]:
        plain = not (self.form.stacked or self.form.images or self.form.dense)
        return partial(self._plain_step if plain else self._step, fixed, state)

    @torch.enable_grad()
    def _plain_step(self, fixed: Tensors, state: Tensors, x: Tensor, y: Tensor, share: Tensor, keys: Tensor) -> Tensor:
        """One lane, as close to an ordinary loop as can be. It takes whatever a module may do."""
        weights = {name: state[f"weight/{name}"][0] for name in self.model.params | self.model.buffers}
        tensors = {name: w.detach().requires_grad_(name in self.model.params) for name, w in weights.items()}
        losses = self.loss(forward(self.model, self.form, tensors, x, keys[0]), y)
        if losses.requires_grad:  # checkpointed layers run again in the backward pass, and need their weights for it
            self.model.holding(tensors, losses.dot(share).backward)
        for name, tensor in tensors.items():
            if tensor.data_ptr() != weights[name].data_ptr():  # its `.data` was assigned
                weights[name].copy_(tensor.detach())
        grads = {name: tensor.grad.to_dense()[None] for name, tensor in tensors.items() if tensor.grad is not None}
        self.optimizer.step(grads, state, fixed)
        return losses.detach()

    def _step(
        self, fixed: Tensors, state: Tensors, x: Tensor, y: Tensor, share: Tensor, keys: Tensor, *history: Tensor
    ) -> Tensor:
        """`x`, `y` and `share` (a sample's weight in its lane's loss) are [lanes x batch, ...]; `keys` is [lanes].

        `history` has four tensors for each shared layer: the `Factors` so far, then room for this step's.
        With an inlet, `x` is that layer's inputs, and `history` is each sample's column among them.
        """
        model, form, lanes = self.model, self.form, len(keys)
        past = {name: Factors(*history[4 * i : 4 * i + 2]) for i, name in enumerate(form.shared)}
        dense = {name: fixed[f"shared/{name}"] if name in past else state[f"weight/{name}"] for name in form.dense}
        params = {name: state[f"weight/{name}"].detach().requires_grad_() for name in model.params if name not in dense}
        tensors = params | {name: state[f"weight/{name}"] for name in model.buffers}
        stand_ins = {name: share.new_full((), torch.nan).expand(model.params[name]) for name in dense}
        given = {}
        if form.inlet:
            given[form.inlet.name] = x.unflatten(0, (lanes, -1))
            x = x.new_full((), torch.nan).expand(len(x), *form.inlet.sample_shape)
        taps: dict[str, Tap] = {}
        dtype = torch.bfloat16 if form.bf16 else torch.float32
        names = {id(weight): name for name, weight in stand_ins.items()}
        rules = [factored(form.stacked, dtype, names, dense, past, given, taps)] if dense else []

        def lane(tensors: dict[str, Tensor], x: Tensor, y: Tensor, key: Tensor) -> Tensor:
            outputs = forward(model, form, tensors | stand_ins, x, key, *rules)
            return outputs if self.loss.builtin else self.loss(outputs, y)

        with torch.enable_grad():
            if form.stacked:
                losses = vmap(lane)(tensors, x.unflatten(0, (lanes, -1)), y.unflatten(0, (lanes, -1)), keys)
                losses = losses.flatten(0, 1)
            else:
                losses = lane({name: tensor.squeeze(0) for name, tensor in tensors.items()}, x, y, keys[0])
            if self.loss.builtin:
                losses = self.loss(losses, y)
            # The factors first, since a layer's inputs may be a view of a parameter, which is updated in place.
            sources: list[Any] = [*(tap.outputs for tap in taps.values()), *params.values()]
            losses.register_hook(lambda _: share)  # as `grad_outputs` would, whose checks are slow to import
            with AlikeLayouts() if form.images else SoundBatchNorm() if len(x) == lanes else nullcontext():
                found = torch.autograd.grad(losses.sum(), sources, allow_unused=True)

        grads: dict[str, Gradient] = {}
        for name, grad in zip([*taps, *params], found, strict=True):
            if grad is not None and name in given:
                grads[name] = Picks(grad, history[0].view(lanes, -1))
            elif grad is not None:
                grads[name] = Factors(grad, taps[name].inputs) if name in taps else grad.to_dense()
        for i, name in enumerate(form.shared):
            if isinstance(factors := grads.pop(name, None), Factors):
                history[4 * i + 2].copy_(factors.grads * by_lane(-fixed["lr"], factors.grads))
                history[4 * i + 3].copy_(factors.inputs)
        self.optimizer.step(grads, state, fixed)
        return losses.detach()
