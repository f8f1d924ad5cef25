"""Local optimisers that step every lane in place, each lane with its own hyper-parameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

HYPER = ("lr", "momentum", "weight_decay", "prox_mu", "eps", "clip")
ADAM_BETAS = 0.9, 0.999


class LaneState(NamedTuple):
    """All that some lanes carry from step to step. Every tensor is [lanes, ...]."""

    weights: dict[str, Tensor]  # parameters and buffers
    slots: dict[str, dict[str, Tensor]]  # for each parameter, what the optimiser keeps beside it
    hyper: dict[str, Tensor]  # the hyper-parameters named in HYPER
    notes: Any = ()  # tensors that a client algorithm's hooks read


class UnbuiltGradient(Protocol):
    """A gradient that is cheaper to add to a tensor than to build."""

    def add_to(self, target: Tensor, scale: Tensor) -> None:
        """target += scale x the gradient, where `scale` has a number for each lane."""


Gradient = Tensor | UnbuiltGradient


@dataclass(frozen=True)
class Optimizer:
    """The optimiser of a chunk, with every term (such as momentum) that at least one of its lanes uses.

    A lane that does not use a term has 0 for that term's hyper-parameter.
    """

    adam: bool = False
    momentum: bool = False
    decayed: frozenset[str] = frozenset()  # the parameters with weight decay
    proximal: bool = False
    nesterov: bool = False
    decoupled: bool = False  # weight decay shrinks the weights directly, as in AdamW
    clipped: bool = False  # a lane that does not clip its gradient has infinity for `clip`
    frozen: frozenset[str] = frozenset()  # the parameters that are not trained

    @property
    def copies(self) -> int:
        """How many tensors of a parameter's size carry its momentum."""
        return 2 if self.adam else int(self.momentum)

    def is_plain(self, name: str) -> bool:
        """Whether this parameter has neither momentum nor weight decay."""
        return not (self.copies or name in self.decayed)

    def start(
        self,
        weights: dict[str, Tensor],
        params: Collection[str],
        hyper: dict[str, Tensor],
        anchor: Mapping[str, Tensor] | None = None,
    ) -> LaneState:
        """The state before the first step. `params` names those of `weights` that are not buffers."""
        trained = [name for name in weights if name in params and name not in self.frozen]
        slots: dict[str, dict[str, Tensor]] = {name: {} for name in trained}
        for name, own in slots.items():
            weight = weights[name]
            if self.adam:
                own["mean"], own["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
                own["steps"] = torch.zeros_like(hyper["lr"], dtype=torch.float64)
            elif self.momentum:
                own["velocity"] = torch.zeros_like(weight)
            if self.proximal:  # it pulls towards the start and weight decay towards zero: together, to a point between
                towards_start = (hyper["prox_mu"] / self._pull(name, hyper)).nan_to_num()
                point = (anchor or weights).get(name, weight).expand_as(weight)
                own["anchor"] = torch.mul(point, by_lane(towards_start, weight), out=torch.empty_like(weight))
        return LaneState(weights, slots, hyper)

    def step(self, gradients: Mapping[str, Gradient | None], state: LaneState) -> None:
        """As in `torch.optim`, a parameter without a gradient stays as it is."""
        hyper, rate = state.hyper, -state.hyper["lr"]
        if self.clipped:
            gradients = _clipped(gradients, hyper["clip"])
        for name, gradient in gradients.items():
            if gradient is None:
                continue
            weight, slots = state.weights[name], state.slots[name]
            if self.adam:
                total = torch.zeros_like(weight)
                self._add_gradient(total, torch.ones_like(rate), name, gradient, state)
                if self.decoupled and name in self.decayed:
                    weight.mul_(by_lane(1 + rate * hyper["weight_decay"], weight))
                _adam_step(weight, total, slots, rate, hyper["eps"])
            elif self.momentum and self.nesterov:
                total = torch.zeros_like(weight)
                self._add_gradient(total, torch.ones_like(rate), name, gradient, state)
                velocity = slots["velocity"].mul_(by_lane(hyper["momentum"], weight)).add_(total)
                weight.addcmul_(total.addcmul_(velocity, by_lane(hyper["momentum"], weight)), by_lane(rate, weight))
            elif self.momentum:
                velocity = slots["velocity"].mul_(by_lane(hyper["momentum"], weight))
                self._add_gradient(velocity, torch.ones_like(rate), name, gradient, state)
                weight.addcmul_(velocity, by_lane(rate, weight))
            else:
                self._add_gradient(weight, rate, name, gradient, state)

    def _pull(self, name: str, hyper: Mapping[str, Tensor]) -> Tensor:
        return hyper["weight_decay"] * float(name in self.decayed and not self.decoupled) + hyper["prox_mu"]

    def _add_gradient(self, target: Tensor, scale: Tensor, name: str, gradient: Gradient, state: LaneState) -> None:
        """target += scale x (gradient + weight_decay x weight + prox_mu x (weight - start))."""
        weight = state.weights[name]
        if self.proximal:
            pull, anchor = by_lane(scale * self._pull(name, state.hyper), weight), state.slots[name]["anchor"]
            if target is weight:  # both terms in one pass over the weights
                weight.lerp_(anchor, -pull)
            else:
                target.addcmul_(weight, pull).addcmul_(anchor, -pull)
        elif name in self.decayed and not self.decoupled:
            target.addcmul_(weight, by_lane(scale * state.hyper["weight_decay"], weight))
        if isinstance(gradient, Tensor):
            target.addcmul_(gradient.to_dense(), by_lane(scale, weight))
        else:
            gradient.add_to(target, by_lane(scale, weight))


def _clipped(gradients: Mapping[str, Any], most: Tensor) -> dict[str, Gradient | None]:
    """As `clip_grad_norm_` scales them, with one norm over each lane's gradients."""
    dense = {name: gradient.to_dense() for name, gradient in gradients.items() if gradient is not None}
    squares = [lane_sums(one.square()) for one in dense.values()]
    scale = (most / (sum(squares, torch.zeros_like(most)).sqrt() + 1e-6)).clamp_max(1)
    return {name: one * by_lane(scale, one) for name, one in dense.items()}


def _adam_step(weight: Tensor, gradient: Tensor, slots: Mapping[str, Tensor], rate: Tensor, eps: Tensor) -> None:
    """It overwrites `gradient`. The bias corrections go into the rate and into eps, which saves passes over memory."""
    beta1, beta2 = ADAM_BETAS
    steps = slots["steps"].add_(1)
    correction = (1 - beta2**steps).sqrt()
    mean = slots["mean"].lerp_(gradient, 1 - beta1)
    square = slots["square"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    root = torch.rsqrt(square, out=gradient).reciprocal_()  # sqrt is many times slower on zeros
    root.add_(by_lane(eps * correction, weight))
    weight.addcmul_(torch.div(mean, root, out=root), by_lane(rate * correction / (1 - beta1**steps), weight))


def by_lane(values: Tensor, like: Tensor) -> Tensor:
    """A number for each lane, shaped to broadcast over `like`."""
    return values.to(like.dtype).view(-1, *[1] * (like.dim() - 1))


def lane_sums(tensor: Tensor) -> Tensor:
    """[lanes], in whatever layout the tensor lies."""
    return tensor.sum([*range(1, tensor.dim())]) if tensor.dim() > 1 else tensor
