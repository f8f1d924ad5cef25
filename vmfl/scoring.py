"""FPC of a log of selections, from vmfl, another simulator or a real deployment."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vmfl import fpc
from vmfl.data.tables import Table, TableSource, read_table
from vmfl.utils.errors import VmflError
from vmfl.utils.lazy import torch


@dataclass(frozen=True)
class Score:
    fpc_inter: float
    fpc_intra: float
    fpc_mean: float
    furthest: pd.DataFrame  # client, selections, observed_share, reference_share: all clients, the furthest first


def score(selections: TableSource, clients: TableSource) -> Score:
    """Score `selections` (round, client, task) against `clients` (client, task, samples, speed, cost).

    Each is a path or a DataFrame. Other columns are ignored, so a run's own two files will do.
    """
    log = read_table(selections, ["round", "client", "task"], "selections")
    roster = read_table(clients, ["client", "task", "samples", "speed", "cost"], "clients")
    (client, client_names), (task, task_names) = (_ids(roster, name).factorize() for name in ("client", "task"))
    roster.refuse_repeats({"client": client, "task": task})
    sizes = np.full((len(client_names), len(task_names)), np.nan)
    sizes[client, task] = roster.numbers("samples", lambda values: values >= 0, "0 or more")
    if not np.nansum(sizes):
        raise VmflError(f"{roster.source}: no client has any samples")
    speeds, costs = _one_each(roster, "speed", "client", client), _one_each(roster, "cost", "task", task)

    who, what = _look_up(log, "client", client_names, roster), _look_up(log, "task", task_names, roster)
    log.refuse(
        np.isnan(sizes[who, what]),
        lambda at: f"{roster.source} has no row for client '{client_names[who[at]]}' and task '{task_names[what[at]]}'",
    )
    log.refuse_repeats({"round": log.numbers("round"), "client": who, "task": what})
    counts = np.bincount(who * len(task_names) + what, minlength=sizes.size).reshape(sizes.shape)

    reference = fpc.reference_shares(*map(torch.from_numpy, (np.nan_to_num(sizes), speeds, costs)))
    fairness = fpc.from_counts(torch.from_numpy(counts), reference)
    totals = counts.sum(1)
    observed, due = totals / totals.sum(), reference.inter.numpy()
    table = pd.DataFrame(
        {"client": client_names, "selections": totals, "observed_share": observed, "reference_share": due}
    )
    order = np.argsort(-np.abs(observed - due), kind="stable")
    return Score(
        float(fairness.inter), float(fairness.intra), float(fairness.mean), table.iloc[order].reset_index(drop=True)
    )


def _ids(table: Table, name: str) -> pd.Series:
    """Ids without the apostrophe that keeps a spreadsheet from taking one for a formula."""
    cells = table.text(name)
    return cells.str.replace(r"^'([-=+@])", r"\1", regex=True) if cells.str.startswith("'").any() else cells


def _look_up(log: Table, name: str, known: pd.Index, roster: Table) -> np.ndarray:
    """The position in `known` of each row's client or task."""
    cells = _ids(log, name)
    positions = known.get_indexer(cells)
    log.refuse(positions < 0, lambda at: f"{name} '{cells.iloc[at]}' is not in {roster.source}")
    return positions


def _one_each(roster: Table, name: str, owner: str, codes: np.ndarray) -> np.ndarray:
    """Each client's speed or each task's cost, on which all its rows must agree."""
    values = roster.numbers(name, lambda values: values > 0, "above 0")
    first = np.unique(codes, return_index=True)[1]
    cells, rows = roster.frame[name], roster.frame.index
    roster.refuse(
        ~np.isclose(values, values[first][codes], rtol=1e-9, atol=0),
        lambda at: (
            f"{owner} '{roster.frame[owner].iloc[at]}' has {name} {cells.iloc[at]}, "
            f"but {cells.iloc[first[codes[at]]]} in row {rows[first[codes[at]]]}"
        ),
    )
    return values[first]
