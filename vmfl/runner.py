"""Takes a stack's runs from their checkpoints to their end, round by round."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from vmfl.engine.workers import Workers, usable_cores
from vmfl.errors import VmflError
from vmfl.library import Library
from vmfl.output.folder import RunFolder
from vmfl.output.recorder import Recorder
from vmfl.run import Run, about
from vmfl.simulation import advance
from vmfl.stack import Stack, pick_device, workloads_of
from vmfl.turn import Turn

FLUSH_SECONDS = 1.0
CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SPACING = 50  # times as long as the last checkpoint took, if that is longer


class Watcher(Protocol):
    def update(self, folder: Path, row: dict[str, float]) -> None:
        """A run has played a round."""

    def stopping(self) -> bool:
        """Whether to save and return."""


def execute(stack: Stack, library: Library, watcher: Watcher) -> dict[Path, Exception]:
    """Take each run from its checkpoint to its end, or until `watcher` says stop. Returns the runs' errors."""
    with ExitStack() as held:
        folders = [held.enter_context(RunFolder(member.folder).locked()) for member in stack.members]
        todo = [
            (m.config, folder)
            for m, folder in zip(stack.members, folders, strict=True)
            if folder.has_work(m.config.rounds)
        ]
        if not todo:
            return {}
        plan: dict[str, Any] = next(filter(None, (folder.summary().get("plan") for _, folder in todo)), {})
        device = pick_device(todo[0][0].device)
        plan = plan if plan.get("device") == device.type else {}
        workers = Workers(device, plan.get("cores") or usable_cores())
        held.enter_context(workers.running())
        workloads = workloads_of(todo[0][0], library, device)

        errors: dict[Path, Exception] = {}
        recorders: list[Recorder] = []
        for config, folder in todo:
            try:
                recorders.append(Recorder(folder, Run(config, workloads, stack.training)))
            except VmflError as error:
                errors[folder.path] = error
                folder.note_failure(error)
        if not recorders:
            return errors

        def current_plan() -> dict[str, Any]:
            tasks = {w.name: asdict(w.trainer.execution) for w in workloads if stack.training}
            return {"device": device.type, "cores": workers.cores, "tasks": tasks}

        try:
            for task, workload in enumerate(workloads if stack.training else ()):
                runs = [recorder.run for recorder in recorders]
                largest, lanes = (
                    max(int(run.sizes[:, task].max()) for run in runs),
                    sum(run.view().slots for run in runs),
                )
                with about(workload.name):
                    workload.start(
                        [run.config for run in runs], largest, lanes, plan.get("tasks", {}).get(workload.name, {})
                    )
            for recorder in recorders:
                recorder.open(current_plan)
            _play(recorders, workers, watcher)
        except OSError:
            raise
        except Exception as error:  # in the steps that all the runs share
            for recorder in recorders:
                if not recorder.closed:
                    recorder.run.error = error
                    recorder.close()
        return errors | {r.folder.path: r.run.error for r in recorders if r.run.error}


def _play(recorders: Sequence[Recorder], workers: Workers, watcher: Watcher) -> None:
    active = {id(recorder.run): recorder for recorder in recorders}
    began = flushed = time.perf_counter()
    next_checkpoint = began + CHECKPOINT_SECONDS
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
            flushed = time.perf_counter()
            next_checkpoint = flushed + max(CHECKPOINT_SECONDS, CHECKPOINT_SPACING * (flushed - now))
        elif now > flushed + FLUSH_SECONDS:
            for recorder in active.values():
                recorder.flush()
            flushed = now
        for turn in advance([recorder.run for recorder in active.values()], workers, began):
            recorder = active[id(turn.run)]
            recorder.log(turn.row, _selections(turn))
            watcher.update(recorder.folder.path, turn.row)


def _selections(turn: Turn) -> list[list]:
    columns = turn.work.clients, turn.work.tasks, turn.timeline.status, turn.samples, turn.loss, turn.timeline.duration
    return [column.tolist() for column in columns]
