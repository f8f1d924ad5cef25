"""The plain loop: ordinary PyTorch training, one client at a time. It defines what is right.

It audits the faster levels, and trains whatever they cannot. Its module comes straight from the user's factory. Only
the source of dropout's masks is replaced, so that they are the masks of the stacked step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from vmfl.data.feed import Feed, channels_first, upload
from vmfl.engine.batches import targets
from vmfl.engine.batching import VISIBLE_DROPOUT
from vmfl.engine.generators import seed_generators
from vmfl.engine.hooks import Hooks, Own, Pass, watching
from vmfl.engine.intercept import Intercept
from vmfl.engine.lanes import Lanes, shuffles, step_keys
from vmfl.engine.losses import Loss, as_expected
from vmfl.engine.model import Tensors, load_tensors, named_tensors
from vmfl.engine.noise import keyed_noise
from vmfl.engine.optimizers import ADAM_BETAS, Optimizer
from vmfl.engine.precision import BF16
from vmfl.engine.pretrained import base_tensors
from vmfl.engine.survey import ModelProperties


class TrainedLane(NamedTuple):
    change: dict[str, Tensor]  # trained minus start
    items: np.ndarray  # the lane's samples, in the order that it trained on them
    losses: Tensor  # of those samples


class PlainLoop:
    """One module, which the clients take turns on. Whatever Python state it keeps passes from client to client."""

    def __init__(self, module: nn.Module, loss: Loss, properties: ModelProperties, feed: Feed, hooks: Hooks) -> None:
        self.module, self.loss, self.hooks = module.to(feed.device), loss, hooks
        self.properties, self.feed = properties, feed

    @torch.enable_grad()
    def train(
        self,
        start: Tensors,
        lane: Lanes,
        own: Own,
        optimizer: Optimizer,
        batch_size: int,
        bf16: bool,
        seeded: bool = False,
    ) -> TrainedLane:
        """Train a single lane. If `seeded`, it seeds the global generators at each step, so no other thread may."""
        module, device, start = self.module, self.feed.device, {**start, **own.weights}
        load_tensors(module.train(), start)
        params = {name: parameter for name, parameter in module.named_parameters() if name in start}
        hyper = {name: float(values[0]) for name, values in lane.hyper.items()}
        local = _TorchOptimizer(params, {**start, **own.anchor}, optimizer, hyper)
        items, losses = [np.empty(0, int)], [torch.empty(0, device=device)]
        for key, batch, x, y in self._batches(lane, batch_size):
            if seeded:
                seed_generators(key, device)
            backward = partial(self._backward, local, own.notes, x, y, len(batch), key, bf16)
            sample_losses = self._step(local, own.notes, backward)
            items.append(batch)
            losses.append(sample_losses.detach())
        trained = named_tensors(module)
        change = {name: trained[name] - tensor for name, tensor in start.items()}
        return TrainedLane(change, np.concatenate(items), torch.cat(losses))

    @torch.no_grad()
    def predictor(self, tensors: Tensors, bf16: bool) -> Callable[[Tensor], Any]:
        """A function from a batch to its outputs in evaluation mode. It holds until the module is next used."""
        load_tensors(self.module.train(), tensors)  # some modules derive weights when they are put in evaluation mode
        self.module.eval()

        def predict(x: Tensor) -> Any:
            x = channels_first(x)
            with self._forward_rules(0, bf16):
                return self.module(x)

        return predict

    def _step(self, local: "_TorchOptimizer", notes: Any, backward: Callable[[], tuple[Tensor, Tensors]]) -> Tensor:
        """One step on the batch that `backward` takes the gradient of. Returns its samples' losses."""
        hooks, params = self.hooks, {name: parameter.detach() for name, parameter in local.params.items()}
        losses, gradients = backward()
        if hooks.second_pass:
            base = base_tensors(self.module)  # which other threads are reading
            before = {name: one.detach().clone() for name, one in self.module.named_parameters() if name not in base}
            before |= {name: one.clone() for name, one in self.module.named_buffers() if name not in base}
            load_tensors(self.module, local.trained(hooks.second_pass(params, notes, gradients)))
            _, gradients = backward()
            load_tensors(self.module, before)
        if hooks.correct:
            gradients = local.trained(hooks.correct(params, notes, gradients))
        local.step(gradients)
        for name, nudge in local.trained(hooks.nudge(params, notes)).items() if hooks.nudge else ():
            params[name].add_(nudge)
        return losses

    def _backward(
        self, local: "_TorchOptimizer", notes: Any, x: Tensor, y: Tensor, rows: int, key: int, bf16: bool
    ) -> tuple[Tensor, Tensors]:
        """The losses of the batch's first `rows` samples, and the gradient of their mean."""
        module, hooks = self.module, self.hooks

        def run_other(weights: Tensors) -> Pass:
            with watching(module.eval(), hooks.layer) as seen, self._forward_rules(key, bf16):
                outputs = functional_call(module, dict(weights), (x.clone(),))
            module.train()
            return as_expected(Pass(outputs, *seen))

        given = x.clone() if hooks.loss or hooks.second_pass else x  # the module may write to its inputs
        with watching(module, hooks.layer) as seen, self._forward_rules(key, bf16):
            outputs = module(given)
        losses = minimised = self.loss(outputs, y)
        if hooks.loss:
            changed = hooks.loss(local.params, notes, x, y, losses, as_expected(Pass(outputs, *seen)), run_other)
            minimised = changed.expand(len(losses))
        if minimised.requires_grad:
            minimised[:rows].mean().backward()
        gradients = {name: one.grad.to_dense() for name, one in local.params.items() if one.grad is not None}
        module.zero_grad()
        return losses[:rows], local.trained(gradients)

    def _batches(self, lane: Lanes, batch_size: int) -> Iterator[tuple[int, np.ndarray, Tensor, Tensor]]:
        """For each step: its key, which of the lane's samples it has, and their inputs and targets."""
        feed, size, steps = self.feed, int(lane.sizes[0]), int(lane.steps[0])
        per_epoch = -(-size // batch_size)
        order, sample_keys = shuffles(lane, np.array([-(-steps // per_epoch)]))
        for step, key in enumerate(step_keys(lane.key, np.arange(steps)).tolist()):
            epoch, number = divmod(step, per_epoch)
            places = epoch * size + np.arange(number * batch_size, min((number + 1) * batch_size, size))
            batch = order[places]
            if len(batch) < self.properties.fewest_rows:  # the model cannot take a lone sample
                if not self.properties.paddable:
                    continue
                places = places.repeat(2)  # but a twin beside it changes nothing
            rows = lane.samples[lane.first[0] + order[places]].astype(np.int64)
            keys = upload(sample_keys[places], feed.device) if feed.augment else None
            x = channels_first(feed.shaped(feed.decode(upload(rows, feed.store), keys)))
            yield key, batch, x, targets(feed, lane, np.zeros(len(rows), int), rows)

    def _forward_rules(self, key: int, bf16: bool) -> AbstractContextManager:
        if not self.properties.keyed_dropout:
            return torch.autocast(self.feed.device.type, torch.bfloat16, enabled=bf16)
        noise = keyed_noise(torch.full((), key, device=self.feed.device))
        return Intercept(VISIBLE_DROPOUT, noise, BF16 if bf16 else {})


class _TorchOptimizer:
    """PyTorch's own SGD and Adam, through the functions that its classes call: those take a second to import."""

    def __init__(self, params: dict[str, Any], anchor: Tensors, optimizer: Optimizer, hyper: dict[str, float]) -> None:
        self.params, self.anchor, self.optimizer, self.hyper = params, anchor, optimizer, hyper
        self.state: dict[str, Any] = {}

    def trained(self, tensors: Tensors) -> dict[str, Tensor]:
        """Those of `tensors` that belong to parameters which are not frozen."""
        return {name: tensors[name] for name in self.params if name in tensors and name not in self.optimizer.frozen}

    @torch.no_grad()
    def step(self, gradients: Tensors) -> None:
        gradients = dict(gradients)
        if self.optimizer.clipped and gradients:
            norm = nn.utils.get_total_norm(gradients.values())
            scale = (self.hyper["clip"] / (norm + 1e-6)).clamp_max(1)
            gradients = {name: gradient * scale for name, gradient in gradients.items()}
        for name in gradients if self.hyper["prox_mu"] else ():
            gradients[name] = gradients[name] + self.hyper["prox_mu"] * (self.params[name] - self.anchor[name])
        for decayed in (False, True):
            if names := [name for name in gradients if (name in self.optimizer.decayed) == decayed]:
                tensors = [self.params[name] for name in names], [gradients[name] for name in names]
                options: dict[str, Any] = {"lr": self.hyper["lr"], "weight_decay": decayed * self.hyper["weight_decay"]}
                update = self._adam if self.optimizer.adam else self._sgd
                update(names, *tensors, **options, maximize=False, foreach=False)

    def _sgd(self, names: list[str], params: list[Tensor], gradients: list[Tensor], **options: Any) -> None:
        velocities = [self.state.get(name) for name in names]
        options |= {"momentum": self.hyper["momentum"], "dampening": 0, "nesterov": self.optimizer.nesterov}
        sgd(params, gradients, velocities, **options)
        self.state |= zip(names, velocities, strict=True)

    def _adam(self, names: list[str], params: list[Tensor], gradients: list[Tensor], **options: Any) -> None:
        for name, parameter in zip(names, params, strict=True):
            if name not in self.state:
                self.state[name] = torch.zeros_like(parameter), torch.zeros_like(parameter), torch.zeros(())
        means, squares, steps = map(list, zip(*(self.state[name] for name in names), strict=True))
        options |= {"beta1": ADAM_BETAS[0], "beta2": ADAM_BETAS[1], "eps": self.hyper["eps"], "amsgrad": False}
        adam(params, gradients, means, squares, [], steps, decoupled_weight_decay=self.optimizer.decoupled, **options)
