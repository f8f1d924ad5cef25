"""Takes runs from configurations to finished folders: checking, creating, running and telling the user."""

from __future__ import annotations

import logging
import os
import re
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vmfl.config.conflicts import refuse_conflicts
from vmfl.config.grid import Entry
from vmfl.config.schema import plain
from vmfl.experiment import limits
from vmfl.output.folder import SWEEP_FILE, RunFolder, refuse_if_used, sweep_in, write_yaml
from vmfl.output.progress import Display
from vmfl.output.results import Result, SweepResult
from vmfl.utils import collector
from vmfl.utils.errors import Stopped, VmflError, brief

if TYPE_CHECKING:
    from vmfl.experiment.stacks import Stack

log = logging.getLogger("vmfl")
Folder = str | os.PathLike
OnRound = Callable[[dict[str, Any]], object]  # gets a row of metrics, and returns False to stop the run


class Experiment:
    """Each run lies in the subfolder that its entry names; a single run has the empty name."""

    def __init__(
        self,
        entries: list[Entry],
        mode: str,
        quiet: bool,
        scheduler: str | None,
        workers: int | None,
        on_round: OnRound | None = None,
    ) -> None:
        if on_round is not None:
            if not callable(on_round):
                raise VmflError(f"on_round must be a function that takes a row of metrics, not {on_round!r:.60}")
            if scheduler or workers:
                raise VmflError("on_round is called in this process, so it cannot be used with workers or a scheduler")
            workers = 0
        self.entries, self.mode, self.scheduler, self.workers = entries, mode, scheduler, workers
        self.on_round = on_round
        self.display = Display(quiet)
        self.signal: int | None = None
        self.earlier: dict[str, dict[str, Any]] = {}  # the runs in sweep.yaml, if this adds to a stored sweep

    def prepare(self, out: Folder | None, existing: Path | None = None, adding: bool = False) -> None:
        """Check everything before anything is written, and what needs no torch before that is imported.

        `existing` is the folder that is resumed, or with `adding` the sweep that gains the entries that it lacks.
        """
        if out is not None:
            refuse_if_used(Path(out))
        for entry in self.entries:
            limits.require(limits.client_bytes(entry.config), f"{entry.config.clients or 0:,} clients")

        with collector.importing():
            from vmfl.experiment import cluster, stacks
            from vmfl.simulation.cache import Cache

        self.workers = cluster.worker_count(self.scheduler, self.workers, self.entries[0].config.device)
        if not self.scheduler:
            for device in {entry.config.device for entry in self.entries}:
                stacks.pick_device(device)
        self.cache = Cache()

        def has_work(entry: Entry) -> bool:
            return not existing or RunFolder(existing / entry.name).has_work(entry.config.rounds)

        resuming = existing is not None and not adding
        for number, entry in enumerate(self.entries):
            if not resuming or has_work(entry):  # a finished run's data need not be there any more
                self.entries[number] = entry._replace(config=stacks.settled(entry.config, self.cache, resuming))
        if not resuming:
            refuse_conflicts([entry.config for entry in self.entries])
        if existing and adding and (saved := sweep_in(existing)):
            self._add_to(existing, saved)
        members = [stacks.Member(entry.config, Path(entry.name)) for entry in self.entries if has_work(entry)]
        self.stacks: list[Stack] = stacks.group(members, self.cache, self.mode == "train", self.workers)

    def _add_to(self, folder: Path, saved: dict[str, Any]) -> None:
        from vmfl.experiment.additions import place

        self.entries, self.earlier = place(self.entries, folder, saved, self.mode, self.cache), saved["runs"]
        new = sum(entry.name not in self.earlier for entry in self.entries)
        self.display.say(f"{folder} has {len(self.entries) - new} of these runs already, and {new} are new")

    def listing(self) -> dict[str, dict[str, Any]]:
        """All the runs of the folder by name, as sweep.yaml has them."""
        runs = dict(self.earlier)
        for entry in self.entries:
            grid = runs.get(entry.name, {}).get("grid", {}) | entry.grid  # a sweep may gain an axis
            runs[entry.name] = {"variant": entry.variant, "grid": grid, "config": entry.config.described()}
        return runs

    def create(self, folder: Path) -> None:
        for name, run in self.listing().items():
            own = RunFolder(folder / name)
            if not (own.path / "config.yaml").exists():
                own.create(run["config"], mode=self.mode, variant=run["variant"], grid=run["grid"])
            elif name in self.earlier and own.summary().get("grid") != run["grid"]:
                with own.locked():
                    own.update(grid=run["grid"])

    def write_sweep(self, folder: Path) -> None:
        """This one file is enough to resume from."""
        write_yaml(folder / SWEEP_FILE, {"mode": self.mode, "runs": self.listing()})

    def show_stacks(self) -> None:
        self.display.say(self._size())
        for number, stack in enumerate(self.stacks, 1):
            memory = limits.gibibytes(stack.bytes)
            self.display.say("", f"Stack {number}: {len(stack.members)} run(s), about {memory} with the data")
            self.display.say(*(f"  {member.folder}" for member in stack.members))

    def _size(self) -> str:
        return f"{sum(len(one.members) for one in self.stacks)} run(s) in {len(self.stacks)} stack(s)"

    def run_single(self, folder: Path) -> Result:
        for error in self._run(folder).values():
            raise error if isinstance(error, VmflError) else VmflError(_located(error)) from error.__cause__ or error
        self.display.summarize(result := Result(folder))
        self._conclude(folder, [result])
        return result

    def run_sweep(self, folder: Path) -> SweepResult:
        from vmfl.output.board import empty_event_files

        empty_event_files(folder)  # an earlier vmfl listed HParams columns here, which hide those of all other runs
        self.create(folder)
        for member in (member for stack in self.stacks for member in stack.members):
            with RunFolder(folder / member.folder).locked() as run:
                run.extend(member.config.rounds)
        runs = self.listing()
        result = SweepResult(folder, [Result(folder / name) for name in runs])
        seeds = [run["config"]["seed"] for run in runs.values()]
        result.write(seeds)
        try:
            errors = self._run(folder)
        except BaseException:
            with suppress(OSError):  # the first error says more
                result.write(seeds)
            raise
        result.write(seeds)
        self.display.tabulate(result.runs)
        for path, error in errors.items():
            log.error(f"{path.name} failed: {_located(error)}")
        self._conclude(folder, result.runs)
        if stale := [error for path, error in errors.items() if Result(path).status != "failed"]:
            raise VmflError(f"{len(stale)} run(s) could not be resumed")
        return result

    def update(self, folder: Path, row: dict[str, float]) -> None:
        self.display.update(folder, row)

    def stopping(self) -> bool:
        return self.signal is not None

    def _goes_on(self, folder: Path, row: dict[str, float]) -> bool:
        """Hand the user's `on_round` a copy of the row. In a sweep, it also has the name of the run's folder."""
        if self.on_round is None:
            return True
        answer = self.on_round(dict(row, run=folder.name) if self.entries[0].name else dict(row))
        # A comparison of NumPy's numbers gives NumPy's own False. None, 0 and the like are no request to stop.
        return not isinstance(answer, (bool, np.bool_)) or bool(answer)

    def _run(self, folder: Path) -> dict[Path, Exception]:
        with collector.importing():
            from vmfl.experiment import cluster, loop

        stacks = [one.under(folder) for one in self.stacks]
        if not stacks:
            self.display.say("Nothing is left to do; --rounds extends a finished run, unless `stop` has ended it.")
            return {}
        self._introduce(folder)
        members = [member for one in stacks for member in one.members]
        done = {member.folder: RunFolder(member.folder).summary().get("round", 0) for member in members}
        errors: dict[Path, Exception] = {}
        try:
            total = sum(member.config.rounds for member in members)
            with self._signals(), collector.only_new_objects(), self.display.tracking(done, total):
                if self.scheduler or self.workers:
                    return cluster.distribute(stacks, self, self.scheduler, self.workers or 0)
                for one in stacks:
                    errors |= {} if self.stopping() else loop.execute(one, self.cache, self, self._goes_on)
        except OSError as error:
            raise VmflError(f"{error}. Once that is mended, continue with `vmfl resume {folder}`") from error
        return errors

    def _introduce(self, folder: Path) -> None:
        from vmfl.experiment.stacks import pick_device

        config = self.stacks[0].members[0].config
        assert config.clients
        for name, task in config.tasks.items():
            arrays, partition = self.cache.arrays(task), config.rules[name].partition
            kind = f"{len(arrays.classes)} classes" if arrays.classes else "regression"
            if task.loss == "multi_label" and arrays.y_train.ndim == 2:
                kind = f"{arrays.y_train.shape[1]} labels"
            how = (
                "drawn with replacement"
                if partition.described()["name"] == "replacement"
                else partition.described()["name"]
            )
            data, model = plain(task.data, "data"), plain(task.model)
            self.display.say(
                f"Task {name}: data {data} ({len(arrays.y_train):,} samples, {kind}; {how}), model {model}"
            )
        device = "the cluster's" if self.scheduler else pick_device(config.device)
        setting = f"{config.clients:,} clients, {config.slots(config.clients):,} a round, {config.rounds:,} rounds"
        setting += f", policy {config.policy.described()['name']}"
        if self.entries[0].name:
            setting = self._size()
        self.display.say(f"{setting}; device {device}, {config.precision if self.mode == 'train' else 'no training'}")
        self.display.say(f"Writing to {folder} (tensorboard --logdir {folder})")

    def _conclude(self, folder: Path, results: Sequence[Result]) -> None:
        played = {folder / member.folder for stack in self.stacks for member in stack.members}
        for result in (one for one in results if one.folder in played):
            if result.status == "finished" and (untrained := result.summary.get("untrained")):
                log.warning(f"{result.folder}: no update ever arrived for {', '.join(untrained)} (see selections.csv)")
            if result.status == "diverged":
                log.error(f"{result.folder} diverged in round {result.summary['round']}: try a lower learning rate")
        if self.signal is not None and any(result.status in ("stopped", "pending", "running") for result in results):
            outcome = "Stopped and saved"
            if cut_short := sum(result.status == "running" for result in results):  # their worker died first
                outcome = f"Stopped, but {cut_short} run(s) could not save and will go back to their last checkpoint"
            raise Stopped(self.signal, f"{outcome}. Continue with `vmfl resume {folder}`")

    @contextmanager
    def _signals(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM lets the round finish and saves it. Another Ctrl-C stops at once."""

        def handle(number: int, frame: object) -> None:
            if self.signal is not None and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        with ExitStack() as restore:
            for number in (
                (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
            ):
                restore.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
            yield


def _located(error: Exception) -> str:
    """An error with the line of the user's code that raised it, if it came from there."""
    package = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in frames
        if not re.search(rf"site-packages|concurrent|contextlib|^<|^{re.escape(package)}", frame.filename)
    ]
    return brief(error) + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")
