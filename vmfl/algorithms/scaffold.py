"""SCAFFOLD (Karimireddy et al., 2020), with option II for the control variates."""

from __future__ import annotations

from typing import Any

from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Algorithm, Client, Model, Replies, Reply, State, Step, Trained
from vmfl.utils.errors import VmflError


class Scaffold(Algorithm):
    """Control variates steer each client's steps towards the direction of all clients."""

    name = "scaffold"
    weighted: bool = False  # weight the updates as the task says, as NIID-Bench does

    def equal_weights(self) -> bool:
        return not self.weighted

    def check(self, local: Any) -> None:
        if local.optimizer != "sgd" or not local.lr:
            raise VmflError("it reads the gradient off steps of SGD, so it needs local.optimizer sgd and a local.lr")

    def init_server(self, model: Model) -> State:
        return {"control": 0 * model.params}

    def init_client(self, model: Model) -> State:
        return {"control": 0 * model.params}

    def start(self, client: Client) -> State:
        return {"nudge": client.lr * (client.state["control"] - client.server["control"])}

    def nudge(self, step: Step) -> Params:
        """After the optimiser's step, since momentum would amplify a correction of the gradient."""
        return step.notes["nudge"]

    def finish(self, client: Client, trained: Trained) -> Reply:
        change = trained.update / -(trained.steps * client.lr) - client.server["control"]
        return Reply(trained.update, {"control": client.state["control"] + change}, {"control": change})

    def combine(self, state: State, replies: Replies) -> tuple[State, Params]:
        return {"control": state["control"] + replies.sums["control"] / replies.clients}, replies.update
