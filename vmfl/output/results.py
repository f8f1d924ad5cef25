"""Finished runs and sweeps, read back from their folders."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vmfl.output.folder import RunFolder, write_whole
from vmfl.output.text import cell, csv_bytes
from vmfl.utils.errors import unknown
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor


def _table(path: Path) -> DataFrame:
    import pandas as pd

    texts = dict.fromkeys(("task", "name", "run", "variant"), str)
    return pd.read_csv(path, dtype=texts, keep_default_na=False, na_values=["", "nan"])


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

    @property
    def metrics(self) -> DataFrame:
        return _table(self.folder / "metrics.csv")

    @property
    def selections(self) -> DataFrame:
        return _table(self.folder / "selections.csv")

    @property
    def clients(self) -> DataFrame:
        return _table(self.folder / "clients.csv")

    def state_dict(self, task: str) -> dict[str, Tensor]:
        if task not in self.summary["tasks"]:
            raise unknown("task", task, self.summary["tasks"])
        return torch.load(self.folder / "models" / f"{task}.pt", weights_only=True)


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
            outcome = {"seed": seed, "status": summary.get("status"), **summary.get("final", {})}
            rows.append(
                {"run": run.folder.name, **variant, **summary.get("grid", {}), **outcome, "error": summary.get("error")}
            )
        columns = [*dict.fromkeys(name for row in rows for name in row if name != "error"), "error"]
        lines = [columns, *([row.get(name) for name in columns] for row in rows)]
        safe = ([cell(item) if isinstance(item, str) else item for item in line] for line in lines)
        write_whole(self.folder / "results.csv", csv_bytes(safe))
