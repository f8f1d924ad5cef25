"""Evaluate several runs of a sweep in one pass over the samples, through vmap.

That pays for a model so small that reading the samples is most of its work.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from vmfl.engine.acceleration import Acceleration
from vmfl.engine.fast.cpu.channels_last import convolution_work
from vmfl.engine.predictor import Predictor
from vmfl.engine.survey import ROWS


class StackedScoring(Acceleration):
    name = "stacked_scoring"

    def evaluation(self, predictor: Predictor) -> Predictor:
        properties, shape = predictor.properties, predictor.properties.output_shape
        width = predictor.feed.sample_bytes // max(properties.activation_bytes, 1)
        if width < 2 or not shape or shape[0] != ROWS or properties.draws_in_eval or convolution_work(properties):
            return predictor
        return replace(predictor, width=width, predict=partial(self._noting_use, predictor.predict))

    def _noting_use(self, predict: Any, predictor: Predictor, tensors: Any, x: Any, stacked: bool) -> Any:
        self.used |= stacked
        return predict(predictor, tensors, x, stacked)


ACCELERATION = StackedScoring
