"""Writes a run's folder as the run goes. A checkpoint notes each log's length, and a resume cuts it back to that."""

import io
import os
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vmfl import __version__
from vmfl.config.schema import flattened, may_change
from vmfl.output import board, pictures
from vmfl.output.clients import clients_csv
from vmfl.output.folder import FORMAT, RunFolder, write_tensors, write_whole, write_yaml
from vmfl.output.text import cell, csv_bytes
from vmfl.simulation.batchnorm import published_weights
from vmfl.simulation.clock import Status
from vmfl.simulation.population import partition_labels
from vmfl.utils.errors import VmflError, brief

if TYPE_CHECKING:
    from vmfl.simulation.run import Run

METRICS, SELECTIONS = "metrics.csv", "selections.csv"
VERSIONS = {
    "vmfl": __version__,
    "python": platform.python_version(),
    "torch": str(torch.__version__),
    "numpy": np.__version__,
}
_STATUSES = [status.name for status in Status]
_SHOWN_CLIENTS = 100


class Recorder:
    def __init__(self, folder: RunFolder, run: "Run") -> None:
        """Restores `run` from the folder's checkpoint, if there is one. Nothing is written before `open`."""
        self.folder, self.run = folder, run
        self.closed, self._opened = False, False
        self._tasks = [task.name for task in run.tasks]
        self._hashes, self._file_hashes = run.hashes(), run.file_hashes()
        self._settings = {key: value for key, value in flattened(run.config.described()) if not may_change(key, value)}
        self._pending: dict[str, list[bytes]] = {METRICS: [], SELECTIONS: [], board.EVENTS: []}
        self._lengths = dict.fromkeys(self._pending, 0)
        if (saved := folder.checkpoint(run.device)) and saved["state"]["round"]:  # before that, anything may change
            now = self._hashes | self._settings
            if changed := [
                name for name, value in (saved["settings"] | saved["hashes"]).items() if now.get(name) != value
            ]:
                raise VmflError(f"{changed[0]} has changed since {folder.path} was started, so it cannot be resumed")
            run.restore(saved["state"])
            self._file_hashes = folder.summary().get("hashes", {})  # those that it started from
            run.audits = folder.summary().get("audit", {})
            self._lengths, run.diverged = saved["lengths"], saved["diverged"]
            for name in (METRICS, SELECTIONS):
                if not (folder.path / name).exists() or (folder.path / name).stat().st_size < self._lengths[name]:
                    raise VmflError(f"{folder.path / name} lacks rows that the checkpoint counts on")

        self._columns = [
            "round",
            "seconds",
            "samples",
            "sim_time",
            "fpc_inter",
            "fpc_intra",
            "fpc_mean",
            "coverage",
            "accuracy",
        ]
        for task in run.tasks:
            names = ["accuracy", "loss", *task.settings.metrics, "train_loss", "slots"]
            names += ["client_mean", "client_std", "client_worst"] * bool(run.population.held_out)
            self._columns += [f"{task.name}/{name}" for name in dict.fromkeys(names)]

    def open(self, execution: Callable[["Run"], dict[str, Any]]) -> None:
        """`execution` gives the summary's entries on how the run is being executed."""
        run, path = self.run, self.folder.path
        self._execution, self._opened, self._seconds = execution, True, run.state.seconds
        write_yaml(path / "config.yaml", run.config.described())
        for name, length in self._lengths.items():
            with (path / name).open("ab") as file:
                file.truncate(min(length, file.tell()))
        if not self._lengths[METRICS]:
            header = ["round", "client", "task", "status", "samples", "loss", "duration"]
            self._pending[METRICS].append(csv_bytes([map(cell, self._columns)]))
            self._pending[SELECTIONS].append(csv_bytes([header]))
            counts = [
                index.label_counts(partition_labels(task.arrays), _SHOWN_CLIENTS)
                for task, index in zip(run.tasks, run.population.training, strict=True)
            ]
            tables: dict[str, Any] = {f"task{task}": table for task, table in enumerate(counts)}
            np.savez(buffer := io.BytesIO(), **tables)
            write_whole(path / "partition.npz", buffer.getbuffer())
            picture = pictures.partition(self._tasks, counts)
            self._pending[board.EVENTS] += [
                board.opening("/".join(path.resolve().parts[-2:]), run.config.described(), self._tasks),
                board.image("partition", picture, 0),
            ]
        self.flush()
        tasks = {
            task.name: {
                "classes": task.arrays.classes,
                "columns": task.arrays.columns or None,
                "cost": cost,
            }
            | {
                "normalize": task.definition.normalize
                and dict(zip(("mean", "std"), task.definition.normalize, strict=True))
            }
            for task, cost in zip(run.tasks, run.costs.tolist(), strict=True)
        }
        device = torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else "cpu"
        hashes = self._file_hashes | self._hashes
        entries = {"versions": VERSIONS, "device": device, **execution(run), "hashes": hashes, "tasks": tasks}
        self.folder.update(status="running", error=None, round=run.state.round, **entries)

    def log(self, row: dict[str, float], selections: list[list]) -> None:
        self._pending[METRICS].append(csv_bytes([[row.get(name) for name in self._columns]]))
        clients, tasks, statuses, samples, losses, durations = selections
        names = [cell(name) for name in self._tasks]
        texts = [names[task] for task in tasks], [_STATUSES[status] for status in statuses]
        losses = [None if loss != loss else f"{loss:.7g}" for loss in losses]
        rows = zip([row["round"]] * len(clients), clients, *texts, samples, losses, durations, strict=True)
        self._pending[SELECTIONS].append(csv_bytes(rows))
        self._pending[board.EVENTS].append(board.scalars(row, row["seconds"] - self._seconds))
        self._seconds = row["seconds"]

    def flush(self, durable: bool = False) -> None:
        for name, pieces in self._pending.items():
            with (self.folder.path / name).open("ab") as file:
                file.writelines(pieces)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                self._lengths[name] = file.tell()
            pieces.clear()

    def checkpoint(self) -> None:
        run = self.run
        self.flush(durable=True)
        saved = {"format": FORMAT, "state": vars(run.state), "diverged": run.diverged, "hashes": self._hashes}
        write_tensors(
            self.folder.path / "checkpoint.pt",
            saved | {"settings": self._settings, "lengths": self._lengths},
            durable=True,
        )
        untrained = [name for name, updated in zip(self._tasks, run.state.updated, strict=True) if not updated]
        counted = {"diverged_updates": run.state.diverged_updates, "untrained": untrained}
        self.folder.update(round=run.state.round, final=run.state.final, **self._execution(run), **counted)

    def close(self) -> None:
        """Write the results so far, and last of all the status that says they are whole."""
        run, self.closed = self.run, True
        if not self._opened:
            return self.folder.note_failure(run.error or VmflError("not started"))
        self.checkpoint()
        try:
            self._write_results()
        except OSError:
            raise
        except Exception as error:
            run.error = run.error or error
        done = "finished" if run.state.round == run.config.rounds else "stopped"
        status = "failed" if run.error else "diverged" if run.diverged else done
        return self.folder.update(status=status, error=run.error and brief(run.error))

    def _write_results(self) -> None:
        run, path = self.run, self.folder.path
        for number, task in enumerate(run.tasks if run.training else ()):
            (path / "models").mkdir(exist_ok=True)
            write_tensors(
                path / "models" / f"{task.name}.pt", task.model.state_dict(published_weights(run, run.state, number))
            )
        write_whole(path / "clients.csv", clients_csv(run))
        counts, reference = run.state.counts.cpu().numpy(), run.view().reference
        shown = {
            "selections": pictures.timeline(self._tasks, path / SELECTIONS, len(counts), run.state.round),
            "shares": pictures.shares(
                self._tasks, counts, reference.inter.cpu().numpy(), reference.intra.cpu().numpy()
            ),
        }
        self._pending[board.EVENTS] += [board.image(name, picture, run.state.round) for name, picture in shown.items()]
        self.flush()
