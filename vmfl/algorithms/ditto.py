"""Ditto (Li et al., 2021)."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model

from vmfl.algorithms.protocol import Algorithm, Phase

if TYPE_CHECKING:
    from torch import nn


# `lambda` is a keyword in Python, so this setting cannot be declared in a class's body.
_SETTING: dict[str, Any] = {"lambda": (float, Field(1, ge=0))}
_WithLambda: Any = create_model("_WithLambda", __base__=Algorithm, **_SETTING)


class Ditto(_WithLambda):
    """FedAvg, and beside it a model of each client's own, which is pulled towards the global one."""

    name = "ditto"
    epochs: int | None = Field(1, ge=1, le=100_000)  # for the own model; None is the run's local work

    def phases(self, module: nn.Module, local: Any) -> Sequence[Phase]:
        return [Phase("own", "own", epochs=self.epochs, pull=getattr(self, "lambda")), Phase()]

    def step_key(self) -> Hashable:
        return self.name
