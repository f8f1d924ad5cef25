"""Find run folders and read them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
import yaml

from vmfl.config.yaml_text import parse
from vmfl.output.folder import RunFolder
from vmfl.output.results import original_text, scored_on
from vmfl.reports.settings import completed
from vmfl.utils.errors import VmflError, brief


@dataclass(frozen=True, eq=False)
class SavedRun:
    folder: Path
    seed: int
    status: str
    tasks: list[str]
    config: dict[str, Any]  # with every setting that vmfl has today
    summary: dict[str, Any]
    metrics: pd.DataFrame  # indexed by round

    @property
    def rounds(self) -> int:
        """The rounds on record."""
        return int(self.metrics.index[-1]) if len(self.metrics) else 0

    @property
    def scored_on(self) -> str:
        return scored_on(self.config, self.summary)

    def is_personalised(self, task: str) -> bool:
        """Whether the task was scored with each client's own model."""
        return bool(self.summary.get("personalised", {}).get(task))

    def data_of(self, task: str) -> str:
        """The data that this task's scores come from."""
        return scored_on(self.config, self.summary, task)

    @property
    def lost(self) -> bool:
        """Whether it broke down. Unlike a stop, that hits the worst seeds, so the mean of the others is too good."""
        return self.status in ("diverged", "failed")

    def omission(self, at: int | None) -> str | None:
        """Why the run is left out of means read at round `at` (None: at the end), or None if it counts."""
        if self.status == "finished":
            end = self.rounds if self.summary.get("ended_early") else self.config["rounds"]
            return None if self.rounds >= (at or end) else "too short"
        return None if at and self.status in ("running", "stopped") and self.rounds >= at else self.status


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turn whatever is wrong with the content of `path` into one short error."""
    try:
        yield path
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError, BadZipFile) as error:
        raise VmflError(f"cannot read {path}: {brief(error)}") from error


def read_metrics(path: Path) -> pd.DataFrame:
    lines = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""  # a killed run may have torn the last line
    metrics = pd.read_csv(BytesIO(lines or b"round"), dtype=float).astype({"round": int}).set_index("round")
    return metrics.rename(columns=original_text)


def read_run(folder: Path) -> SavedRun:
    summary = RunFolder(folder).summary()
    with reading(folder / "summary.json"):
        status = summary["status"]
    with reading(folder / "config.yaml") as path:
        saved = parse(path.read_bytes(), path)
        seed, tasks, config = saved["seed"], list(saved["tasks"]), completed(saved)
    with reading(folder / "metrics.csv") as path:
        return SavedRun(folder, seed, status, tasks, config, summary, read_metrics(path))


def find_runs(folders: Sequence[Path]) -> list[SavedRun]:
    """Every run in or under `folders`, once each."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise VmflError(f"{folder} is not a folder")
        inside = sorted(path.parent for path in folder.rglob("summary.json") if path.with_name("config.yaml").exists())
        if not inside:
            raise VmflError(f"no runs in {folder}: a run's folder has config.yaml and summary.json")
        found |= {path.resolve(): path for path in inside}
    return [read_run(folder) for folder in found.values()]
