"""FedBN (Li et al., 2021)."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from vmfl.algorithms.protocol import Algorithm
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import nn


class FedBn(Algorithm):
    """Each client keeps its own BatchNorm layers: their weights, biases and statistics."""

    name = "fedbn"

    def private(self, module: nn.Module) -> Collection[str]:
        kinds = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm
        scripted = {kind.__name__ for kind in kinds}
        layers = module.named_modules()
        return [name for name, one in layers if isinstance(one, kinds) or getattr(one, "original_name", "") in scripted]
