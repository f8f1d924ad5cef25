"""FedProx (Li et al., 2020)."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.algorithms.protocol import Algorithm, Phase

if TYPE_CHECKING:
    from torch import nn


class FedProx(Algorithm):
    """A proximal term pulls each client's weights towards the global model."""

    name = "fedprox"
    mu: float = Field(0.01, ge=0)

    def phases(self, module: nn.Module) -> Sequence[Phase]:
        return [Phase(pull=self.mu)]

    def step_key(self) -> Hashable:
        return ()
