"""Server rules: how a round's mean update moves a model's parameters. Buffers are only ever averaged."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from vmfl.utils.choices import Choice, named
from vmfl.utils.errors import VmflError
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

State = dict[str, "Tensor"]


class ServerRule(Choice):
    """Two pure functions over flat vectors of parameters. `step` is not called in a round without any update."""

    takes_stacks: ClassVar[bool] = False  # it works entry by entry, so also on [runs, parameters]; not inherited

    def init(self, params: Tensor) -> State:
        return {}

    def step(self, state: State, params: Tensor, update: Tensor) -> tuple[State, Tensor]:
        """The new state and parameters. `update` is the clients' mean of (trained - params)."""
        raise NotImplementedError


class FedAvg(ServerRule):
    """The mean of the clients' models (McMahan et al., 2017)."""

    name = "fedavg"
    takes_stacks = True
    lr: float = Field(1, gt=0)

    def step(self, state: State, params: Tensor, update: Tensor) -> tuple[State, Tensor]:
        return state, params.add(update, alpha=self.lr)


class FedAvgM(ServerRule):
    """Server momentum: heavy ball, Nesterov or dampened (Hsu et al., 2019)."""

    name = "fedavgm"
    takes_stacks = True
    lr: float = Field(1, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    nesterov: bool = False
    dampened: bool = False

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.nesterov and self.dampened:
            raise VmflError("nesterov and dampened are different forms: choose one")
        return self

    def init(self, params: Tensor) -> State:
        return {"velocity": torch.zeros_like(params)}

    def step(self, state: State, params: Tensor, update: Tensor) -> tuple[State, Tensor]:
        velocity = self.momentum * state["velocity"] + (1 - self.momentum * self.dampened) * update
        direction = update + self.momentum * velocity if self.nesterov else velocity
        return {"velocity": velocity}, params + self.lr * direction


class _Adaptive(ServerRule):
    """Reddi et al. (2021), without bias correction."""

    lr: float = Field(0.01, gt=0)
    beta1: float = Field(0.9, ge=0, lt=1)
    tau: float = Field(1e-3, gt=0)

    def init(self, params: Tensor) -> State:
        return {"mean": torch.zeros_like(params), "square": torch.zeros_like(params)}

    def step(self, state: State, params: Tensor, update: Tensor) -> tuple[State, Tensor]:
        mean = state["mean"].lerp(update, 1 - self.beta1)
        square = self.second_moment(state["square"], update.square())
        return {"mean": mean, "square": square}, params + self.lr * mean / (square.sqrt() + self.tau)

    def second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        raise NotImplementedError


class FedAdagrad(_Adaptive):
    """Adagrad on the server (Reddi et al., 2021)."""

    name = "fedadagrad"
    takes_stacks = True
    beta1: float = Field(0, ge=0, lt=1)

    def second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return old + square


class FedAdam(_Adaptive):
    """Adam on the server (Reddi et al., 2021)."""

    name = "fedadam"
    takes_stacks = True
    beta2: float = Field(0.99, ge=0, lt=1)

    def second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return old.lerp(square, 1 - self.beta2)


class FedYogi(FedAdam):
    """Yogi on the server (Reddi et al., 2021)."""

    name = "fedyogi"
    takes_stacks = True

    def second_moment(self, old: Tensor, square: Tensor) -> Tensor:
        return old - (1 - self.beta2) * square * (old - square).sign()


SERVER_RULES = named(FedAvg, FedAvgM, FedAdam, FedYogi, FedAdagrad)
