"""The studies, and what is kept of their runs."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import vmfl
from vmfl.config.schema import flattened
from vmfl.data import sources
from vmfl.engine.model import unflatten
from vmfl.models import fedavgm_cnn
from vmfl.output.results import Result
from vmfl.reports import report
from vmfl.reports.runs import SavedRun, find_runs
from vmfl.reports.scores import Reading, read

FAIRNESS = ("cifar10/client_mean", "gtsrb/client_mean", "accuracy", "fpc_inter", "fpc_intra", "fpc_mean", "sim_time")
THREE_TASKS = ("digits/accuracy", "fashion/accuracy", "mnist/accuracy", "accuracy", "fpc_mean", "sim_time")


@dataclass(frozen=True)
class Study:
    paper: str
    keys: tuple[str, ...]  # that tell its runs apart
    readings: tuple[tuple[int, int], ...] = ()  # a round, and how many rounds up to it are averaged
    metrics: tuple[str, ...] = ("accuracy", "seconds")
    precision: str = "fp32"
    figures: tuple[str, ...] = ()  # of `vmfl report`
    best_of: str | None = None  # instead of readings: the metric whose best round is kept


STUDIES = {
    "fpc-study": Study("fairness", ("partition.alpha", "policy"), ((100, 1), (100, 10)), FAIRNESS, "bf16"),
    "fpc-full-methods": Study("fairness", ("partition.alpha", "policy"), ((100, 10),), FAIRNESS, "bf16"),
    "three-tasks": Study("fairness", ("variant", "policy"), ((80, 5),), THREE_TASKS),
    "fedprox-clients": Study("report", ("clients",), ((10, 1), (50, 1), (100, 1))),
    "fedprox-stragglers": Study(
        "report", ("stragglers.share", "variant"), ((40, 10), (100, 20)), figures=("accuracy-by-round", "loss-by-round")
    ),
    "fedprox-5000": Study(
        "report", ("per_round",), ((10, 1), (100, 1)), figures=("accuracy-by-round", "loss-by-round")
    ),
    "fedavgm-clients": Study("report", ("clients",), ((10, 1), (50, 1), (100, 1)), ("accuracy",), "bf16"),
    "fedavgm-alphas": Study(
        "report",
        ("partition.alpha", "variant"),
        ((25, 1),),
        ("accuracy",),
        precision="bf16",
        figures=("partitions",),
    ),
    "niid-fashion": Study("niid", ("variant",), best_of="accuracy"),
    "niid-cifar10": Study("niid", ("variant",), best_of="accuracy"),
    "pfllib-fashion": Study("pfllib", ("variant",), best_of="fashion/client_pooled"),
    "byzfl-mnist": Study("byzfl", ("partition.share", "faulty.last", "variant"), best_of="accuracy"),
}


def run(preset: str, folder: Path) -> None:
    """Start the sweep, or finish it."""
    if folder.exists():
        vmfl.resume(folder)
    else:
        vmfl.sweep(preset, {"precision": STUDIES[preset].precision}, out=folder)


def keep(preset: str, folder: Path, results: Path) -> None:
    """Write a row for each run and reading, and copy the study's figures."""
    study = STUDIES[preset]
    rows, order = (_best_round, ["seed"]) if study.best_of else (_rows, ["round", "last", "seed"])
    table = pd.DataFrame(row for one in find_runs([folder]) for row in rows(study, one))
    if table.empty:
        raise SystemExit(f"no run in {folder} has been evaluated")
    table.sort_values([*study.keys, *order]).to_csv(results / f"{preset}.csv", index=False, float_format="%.5g")
    if study.figures:
        with tempfile.TemporaryDirectory() as drawn:
            report(folder, drawn)
            for figure in study.figures:
                shutil.copy(Path(drawn, f"{figure}.png"), results / f"{preset}-{figure}.png")


def _settings(run: SavedRun) -> dict[str, Any]:
    return dict(flattened(run.config), variant=run.summary["variant"])


def _best_round(study: Study, run: SavedRun) -> Iterator[dict[str, Any]]:
    """One row. A run that was stopped early counts too, and `rounds` is the last round in which it was evaluated."""
    scores = run.metrics.get(study.best_of, pd.Series()).dropna()
    if scores.empty:
        print(f"{run.folder} is left out: it is {run.status}, and was never evaluated")
        return
    config = _settings(run)
    yield {key: config[key] for key in study.keys} | {
        "seed": run.seed,
        "status": run.status,
        "device": run.summary["device"],
        "precision": config["precision"],
        "rounds": scores.index[-1],
        "best_round": scores.idxmax(),
        "best": scores.max(),
        "last": scores.iloc[-1],
    }


def _rows(study: Study, run: SavedRun) -> Iterator[dict[str, Any]]:
    if reason := run.omission(None):
        raise SystemExit(f"{run.folder} does not count: {reason}")
    config = _settings(run)
    for at, last in study.readings:
        figures = read(run, Reading(at, last, None))
        row = {key: config[key] for key in study.keys} | {"round": at, "last": last, "seed": run.seed}
        row |= {metric: figures[metric] for metric in study.metrics}
        if config[f"tasks.{run.tasks[0]}.model"] == "fedavgm-cnn" and at == run.rounds:
            row["averaged_accuracy"] = _with_averaged_statistics(run)
        yield row


@torch.no_grad()
def _with_averaged_statistics(run: SavedRun) -> float:
    """The final model's test accuracy with the clients' averaged BatchNorm statistics, which the checkpoint has."""
    (task,) = run.tasks
    arrays = sources.load(run.config["tasks"][task]["data"])
    model = fedavgm_cnn((1, 28, 28), 10)
    state = torch.load(run.folder / "checkpoint.pt", map_location="cpu", weights_only=True)["state"]
    averaged = unflatten(state["buffers"][0], {name: buffer.shape for name, buffer in model.named_buffers()})
    model.load_state_dict(Result(run.folder).state_dict(task) | averaged)
    model.eval().to(memory_format=torch.channels_last)
    batches = (torch.tensor(arrays.x_test).permute(0, 3, 1, 2) / 255).split(100)
    predicted = torch.cat([model(x).argmax(1) for x in batches])
    return float((predicted.numpy() == arrays.y_test).mean())
