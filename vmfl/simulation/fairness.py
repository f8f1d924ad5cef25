"""The FPC figures of a round, for all runs at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vmfl import fpc
from vmfl.policies.padded import MOST_CLIENTS
from vmfl.simulation.constants import Constants, grouped
from vmfl.simulation.records import Observed
from vmfl.simulation.run import Run

COLUMNS = "fpc_inter", "fpc_intra", "fpc_mean", "coverage"


def fairness(observed: Sequence[Observed], constants: Constants) -> tuple[list[Run], list[Tensor]]:
    """The runs in some order, and their figures as tables [runs, columns] that follow one another in that order."""
    order, tables = [], []
    for group in grouped(observed, _size_key):
        runs = [run for one in group for run in one.runs]
        counts = torch.cat([one.counts for one in group]) if group[1:] else group[0].counts
        order += runs
        tables.append(_figures(counts, constants.reference(runs)))
    return order, tables


def _size_key(peers: Observed) -> int:
    """Equal for those that are worked out together. A run with very many clients goes by itself."""
    clients = peers.counts.shape[1]
    return clients if clients <= MOST_CLIENTS else -id(peers)


def _figures(counts: Tensor, reference: fpc.Reference) -> Tensor:
    """For runs with the same number of clients."""
    selected = counts.any(2)
    coverage = selected.sum(1).double() / counts.shape[1]
    if counts.shape[1] > MOST_CLIENTS:  # one run, in which most clients were never selected and so add nothing
        rows = selected[0].nonzero()[:, 0]
        counts, reference = counts[:, rows], fpc.Reference(*(table[:, rows] for table in reference))
    return torch.stack([*fpc.from_counts(counts, reference), coverage], 1)
