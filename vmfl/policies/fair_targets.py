"""How often each client should train each task in a whole run, for a high FPC. `proportional` works towards this."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vmfl.fpc import alignment, shares
from vmfl.policies import tools
from vmfl.policies.label_balance import variety
from vmfl.policies.protocol import View
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

SPEED_POWER, DATA_POWER = 2, 5  # how strongly a task's extra slots go to fast clients, and to those rich in data
REACH = 2  # a client's whole number of selections is sought this far on either side of its exact share
BISECTIONS = 30


def rates(view: View, floor: float) -> Tensor:
    """Selections a round, [clients, tasks]: the reference shares, with each task lifted to `floor` x an equal share."""
    inter, intra, _ = view.reference
    most = torch.ones_like(inter)  # a client trains at most once a round
    rates = tools.water_fill(inter, most, view.slots)[:, None] * intra
    equal = rates.sum() / len(view.costs)
    donors = rates.sum(0) > equal
    for task, labels in enumerate(view.label_counts if floor else ()):
        # A moved slot costs least FPC on a fast client, and teaches most on one with much and varied data.
        worth = view.sizes[:, task] * variety(labels, shares(labels.sum(0))) ** 2
        spare = rates * donors * (view.sizes[:, task, None] > 0)
        room = spare.sum(1)
        weights = room * (view.speeds / view.speeds.max()) ** SPEED_POWER * (worth / worth.max()) ** DATA_POWER
        moved = tools.water_fill(weights, room, floor * equal - rates[:, task].sum())
        rates = rates - shares(spare) * moved[:, None]
        rates[:, task] += moved
    return rates


def whole_selections(rates: Tensor, view: View, rounds: int) -> Tensor:
    """Round `rates` x `rounds` to the whole numbers that FPC scores highest, keeping their sum as nearly as it can.

    With few selections for each client, rounding is most of what FPC loses: 4 selections cannot be split evenly over
    3 tasks, but 3 or 6 can. FPC is a sum over the clients, so each picks the total that is best for itself, at a price
    for a selection that is the same for all. The price is the highest at which they use up all the slots.
    """
    exact = rates.sum(1, keepdim=True) * rounds
    budget = exact.sum()
    nearby = exact.round() + torch.arange(-REACH, REACH + 1, device=exact.device)
    totals = nearby.clamp(0, rounds) * (exact > 0)  # [clients, options]
    options = apportion(totals[..., None] * shares(rates)[:, None])  # [clients, options, tasks]

    # What each option adds to FPC inter and to FPC intra, times the budget.
    inter = totals.minimum(exact**2 / totals.clamp_min(1))
    intra = budget * view.reference.data[:, None] * alignment(shares(options), view.reference.intra[:, None])
    gains = inter + intra

    high = gains.max() + 1
    low = -high
    for _ in range(BISECTIONS):
        price = (low + high) / 2
        picked = (gains - price * totals).argmax(1, keepdim=True)
        enough = totals.gather(1, picked).sum() > budget - 0.5
        low, high = torch.where(enough, price, low), torch.where(enough, high, price)
    return options.take_along_dim((gains - low * totals).argmax(1)[:, None, None], dim=1)[:, 0]


def apportion(amounts: Tensor) -> Tensor:
    """Round along the last axis, whose sum is whole and stays the same: the largest remainders are rounded up."""
    whole = amounts.floor()
    remainders = amounts - whole
    return whole + (places(remainders) < remainders.sum(-1, keepdim=True).round())


def places(scores: Tensor) -> Tensor:
    """Each score's place along the last axis, from 0 for the highest. Ties go by position."""
    return scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
