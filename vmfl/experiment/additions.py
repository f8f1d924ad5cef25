"""A sweep that is run again on its folder: which of its runs are there already, and which are new."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from vmfl.config import loading
from vmfl.config.grid import Entry
from vmfl.config.schema import MOST_RUNS, flattened
from vmfl.experiment.stacks import tasks_of
from vmfl.output.code_hashes import code_hashes, without_comments
from vmfl.output.folder import RunFolder, refuse_unless_a_sweeps_runs
from vmfl.reports.settings import completed
from vmfl.simulation.cache import Cache
from vmfl.simulation.run import Run
from vmfl.utils.choices import OBJECT
from vmfl.utils.errors import VmflError


class _Point(NamedTuple):
    """A run of a sweep, apart from its seed."""

    variant: str | None
    grid: dict[str, Any]
    settings: dict[str, Any]  # by dotted key


def place(entries: list[Entry], folder: Path, saved: dict[str, Any], mode: str, cache: Cache) -> list[Entry]:
    """`entries` with the names of their folders: that of the stored run for those that are there, else a new one.

    `saved` is the folder's sweep.yaml. Nothing is written.
    """
    if saved["mode"] != mode:
        kind = "with" if saved["mode"] == "train" else "without"
        raise VmflError(f"the sweep in {folder} was run {kind} training: choose another --out")
    refuse_unless_a_sweeps_runs(folder, saved)
    stored: list[tuple[_Point, dict[int, str]]] = []  # each point with its runs' names, by seed
    for name, run in saved["runs"].items():
        path = folder / name / "config.yaml"  # it is newer than sweep.yaml after a resume with more rounds
        settings = completed(loading.read(path if path.exists() else run["config"]))
        point = _point(run["variant"], run["grid"], settings)
        if not stored or stored[-1][0] != point:
            stored.append((point, {}))
        stored[-1][1][settings["seed"]] = name

    placed: list[Entry] = []
    count, previous = len(saved["runs"]), None
    for entry in entries:
        point = _point(entry.variant, entry.grid, entry.config.described())
        if point != previous:  # the seeds of a point follow each other
            same = [names for old, names in stored if _is_same(point, old, folder)]
            if first := next((item for names in same for item in names.items()), None):
                _refuse_changed_files(entry, first[0], RunFolder(folder / first[1]), mode, cache)
            previous = point
        name = next((names.pop(entry.config.seed) for names in same if entry.config.seed in names), None)
        while name is None:
            number, _, words = entry.name.partition("-")
            name, count = f"{count:0{len(number)}}-{words}", count + 1
            if name in saved["runs"] or (folder / name).exists():
                name = None
        placed.append(entry._replace(name=name))
    if count > MOST_RUNS:
        raise VmflError(f"{folder} would have {count:,} runs, and the limit is {MOST_RUNS:,}")
    return placed


def _point(variant: str | None, grid: dict[str, Any], settings: dict[str, Any]) -> _Point:
    return _Point(variant, grid, {key: value for key, value in flattened(settings) if key not in ("seed", "device")})


def _is_same(new: _Point, old: _Point, folder: Path) -> bool:
    """Whether `new` is the stored point `old`, perhaps with more rounds.

    Two points of one variant may differ only in what the grid varies, or results.csv could not tell them apart.
    """
    if new.variant != old.variant:
        return False
    axes = [key.lower().removesuffix(".name") for key in new.grid | old.grid]
    axes += ["per_round"] * ("participation" in axes)  # which that axis switches off
    axes += ["clients"] * any(axis.endswith(("partition", "data", "speeds", "path")) for axis in axes)  # may set it
    changed = [key for key in old.settings | new.settings if old.settings.get(key) != new.settings.get(key)]
    swept = [key for key in changed if any(_overlap(key.lower(), axis) for axis in axes)]
    for key in changed:
        before, now = old.settings.get(key), new.settings.get(key)
        if key not in swept and not (key == "rounds" and (swept or new.settings[key] > old.settings[key])):
            raise VmflError(
                f"the sweep in {folder} has {key}={before}, and this one has {key}={now}: set it as it was, "
                "put it in the grid, or choose another --out"
            )
    # Python objects of one name look alike in the settings, but the grid numbers them.
    objects = [key for key, label in new.grid.items() if OBJECT in str(label) and key in old.grid]
    return not swept and all(new.grid[key] == old.grid[key] for key in objects)


def _overlap(key: str, other: str) -> bool:
    """Whether one dotted key is the other, or lies inside it."""
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")


def _refuse_changed_files(entry: Entry, seed: int, stored: RunFolder, mode: str, cache: Cache) -> None:
    """Or the results of old code or data would pass for those of the new."""
    summary = stored.summary()
    if not summary.get("round"):
        return
    config = entry.config.model_copy(update={"seed": seed})
    run = Run(config, tasks_of(config, cache, torch.device("cpu")), mode == "train")
    code = summary.get("code", {}) | code_hashes(config.described())
    now = without_comments(run.hashes() | run.file_hashes(), code)
    for name, before in without_comments(summary.get("hashes", {}), code).items():
        if now.get(name, before) != before:
            raise VmflError(f"{name} has changed since {stored.path} was run: undo that, or choose another --out")
