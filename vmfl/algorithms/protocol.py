"""What a client algorithm sees, and what it may decide. It is written for one client, and vmfl vmaps it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from vmfl.algorithms.params import Params
from vmfl.utils.choices import Choice

if TYPE_CHECKING:
    from torch import Tensor, nn

State = dict[str, Any]  # of tensors, `Params` or `Model`s


class Model(NamedTuple):
    params: Params  # what is trained
    buffers: Params  # what is only averaged, such as BatchNorm's statistics


class Phase(NamedTuple):
    """One stretch of local training, with a fresh optimiser."""

    name: str = "train"
    # `shared`: the received model. `own`: a second model that the client keeps, and is scored by.
    # `copy`: a copy that is trained only when the client is scored, and then thrown away.
    model: Literal["shared", "own", "copy"] = "shared"
    only: Collection[str] | None = None  # the parameters to train; None is all
    epochs: int | None = None  # None is the run's local work
    pull: float = 0  # adds pull x (parameters - anchor) to the gradient, on top of `local.prox_mu`


class Client(NamedTuple):
    """One client in one round. The numbers are tensors without axes."""

    received: Model  # the global model, with the client's private tensors in it
    state: State  # its own
    server: State  # the server's
    samples: Tensor  # how many it trains on
    lr: Tensor
    momentum: Tensor
    prox_mu: Tensor
    loss: Tensor  # of the received model on its training samples, if the algorithm has `reads_loss`
    phase: str
    label_counts: Tensor  # [classes]: of the samples that it trains on. Without classes, its one entry is `samples`


class Step(NamedTuple):
    params: Params  # as they are now
    notes: State  # from `start`
    phase: str


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    losses: Tensor  # the task's, for each sample
    outputs: Any
    layer_input: Any  # of the layer that `layer` names
    layer_output: Any
    run: Callable[[Model], Any]  # another model on `x`, in evaluation mode: it gives the three fields above


@dataclass(frozen=True)
class Trained:
    received: Model
    change: Model  # trained minus received
    steps: Tensor  # that the optimiser took in the last phase

    @property
    def update(self) -> Params:
        return self.change.params

    @property
    def model(self) -> Model:
        return Model(self.received.params + self.change.params, self.received.buffers + self.change.buffers)


class Reply(NamedTuple):
    update: Params  # what the server aggregates
    state: State | None = None  # the client's next; None keeps it
    message: State | None = None  # anything else that it sends


class Replies(NamedTuple):
    """What the server has of one task's replies in one round."""

    update: Params  # the aggregate
    means: State  # of the messages, weighted as the updates are
    sums: State  # of the messages, not weighted
    cohort: float  # how many replied
    clients: int  # that have data for the task


class Algorithm(Choice):
    """Pure functions for one client. None is required: with none, it is FedAvg."""

    reads_loss: ClassVar[bool] = False  # `client.loss` costs a pass over the client's samples
    sends_state: ClassVar[bool] = True  # clients download the server's state
    simple_loss: ClassVar[bool] = False  # `loss` treats samples apart and does not read `step.params`, which is faster
    effort: ClassVar[float] = 1  # what a sample costs on the simulated clock, where FedAvg's costs 1

    # Before round 1

    def check(self, local: Any) -> None:
        """Raise a `VmflError` if it cannot work with these settings of local training."""

    def equal_weights(self) -> bool:
        """Whether every update counts the same, whatever the task's `weighting`."""
        return False

    def private(self, module: nn.Module) -> Collection[str]:
        """The names of the layers, parameters or buffers that never leave the client."""
        return ()

    def phases(self, module: nn.Module, local: Any) -> Sequence[Phase]:
        return [Phase()]

    def layer(self, module: nn.Module) -> str | None:
        """The name of the layer whose activations `loss` wants."""
        return None

    def init_server(self, model: Model) -> State:
        return {}

    def step_key(self) -> Hashable:
        """Runs train in one stack if this is equal. It may leave out settings that only set a phase's `pull`."""
        return type(self), repr(self.model_dump())

    # One client's round

    def init_client(self, model: Model) -> State:
        """The state of a client that has not trained yet. `model` is the global one at that time."""
        return {}

    def start(self, client: Client) -> State:
        """Notes for the steps of a phase, worked out once."""
        return {}

    def anchor(self, client: Client) -> Params:
        """What a phase's `pull` draws the parameters towards."""
        return client.received.params

    def loss(self, step: Step, batch: Batch) -> Tensor:
        """What to minimise, for each sample."""
        return batch.losses

    def second_pass(self, step: Step, gradient: Params) -> Params:
        """The parameters at which to take the batch's gradient again. That one is then used."""
        return step.params

    def correct(self, step: Step, gradient: Params) -> Params:
        """The gradient that the optimiser gets."""
        return gradient

    def nudge(self, step: Step) -> Params:
        """What is added to the parameters after the optimiser's step."""
        return 0 * step.params

    def finish(self, client: Client, trained: Trained) -> Reply:
        return Reply(trained.update)

    # The server

    def combine(self, state: State, replies: Replies) -> tuple[State, Params]:
        """The server's next state, and the update for the server rule."""
        return state, replies.update
