"""The cells of a table that is saved as text, such as a CSV file."""

import io
import logging
import unicodedata
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from vmfl.data.cells import TEXT
from vmfl.data.header import HEADER_ROWS, SPACES, Layout, find_layout, resembles, single_spaced
from vmfl.utils.errors import VmflError

log = logging.getLogger("vmfl")


def read_delimited(path: Path, required: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """Every cell below the header as stripped text, indexed by row from 1, and the delimiter."""
    text = _text(path)
    layout = find_layout(text, required)
    first_row = layout.start + layout.has_header  # from 0
    header, below = layout.top[layout.start], [row for row in layout.top[first_row:] if any(row)]
    if not layout.has_header:
        header = _numbered_columns(path, layout, required)
    if not below and len(layout.top) < HEADER_ROWS:
        return pd.DataFrame(columns=header), layout.delimiter
    for number, row in enumerate(layout.top[: layout.start], 1):
        if any(row) and (not layout.has_header or (below and resembles(row, below[0]))):
            log.warning(f"{path}, row {number}: skipped as a title, since the table starts in row {layout.start + 1}")
    # The header and the rows may differ by delimiters at their ends.
    width = max(len(below[0]) if below else 0, len(list(dropwhile(lambda name: not name, header[::-1]))))
    if layout.delimiter == SPACES:
        text, width = single_spaced(text), len(header)
    frame = _cells(path, text, layout.delimiter, width, first_row)
    return frame.set_axis((header + [""] * width)[:width], axis=1), layout.delimiter


def _text(path: Path) -> str:
    not_text = VmflError(f"{path}: not UTF-8 text; save it as CSV UTF-8")
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as stream:  # Arrow unpacks .gz and the like
            text = stream.read()
    except UnicodeDecodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    return unicodedata.normalize("NFC", text)


def _numbered_columns(path: Path, layout: Layout, required: Sequence[str]) -> list[str]:
    """Names for a table without a header. Which column is the label is never guessed: it is first as often as last."""
    rows = layout.top[layout.start :]
    width = len(rows[0])
    if not any(row[-1] for row in rows if len(row) == width):  # every row ends with a delimiter
        width -= 1
    names = [f"column{number}" for number in range(1, width + 1)]
    if absent := [name for name in required if name not in names]:
        raise VmflError(
            f"{path}: seems to have no header row, and so no column named '{absent[0]}'. Add a row of names; "
            f"a task's label_column and client_column may instead name column1 to column{width}"
        )
    return names


def _cells(path: Path, text: str, delimiter: str, width: int, first_row: int) -> pd.DataFrame:
    """The rows from `first_row` (from 0) on, each of which must have `width` cells or be blank."""
    ragged: list[Any] = []

    def note(row: Any) -> str:
        ragged.append(row)
        return "skip"

    names = [str(column) for column in range(width)]
    cells = pyarrow.csv.read_csv(
        pa.py_buffer(text.encode() + b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    for row in ragged:
        if row.number > first_row and row.text.strip(f' \t"{delimiter}'):
            cause = "; look for a stray quotation mark" if "\n" in row.text or row.text.count('"') % 2 else ""
            raise VmflError(f"{path}, row {row.number}: expected {width} cells, found {row.actual_columns}{cause}")
    rows = np.delete(np.arange(len(cells) + len(ragged)), [row.number - 1 for row in ragged]) + 1
    if len(cells) and cells[-1][-1].as_py().endswith("\n") and not text.rstrip().endswith('"'):
        raise VmflError(f"{path}, row {rows[-1]}: a quotation mark is never closed")
    if '"' in text:
        _refuse_swallowed_rows(path, cells, rows, delimiter, first_row)
    cells = pa.table([pyarrow.compute.utf8_trim_whitespace(column) for column in cells.columns], names)
    return cells.to_pandas(types_mapper=lambda _: TEXT).set_axis(rows).loc[first_row + 1 :]


def _refuse_swallowed_rows(path: Path, cells: pa.Table, rows: np.ndarray, delimiter: str, first_row: int) -> None:
    """Two stray quotation marks make one cell of all between them. It then has a row's delimiters for each line."""
    for column in cells.columns:
        for position in np.flatnonzero(pyarrow.compute.match_substring(column, "\n").to_numpy()):
            first, *others = column[position].as_py().split("\n")
            lines = [line for line in others[:-1] if line.strip()] + others[-1:]
            whole_rows = [first + lines[-1], *lines[:-1]]  # the two ends make up one row between them
            delimiters = [row.count(delimiter) for row in whole_rows]
            if rows[position] > first_row and cells.num_columns - 1 in delimiters:
                raise VmflError(
                    f"{path}, row {rows[position]}: a stray quotation mark makes one cell of this row and the next "
                    f"{len(lines)}; remove it"
                )
