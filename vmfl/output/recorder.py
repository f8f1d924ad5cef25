"""Writes a run's folder as the run goes. A resume takes the run and its logs back to the last checkpoint."""

import io
import platform
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vmfl import __version__
from vmfl.config.schema import CLIENT_FIGURES, flattened, may_change
from vmfl.output import pictures
from vmfl.output.board import Board
from vmfl.output.clients import clients_csv, indices_npz, personal_models
from vmfl.output.folder import FORMAT, RunFolder, write_tensors, write_whole, write_yaml
from vmfl.output.logs import Log
from vmfl.output.selections import selections_log
from vmfl.simulation.batchnorm import published_weights, statistics_used
from vmfl.simulation.perplexity import score_names
from vmfl.simulation.population import partition_labels
from vmfl.simulation.scores import scored_on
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
_SHOWN_CLIENTS = 100
# What a run had, if its checkpoint is from before these settings existed.
_UNLESS_SAVED = {"algorithm": "fedavg", "aggregator": "mean"} | dict.fromkeys(
    ("privacy", "compression", "faulty", "asynchrony")
)


class Recorder:
    def __init__(self, folder: RunFolder, run: "Run") -> None:
        """Restores `run` from the folder's checkpoint, if there is one. Nothing is written before `open`."""
        self.folder, self.run = folder, run
        self.closed, self._opened = False, False
        self._tasks = [task.name for task in run.tasks]
        self._hashes, self._file_hashes = run.hashes(), run.file_hashes()
        self._settings = {key: value for key, value in flattened(run.config.described()) if not may_change(key, value)}
        self._settings["privacy"] = run.config.privacy and "on"
        saved = folder.checkpoint("cpu")
        saved = saved if saved and saved["state"]["round"] else None  # before that, anything may change
        columns = _metric_columns(run)
        if saved:  # a log keeps the columns that it began with
            columns = saved["columns"] or _first_columns(run)
        self._metrics = Log(folder.path / METRICS, columns)
        self._selections = selections_log(folder.path / SELECTIONS, self._tasks)
        self._logs = {METRICS: self._metrics, SELECTIONS: self._selections}
        if saved:
            now = self._hashes | self._settings
            for task in run.tasks:  # a checkpoint that is older than frozen bases has another hash of one
                if now[key := f"{task.name}/init"] != saved["hashes"].get(key):
                    now[key] = task.definition.fixed_hash()
            if changed := [
                name
                for name, value in (_UNLESS_SAVED | saved["settings"] | saved["hashes"]).items()
                if now.get(name) != value
            ]:
                raise VmflError(f"{changed[0]} has changed since {folder.path} was started, so it cannot be resumed")
            run.restore(saved["state"])
            self._file_hashes = folder.summary().get("hashes", {})  # those that it started from
            run.audits = folder.summary().get("audit", {})
            run.diverged = saved["diverged"]
            rows = {METRICS: run.state.round, SELECTIONS: int(run.state.counts.sum())}
            for name, log in self._logs.items():
                log.restore(run.state.round, rows[name], saved["lengths"][name], saved["checksums"].get(name))

    def open(self, execution: Callable[["Run"], dict[str, Any]]) -> None:
        """`execution` gives the summary's entries on how the run is being executed."""
        run, path = self.run, self.folder.path
        self._execution, self._board = execution, Board(path, run.config, run.training)
        write_yaml(path / "config.yaml", run.config.described())
        for log in self._logs.values():
            log.open()
        self._opened = True
        self._write_partition()
        for row in self._metrics.numbers():  # the rounds before a resume
            last = run.state.final if row["round"] == run.state.round else {}  # it may have test scores too
            self._board.add_round(row | last, seconds_ago=run.state.seconds - row["seconds"])
        self._board.flush()
        tasks = {task.name: _task_summary(run, number) for number, task in enumerate(run.tasks)}
        device = torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else "cpu"
        hashes = self._file_hashes | self._hashes
        entries = {"versions": VERSIONS, "device": device, **execution(run), "hashes": hashes, "tasks": tasks}
        entries["scored_on"] = {name: scored_on(run, number) for number, name in enumerate(self._tasks)}
        entries["personalised"] = {
            name: run.training and run.methods[n].personalised for n, name in enumerate(self._tasks)
        }
        self.folder.update(status="running", error=None, round=run.state.round, **entries)

    def log(self, row: dict[str, float], selection_lines: str) -> None:
        self._metrics.add(",".join([str(row.get(name, "")) for name in self._metrics.columns]) + "\n")
        self._selections.add(selection_lines)
        self._board.add_round(row)

    def flush(self, durable: bool = False) -> None:
        for log in self._logs.values():
            log.flush(durable)
        self._board.flush(durable)

    def checkpoint(self) -> None:
        run = self.run
        self.flush(durable=True)
        saved = {"format": FORMAT, "state": run.saved(), "diverged": run.diverged, "hashes": self._hashes}
        saved["settings"], saved["columns"] = self._settings, self._metrics.columns
        saved["lengths"] = {name: log.length for name, log in self._logs.items()}
        saved["checksums"] = {name: log.checksum for name, log in self._logs.items()}
        write_tensors(self.folder.path / "checkpoint.pt", saved, durable=True)
        untrained = [name for name, updated in zip(self._tasks, run.state.updated, strict=True) if not updated]
        counted: dict[str, Any] = {"diverged_updates": run.state.diverged_updates, "untrained": untrained}
        counted["skipped_steps"] = run.state.skipped_steps
        counted["privacy"] = run.privacy and run.privacy.described(run.state)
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
        self._board.add_status(status, run.state.round)
        self._board.flush()
        return self.folder.update(status=status, error=run.error and brief(run.error))

    def _write_partition(self) -> None:
        run = self.run
        counts = [
            index.label_counts(partition_labels(task.arrays), _SHOWN_CLIENTS)
            for task, index in zip(run.tasks, run.population.training, strict=True)
        ]
        tables: dict[str, Any] = {f"task{task}": table for task, table in enumerate(counts)}
        np.savez(buffer := io.BytesIO(), **tables)
        write_whole(self.folder.path / "partition.npz", buffer.getbuffer())
        write_whole(self.folder.path / "indices.npz", indices_npz(run))
        self._board.add_picture("partition", pictures.partition(self._tasks, counts), 0)

    def write_models(self, round: int | None = None) -> None:
        """As the run's result, or as the copy that is kept of this `round`."""
        run = self.run
        for number, task in enumerate(run.tasks if run.training else ()):
            (path := self.folder.model(task.name, round)).parent.mkdir(parents=True, exist_ok=True)
            weights = published_weights(run, run.state, number)
            write_tensors(path, task.model.state_dict(weights))
            if task.model.factory.base:
                _write_adapter(path.with_suffix(""), task.model.module(weights))

    def _write_results(self) -> None:
        run, path = self.run, self.folder.path
        self.write_models()
        for number, name in enumerate(self._tasks if run.training else ()):
            if run.methods[number].personalised:
                (path / "personal").mkdir(exist_ok=True)
                write_tensors(path / "personal" / f"{name}.pt", personal_models(run, number))
        write_whole(path / "clients.csv", clients_csv(run))
        counts, reference = run.state.counts.cpu().numpy(), run.view().reference
        shown = {
            "selections": pictures.timeline(self._tasks, path / SELECTIONS, len(counts), run.state.round),
            "shares": pictures.shares(
                self._tasks, counts, reference.inter.cpu().numpy(), reference.intra.cpu().numpy()
            ),
        }
        for name, picture in shown.items():
            self._board.add_picture(name, picture, run.state.round)


def _write_adapter(folder: Path, module: Any) -> None:
    """In peft's own format. Left to itself, peft would ask the model's hub whether the embeddings were resized."""
    hub_free = {"save_embedding_layers": False} if hasattr(module, "get_base_model") else {}
    with TemporaryDirectory() as scratch:
        module.save_pretrained(scratch, **hub_free)
        for file in Path(scratch).rglob("adapter_*"):
            target = folder / file.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            write_whole(target, file.read_bytes())


def _task_summary(run: "Run", number: int) -> dict[str, Any]:
    task, normalize = run.tasks[number], run.tasks[number].definition.normalize
    return {
        "classes": task.arrays.classes,
        "columns": task.arrays.columns or None,
        "cost": float(run.costs[number]),
        "normalize": normalize and dict(zip(("mean", "std"), normalize, strict=True)),
        "batchnorm": statistics_used(run, number),
    }


def _first_columns(run: "Run") -> list[str]:
    """All that a log has if its checkpoint does not list its columns."""
    columns = ["round", "seconds", "samples", "sim_time", "fpc_inter", "fpc_intra", "fpc_mean", "coverage", "accuracy"]
    for task in run.tasks:
        names = ["accuracy", "loss", *task.settings.metrics, "train_loss", "slots"]
        names += ["client_mean", "client_std", "client_worst"] * bool(run.population.held_out)
        columns += [f"{task.name}/{name}" for name in dict.fromkeys(names)]
    return columns


def _metric_columns(run: "Run") -> list[str]:
    columns = _first_columns(run) + ["bytes_up", "bytes_down"] * run.counts_bytes
    columns += [run.privacy.column] if run.privacy and run.state.noise else []
    columns += ["staleness"] * bool(run.config.asynchrony)
    for task, method, own_tests in zip(run.tasks, run.methods, run.client_tests, strict=True):
        of_tokens = score_names(task.metrics) if run.training else []
        columns += [f"{task.name}/{name}" for name in of_tokens]
        if run.population.held_out or own_tests:
            columns += [f"{task.name}/{name}" for name in CLIENT_FIGURES]
        if run.training and task.arrays.x_val is not None and not method.personalised:
            columns += [
                "val_accuracy",
                *(f"{task.name}/val_{name}" for name in ("accuracy", "loss", *task.settings.metrics, *of_tokens)),
            ]
    return [*dict.fromkeys(columns)]
