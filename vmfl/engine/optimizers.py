"""Local optimisers that step every lane in place, each lane with its own hyper-parameters."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vmfl.engine.dense import Factors
from vmfl.engine.span import Picks

Gradient = Tensor | Factors | Picks
ADAM_BETAS = 0.9, 0.999


@dataclass(frozen=True)
class Optimizer:
    """Which terms any lane uses. Their values are per-lane tensors: lr, momentum, weight_decay, prox_mu and eps."""

    adam: bool = False
    momentum: bool = False
    decayed: frozenset[str] = frozenset()  # the parameters with weight decay
    proximal: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        """The tensors kept beside each parameter, which start at zero."""
        return ("mean", "square") if self.adam else ("velocity",) if self.momentum else ()

    def is_plain(self, name: str) -> bool:
        """Whether this parameter moves by -lr x gradient and nothing else."""
        return not (self.slots or self.proximal or name in self.decayed)

    def anchor(self, name: str, start: Tensor, fixed: Mapping[str, Tensor]) -> Tensor:
        """The point between `start` and zero to which the proximal term and weight decay pull together."""
        return start * by_lane((fixed["prox_mu"] / self._pull(name, fixed)).nan_to_num(), start)

    def _pull(self, name: str, fixed: Mapping[str, Tensor]) -> Tensor:
        return fixed["weight_decay"] * float(name in self.decayed) + fixed["prox_mu"]

    def step(self, grads: Mapping[str, Gradient], state: Mapping[str, Tensor], fixed: Mapping[str, Tensor]) -> None:
        rate = -fixed["lr"]
        for name, grad in grads.items():
            weight = state[f"weight/{name}"]
            if self.adam:
                steps = state[f"steps/{name}"].add_(1)
                spread = (1 - ADAM_BETAS[1] ** steps).sqrt()  # taken out of the root, which saves a pass
                corrected, eps = (rate * spread / (1 - ADAM_BETAS[0] ** steps)).float(), (fixed["eps"] * spread).float()
                total = torch.zeros_like(weight)
                self._add_gradient(total, None, name, grad, weight, fixed)
                mean = state[f"mean/{name}"].lerp_(total, 1 - ADAM_BETAS[0])
                square = state[f"square/{name}"].mul_(ADAM_BETAS[1]).addcmul_(total, total, value=1 - ADAM_BETAS[1])
                root = torch.rsqrt(square, out=total).reciprocal_().add_(by_lane(eps, weight))  # sqrt crawls over zeros
                weight.addcmul_(torch.div(mean, root, out=root), by_lane(corrected, weight))
            elif self.momentum:
                velocity = state[f"velocity/{name}"].mul_(by_lane(fixed["momentum"], weight))
                self._add_gradient(velocity, None, name, grad, weight, fixed)
                weight.addcmul_(velocity, by_lane(rate, weight))
            else:
                self._add_gradient(weight, rate, name, grad, weight, fixed)

    def _add_gradient(
        self,
        target: Tensor,
        scale: Tensor | None,
        name: str,
        grad: Gradient,
        weight: Tensor,
        fixed: Mapping[str, Tensor],
    ) -> None:
        """target += scale x (grad + weight_decay x weight + prox_mu x (weight - start)). `target` may be `weight`."""
        scale = torch.ones_like(fixed["lr"]) if scale is None else scale
        if self.proximal:
            pull, anchor = by_lane(scale * self._pull(name, fixed), weight), fixed[f"anchor/{name}"]
            if target is weight:  # both terms in one pass over the weights
                weight.lerp_(anchor, -pull)
            else:
                target.addcmul_(weight, pull).addcmul_(anchor, -pull)
        elif name in self.decayed:
            target.addcmul_(weight, by_lane(scale * fixed["weight_decay"], weight))
        if isinstance(grad, Picks):
            columns = grad.columns[:, None].expand(-1, weight.shape[1], -1)
            target.scatter_add_(2, columns, (grad.grads * by_lane(scale, weight)).mT)
        elif isinstance(grad, Factors):
            factors = (grad.grads * by_lane(scale, weight)).mT, grad.inputs.float()
            if weight.shape[2] < 16:  # MKL would add the rows to so narrow a target one by one, and round each away
                target.add_(torch.bmm(*factors))
            else:
                target.baddbmm_(*factors)
        else:
            target.addcmul_(grad, by_lane(scale, weight))


def by_lane(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))
