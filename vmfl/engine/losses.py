"""What a task minimises and how it is scored. Both give a value for each sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Loss:
    function: Callable[[Any, Tensor], Tensor]
    builtin: bool  # known to treat samples apart, so that it may see the samples of all lanes as one batch

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        """[batch]. A user's loss may give one number for the batch, which then stands for each of its samples."""
        values = self.function(outputs.float() if isinstance(outputs, Tensor) else outputs, targets)
        return values.expand(len(targets)) if values.dim() == 0 else sample_means(values, len(targets))


def sample_means(values: Tensor, samples: int) -> Tensor:
    """From one or more values for each sample, sample after sample."""
    return values if values.shape == (samples,) else values.reshape(samples, -1).mean(1)


def _over_labels(values: Tensor, targets: Tensor) -> Tensor:
    """Each sample's mean over its positions. A negative label marks a position to ignore."""
    counted = (targets >= 0).flatten(1)
    return (values.reshape(counted.shape) * counted).sum(1) / counted.sum(1).clamp_min(1)


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """`outputs` has the shape of `targets` and then an axis of classes."""
    if targets.dim() == 1 and outputs.shape[1] < 16:  # too few classes to fill a vector, so go along the samples
        return F.nll_loss(outputs.T.log_softmax(0).T, targets, reduction="none")
    if targets.dim() == 1:
        return F.cross_entropy(outputs, targets, reduction="none")
    values = F.cross_entropy(outputs.flatten(0, -2), targets.flatten().clamp_min(0), reduction="none")
    return _over_labels(values, targets)


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.numel() == targets.numel():  # one logit for two classes
        correct = (outputs.reshape(targets.shape) > 0) == targets
    else:
        correct = outputs.argmax(-1) == targets
    return correct.float() if targets.dim() == 1 else _over_labels(correct, targets)


def _elementwise(function: Callable[..., Tensor]) -> Loss:
    return Loss(lambda outputs, y: function(outputs.reshape(y.shape), y.to(torch.float32), reduction="none"), True)


LOSSES = {
    "cross_entropy": Loss(cross_entropy, True),
    "mse": _elementwise(F.mse_loss),
    "l1": _elementwise(F.l1_loss),
}
