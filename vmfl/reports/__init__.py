"""Tables and figures from run folders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.text import Text

from vmfl.reports.figures import pictures
from vmfl.reports.folder import write
from vmfl.reports.groups import compare
from vmfl.reports.notes import MISSING_LETTERS, notes_on
from vmfl.reports.page import page
from vmfl.reports.runs import find_runs
from vmfl.reports.scores import Reading, summarise
from vmfl.reports.tables import TextTable, csv, latex, lay_out, markdown, print_table
from vmfl.utils.errors import VmflError

__all__ = ["Report", "report"]

NOTES_SHOWN = 10


@dataclass(frozen=True, eq=False)
class Report:
    folder: Path
    table: pd.DataFrame = field(repr=False)  # a row for each group of runs and metric, as in table.csv
    notes: list[str]  # on runs that are left out, unfinished or badly trained, and rows that are not comparable
    layout: list[TextTable] = field(repr=False)

    def show(self, console: Console) -> None:
        """Print the main tables, the notes and where the rest is."""
        for table in self.layout:
            if not table.detail:
                print_table(table, console)
        console.print()
        more = len(self.notes) - NOTES_SHOWN
        for note in self.notes[:NOTES_SHOWN] + [f"... and {more} more in the report"] * (more > 0):
            console.print(Text(note, "yellow"), soft_wrap=True)
        console.print(Text(f"Tables and figures: {self.folder / 'report.html'}"), soft_wrap=True)


def report(
    folders: Sequence[str | Path] | str | Path,
    out: str | Path | None = None,
    *,
    baseline: str | None = None,
    target: float | None = None,
    at: int | None = None,
    last: int = 1,
) -> Report:
    """Write tables, figures and an HTML page about the runs in or under `folders`.

    `out` defaults to report/ in the first folder. `baseline` is a variant or swept value to take paired differences
    from, and `target` an accuracy to time the runs to. Runs are read at round `at` or at their end, with evaluations
    averaged over the `last` rounds up to it.
    """
    paths = [Path(folder) for folder in ([folders] if isinstance(folders, str | Path) else folders)]
    if not paths:
        raise VmflError("give at least one run or sweep folder")
    if target is not None and not 0 <= target <= 1:
        raise VmflError(f"target is an accuracy from 0 to 1, not {target:g}")
    for option, value in {"at": at, "last": last}.items():
        if value is not None and value < 1:
            raise VmflError(f"{option} must be at least 1, not {value}")
    runs = find_runs(paths)
    if at and at > (furthest := max(run.rounds for run in runs)):
        raise VmflError(f"no run has reached round {at}: the furthest is at round {furthest}")

    groups, reading = compare(runs, baseline), Reading(at, last, target)
    numbers = summarise(groups, reading)
    if target is not None and numbers["counted"].any() and "accuracy" not in numbers["metric"].array:
        raise VmflError("these runs have no accuracy to compare with a target")
    tables, notes, drawn = lay_out(groups, numbers, reading), notes_on(groups, at), pictures(groups, numbers, at)
    if any(picture.lacks_letters for picture in drawn):
        notes.append(MISSING_LETTERS)
    texts = {
        "report.html": page(tables, notes, drawn),
        "table.md": markdown(tables, notes),
        "table.tex": latex(tables),
        "table.csv": csv(numbers),
    }
    files = {name: content.encode() for name, content in texts.items()}
    for picture in drawn:
        files |= {f"{picture.name}.png": picture.png, f"{picture.name}.pdf": picture.pdf}
    folder = paths[0] / "report" if out is None else Path(out)
    write(folder, files)
    return Report(folder, numbers, notes, tables)
