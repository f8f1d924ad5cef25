"""Pieces that policies are built from."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from vmfl.policies.protocol import Cohort, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


def ranked(scores: Tensor, allowed: Tensor) -> Tensor:
    """Scores by which NaN comes after any number, and what is not allowed comes last."""
    return torch.where(allowed, scores.double().nan_to_num(nan=torch.finfo(torch.float64).min), -torch.inf)


def top(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """The allowed clients with the highest scores, best first, at most `count`. NaN ranks last; ties go by id."""
    scores, count = ranked(scores, allowed), min(count, int(allowed.count_nonzero()))
    if len(scores) <= 512 or count <= 0:
        return scores.argsort(descending=True, stable=True)[: max(count, 0)]
    best, clients = scores.topk(min(count + 1, len(scores)))
    if bool((best[1:] < best[:-1]).all()):  # no ties
        return clients[:count]
    least = best[count - 1]
    above, level = (scores > least).nonzero()[:, 0], (scores == least).nonzero()[:, 0]
    return torch.cat([above[scores[above].argsort(descending=True, stable=True)], level[: count - len(above)]])


def uniform(allowed: Tensor, count: int, key: Key) -> Tensor:
    """At most `count` of the allowed clients, in random order."""
    return top(key.uniform(len(allowed)), allowed, count)


def gumbel(log_weights: Tensor, key: Key) -> Tensor:
    """Scores whose highest entries are a draw without replacement in proportion to the weights."""
    return log_weights - key.uniform(*log_weights.shape).log_().neg_().log_()


def best_task(view: View, clients: Tensor, scores: Tensor) -> Cohort:
    """Give each client the eligible task with its highest score, of `scores` [clients given, tasks]."""
    return Cohort(clients, ranked(scores, view.eligible[clients]).argmax(1))


def deal(view: View, clients: Tensor, key: Key) -> Cohort:
    """Deal the tasks out in turn, going on from the last round. A client without data for its task gets another."""
    tasks = view.eligible.shape[1]
    dealt = (torch.arange(len(clients), device=clients.device) + (view.round - 1) * view.slots) % tasks
    if tasks == 1:
        return Cohort(clients, dealt)
    return best_task(view, clients, key.split("deal").uniform(len(clients), tasks) + one_hot(dealt, tasks))


def quotas(view: View) -> list[int]:
    """Equal shares of the slots, with the remainder going round the tasks."""
    tasks = view.eligible.shape[1]
    first = (view.round - 1) * view.slots
    return [len(range((task - first) % tasks, view.slots, tasks)) for task in range(tasks)]


def task_by_task(view: View, order: Iterable[int], choose: Callable[[int, Tensor], Tensor]) -> Cohort:
    """Let each task `choose(task, allowed)` its clients among those that are still free."""
    free, parts = torch.ones_like(view.eligible[:, 0]), [Cohort(*view.counts.new_zeros(2, 0))]
    for task in order:
        clients = choose(task, view.eligible[:, task] & free)
        free = free.index_fill(0, clients, False)
        parts.append(Cohort(clients, torch.full_like(clients, task)))
    return join(*parts)


def take_turns(view: View, scores: Tensor) -> Cohort:
    """The tasks take turns to claim their best free client by `scores` [clients, tasks], from a rotating start."""
    tasks = scores.shape[1]
    wishes = [iter(top(scores[:, task], view.eligible[:, task], view.slots).tolist()) for task in range(tasks)]
    turns, claimed = deque((view.round + task) % tasks for task in range(tasks)), dict[int, int]()
    while turns and len(claimed) < view.slots:
        task = turns.popleft()
        if (client := next((wish for wish in wishes[task] if wish not in claimed), None)) is not None:
            claimed[client] = task
            turns.append(task)
    return Cohort(*torch.tensor([list(claimed), list(claimed.values())], dtype=torch.int64, device=scores.device))


def fill(view: View, cohort: Cohort, key: Key) -> Cohort:
    """Give any empty slots to other eligible clients, uniformly."""
    if len(cohort.clients) >= view.slots:
        return cohort
    free = view.eligible.any(1).index_fill(0, cohort.clients, False)
    return join(cohort, deal(view, uniform(free, view.slots - len(cohort.clients), key.split("fill")), key))


def join(*cohorts: Cohort) -> Cohort:
    return Cohort(*(torch.cat(parts) for parts in zip(*cohorts, strict=True)))


def water_fill(weights: Tensor, caps: Tensor, total: Tensor | float) -> Tensor:
    """Share out `total` in proportion to `weights`, except that nobody passes their cap."""
    order = torch.where(weights > 0, caps / weights, 0).argsort()
    capped = (caps * (weights > 0))[order]
    candidates = (total - capped.cumsum(0) + capped) / weights[order].flip(0).cumsum(0).flip(0)
    level = candidates.nan_to_num(nan=0).max()  # capping too few clients, or too many, only lowers the level
    return (weights * level.clamp_min(0)).minimum(caps)


def put(table: Tensor, cohort: Cohort, values: Tensor, where: Tensor | None = None) -> Tensor:
    """A copy of `table` [clients, tasks] with the cohort's entries replaced, or only those `where`."""
    values = values if where is None else torch.where(where, values, cohort.of(table))
    spare = torch.cat([table, table[:1]])  # the last row is for the empty seats of a padded cohort
    return spare.index_put_(tuple(cohort), values)[:-1]


def one_hot(index: Tensor, size: int) -> Tensor:
    return (index[:, None] == torch.arange(size, device=index.device)).double()


def sums_by(index: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, dtype=torch.float64).index_put((index,), values.double(), accumulate=True)


def quantile(values: Tensor, share: float) -> Tensor:
    """The value at index floor(share x count) in sorted order, or the last."""
    return values.kthvalue(min(int(share * len(values) + 1e-9), len(values) - 1) + 1).values
