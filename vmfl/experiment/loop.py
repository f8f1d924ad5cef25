"""Takes a stack's runs from their checkpoints to their end, round by round."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from vmfl.experiment.stacks import Stack, pick_device, tasks_of
from vmfl.experiment.stopping import EarlyStop
from vmfl.output.code_hashes import code_hashes
from vmfl.output.folder import RunFolder
from vmfl.output.recorder import Recorder
from vmfl.output.selections import selection_lines
from vmfl.simulation.cache import Cache
from vmfl.simulation.engines import Engines, running_engines
from vmfl.simulation.round import advance
from vmfl.simulation.run import Run
from vmfl.utils.errors import VmflError

FLUSH_SECONDS = 1.0
CHECKPOINT_SECONDS = 5.0
SPACING = 50  # times as long as the last flush or checkpoint took, if that is longer


class Watcher(Protocol):
    def update(self, folder: Path, row: dict[str, float]) -> None:
        """A run has played a round."""

    def stopping(self) -> bool:
        """Whether to save and return."""


GoesOn = Callable[[Path, dict[str, float]], bool]  # from a run's folder and its latest row: whether it is to go on


def execute(stack: Stack, cache: Cache, watcher: Watcher, goes_on: GoesOn | None = None) -> dict[Path, Exception]:
    """Take each run from its checkpoint to its end, or until it is told to stop. Returns the runs' errors."""
    with ExitStack() as held:
        folders = [held.enter_context(RunFolder(member.folder).locked()) for member in stack.members]
        todo = [i for i, member in enumerate(stack.members) if folders[i].has_work(member.config.rounds)]
        if not todo:
            return {}
        first = stack.members[todo[0]].config
        built = next(iter(stack.built.values()), None)
        tasks = built.tasks if built else tasks_of(first, cache, pick_device(first.device))
        for task in tasks:
            held.callback(task.release)

        errors: dict[Path, Exception] = {}
        recorders: list[Recorder] = []
        for i in todo:
            try:
                run = stack.built.pop(i, None) or Run(stack.members[i].config, tasks, stack.training)
                recorders.append(Recorder(folders[i], run))
            except VmflError as error:
                errors[folders[i].path] = error
                folders[i].note_failure(error)
        if not recorders:
            return errors

        try:
            plan: dict = next(filter(None, (folders[i].summary().get("plan") for i in todo)), {})
            engines = held.enter_context(running_engines([recorder.run for recorder in recorders], plan))
            for recorder in recorders:
                recorder.open(engines.summary)
                if code := code_hashes(recorder.run.config.described()):
                    recorder.folder.update(code=code)
            _play(recorders, engines, watcher, goes_on)
        except OSError:
            raise
        except Exception as error:  # in the steps that all the runs share
            for recorder in recorders:
                if not recorder.closed:
                    recorder.run.error = error
                    recorder.close()
        return errors | {r.folder.path: r.run.error for r in recorders if r.run.error}


def _play(recorders: Sequence[Recorder], engines: Engines, watcher: Watcher, goes_on: GoesOn | None) -> None:
    active = {id(recorder.run): recorder for recorder in recorders}
    early_stops = {key: EarlyStop(recorder) for key, recorder in active.items()}
    began = time.perf_counter()
    next_flush, next_checkpoint = began + FLUSH_SECONDS, began + CHECKPOINT_SECONDS
    while True:
        stopping = watcher.stopping()
        for key, recorder in list(active.items()):
            run = recorder.run
            if stopping or run.error or run.diverged or run.state.round >= run.config.rounds:
                active.pop(key).close()
        if not active:
            return
        now = time.perf_counter()
        if now > next_checkpoint:
            for recorder in active.values():
                recorder.checkpoint()
            next_checkpoint = _next_time(now, CHECKPOINT_SECONDS)
        elif now > next_flush:
            for recorder in active.values():
                recorder.flush()
            next_flush = _next_time(now, FLUSH_SECONDS)
        outcomes, returned = advance([recorder.run for recorder in active.values()], engines, began)
        selections = selection_lines(returned) if returned else []
        del returned  # or its sums and updates would take up memory throughout the next round
        for played in outcomes:
            key, recorder, row = id(played.run), active[id(played.run)], played.row
            try:
                row = early_stops[key].after(played, engines)
                if (every := played.run.config.save_every) and row["round"] % every == 0:
                    recorder.write_models(played.state.round)
                wanted = goes_on is None or goes_on(recorder.folder.path, row)
            except Exception as error:  # the round has been played, so it must still be logged
                played.run.error, wanted = error, False
            recorder.log(row, selections[played.place])
            watcher.update(recorder.folder.path, row)
            if not wanted:
                active.pop(key).close()


def _next_time(began: float, least_pause: float) -> float:
    """When to write again, after writing from `began` until now. Writing many runs must not hold up their rounds."""
    now = time.perf_counter()
    return now + max(least_pause, SPACING * (now - began))
