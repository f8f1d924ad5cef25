"""FedProx (Li et al., 2020)."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from vmfl.algorithms.protocol import Algorithm, Phase
from vmfl.utils.errors import VmflError

if TYPE_CHECKING:
    from torch import nn


class FedProx(Algorithm):
    """A proximal term pulls each client's weights towards the global model."""

    name = "fedprox"
    mu: float | None = Field(None, ge=0)  # None: local.prox_mu, or 0.01 without that

    def check(self, local: Any) -> None:
        if local.prox_mu and self.mu not in (None, local.prox_mu):
            raise VmflError("its mu and local.prox_mu are the same term: set only one")

    def phases(self, module: nn.Module, local: Any) -> Sequence[Phase]:
        return [Phase(pull=0 if local.prox_mu else 0.01 if self.mu is None else self.mu)]

    def step_key(self) -> Hashable:
        return ()
