"""MOON (Li et al., 2021)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.algorithms.layers import last_linear
from vmfl.algorithms.protocol import Algorithm, Batch, Client, Model, Reply, State, Step, Trained
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor, nn


class Moon(Algorithm):
    """A contrastive loss keeps a client's representations near the global model's, and away from its own last ones."""

    name = "moon"
    simple_loss = True
    effort = 5 / 3  # two more forward passes, where a step is worth three
    mu: float = Field(1, ge=0)
    temperature: float = Field(0.5, gt=0)
    # The layer whose output is the representation. None takes the input of the last linear layer.
    representation: str | None = Field(None, coerce_numbers_to_str=True)

    def layer(self, module: nn.Module) -> str:
        return last_linear(module, "representation") if self.representation is None else self.representation

    def init_client(self, model: Model) -> State:
        return {"previous": model}

    def start(self, client: Client) -> State:
        return {"global": client.received, "previous": client.state["previous"]}

    def loss(self, step: Step, batch: Batch) -> Tensor:
        own, to_approach, to_leave = (
            (one.layer_input if self.representation is None else one.layer_output).flatten(1)
            for one in (batch, batch.run(step.notes["global"]), batch.run(step.notes["previous"]))
        )
        # The difference of two cosines with the same vector
        unit = torch.nn.functional.normalize
        gap = (unit(own, eps=1e-8) * (unit(to_leave, eps=1e-8) - unit(to_approach, eps=1e-8))).sum(1)
        return batch.losses + self.mu * torch.nn.functional.softplus(gap / self.temperature)

    def finish(self, client: Client, trained: Trained) -> Reply:
        return Reply(trained.update, {"previous": trained.model})
