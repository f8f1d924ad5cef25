"""Measures and weights that bring the labels of a cohort close to those of the whole data, for `proportional`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmfl.fpc import shares
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

STEPS = 4  # more steps would match the labels more closely, but put the weight on fewer clients


def side_by_side(counts: Sequence[Tensor]) -> Tensor:
    """Stack the tasks' label counts, each [..., classes], as [tasks, ..., classes]. Classes that a task lacks are 0."""
    classes = max(one.shape[-1] for one in counts)
    return torch.stack([torch.nn.functional.pad(one, (0, classes - one.shape[-1])) for one in counts]).double()


def variety(counts: Tensor, classes: Tensor) -> Tensor:
    """How close label counts are to the shares `classes` along the last axis, from 0 to 1 (Bhattacharyya)."""
    return (shares(counts) * classes).sqrt().sum(-1)


def balanced(weights: Tensor, labels: Tensor, classes: Tensor, recent: Tensor) -> Tensor:
    """Move weight to the clients whose labels are too rare. Each task's weights keep their sum.

    `weights` is [tasks, cohort], and `labels` [tasks, cohort, classes] has each client's shares of the classes.
    `classes` has the whole data's shares and `recent` the weight of each class in past rounds, both [tasks, classes].

    A step multiplies a client's weight by the mean, over its samples, of (the share that the sample's class should
    have) / (the share that it has). This is the EM step for the weights of a mixture.
    """
    total = weights.sum(1, keepdim=True)
    for _ in range(STEPS):
        mix = recent[:, None] + weights[:, None] @ labels
        lack = classes[:, None] / mix.clamp_min(1e-9)
        weights = shares(weights * (labels * lack).sum(2)) * total
    return weights
