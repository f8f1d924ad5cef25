"""The pieces in `tools.py` with results of a fixed length, where -1 marks an empty seat. `vmap` can run these.

That holds for up to `MOST_CLIENTS`. With more, they avoid sorting all clients, and runs take their turns.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmfl.policies import tools
from vmfl.policies.protocol import Cohort, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

MOST_CLIENTS = 4096


def top(scores: Tensor, allowed: Tensor, seats: int, count: Tensor | None = None) -> Tensor:
    """[seats]: the allowed clients with the highest scores, best first, and at most `count` of them."""
    if len(scores) > MOST_CLIENTS:
        clients = tools.top(scores, allowed, seats)
    else:
        clients = tools.ranked(scores, allowed).argsort(descending=True, stable=True)[:seats]
        clients = clients.where(allowed[clients], -1)
    if len(clients) < seats:
        clients = torch.nn.functional.pad(clients, (0, seats - len(clients)), value=-1)
    return clients if count is None else clients.where(torch.arange(seats, device=clients.device) < count, -1)


def uniform(allowed: Tensor, seats: int, key: Key, count: Tensor | None = None) -> Tensor:
    return top(key.uniform(len(allowed)), allowed, seats, count)


def taken(clients: Tensor) -> Tensor:
    """How many seats are."""
    return (clients >= 0).sum()


def without(allowed: Tensor, clients: Tensor) -> Tensor:
    spare = torch.cat([allowed, allowed[:1]])  # the last entry is for the empty seats
    return spare.index_put((clients,), torch.zeros_like(clients, dtype=torch.bool))[:-1]


def packed(cohort: Cohort, seats: int) -> Cohort:
    """In the same order, with the empty seats last. `seats` must be enough for all its clients."""
    order = (cohort.clients < 0).long().argsort(stable=True)[:seats]
    return Cohort(cohort.clients[order], cohort.tasks[order])


def fill(view: View, cohort: Cohort, key: Key) -> Cohort:
    """Give any empty slots to other eligible clients, uniformly."""
    free, lacking = without(view.eligible.any(1), cohort.clients), view.slots - taken(cohort.clients)
    added = tools.deal(view, uniform(free, view.slots, key.split("fill"), lacking), key)
    return packed(tools.join(cohort, added), max(len(cohort.clients), view.slots))


def quantile(values: Tensor, counted: Tensor, share: Tensor | float) -> Tensor:
    """Of the `counted` values, as in `tools.quantile`. It is infinite if there are none."""
    count, values = counted.sum(), values.where(counted, torch.inf)
    place = (share * count.double() + 1e-9).long().minimum(count - 1).clamp_min(0)
    if len(values) > MOST_CLIENTS:
        return values.kthvalue(int(place) + 1).values
    return values.sort().values.gather(0, place[None])[0]
