"""FedRep (Collins et al., 2021)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from vmfl.algorithms.fedper import FedPer
from vmfl.algorithms.layers import tensors_under
from vmfl.algorithms.protocol import Phase

if TYPE_CHECKING:
    from torch import nn


class FedRep(FedPer):
    """Each client trains its own head alone, and then the shared body alone."""

    name = "fedrep"
    head_epochs: int = Field(1, ge=1, le=100_000)

    def phases(self, module: nn.Module, local: Any) -> Sequence[Phase]:
        head = tensors_under(module, self.private(module))
        body = [name for name, _ in module.named_parameters() if name not in head]
        if not (head and body):
            return [Phase()]
        return [Phase("head", only=head, epochs=self.head_epochs), Phase("body", only=body)]
