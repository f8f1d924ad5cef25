"""Compute max_pool(relu(x)) as relu(max_pool(x)). The result is the same, and a 2x2 pooling leaves the ReLU a quarter
of the numbers.

When the model calls the ReLU, nobody knows yet that a pooling will follow, so the full-size ReLU runs too. Its result
is then unused. This pays only with `replay`, which drops operations whose results nothing reads.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmfl.data.feed import Feed
from vmfl.engine.acceleration import Acceleration
from vmfl.engine.chunk import ChunkTrainer
from vmfl.engine.fast.cpu.replay import ReplayedPredict, ReplayLoop
from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.intercept import OTHERS, Call, Rule
from vmfl.engine.predictor import Predictor
from vmfl.engine.step import Forward
from vmfl.engine.survey import ROWS, ModelProperties, shaken_tensors
from vmfl.utils.nested import map_tensors, tensors_in

_RELUS = F.relu, torch.relu, Tensor.relu
_POOLS = F.max_pool1d, F.max_pool2d


class LateRelu(Acceleration):
    name = "late_relu"

    def training(self, trainer: ChunkTrainer) -> ChunkTrainer:
        if not isinstance(trainer.loop, ReplayLoop):
            return trainer
        forward = self._with_rule(trainer.step.forward, trainer.properties, trainer.feed, training=True)
        return replace(trainer, step=replace(trainer.step, forward=forward))

    def evaluation(self, predictor: Predictor) -> Predictor:
        if not isinstance(predictor.predict, ReplayedPredict):
            return predictor
        return replace(
            predictor, forward=self._with_rule(predictor.forward, predictor.properties, predictor.feed, False)
        )

    def _with_rule(self, forward: Forward, properties: ModelProperties, feed: Feed, training: bool) -> Forward:
        calls = properties.calls
        pooled = [one for one, after in pairwise(calls) if one.function in _RELUS and after.function in _POOLS]
        if not pooled:
            return forward
        self.used = True
        overwrite = not any(True in call.numbers for call in pooled) or _counts_on_overwriting(forward, feed, training)
        return replace(forward, rules=(lambda stacked: late_relu(overwrite), *forward.rules))


def late_relu(overwrite: bool) -> Rule:
    """Without `overwrite`, a ReLU that is told to work in place leaves its input as it is, so that it can be pooled."""
    latest: list[Tensor] = []  # a ReLU's input and output, until any other function runs, which might change either

    def relu(call: Call, input: Tensor, inplace: bool = False) -> Tensor:
        inplace = inplace and overwrite
        output = call(F.relu, input, inplace=inplace)
        latest[:] = [] if inplace else [input, output]
        return output

    def pool(function: Call, call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if latest and input is latest[1]:
            return call(F.relu, call(function, latest[0], *args, **kwargs))
        return call(function, input, *args, **kwargs)

    return {OTHERS: latest.clear, **dict.fromkeys(_RELUS, relu), **{one: partial(pool, one) for one in _POOLS}}


@torch.no_grad()
def _counts_on_overwriting(forward: Forward, feed: Feed, training: bool) -> bool:
    """Whether the outputs or the buffers change if no ReLU works in place."""
    start, (x, _) = shaken_tensors(forward.model), feed.example(ROWS)
    alone = Forward(forward.model, stacked=False)

    def results(*rules: Rule) -> list[Tensor]:
        tensors = map_tensors(Tensor.clone, start)
        seed_generators(0, x.device)
        return tensors_in([alone(tensors, x.clone(), torch.tensor(0), *rules, training=training), tensors])

    with private_generators(x.device):
        found = results({F.relu: lambda call, input, inplace=False: call(F.relu, input)})
        return not all(map(torch.equal, found, results()))


ACCELERATION = LateRelu
