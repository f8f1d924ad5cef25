"""Lay the numbers out as tables of plain text, and write those for the terminal, Markdown, LaTeX and CSV."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from vmfl.output.results import HOLD_OUT, dropped_updates
from vmfl.output.text import cell
from vmfl.reports.groups import Group, text
from vmfl.reports.scores import (
    FPC,
    TO_TARGET,
    Reading,
    count_dropped,
    count_untrained,
    data_of,
    headline,
    kind,
    scale,
    title,
)

LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # a row's first character could continue the \\ before it
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "†": r"$^\dagger$", "\N{MINUS SIGN}": "$-$"}
)


class Cell(NamedTuple):
    text: str
    bold: bool = False


class TextTable(NamedTuple):
    title: str
    caption: str
    header: list[str]
    blocks: dict[str, list[list[Cell]]]  # rows by setting
    detail: bool = False  # kept out of the terminal


def estimate(mean: float, half: float, metric: str, sign: str = "") -> str:
    """'mean ± half' in the metric's unit."""
    mean, half = mean * scale(metric), half * scale(metric)
    size = abs(mean)
    if scale(metric) == 100:
        form = ".2f"
    elif metric == "rounds_to_target" or 10 <= size < 1000:
        form = ".1f"
    elif size < 10:
        form = ".5f" if 0 < size < 0.01 and not sign else ".3f"  # FPC is this small with few slots for many clients
    else:
        form = ",.0f" if size < 1e9 else ".2e"
    return (f"{mean:{sign}z{form}}" + (f" ± {half:{form}}" if np.isfinite(half) else "")).replace("-", "\N{MINUS SIGN}")


def entry(row: Any, group: Group, paired: bool) -> Cell:
    """A mean or a paired difference, with its count if some seeds lack the figure, diverged or failed."""
    mean, half, count = (row.diff, row.diff_ci95, row.pairs) if paired else (row.mean, row.ci95, row.n)
    if not count > 0:
        return Cell("not reached" if row.metric in TO_TARGET and not paired else "n/a")
    words = estimate(mean, half, row.metric, "+" * paired)
    if count < (seeds := row.counted + row.lost):
        words += f" ({count:.0f} of {seeds})"
    if paired:
        only_survivors = bool(group.lost or (group.baseline and group.baseline.lost))
        return Cell(words, abs(mean) > half and not only_survivors)
    return Cell(words + "†" * (row.mark == "overlaps"), row.mark == "best")


def warnings(group: Group, at: int | None) -> str:
    """What went wrong in the training of the runs that count."""
    dropped, runs = count_dropped(group, at), len(group.counted(at))
    words = [dropped_updates(dropped)] if dropped else []
    words += [f"{task} never trained in {count} of {runs}" for task, count in count_untrained(group, at).items()]
    return text("; ".join(words))


def lay_out(groups: list[Group], numbers: pd.DataFrame, reading: Reading) -> list[TextTable]:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for row in numbers.itertuples():
        rows.setdefault((row.setting, row.method), {})[row.metric] = row
    known = list(numbers["metric"].unique())

    def table(
        name: str, caption: str, metrics: list[str], paired: bool = False, detail: bool = False, with_task: bool = True
    ) -> TextTable:
        metrics = [metric for metric in metrics if metric in known]
        shown = [group for group in groups if group.baseline or not paired]
        header = ["method", "runs"]
        for metric in metrics:
            having = [group for group in groups if metric in rows[group.setting, group.method]]
            header.append(title(metric, having, with_task))
        warned = any(data_of(metric, shown) for metric in metrics) and any(warnings(g, reading.at) for g in shown)
        blocks: dict[str, list[list[Cell]]] = {}
        for group in shown:
            own = rows[group.setting, group.method]
            cells = [entry(own[metric], group, paired) if metric in own else Cell("n/a") for metric in metrics]
            if warned:
                cells.append(Cell(warnings(group, reading.at)))
            runs = next(iter(own.values())).runs
            blocks.setdefault(group.setting, []).append([Cell(group.method), Cell(runs), *cells])
        return TextTable(name, caption, [*header, "warnings"] if warned else header, blocks, detail)

    ends = sorted({reading.at or group.config["rounds"] for group in groups})
    when = f"at round {ends[0]}" if len(ends) == 1 else "at each run's last round"
    caption = "Mean ± Student-t 95% interval over seeds." if numbers["ci95"].notna().any() else ""
    if reading.last > 1:
        caption += f" Evaluations are averaged over the last {reading.last} rounds."
    if (numbers["mark"] != "").any():
        caption += " Bold: the best of its setting. †: its interval overlaps the best's."
    any_lost = any(group.lost for group in groups)
    if any_lost:
        caption += " A row with diverged or failed runs shows the mean of the others, and is not ranked."
    if (numbers["scored_on"] == HOLD_OUT).any():
        caption += " Hold-out: scored on samples that the clients set aside from their own data."
    caption = caption.strip()
    main = [*headline(numbers), *FPC]
    tables = [table(f"Results {when}", caption, main)]
    if baseline := next((group.baseline for group in groups if group.baseline), None):
        about = "Mean ± Student-t 95% interval of the differences, paired by seed. Bold: the interval excludes 0."
        if any_lost:
            about += " A difference is never bold if either row has diverged or failed runs."
        tables.append(table(f"Difference from {baseline.method} {when}", about, main, paired=True))
    if reading.target is not None:
        about = "At the first evaluation that reaches it. (n of m): the mean of only the n seeds that did."
        tables.append(
            table(f"To reach {100 * reading.target:g}% {data_of('accuracy', groups)} accuracy", about, TO_TARGET)
        )
    about = "Coverage: the clients ever selected. Uniform: the same clients, drawn evenly and split evenly among tasks."
    others = [
        table("Beside uniform selection", about, ["fpc_mean", "uniform_fpc_mean", "coverage", "uniform_coverage"]),
        table(
            "Time",
            "Seconds are wall clock, which runs that train together share.",
            ["sim_time", "seconds"],
            detail=True,
        ),
    ]
    for task in dict.fromkeys(task for group in groups for task in group.runs[0].tasks):
        own = [metric for metric in known if metric == f"{task}/{kind(metric)}"]
        others.append(table(f"Task {text(task)} {when}", caption, own, detail=True, with_task=False))
    return tables + [other for other in others if len(other.header) > 2]


def print_table(table: TextTable, console: Console) -> None:
    """Print in as many slices of columns as the console's width calls for. A star goes with bold, for plain logs."""
    rows = [row for block in table.blocks.values() for row in block]
    widths = np.max([[cell_len(c.text) + c.bold + 2 for c in row] for row in [*rows, map(Cell, table.header)]], axis=0)
    for count in range(1, max(2, len(widths) - 1)):
        first, *rest = np.array_split(np.arange(2, len(widths)), count)
        slices = [[0, 1, *first], *([0, *part] for part in rest)]
        if all(widths[columns].sum() - 2 <= console.width for columns in slices):
            break
    console.print(Text(f"\n{table.title}", "bold"))
    for columns in slices:
        for setting, block in table.blocks.items():
            if setting:
                console.print(Text(setting, "italic"))
            grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
            for column in columns:
                grid.add_column(Text(table.header[column]), overflow="fold")
            for row in block:
                grid.add_row(*(Text(f"{row[c].text}*", "bold") if row[c].bold else Text(row[c].text) for c in columns))
            console.print(grid, "")
    if table.caption:
        console.print(Text(table.caption.replace("Bold:", "*:"), "dim"))


def markdown(tables: list[TextTable], notes: list[str]) -> str:
    def escape(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", words)

    def line(cells: list[Cell]) -> str:
        return "| " + " | ".join(f"**{escape(c.text)}**" if c.bold else escape(c.text) for c in cells) + " |"

    lines = []
    for table in tables:
        first = 0 if any(table.blocks) else 1  # whether there is a column of settings
        header = [Cell(name) for name in ["setting", *table.header][first:]]
        lines += [f"## {escape(table.title)}", "", line(header), "|" + "---|" * len(header)]
        lines += [line([Cell(setting), *row][first:]) for setting, rows in table.blocks.items() for row in rows]
        lines += ["", escape(table.caption), ""]
    return "\n".join([*lines, *(f"- {escape(note)}" for note in notes), ""])


def latex(tables: list[TextTable]) -> str:
    def line(cells: list[Cell]) -> str:
        words = [(c.text.translate(LATEX), c.bold) for c in cells]
        return " & ".join(rf"\textbf{{\boldmath {word}}}" if bold else word for word, bold in words) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        columns = len(table.header)
        caption = f"{table.title}. {table.caption}".translate(LATEX)
        lines += [
            "",
            r"\begin{table}",
            r"\centering\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{caption}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        ]
        lines += [rf"\begin{{tabular}}{{l{'c' * (columns - 1)}}}", r"\toprule", line(list(map(Cell, table.header)))]
        for setting, rows in table.blocks.items():
            heading = rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{setting.translate(LATEX)}}}}} \\"
            lines += [r"\midrule", *[heading] * bool(setting), *map(line, rows)]
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join([*lines, ""])


def csv(numbers: pd.DataFrame) -> str:
    safe = numbers.astype(object).map(lambda value: cell(value) if isinstance(value, str) else value)
    return safe.rename(columns=cell).to_csv(index=False, lineterminator="\n")
