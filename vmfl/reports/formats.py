"""Write tables for the terminal, as Markdown and as CSV."""

import re
from itertools import groupby

import pandas as pd
import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from vmfl.output.text import cell
from vmfl.reports.tables import Cell, TextTable


def headings(table: TextTable) -> list[str]:
    """Each column's heading, below the one that it shares with its neighbours."""
    return [f"{over}\n{name}" if over else name for over, name in zip(overs(table), table.header, strict=True)]


def overs(table: TextTable) -> tuple[str, ...]:
    return table.over or ("",) * len(table.header)


def spans(table: TextTable, columns: list[int]) -> list[tuple[str, list[int]]]:
    """These columns, in runs under one shared heading. A column without one stands alone."""
    runs = [(over, list(own)) for over, own in groupby(columns, overs(table).__getitem__)]
    return [(over, part) for over, own in runs for part in ([own] if over else [[column] for column in own])]


def slices(table: TextTable, width: int) -> list[list[int]]:
    """The columns, cut into tables of about `width` characters. Each starts with the methods' names."""
    widths = [max(map(cell_len, heading.split("\n"))) + 2 for heading in headings(table)]
    for row in (row for block in table.blocks.values() for row in block):
        widths = [max(most, cell_len(one.text) + one.bold + 2) for most, one in zip(widths, row, strict=True)]

    def fits(columns: list[int]) -> bool:
        return sum(widths[column] for column in columns) - 2 <= width

    cut = [[0]]
    for _, together in spans(table, list(range(1, len(widths)))):
        for part in [together] if fits([0, *together]) else [[column] for column in together]:
            if len(cut[-1]) > 1 and not fits(cut[-1] + part):
                cut.append([0])
            cut[-1] += part
    return cut


def print_table(table: TextTable, console: Console) -> None:
    """Print in as many slices of columns as the console's width calls for. A star goes with bold, for plain logs."""
    console.print(Text(f"\n{table.title}", "bold"))
    for columns in slices(table, console.width):
        for setting, block in table.blocks.items():
            if setting:
                console.print(Text(setting, "italic"))
            grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
            for column in columns:
                grid.add_column(Text(headings(table)[column]), overflow="fold")
            for row in block:
                grid.add_row(*(Text(f"{row[c].text}*", "bold") if row[c].bold else Text(row[c].text) for c in columns))
            console.print(grid, "")
    if table.caption:
        console.print(Text(table.caption.replace("Bold:", "*:"), "dim"))


def markdown(tables: list[TextTable], lists: dict[str, list[str]]) -> str:
    """`lists` has lines of text by their heading, which follow the tables."""

    def escape(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", words)

    def line(cells: list[Cell]) -> str:
        return "| " + " | ".join(f"**{escape(c.text)}**" if c.bold else escape(c.text) for c in cells) + " |"

    lines = []
    for table in tables:
        first = 0 if any(table.blocks) else 1  # whether there is a column of settings
        header = [Cell(name.replace("\n", " ")) for name in ["setting", *headings(table)][first:]]
        lines += [f"## {escape(table.title)}", "", line(header), "|" + "---|" * len(header)]
        lines += [line([Cell(setting), *row][first:]) for setting, rows in table.blocks.items() for row in rows]
        lines += ["", escape(table.caption), ""]
    for heading, items in lists.items():
        if items:
            lines += [f"## {heading}", "", *(f"- {escape(item)}" for item in items), ""]
    return "\n".join(lines)


def csv(numbers: pd.DataFrame) -> str:
    safe = numbers.astype(object).map(lambda value: cell(value) if isinstance(value, str) else value)
    return safe.rename(columns=cell).to_csv(index=False, lineterminator="\n")
