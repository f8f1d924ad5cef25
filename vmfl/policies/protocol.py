"""What a policy sees, and what it may decide. Tensors are on the run's device; real numbers are float64."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from vmfl.fpc import Reference
from vmfl.utils.choices import Choice
from vmfl.utils.keys import Key

if TYPE_CHECKING:
    from torch import Size, Tensor

State = dict[str, "Tensor"]
Shapes = Mapping[str, "Size"]  # of a model's parameters, in the order of its flat vector
Probe = Literal["client_losses", "errors", "label_counts", "sample_losses", "update_norms"]


class View(NamedTuple):
    """The clients as the server knows them at the start of a round."""

    round: int  # from 1
    rounds: int
    slots: int  # how many clients to select
    eligible: Tensor  # [clients, tasks]: available now, and has data for the task
    sizes: Tensor  # [clients, tasks]: training samples
    speeds: Tensor  # [clients]
    costs: Tensor  # [tasks]
    batch_sizes: Tensor  # [tasks]
    work: Tensor  # [clients, tasks]: samples processed in a full round of local work
    durations: Tensor  # [clients, tasks]: of that work, transfer included
    counts: Tensor  # [clients, tasks]: selections so far
    reference: Reference
    losses: Tensor  # [clients, tasks]: the latest from training or from the probe `client_losses`; NaN before any
    errors: Tensor  # [tasks]: the latest from the probe `errors`; NaN before any
    label_counts: tuple[Tensor, ...]  # [clients, classes] for each task, with the probe `label_counts`
    participation: float = 1.0  # the share of all clients to select, before it is rounded to `slots`


class Cohort(NamedTuple):
    clients: Tensor  # [cohort] int64, distinct
    tasks: Tensor  # [cohort] int64

    def of(self, table: Tensor) -> Tensor:
        """The cohort's entries of a tensor [clients, tasks]."""
        return table[self.clients, self.tasks]


class Samples(NamedTuple):
    """The training samples of a cohort, client after client."""

    member: Tensor  # [samples]: the position of its client in the cohort
    losses: Tensor  # [samples]: from the client's first selection, then from the last time it was trained on


class Plan(NamedTuple):
    """How the cohort works, and how its updates are summed. What is None stays as configured."""

    keep: Tensor | None = None  # [samples of the cohort] bool: train on these alone
    deadline: Tensor | None = None  # [cohort]
    partial: bool = False  # a late client returns the whole epochs that fit
    quorum: Tensor | None = None  # [tasks]: await only so many of the fastest
    cost: Tensor | None = None  # [cohort]: a factor on the task's cost
    weight: Tensor | None = None  # [cohort]: an update is summed times weight x (its training loss) ** loss_power
    loss_power: Tensor | None = None  # [cohort]
    group: Tensor | None = None  # [cohort] int64: which model from `send` it starts from, and which sum it joins
    scale: Tensor | None = None  # [tasks]: a factor on the combined update, before the server rule


class Updates(NamedTuple):
    """What one task's clients returned, as sums: single updates are never kept."""

    sums: Tensor  # [groups, parameters] float32: of weight x (trained - sent)
    group: Tensor  # [returned]
    weight: Tensor  # [returned], with the power of the loss in it
    loss: Tensor  # [returned]
    norm: Tensor  # [returned]: of trained - sent, with the probe `update_norms`
    lr: float  # the local learning rate


class Feedback(NamedTuple):
    cohort: Cohort
    completed: Tensor  # [cohort] bool: it returned a finite update in time
    samples: Tensor  # [cohort]: trained on, each epoch counted
    loss: Tensor  # [cohort]: the mean over those samples; NaN unless completed
    square_loss: Tensor  # [cohort]: the mean of their squared losses
    duration: Tensor  # [cohort]
    deadline: Tensor  # [cohort]: infinite if there was none
    sample_losses: Samples | None  # with the probe `sample_losses`


class Policy(Choice):
    """Pure functions over state tensors: no mutation, no I/O, no loop over clients. Only `select` is required."""

    needs_training: ClassVar[bool] = False  # its selection reads losses, so `vmfl schedule` cannot run it
    needs_plan: ClassVar[bool] = True  # False lets an asynchronous server, which has no use for a plan, select by it
    # How it draws clients, if no data has a say in that: see `transforms/accounting.py`. It is not inherited.
    sampling: ClassVar[Literal["poisson", "uniform", "public"] | None] = None

    def probes(self, round: int) -> Collection[Probe]:
        """The measurements to pay for in this round."""
        return ()

    def init(self, view: View) -> State:
        return {}

    def select(self, state: State, view: View, key: Key) -> Cohort:
        raise NotImplementedError(f"{type(self).__name__} needs a method select(self, state, view, key)")

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        return Plan()

    def send(self, params: Tensor, shapes: Shapes) -> Tensor:
        """The model that each group starts from, [groups, parameters]."""
        return params[None]

    def combine(self, params: Tensor, shapes: Shapes, updates: Updates) -> Tensor:
        """The update for the server rule. This is Eq. 1, over the clients that returned one."""
        return updates.sums.sum(0).div_(updates.weight.sum())

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        return state


class PaddedPolicy(Policy):
    """A policy that selects into a fixed number of *seats*. An empty seat has the client -1.

    A class that sets `takes_stacks` has no shape or branch that depends on a tensor's values, in `select_padded`,
    `plan` or `observe`, and those two accept empty seats. vmfl then vmaps it over the runs of a sweep.
    """

    takes_stacks: ClassVar[bool] = False  # it is not inherited

    def select_padded(self, state: State, view: View, key: Key) -> Cohort:
        raise NotImplementedError

    def select(self, state: State, view: View, key: Key) -> Cohort:
        clients, tasks = self.select_padded(state, view, key)
        taken = (clients >= 0).nonzero()[:, 0]
        return Cohort(clients[taken], tasks[taken])
