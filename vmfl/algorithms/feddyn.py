"""FedDyn (Acar et al., 2021)."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Algorithm, Client, Model, Phase, Replies, Reply, State, Trained

if TYPE_CHECKING:
    from torch import nn


class FedDyn(Algorithm):
    """Each client's loss gains a term that cancels the drift of its earlier rounds."""

    name = "feddyn"
    sends_state = False
    alpha: float = Field(0.01, gt=0)

    def equal_weights(self) -> bool:
        return True

    def phases(self, module: nn.Module, local: Any) -> Sequence[Phase]:
        return [Phase(pull=self.alpha)]

    def step_key(self) -> Hashable:
        return self.name

    def init_server(self, model: Model) -> State:
        return {"drift": 0 * model.params}  # the mean of all clients' drifts

    def init_client(self, model: Model) -> State:
        return {"drift": 0 * model.params}  # the sum of its updates

    def anchor(self, client: Client) -> Params:
        return client.received.params - client.state["drift"]

    def finish(self, client: Client, trained: Trained) -> Reply:
        return Reply(trained.update, {"drift": client.state["drift"] + trained.update})

    def combine(self, state: State, replies: Replies) -> tuple[State, Params]:
        drift = state["drift"] + replies.update * (replies.cohort / replies.clients)
        return {"drift": drift}, replies.update + drift
