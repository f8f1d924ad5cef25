"""What a job shows while it runs: a bar on a terminal, plain lines when piped, and a closing summary."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from vmfl.output.results import PLACES, TEST, VALIDATION, Result, scored_on, training_warnings, untrained_tasks

_LINES = 10  # when piped; and one more after each minute of silence
_PIPED_WIDTH = 200  # a log file has no edge, so a run need not be folded over several lines
_DROPPED, _UNTRAINED = "non-finite\nupdates", "never\ntrained"  # headings of a sweep's table
_EPSILONS = {"epsilon": "epsilon", "imagined_epsilon": "imagined epsilon"}


class Display:
    def __init__(self, quiet: bool) -> None:
        self.console = Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if not (self.console.is_terminal or self.console.is_jupyter):
            self.console.width = _PIPED_WIDTH
        self._bar: Progress | None = None

    def say(self, *lines: str) -> None:
        for line in lines:
            self.console.print(line)

    @contextmanager
    def tracking(self, done: Mapping[Path, int], total: int) -> Iterator[None]:
        """`done` has each run's rounds so far, and `total` counts the rounds of all of them."""
        self._done, self._total, self._count = dict(done), total, sum(done.values())
        self._results = {folder: Result(folder) for folder in done}
        self._figures: dict[str, dict[Path, float]] = {}  # each run's latest, by label
        self._began = self._shown = time.monotonic()
        self._first = self._count
        if not self.console.is_terminal or self.console.quiet:
            yield
            return
        status = TextColumn("{task.description}", markup=False)
        columns = "round", MofNCompleteColumn(), BarColumn(24), status, TimeRemainingColumn(), "left"
        with Progress(*columns, console=self.console, refresh_per_second=4, transient=True) as self._bar:
            self._task = self._bar.add_task("", total=total, completed=self._count)
            yield

    def update(self, folder: Path, row: Mapping[str, float]) -> None:
        if self.console.quiet:
            return
        before, now = self._count, time.monotonic()
        self._count += int(row["round"]) - self._done[folder]
        self._done[folder] = int(row["round"])
        if "accuracy" in row:
            self._figures.setdefault(f"{self._results[folder].scored_on} accuracy", {})[folder] = row["accuracy"]
        if "fpc_mean" in row:
            self._figures.setdefault("FPC", {})[folder] = row["fpc_mean"]
        if self._bar and now > self._shown + 0.1:
            self._bar.update(self._task, completed=self._count, description=self._status())
        elif not self._bar and (
            self._count * _LINES // self._total > before * _LINES // self._total or now > self._shown + 60
        ):
            left = (now - self._began) * (self._total - self._count) / max(self._count - self._first, 1)
            of_all = " of all runs" * (len(self._done) > 1)
            self.say(f"round {self._count}/{self._total}{of_all}  {self._status()}  {left:.0f} s left")
        else:
            return
        self._shown = now

    def _status(self) -> str:
        figures = sorted(self._figures.items(), reverse=True)  # test accuracy first, and FPC last
        return "  ".join(f"{label} {sum(values.values()) / len(values):.3f}" for label, values in figures)

    def summarize(self, result: Result) -> None:
        summary = result.summary
        final = {name: float("nan") if value is None else value for name, value in summary.get("final", {}).items()}
        if not final:
            return
        self.say("", f"{summary['status'].capitalize()} after {final['round']} rounds, in {final['seconds']:.1f} s.")
        if summary.get("ended_early"):
            self.say(f"  ended early: {summary['ended_early']}")
        for task in summary["tasks"]:
            figures = {name.partition("/")[2]: value for name, value in final.items() if name.partition("/")[0] == task}
            for data, scores in _by_data(figures, scored_on(result.config, summary, task)).items():
                where = PLACES.get(data, data)
                self.say(f"  {task}, on {where}: {', '.join(f'{name} {value:.4g}' for name, value in scores.items())}")
        if "accuracy" in final:
            self.say(f"  mean {result.scored_on} accuracy {final['accuracy']:.4f}")
        self.say(
            f"  FPC inter {final['fpc_inter']:.3f}, intra {final['fpc_intra']:.3f}, mean {final['fpc_mean']:.3f}"
            f"; {final['coverage']:.1%} of the clients selected",
            f"  simulated time {final['sim_time']:.6g}",
        )
        if "bytes_up" in final:
            up, down = (filesize.decimal(int(final[name])) for name in ("bytes_up", "bytes_down"))
            self.say(f"  clients sent {up} and received {down}")
        for name, spent in _epsilons(final).items():
            self.say(f"  {name} {spent} at delta {summary['privacy']['delta']:g}")
        self.say(*(f"  {warning}" for warning in training_warnings(summary)))

    def tabulate(self, results: Sequence[Result]) -> None:
        """A line for each run of a sweep. A column that no run fills is left out."""
        rows = [_sweep_row(result) for result in results]
        accuracies = sorted({name for row in rows for name in row if name.endswith(" accuracy")}, reverse=True)
        order = "run", "status", *accuracies, "FPC", "simulated time", *_EPSILONS.values(), _DROPPED, _UNTRAINED
        names = [name for name in order if any(row.get(name) for row in rows)]
        table = Table(*(Column(name, overflow="fold") for name in names), box=None)
        for row in rows:
            table.add_row(*(Text(row.get(name, "")) for name in names))
        self.console.print("", table, soft_wrap=False)


def _by_data(figures: Mapping[str, float], data: str) -> dict[str, dict[str, float]]:
    """A task's scores, by the data that they come from. `data` is that of the scores without a prefix."""
    scores: dict[str, dict[str, float]] = {}
    for name, value in sorted(figures.items()):
        if data != TEST and name.startswith("test_") and name.removeprefix("test_") in figures:
            scores.setdefault(TEST, {})[name.removeprefix("test_")] = value
        elif name.startswith("val_") and name.removeprefix("val_") in figures:
            scores.setdefault(VALIDATION, {})[name.removeprefix("val_")] = value
        elif name not in ("", "slots", "train_loss"):
            scores.setdefault(data, {})[name] = value
    return scores


def _epsilons(final: Mapping[str, float | None]) -> dict[str, str]:
    """The privacy that a run has spent. It is rounded up, so that the figure shown is still a bound."""
    shown = {}
    for column, name in _EPSILONS.items():
        if column in final:
            spent = final[column]  # a summary stores infinity as None
            shown[name] = f"{math.ceil(spent * 100) / 100:.2f}" if spent is not None and spent < math.inf else "inf"
    return shown


def _sweep_row(result: Result) -> dict[str, str]:
    summary = result.summary
    final = summary.get("final", {})
    figures = {"FPC": final.get("fpc_mean"), "simulated time": final.get("sim_time")}
    if "accuracy" in final:
        figures[f"{result.scored_on} accuracy"] = final["accuracy"]
    row = {"run": result.folder.name, "status": summary["status"], _UNTRAINED: ", ".join(untrained_tasks(summary))}
    if dropped := summary.get("diverged_updates"):
        row[_DROPPED] = f"{dropped:,}"
    row |= _epsilons(final)
    return row | {name: f"{value:.4g}" for name, value in figures.items() if value is not None}
