"""The FPC figures of a round, for all runs at once."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from vmfl import fpc
from vmfl.policies.padded import MOST_CLIENTS
from vmfl.simulation.constants import Constants, grouped
from vmfl.simulation.records import Played, Totals
from vmfl.utils.nested import on_host, stacked

_COLUMNS = "fpc_inter", "fpc_intra", "fpc_mean", "coverage"


def with_fairness(played: Sequence[Played], totals: Sequence[Totals], constants: Constants) -> list[Played]:
    """Add the FPC figures to each run's row, and mark the runs whose parameters are no longer finite.

    The two are done together so that a GPU is waited for only once.
    """
    groups = grouped(played, lambda one: clients if (clients := len(one.run.sizes)) <= MOST_CLIENTS else -id(one))
    tables, sums = on_host(([_figures(group, constants) for group in groups], [one.sums for one in totals]))
    diverged = {run for one, own in zip(totals, sums, strict=True) for run in compress(one.runs, ~np.isfinite(own))}
    return [
        Played(
            one.run, one.returned, one.state, one.diverged or one.run in diverged, dict(zip(_COLUMNS, row, strict=True))
        )
        for group, table in zip(groups, tables, strict=True)
        for one, row in zip(group, table.tolist(), strict=True)
    ]


def _figures(played: Sequence[Played], constants: Constants) -> Tensor:
    """[runs, columns], for runs with the same number of clients."""
    counts = stacked([one.state.counts for one in played])
    reference, selected = constants.reference([one.run for one in played]), counts.any(2)
    coverage = selected.sum(1).double() / counts.shape[1]
    if counts.shape[1] > MOST_CLIENTS:  # one run, in which most clients were never selected and so add nothing
        rows = selected[0].nonzero()[:, 0]
        counts, reference = counts[:, rows], fpc.Reference(*(table[:, rows] for table in reference))
    return torch.stack([*fpc.from_counts(counts, reference), coverage], 1)
