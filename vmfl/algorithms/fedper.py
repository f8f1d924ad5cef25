"""FedPer (Arivazhagan et al., 2019)."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from vmfl.algorithms.layers import Names, last_linear
from vmfl.algorithms.protocol import Algorithm

if TYPE_CHECKING:
    from torch import nn


class FedPer(Algorithm):
    """Clients share the body of the model, and each keeps its own head."""

    name = "fedper"
    head: Names = None  # layers or parameters; None is the last linear layer

    def private(self, module: nn.Module) -> Collection[str]:
        return [last_linear(module, "head")] if self.head is None else self.head
