"""Fairness Proportional to Contribution (FPC). Equation numbers are those of the fairness paper.

Every function works on the device of its arguments, in float64, and over any leading axes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

EPSILON = 1e-16


class Reference(NamedTuple):
    """The shares of the work that clients' contributions call for."""

    inter: Tensor  # [..., clients]: a client's share of all selections (Eq. 7)
    intra: Tensor  # [..., clients, tasks]: a task's share of that client's selections (Eq. 13)
    data: Tensor  # [..., clients]: a client's share of all samples (Eq. 17)


class Fairness(NamedTuple):
    inter: Tensor
    intra: Tensor
    mean: Tensor


def shares(amounts: Tensor) -> Tensor:
    """Normalise the last axis to sum to 1. A row of zeros stays zero."""
    amounts = amounts.double()
    return amounts / amounts.sum(-1, keepdim=True).clamp_min(torch.finfo(torch.float64).tiny)


def reference_shares(sizes: Tensor, speeds: Tensor, costs: Tensor) -> Reference:
    """Eq. 4 to 7 and 13, from `sizes` [..., clients, tasks], `speeds` [..., clients] and `costs` [..., tasks]."""
    contribution = sizes.double() * speeds[..., :, None] / costs[..., None, :]
    return Reference(shares(contribution.sum(-1)), shares(contribution), shares(sizes.sum(-1)))


def alignment(observed: Tensor, reference: Tensor) -> Tensor:
    """One minus the relative deviation along the last axis, weighted by the reference (Eq. 11, 12, 15 and 16)."""
    deviation = (observed - reference).abs_().div_(torch.maximum(observed, reference).add_(EPSILON))
    return (reference - deviation.mul_(reference)).sum(-1).clamp_(0, 1)


def from_counts(counts: Tensor, reference: Reference) -> Fairness:
    """FPC from `counts` [..., clients, tasks] of selections so far (Eq. 9 to 17 and 21).

    A client that was never selected has an intra score of 0. Before any selection at all, the inter score is 1.
    Such clients add nothing to either sum, so their rows may be left out of both arguments.
    """
    totals = counts.sum(-1)
    inter = torch.where(totals.any(-1), alignment(shares(totals), reference.inter), 1.0)
    by_client = torch.where(totals > 0, alignment(shares(counts), reference.intra), 0.0)
    intra = (by_client * reference.data).sum(-1)
    return Fairness(inter, intra, (inter + intra) / 2)


def from_selections(selected: Tensor, sizes: Tensor, speeds: Tensor, costs: Tensor) -> Fairness:
    """FPC after every round, [..., rounds], from the indicator `selected` [..., rounds, clients, tasks] (Eq. 8)."""
    reference = reference_shares(sizes[..., None, :, :], speeds[..., None, :], costs[..., None, :])
    return from_counts(selected.long().cumsum(-3), reference)
