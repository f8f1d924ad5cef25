"""Forward passes for evaluation. The fields here are what accelerations may replace."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from vmfl.data.feed import Feed
from vmfl.engine.model import Tensors
from vmfl.engine.step import Forward
from vmfl.engine.survey import ModelProperties


def predict(predictor: "Predictor", tensors: Tensors, x: Tensor, stacked: bool) -> Any:
    """The outputs for the batch `x`. If `stacked`, `tensors` are [runs, ...] and the outputs [samples x runs, ...]."""
    predictor.forward.model.instance(training=False)  # a thread's first call makes it, which vmap would not allow
    key = torch.zeros((), dtype=torch.int64, device=x.device)
    one_run = partial(replace(predictor.forward, stacked=stacked), x=x, key=key, training=False)
    return vmap(one_run, out_dims=1)(tensors).flatten(0, 1) if stacked else one_run(tensors)


@dataclass(frozen=True, eq=False)
class Predictor:
    forward: Forward
    properties: ModelProperties
    feed: Feed
    rows: int  # in a batch
    width: int = 1  # the most runs that are scored in one pass
    predict: Callable[..., Any] = predict
