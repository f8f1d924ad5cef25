"""What uniform selection would score. With few slots for many clients, FPC mostly measures coverage."""

import numpy as np
import pandas as pd

from vmfl import fpc
from vmfl.config.schema import cohort_size
from vmfl.policies.protocol import View
from vmfl.policies.tools import deal
from vmfl.reports.runs import SavedRun, reading
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

CLIENT_BUDGET = 100_000  # a group's seeds are simulated until they add up to this many clients


def uniform_counts(eligible: np.ndarray, cohort: int, rounds: int, seed: int) -> np.ndarray:
    """Selections [clients, tasks] when each round's cohort is drawn uniformly and dealt out to the tasks in turn."""
    random = np.random.default_rng(seed)
    pool = np.flatnonzero(eligible.any(1))
    blank = View._make([None] * len(View._fields))
    view = blank._replace(eligible=torch.from_numpy(eligible), slots=min(cohort, len(pool)))  # all that dealing reads
    counts = np.zeros(eligible.shape, dtype=np.int64)
    for number in range(1, rounds + 1):
        clients = torch.from_numpy(random.choice(pool, view.slots, replace=False))
        dealt = deal(view._replace(round=number), clients, Key(seed).split(number))
        counts[dealt.clients.numpy(), dealt.tasks.numpy()] += 1
    return counts


def uniform_score(run: SavedRun, rounds: int) -> dict[str, float]:
    """FPC and coverage after `rounds` of uniform selection among the run's own clients."""
    with reading(run.folder / "clients.csv") as path:
        types = {"client": int, "task": "category", "samples": float, "speed": float, "cost": float}
        rows = pd.read_csv(path, usecols=list(types), dtype=types, keep_default_na=False)
        client, task = rows["client"].to_numpy(), rows["task"].cat.codes.to_numpy()
        sizes = np.zeros((client.max() + 1, task.max() + 1))
        speeds, costs = np.ones(sizes.shape[0]), np.ones(sizes.shape[1])
        sizes[client, task], speeds[client], costs[task] = rows["samples"], rows["speed"], rows["cost"]
    cohort = cohort_size(len(sizes), run.config["participation"], run.config.get("per_round"))
    counts = uniform_counts(sizes > 0, cohort, rounds, run.seed)
    score = fpc.from_counts(torch.from_numpy(counts), fpc.reference_shares(*map(torch.tensor, (sizes, speeds, costs))))
    scores = {f"uniform_fpc_{name}": float(value) for name, value in score._asdict().items()}
    return scores | {"uniform_coverage": float(counts.any(1).mean())}


def uniform_scores(runs: list[SavedRun], at: int | None) -> dict[int, dict[str, float]]:
    """Scores by seed for a group's runs: all of them if they are small, and at least one that has its clients.csv."""
    runs = [run for run in runs if (run.folder / "clients.csv").exists()]
    affordable = runs and runs[: max(1, CLIENT_BUDGET // runs[0].config["clients"])]
    return {run.seed: uniform_score(run, at or run.rounds) for run in affordable}
