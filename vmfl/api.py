"""The library's verbs: train, schedule, sweep, resume and load. The commands are thin wrappers around them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vmfl.config import loading
from vmfl.config.grid import Entry, expand, sweeping
from vmfl.config.loading import Overrides, Source
from vmfl.config.schema import CHOICES, Config, flattened, may_change
from vmfl.experiment.launch import Experiment, Folder, OnRound
from vmfl.output.folder import (
    RunFolder,
    is_unused,
    locked,
    new_folder,
    refuse_if_used,
    refuse_unless_a_run,
    refuse_unless_a_sweeps_runs,
    sweep_in,
)
from vmfl.output.results import Result, SweepResult
from vmfl.utils.choices import OBJECT
from vmfl.utils.errors import VmflError


def train(
    config: Source = None,
    overrides: Overrides | None = None,
    *,
    out: Folder | None = None,
    quiet: bool = False,
    on_round: OnRound | None = None,
) -> Result:
    """Run a preset, a YAML file or a mapping. `overrides` has dotted keys, such as {"local.lr": 0.1}.

    `on_round` is called with each round's row of metrics, and may return False to stop the run.
    """
    return _single(config, overrides, out, quiet, "train", on_round)


def schedule(
    config: Source = None,
    overrides: Overrides | None = None,
    *,
    out: Folder | None = None,
    quiet: bool = False,
    on_round: OnRound | None = None,
) -> Result:
    """Selection, the clock and fairness, with no training."""
    return _single(config, overrides, out, quiet, "schedule", on_round)


def sweep(
    config: Source = None,
    overrides: Overrides | None = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    variants: Mapping[str, Overrides] | None = None,
    seeds: int | Sequence[int] | None = None,
    out: Folder | None = None,
    training: bool = True,
    dry_run: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    on_round: OnRound | None = None,
) -> SweepResult:
    """Run variants x grid x seeds, stacked. A key that `overrides` sets leaves the configuration's own grid.

    If `out` holds a sweep already, it gains the runs that it lacks.
    """
    settings = sweeping(loading.read(config), overrides or {}, grid, variants, seeds)
    entries = expand(settings, overrides or {})
    experiment = Experiment(entries, "train" if training else "schedule", quiet, scheduler, workers, on_round)
    with ExitStack() as held:
        stored = Path(out) if out is not None and sweep_in(Path(out)) else None
        if stored and not dry_run:
            held.enter_context(locked(stored))
        experiment.prepare(None if stored else out, stored, adding=True)
        if dry_run:
            experiment.show_stacks()
            return SweepResult(Path(out or "runs"), [])
        folder = stored or new_folder(None if out is None else Path(out), _label(config, "sweep"))
        if not stored:
            held.enter_context(locked(folder))
            refuse_if_used(folder)
        experiment.write_sweep(folder)
        return experiment.run_sweep(folder)


def resume(
    folder: Folder,
    overrides: Overrides | None = None,
    *,
    rounds: int | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    on_round: OnRound | None = None,
) -> Result | SweepResult:
    """Finish a run or a sweep, or extend it to `rounds`.

    `overrides` may choose another device, point to files that have moved, and give again what were Python objects.
    """
    folder, overrides = Path(folder), dict(overrides or {}) | ({} if rounds is None else {"rounds": rounds})
    saved = sweep_in(folder)
    is_sweep = saved is not None
    if saved:
        mode, runs = saved["mode"], saved["runs"]
        refuse_unless_a_sweeps_runs(folder, saved)
    else:
        refuse_unless_a_run(folder)
        if not (folder / "config.yaml").is_file():
            raise VmflError(f"{folder / 'config.yaml'} is missing, and the run cannot go on without it")
        mode, runs = RunFolder(folder).summary()["mode"], {"": {"variant": None, "grid": {}}}
    with ExitStack() as held:
        if is_sweep:
            held.enter_context(locked(folder))
        paths = {name: folder / name / "config.yaml" for name in runs}
        settings = {name: loading.read(path if path.exists() else runs[name]["config"]) for name, path in paths.items()}
        changes = _changes(settings, {name: run["grid"] for name, run in runs.items()}, overrides)
        entries = [
            Entry(name, _resumed(settings[name], changes[name], RunFolder(folder / name)), run["variant"], run["grid"])
            for name, run in runs.items()
        ]
        experiment = Experiment(entries, mode, quiet, scheduler, workers if is_sweep else 0, on_round)
        experiment.prepare(None, folder)
        return experiment.run_sweep(folder) if is_sweep else experiment.run_single(folder)


def load(folder: Folder) -> Result | SweepResult:
    """The result of a stored run or sweep, finished or not. It runs no code from the folder, and writes nothing."""
    folder = Path(folder)
    if saved := sweep_in(folder):
        return SweepResult(folder, [Result(folder / name) for name in saved["runs"] if not is_unused(folder / name)])
    refuse_unless_a_run(folder)
    return Result(folder)


def _changes(settings: Mapping[str, Overrides], grids: Mapping[str, Overrides], overrides: Overrides) -> dict[str, Any]:
    """For each run, the overrides that it takes. A path or an object goes to the runs that had it."""
    saved = {name: dict(flattened(own)) for name, own in settings.items()}
    changes: dict[str, Any] = {name: {} for name in saved}
    for key, value in overrides.items():
        takers = [name for name in saved if may_change(key, saved[name].get(key))]
        if not takers:
            raise VmflError(f"a resume cannot change {key}: only rounds, the device, paths and Python objects")
        if not may_change(key, None) and len({(saved[name][key], grids[name].get(key)) for name in takers}) > 1:
            raise VmflError(f"the runs differ in {key}: resume each run's own folder to give it")
        for name in takers:
            keeps_settings = key in CHOICES and isinstance(value, (str, os.PathLike, type))
            changes[name][key] = settings[name][key] | {"name": value} if keeps_settings else value
    return changes


def _resumed(settings: Mapping[str, Any], overrides: Overrides, folder: RunFolder) -> Config:
    for key, value in flattened(settings):
        if key not in overrides and str(value).startswith(OBJECT):
            raise VmflError(f"{key} was a Python object: give it again, as in vmfl.resume(folder, {{'{key}': ...}})")
    # A run that was saved without this setting must go on as it began.
    settings = {**settings, "eval": {"batchnorm": "averaged", **settings.get("eval", {})}}
    config = loading.configure(settings, overrides)
    summary = folder.summary()
    done, scored = summary.get("round", 0), any(name.endswith("/loss") for name in summary.get("final", ()))
    if config.rounds < done:
        raise VmflError(f"{folder.path} has already run {done} rounds, so it cannot end after {config.rounds}")
    if config.rounds == done and summary["mode"] == "train" and not scored and summary["status"] != "diverged":
        raise VmflError(f"{folder.path} was not evaluated in round {done}, so it must run at least one more")
    return config


def _single(
    source: Source, overrides: Overrides | None, out: Folder | None, quiet: bool, mode: str, on_round: OnRound | None
) -> Result:
    settings = loading.read(source)
    entry = Entry("", loading.configure(settings, overrides), None, {})
    experiment = Experiment([entry], mode, quiet, None, 0, on_round)
    experiment.prepare(out)
    folder = new_folder(None if out is None else Path(out), _label(source, "run"))
    with locked(folder):
        refuse_if_used(folder)
        experiment.create(folder)
    if source is None:
        experiment.display.say(
            "This is the demo. For the fairness paper's scenario on CIFAR-10 and GTSRB: vmfl train fpc"
        )
    if settings.get("sweep"):
        experiment.display.say("This is one run; `vmfl sweep` runs the configuration's whole sweep.")
    return experiment.run_single(folder)


def _label(source: Source, default: str) -> str:
    return "demo" if source is None else default if isinstance(source, Mapping) else Path(source).stem
