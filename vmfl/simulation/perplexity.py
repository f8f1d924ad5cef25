"""A language model's scores for each token. Other scores are means over samples, which count short ones in full."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from vmfl.data.arrays import Arrays
from vmfl.engine.losses import Metric

# Two helpers that are averaged like any metric, under names that no user's has. Their ratio is the loss for each token.
_TOKENS, _SUMMED_LOSS = " tokens", " summed loss"


def labels_each_token(arrays: Arrays) -> bool:
    """Whether the inputs are token ids, with a class for each position."""
    if arrays.packing:
        tokens = [field.shape for field in arrays.packing.fields if field.kind == "int"]
    else:
        tokens = [arrays.x_train.shape[1:]] if arrays.x_train.dtype.kind == "i" else []
    return bool(arrays.classes) and arrays.y_train.ndim == 2 and arrays.y_train.shape[1:] in tokens


def token_metrics(loss: Metric) -> dict[str, Metric]:
    """`loss` gives each sample's mean over its tokens."""

    def tokens(outputs: Tensor, targets: Tensor) -> Tensor:
        return (targets >= 0).sum(1)

    return {_TOKENS: tokens, _SUMMED_LOSS: lambda outputs, targets: loss(outputs, targets) * tokens(outputs, targets)}


def score_names(metrics: Mapping[str, Metric]) -> list[str]:
    return ["perplexity"] if _TOKENS in metrics else []


def with_perplexity(row: Mapping[str, float], arrays: Arrays) -> dict[str, float]:
    """A task's scores, with the perplexity in place of the helpers. Where vmfl has packed the inputs, `loss` is for
    each token too."""
    scores = {name: value for name, value in row.items() if not name.endswith((_TOKENS, _SUMMED_LOSS))}
    for split in (name.removesuffix(_TOKENS) for name in row if name.endswith(_TOKENS)):
        loss = row[split + _SUMMED_LOSS] / (row[split + _TOKENS] or 1)
        with np.errstate(over="ignore"):
            scores.setdefault(f"{split}perplexity", float(np.exp(loss)))
        if arrays.packing:
            scores[f"{split}loss"] = loss
    return scores
