"""The baseline without any communication."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from vmfl.algorithms.protocol import Algorithm

if TYPE_CHECKING:
    from torch import nn


class LocalOnly(Algorithm):
    """All clients start from one model, and each trains its own from then on."""

    name = "local-only"

    def private(self, module: nn.Module) -> Collection[str]:
        return [""]  # the name of the module itself
