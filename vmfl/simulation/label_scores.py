"""The built-in metrics that score each label apart and take the mean. They need all the samples at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vmfl.engine.losses import as_indicators


class Label(NamedTuple):
    """Each array has an entry for each sample of which it is known whether it has the label."""

    scores: np.ndarray
    predicted: np.ndarray
    present: np.ndarray


def mean_auc(outputs: Tensor, targets: Tensor) -> float:
    """The area under each label's ROC curve, averaged over the labels that some samples have and some lack."""
    from scipy.stats import rankdata

    areas = []
    for scores, _, present in _labels(outputs, targets):
        positives, negatives = present.sum(), (~present).sum()
        if positives and negatives:  # the share of such pairs that the scores put in the right order
            areas.append((rankdata(scores)[present].mean() - (positives + 1) / 2) / negatives)
    return float(np.mean(areas)) if areas else np.nan


def mean_f1(outputs: Tensor, targets: Tensor) -> float:
    """Each label's F1 score, averaged over the labels that occur or are predicted."""
    found = []
    for _, predicted, present in _labels(outputs, targets):
        if total := predicted.sum() + present.sum():
            found.append(2 * (predicted & present).sum() / total)
    return float(np.mean(found)) if found else np.nan


def _labels(outputs: Tensor, targets: Tensor) -> Iterator[Label]:
    """With a target for each output, a logit above 0 predicts a label. With a class a sample, the highest does."""
    scores = outputs.reshape(len(outputs), -1).double()
    marks, predicted = as_indicators(targets, scores), scores > 0
    if targets.numel() != scores.numel():
        scores, predicted = scores.log_softmax(1), as_indicators(scores.argmax(1), scores) > 0
    for label in range(scores.shape[1]):
        known = marks[:, label] >= 0
        yield Label(*(column[known, label].numpy() for column in (scores, predicted, marks > 0)))


SCORES: dict[str, Callable[[Tensor, Tensor], float]] = {"auc": mean_auc, "f1": mean_f1}
