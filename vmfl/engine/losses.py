"""What a task minimises and how it is scored. Both give a value for each sample."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmfl.engine.python_state import faithful_copy, tensors_within
from vmfl.utils.errors import VmflError
from vmfl.utils.nested import map_tensors

Metric = Callable[[Any, Tensor], Any]  # of (outputs, targets)

# PyTorch's losses that compare each output with a target of its own.
ON_PROBABILITIES = (nn.BCELoss, F.binary_cross_entropy)
BINARY = (*ON_PROBABILITIES, nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits)
_DISTANCES = (
    nn.MSELoss,
    nn.L1Loss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
)


@dataclass(frozen=True)
class Loss:
    function: Callable[[Any, Tensor], Tensor]
    builtin: bool  # known to treat samples apart, so that it may see the samples of all lanes as one batch

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        """[batch]. A user's loss may give one number for the batch, which then stands for each of its samples."""
        values = self.values(outputs, targets)
        return values.expand(len(targets)) if values.dim() == 0 else sample_means(values, len(targets))

    def values(self, outputs: Any, targets: Tensor) -> Tensor:
        """In the shape that the function gives them."""
        if self.builtin and not isinstance(outputs, Tensor):
            raise VmflError(f"in training the model returns a {type(outputs).__name__}, which needs a loss of your own")
        return self.function(as_expected(outputs), targets).float()

    def copy(self) -> "Loss":
        """With Python state of its own, if a user's loss keeps any."""
        if self.builtin:
            return self
        function = faithful_copy(self.function)
        for tensor in tensors_within(function):
            if isinstance(tensor, torch.nn.Parameter):  # only the model's are trained
                tensor.requires_grad_(False)
        return Loss(function, builtin=False)


def as_expected(outputs: Any) -> Any:
    """Whatever precision and layout the engine ran in, a loss or a metric gets those of the module itself."""
    return map_tensors(lambda one: (one.float() if one.dtype == torch.bfloat16 else one).contiguous(), outputs)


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


def multi_label(outputs: Tensor, targets: Tensor) -> Tensor:
    """The binary cross-entropy of each label's logit, averaged over a sample's labels."""
    outputs = outputs.reshape(len(outputs), -1)
    marks = as_indicators(targets, outputs)
    values = F.binary_cross_entropy_with_logits(outputs, marks.clamp_min(0).to(outputs.dtype), reduction="none")
    return _over_labels(values, marks)


def as_indicators(targets: Tensor, outputs: Tensor) -> Tensor:
    """For each output: 1 if the sample has that label, 0 if not, and a negative number if that is unknown."""
    if targets.numel() == outputs.numel():
        return targets.reshape(outputs.shape)
    return (targets[..., None] == torch.arange(outputs.shape[-1], device=targets.device)).long()  # from class indices


def classes_second(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """For outputs [batch, classes, ...], as PyTorch's own losses take them."""
    return lambda outputs, targets: function(outputs.movedim(1, -1), targets)


def is_among(function: Any, stock: tuple) -> bool:
    """Whether it is one of these functions, with or without arguments set, or an instance of one of these classes."""
    function = function.func if isinstance(function, partial) else function
    return any(function is one or type(function) is one for one in stock)


def is_from_torch(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__module__", "")).startswith("torch.nn.")


def with_matching_targets(function: Metric) -> Metric:
    """PyTorch's elementwise losses need targets of the outputs' type and shape. Any other loss is left as it is.

    Given outputs [batch, 1] and targets [batch], some would compare every output with every target.
    """
    return partial(_on_matching_targets, function) if is_among(function, (*BINARY, *_DISTANCES)) else function


def _on_matching_targets(function: Metric, outputs: Tensor, targets: Tensor) -> Tensor:
    if not pairs_up(outputs, targets):
        if not is_among(function, BINARY) or targets.is_floating_point() or outputs.shape[:-1] != targets.shape:
            raise VmflError("it needs one output for each target; if the labels are numbers, set `targets: values`")
        targets = as_indicators(targets, outputs)  # an output a class
    return function(outputs, targets.reshape(outputs.shape).to(outputs.dtype))


def pairs_up(outputs: Tensor, targets: Tensor) -> bool:
    """Whether they match number for number. A flat one can, but channels-first and channels-last images do not."""
    axes = [[size for size in tensor.shape[1:] if size > 1] for tensor in (outputs, targets)]
    return outputs.numel() == targets.numel() and (axes[0] == axes[1] or min(map(len, axes)) < 2)


def threshold(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> float:
    """Where one output parts two classes. It is a logit if its loss rewards going below 0, and else a probability."""
    try:
        below, zero = (loss(torch.full_like(outputs, value), 0 * targets).mean() for value in (-0.5, 0))
    except (RuntimeError, ValueError, AssertionError):
        return 0.5
    return 0 if 0 <= below < zero else 0.5


def accuracy(outputs: Tensor, targets: Tensor, threshold: float = 0) -> Tensor:
    if outputs.numel() == targets.numel():  # one output for two classes
        correct = (outputs.reshape(targets.shape) > threshold) == targets
    else:
        correct = outputs.max(-1).indices == targets  # several times faster than argmax
    return correct.float() if targets.dim() == 1 else _over_labels(correct, targets)


def _elementwise(function: Callable[..., Tensor]) -> Loss:
    return Loss(lambda outputs, y: function(outputs.reshape(y.shape), y.to(outputs.dtype), reduction="none"), True)


LOSSES = {
    "cross_entropy": Loss(cross_entropy, True),
    "multi_label": Loss(multi_label, True),
    "mse": _elementwise(F.mse_loss),
    "l1": _elementwise(F.l1_loss),
}
