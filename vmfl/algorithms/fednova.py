"""FedNova (Wang et al., 2020)."""

from __future__ import annotations

from typing import Any

from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Algorithm, Client, Replies, Reply, State, Trained
from vmfl.utils.errors import VmflError
from vmfl.utils.lazy import torch


class FedNova(Algorithm):
    """Updates are divided by their number of steps, so that clients with more steps do not pull harder."""

    name = "fednova"

    def check(self, local: Any) -> None:
        if local.optimizer != "sgd" or local.nesterov or (local.momentum and local.prox_mu):
            raise VmflError("it knows the length of plain sgd steps, with either local.momentum or local.prox_mu")

    def finish(self, client: Client, trained: Trained) -> Reply:
        """`length` is the total weight that the client's gradients have in its update, in units of the rate."""
        steps, momentum, shrink = (
            trained.steps.double(),
            client.momentum.double(),
            (client.lr * client.prox_mu).double(),
        )
        with_momentum = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
        with_pull = (1 - (1 - shrink) ** steps) / shrink
        length = torch.where(shrink > 1e-12, with_pull, with_momentum).to(client.lr.dtype)
        return Reply(trained.update / length, message={"steps": torch.where(shrink > 1e-12, trained.steps, length)})

    def combine(self, state: State, replies: Replies) -> tuple[State, Params]:
        return state, replies.update * replies.means["steps"]
