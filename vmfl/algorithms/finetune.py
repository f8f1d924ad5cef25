"""FedAvg with local fine-tuning (Wang et al., 2019)."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from vmfl.algorithms.protocol import Algorithm, Phase

if TYPE_CHECKING:
    from torch import nn


class FineTune(Algorithm):
    """FedAvg, where each client is scored by a copy of the global model that it has trained a little further."""

    name = "finetune"
    epochs: int = Field(1, ge=0, le=100_000)

    def phases(self, module: nn.Module, local: Any) -> Sequence[Phase]:
        return [Phase(), Phase("tuning", "copy", epochs=self.epochs)]

    def step_key(self) -> Hashable:
        return self.name
