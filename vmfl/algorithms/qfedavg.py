"""q-FedAvg (Li et al., 2020)."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Algorithm, Client, Replies, Reply, State, Trained
from vmfl.utils.errors import VmflError


class QFedAvg(Algorithm):
    """Clients on whom the global model does worse count for more."""

    name = "qfedavg"
    reads_loss = True
    q: float = Field(1, ge=0, le=15)

    def equal_weights(self) -> bool:
        return True

    def check(self, local: Any) -> None:
        if not local.lr:
            raise VmflError("it divides by local.lr, which is 0")

    def finish(self, client: Client, trained: Trained) -> Reply:
        """The paper's two terms, both times the rate."""
        loss = client.loss.clamp_min(0) + 1e-10
        curvature = self.q * loss ** (self.q - 1) * trained.update.norm() ** 2 / client.lr + loss**self.q
        return Reply(trained.update * loss**self.q, message={"curvature": curvature})

    def combine(self, state: State, replies: Replies) -> tuple[State, Params]:
        return state, replies.update / replies.means["curvature"].clamp_min(1e-37)
