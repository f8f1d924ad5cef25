"""Finished runs and sweeps, read back from their folders."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vmfl.output.folder import RunFolder, read_yaml, write_whole
from vmfl.output.text import cell, csv_bytes
from vmfl.utils.errors import VmflError, unknown
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor

# The data that a score can come from.
TEST, HOLD_OUT, CLIENT_TEST, VALIDATION = "test", "hold-out", "client test", "validation"
PLACES = {
    TEST: "the test split",
    HOLD_OUT: "the clients' hold-outs",
    CLIENT_TEST: "the clients' own test data",
    VALIDATION: "the validation split",
}
_IN_A_SUMMARY = {"test": TEST, "hold-outs": HOLD_OUT, "clients' test data": CLIENT_TEST}
_TEXT_COLUMNS = ("task", "name", "run", "variant", "untrained", "error")  # even if they hold "007" or "nan"


def scored_on(config: Mapping[str, Any], summary: Mapping[str, Any], task: str = "") -> str:
    """The data that a task's accuracy, loss and other metrics come from. Without a task, that of all the tasks."""
    recorded = summary.get("scored_on") or {}
    kinds = {_IN_A_SUMMARY.get(kind, kind) for name, kind in recorded.items() if kind and task in ("", name)}
    return " and ".join(sorted(kinds, reverse=True)) or (HOLD_OUT if config["eval"]["holdout"] else TEST)


def untrained_tasks(summary: Mapping[str, Any]) -> list[str]:
    """The tasks for which no update has arrived, in a run that has played at least one round."""
    return summary.get("untrained", []) if summary.get("round") else []


def training_warnings(summary: Mapping[str, Any]) -> list[str]:
    """What went wrong in a run's training that its status does not show."""
    dropped = summary.get("diverged_updates")
    warnings = [dropped_updates(dropped)] if dropped else []
    if skipped := summary.get("skipped_steps"):
        warnings.append(f"{skipped:,} of the server's steps skipped, for too few updates")
    return warnings + [f"{task} never trained" for task in untrained_tasks(summary)]


def dropped_updates(count: int) -> str:
    return f"{count:,} non-finite {'update' if count == 1 else 'updates'} dropped"


def original_text(stored: str) -> str:
    """A CSV cell without the apostrophe that `cell` put before it for the sake of spreadsheets."""
    return stored[1:] if cell(stored[1:]) == stored else stored


def _table(path: Path) -> DataFrame:
    """One of vmfl's CSV files, with every name as the user gave it."""
    import pandas as pd

    empty = {name: [""] if name in _TEXT_COLUMNS else ["", "nan"] for name in pd.read_csv(path, nrows=0)}
    table = pd.read_csv(path, dtype=dict.fromkeys(_TEXT_COLUMNS, str), keep_default_na=False, na_values=empty)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        texts = [value for value in table[name].unique() if isinstance(value, str)]
        if protected := {text: original_text(text) for text in texts if original_text(text) != text}:
            table[name] = table[name].mask(table[name].isin(protected), table[name].map(protected))
    return table.rename(columns=original_text)


@dataclass(frozen=True)
class Result:
    folder: Path

    @property
    def summary(self) -> dict[str, Any]:
        return RunFolder(self.folder).summary()

    @property
    def status(self) -> str:
        """pending, running, stopped, finished, diverged or failed."""
        return self.summary["status"]

    @property
    def final(self) -> dict[str, float]:
        return self.summary.get("final", {})

    @cached_property
    def scored_on(self) -> str:
        """Where its accuracy and loss come from: "test", "hold-out" or "client test"."""
        return scored_on(self.config, self.summary)

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, as in config.yaml."""
        return read_yaml(self.folder / "config.yaml")

    @property
    def metrics(self) -> DataFrame:
        return _table(self.folder / "metrics.csv")

    @property
    def selections(self) -> DataFrame:
        return _table(self.folder / "selections.csv")

    @property
    def clients(self) -> DataFrame:
        return _table(self.folder / "clients.csv")

    def state_dict(self, task: str, round: int | None = None) -> dict[str, Tensor]:
        """The task's final model, or the one that `save_every` kept of this round."""
        if task not in self.summary["tasks"]:
            raise unknown("task", task, self.summary["tasks"])
        path = RunFolder(self.folder).model(task, round)
        if round is not None and not path.exists():
            every = self.config.get("save_every")
            raise VmflError(f"{self.folder} has no model of round {round}: its save_every is {every or 'not set'}")
        return torch.load(path, weights_only=True)

    def client_model(self, task: str, client: int) -> dict[str, Tensor]:
        """The state dict that this client is scored by: its own under a personalised algorithm, else the global one."""
        state = self.state_dict(task)
        clients = self.config["clients"]
        if not 0 <= client < clients:
            raise VmflError(f"there is no client {client}: they are numbered from 0 to {clients - 1}")
        if not self.summary.get("personalised", {}).get(task):
            return state
        saved = torch.load(self.folder / "personal" / f"{task}.pt", weights_only=True, mmap=True)
        if saved["default"] is None:
            raise VmflError("the clients' fine-tuned models are kept from a run's last round: resume it to its end")
        rows = (saved["clients"] == client).nonzero()[:, 0].tolist()
        own = {name: tensor[row] for name, tensor in saved["tensors"].items() for row in rows}
        return {name: copy.deepcopy(one) for name, one in saved["default"].items()} | {
            k: v.clone() for k, v in own.items()
        }

    def partition(self, task: str, part: str = "train") -> list[np.ndarray]:
        """Each client's rows: of the training split for `train` and `holdout`, and of the test split for `test`."""
        tasks, path = [*self.summary["tasks"]], self.folder / "indices.npz"
        if task not in tasks:
            raise unknown("task", task, tasks)
        if not path.exists():
            raise VmflError(f"{self.folder} is from before vmfl kept the partition: resume it for one more round")
        with np.load(path) as arrays:
            key = f"task{tasks.index(task)}_{part}"
            if f"{key}_sizes" not in arrays:
                raise VmflError(f"the clients of {task} have no part '{part}': it is train, holdout or test")
            samples, sizes = (arrays[f"{key}_{name}"].astype(np.int64) for name in ("samples", "sizes"))
        return np.split(samples, np.cumsum(sizes)[:-1])


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    runs: list[Result]

    @property
    def results(self) -> DataFrame:
        return _table(self.folder / "results.csv")

    def write(self, seeds: list[int]) -> None:
        rows = []
        for run, seed in zip(self.runs, seeds, strict=True):
            summary = run.summary
            variant = {} if summary.get("variant") is None else {"variant": summary["variant"]}
            outcome = {
                "seed": seed,
                "status": summary.get("status"),
                "diverged_updates": summary.get("diverged_updates"),
                "untrained": ", ".join(untrained_tasks(summary)),
                "scored_on": run.scored_on if summary.get("mode") == "train" and summary.get("final") else None,
                **summary.get("final", {}),
                "error": summary.get("error"),
            }
            rows.append({"run": run.folder.name, **variant, **summary.get("grid", {}), **outcome})
        columns = [*dict.fromkeys(name for row in rows for name in row if name != "error"), "error"]
        lines = [columns, *([row.get(name) for name in columns] for row in rows)]
        safe = ([cell(item) if isinstance(item, str) else item for item in line] for line in lines)
        write_whole(self.folder / "results.csv", csv_bytes(safe))
