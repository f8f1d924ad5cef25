"""Refuse, with the reason, what a policy or a server rule must not return."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.policies.protocol import Cohort, Plan, State, View
from vmfl.utils.errors import VmflError

BY_TASK = ("quorum", "scale")  # the entries of a plan that have a value for each task


def cohort(given: Any, view: View) -> Cohort:
    def refuse(reason: str) -> VmflError:
        return VmflError(f"invalid assignment in round {view.round}: {reason}")

    try:
        clients, tasks = (torch.as_tensor(part).cpu().numpy() for part in (given if isinstance(given, tuple) else ()))
    except (TypeError, ValueError, RuntimeError):
        raise refuse(f"select must return Cohort(clients, tasks), not {type(given).__name__}") from None
    if clients.ndim != 1 or clients.shape != tasks.shape:
        raise refuse(
            f"clients and tasks must be vectors of one length, not of shapes {clients.shape} and {tasks.shape}"
        )
    for name, ids, size in zip(("client", "task"), (clients, tasks), view.eligible.shape, strict=True):
        if len(ids) and ids.dtype.kind not in "iu":
            raise refuse(f"{name}s must be integer ids, not {ids.dtype}")
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise refuse(f"there is no {name} {outside[0]}; they are numbered from 0 to {size - 1}")
    ordered = np.sort(clients)
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise refuse(f"client {twice[0]} is selected twice, and can train only one task a round")
    checked = Cohort(*(torch.tensor(ids, dtype=torch.int64, device=view.eligible.device) for ids in (clients, tasks)))
    if len(barred := np.flatnonzero(~checked.of(view.eligible).cpu().numpy())):
        client, task = clients[barred[0]], tasks[barred[0]]
        why = "is not available" if view.sizes[client, task] else f"has no data for task {task}"
        raise refuse(f"client {client} {why} (see view.eligible)")
    return checked


def plan(given: Any, members: int, samples: int, tasks: int) -> Plan:
    if not isinstance(given, Plan):
        raise VmflError(f"a policy's plan must return a Plan, not {type(given).__name__}")
    for name, value in given._asdict().items():
        if value is None or name == "partial":
            continue
        length = tasks if name in BY_TASK else samples if name == "keep" else members
        dtype = {"keep": torch.bool, "quorum": torch.int64, "group": torch.int64}.get(name)
        if not isinstance(value, Tensor) or value.shape != (length,) or dtype not in (None, value.dtype):
            raise VmflError(f"invalid plan: {name} must be a {dtype or 'real'} tensor of shape ({length},)")
        if name != "loss_power" and not bool((value >= 0).all()):
            raise VmflError(f"invalid plan: {name} has an entry that is negative or NaN")
    return given


def groups(group: np.ndarray, sent: Tensor) -> None:
    if (group >= len(sent)).any():
        raise VmflError("invalid plan: a client's group has no model among those that the policy's send returns")


def probes(asked: Collection[str], at_first: Collection[str]) -> None:
    if late := {"sample_losses", "label_counts"} & {*asked} - {*at_first}:
        raise VmflError(f"a policy that uses the probe {min(late)} must ask for it in round 1 too")


def state(given: Any, owner: str) -> State:
    if not isinstance(given, dict) or not all(type(value) in (Tensor, int, float, bool) for value in given.values()):
        raise VmflError(f"a {owner}'s state must be a dict of tensors or numbers, so that a checkpoint can hold it")
    return given


def server_step(given: Any, old: Tensor) -> tuple[State, Tensor]:
    if not (isinstance(given, tuple) and len(given) == 2 and getattr(given[1], "shape", None) == old.shape):
        raise VmflError(f"a server rule's step must return (state, parameters of shape {tuple(old.shape)})")
    return state(given[0], "server rule"), given[1].to(old.dtype)


@contextmanager
def unchanged(view: View) -> Iterator[None]:
    tensors = {
        name: value for name, value in (view._asdict() | view.reference._asdict()).items() if type(value) is Tensor
    }
    versions = [tensor._version for tensor in tensors.values()]
    yield
    for (name, tensor), version in zip(tensors.items(), versions, strict=True):
        if tensor._version != version:
            raise VmflError(f"the policy changed the view's `{name}` in place: work on a copy")
