"""Tables and figures from run folders."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.text import Text

from vmfl.reports import tuning
from vmfl.reports.description import describe
from vmfl.reports.figures import pictures
from vmfl.reports.folder import write
from vmfl.reports.formats import csv, markdown, print_table
from vmfl.reports.groups import gather
from vmfl.reports.latex import latex
from vmfl.reports.metrics import kind
from vmfl.reports.names import compare, renamed
from vmfl.reports.notes import MISSING_LETTERS, notes_on
from vmfl.reports.page import page
from vmfl.reports.runs import find_runs
from vmfl.reports.scores import Comparison, Reading, summarise
from vmfl.reports.tables import SPREADS, Layout, TextTable
from vmfl.reports.verdicts import verdicts
from vmfl.utils.errors import VmflError, unknown

__all__ = ["Report", "report"]

LINES_SHOWN = 10  # of the verdicts, and of the notes


@dataclass(frozen=True, eq=False)
class Report:
    folder: Path
    table: pd.DataFrame = field(repr=False)  # a row for each group of runs and metric, as in table.csv
    notes: list[str]  # on runs that are left out, unfinished or badly trained, and rows that are not comparable
    layout: list[TextTable] = field(repr=False)
    verdicts: list[str]  # whether the best method's lead is significant, in each setting

    def show(self, console: Console) -> None:
        """Print the main tables, the verdicts, the notes and where the rest is."""
        for table in self.layout:
            if not table.detail:
                print_table(table, console)
        console.print()
        for lines, style in ((self.verdicts, ""), (self.notes, "yellow")):
            more = len(lines) - LINES_SHOWN
            for line in lines[:LINES_SHOWN] + [f"... and {more} more in the report"] * (more > 0):
                console.print(Text(line, style), soft_wrap=True)
        console.print(Text(f"Tables and figures: {self.folder / 'report.html'}"), soft_wrap=True)


def report(
    folders: Sequence[str | Path] | str | Path,
    out: str | Path | None = None,
    *,
    baseline: str | None = None,
    target: float | Mapping[str, float] | None = None,
    at: int | None = None,
    last: int = 1,
    tune: str | Sequence[str] | None = None,
    metrics: str | Sequence[str] | None = None,
    spread: str = "ci",
    rename: Mapping[str, str] | None = None,
) -> Report:
    """Write tables, figures and an HTML page about the runs in or under `folders`.

    `out` defaults to report/ in the first folder. `baseline` is a variant or swept value to take paired differences
    from. `target` is an accuracy to time the runs to, or one for each of some tasks. Runs are read at round `at` or at
    their end, with evaluations averaged over the `last` rounds up to it. `tune` names settings, such as "local.lr", of
    which each method keeps the values that are best on validation data. `metrics` are those of the main table, and
    `spread` is what follows each mean: "ci" for its 95% interval, or "sd" for the standard deviation. `rename` maps
    methods' names to those that the tables and figures are to show.
    """
    paths = [Path(folder) for folder in ([folders] if isinstance(folders, str | Path) else folders)]
    if not paths:
        raise VmflError("give at least one run or sweep folder")
    for option, value in {"at": at, "last": last}.items():
        if value is not None and value < 1:
            raise VmflError(f"{option} must be at least 1, not {value}")
    if spread not in SPREADS:
        raise VmflError(f"spread is ci (the 95% interval) or sd (the standard deviation), not {spread!r}")
    reading = Reading(at, last, _targets(target))
    runs = find_runs(paths)
    if at and at > (furthest := max(run.rounds for run in runs)):
        raise VmflError(f"no run has reached round {at}: the furthest is at round {furthest}")

    groups = gather(runs, at)
    if keys := _listed(tune):
        groups = tuning.tune(groups, keys, reading)
    comparison = summarise(renamed(compare(groups, baseline), rename or {}), reading)
    _check_targets(comparison)
    chosen = _chosen_metrics(_listed(metrics), comparison)
    tables, said = Layout(comparison, chosen, spread).tables(), list(verdicts(comparison, chosen))
    notes, drawn, description = notes_on(comparison.groups, at), pictures(comparison), describe(comparison)
    notes += tuning.notes_on_metrics(comparison.groups, chosen)
    if any(picture.lacks_letters for picture in drawn):
        notes.append(MISSING_LETTERS)

    filed_notes = [_without_parents(note, paths) for note in notes]
    facts = [f"{subject}: {words}" for subject, words in description.items()]
    texts = {
        "report.html": page(tables, said, description, filed_notes, drawn),
        "table.md": markdown(tables, {"Is the lead significant?": said, "What was run": facts, "Notes": filed_notes}),
        "table.tex": latex(tables, "table"),
        "main-table.tex": latex(tables[:1], "main-table"),
        "table.csv": csv(comparison.numbers),
    }
    files = {name: content.encode() for name, content in texts.items()}
    for picture in drawn:
        files |= {f"{picture.name}.png": picture.png, f"{picture.name}.pdf": picture.pdf}
    folder = paths[0] / "report" if out is None else Path(out)
    write(folder, files)
    return Report(folder, comparison.numbers, notes, tables, said)


def _listed(given: str | Sequence[str] | None) -> list[str]:
    """Names that were given as a list, with commas between them, or both."""
    texts = [given] if isinstance(given, str) else given or []
    return [name.strip() for text in texts for name in str(text).split(",") if name.strip()]


def _targets(target: float | Mapping[str, float] | None) -> dict[str, float]:
    targets = {} if target is None else dict(target) if isinstance(target, Mapping) else {"": target}
    for value in targets.values():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise VmflError(f"target is an accuracy from 0 to 1, not {value!r}")
    return targets


def _check_targets(comparison: Comparison) -> None:
    tasks = {task for group in comparison.groups for task in group.runs[0].tasks}
    for task in comparison.reading.targets or {}:
        if task and task not in tasks:
            raise unknown("task", task, tasks)
        accuracy = f"{task}/accuracy" if task else "accuracy"
        if comparison.numbers["counted"].any() and accuracy not in comparison.numbers["metric"].array:
            raise VmflError(f"these runs have no {accuracy} to compare with a target")


def _chosen_metrics(names: list[str], comparison: Comparison) -> list[str]:
    """A name without a task, such as 'loss', stands for that metric of every task."""
    known = [metric for metric in comparison.numbers["metric"].unique() if metric]
    chosen = []
    for name in names if known else ():
        found = [metric for metric in known if metric.lower() == name.lower()]
        found = found or [metric for metric in known if kind(metric).lower() == name.lower()]
        if not found:
            raise unknown("metric", name, known)
        for metric in found:  # a tuned row was chosen by its hold-outs, so those would flatter it
            task, slash, score = metric.rpartition("/")
            on_test = f"{task}{slash}test_{'accuracy' if score == 'client_pooled' else score}"
            chosen += [on_test if group.shows_test and on_test in known else metric for group in comparison.groups]
    return list(dict.fromkeys(chosen))


def _without_parents(note: str, paths: list[Path]) -> str:
    """A note for the report's files, which may be sent to others: without the folders above those it was given."""
    parents = {f"{path.parent}{os.sep}" for path in paths if path.is_absolute() and path.parent.name}
    for parent in sorted(parents, key=len):
        note = note.replace(parent, "")
    return note
