"""Client momentum (Karimireddy et al., 2021), which robust aggregators are usually run with."""

from __future__ import annotations

from pydantic import Field

from vmfl.algorithms.protocol import Algorithm, Client, Model, Reply, State, Trained


class ClientMomentum(Algorithm):
    """Each client sends a moving average of its updates, which is less noisy than the latest one."""

    name = "client-momentum"
    beta: float = Field(0.9, ge=0, lt=1)  # the share of the average that is kept from one round to the next

    def init_client(self, model: Model) -> State:
        return {"average": 0 * model.params}

    def finish(self, client: Client, trained: Trained) -> Reply:
        average = self.beta * client.state["average"] + (1 - self.beta) * trained.update
        return Reply(average, {"average": average})
