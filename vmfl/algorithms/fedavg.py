"""FedAvg (McMahan et al., 2017)."""

from __future__ import annotations

from collections.abc import Hashable

from vmfl.algorithms.protocol import Algorithm


class FedAvg(Algorithm):
    """Each client trains the global model on its data, and sends the difference."""

    name = "fedavg"

    def step_key(self) -> Hashable:
        return ()
