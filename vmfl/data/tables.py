"""The one reader of tables, as people and spreadsheets save them, and the table of devices."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from vmfl.utils.errors import VmflError, brief, unknown

TableSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame

DELIMITERS = ";\t,|"  # the first wins a tie, so that a single column may hold decimal commas
HEADER_ROWS = 50  # how far down the header may be
TEXT = pd.StringDtype("pyarrow")
NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # a fraction, or a whole number with a thousands separator


@dataclass(frozen=True)
class Table:
    """Columns under lower-case names, indexed by the row numbers that a spreadsheet shows. Empty text cells are ''."""

    source: str
    frame: pd.DataFrame
    delimiter: str = ","

    def refuse(self, bad: Any, problem: Callable[[int], str]) -> None:
        """Raise for the first row where `bad` is true, if any. `problem` describes it, given its position."""
        if (bad := np.asarray(bad, bool)).any():
            position = int(bad.argmax())
            raise VmflError(f"{self.source}, row {self.frame.index[position]}: {problem(position)}")

    def refuse_repeats(self, keys: dict[str, Any]) -> None:
        """Raise if two rows agree in all of `keys`, each of which holds a value for every row."""
        frame = pd.DataFrame(keys)

        def problem(position: int) -> str:
            first = (frame == frame.iloc[position]).all(axis=1).to_numpy().argmax()
            cells = ", ".join(f"{name} '{self.frame[name].iloc[position]}'" for name in keys)
            return f"repeats row {self.frame.index[first]} ({cells})"

        self.refuse(frame.duplicated(), problem)

    def text(self, name: str) -> pd.Series:
        """A column as text, with no cell empty."""
        cells = self.frame[name]
        if cells.dtype.kind == "f" and (cells % 1 == 0).all():
            cells = cells.astype(np.int64)
        cells = cells.astype(TEXT).fillna("")
        self.refuse(cells == "", lambda _: f"{name} is missing")
        return cells

    def holds_numbers(self, name: str) -> np.ndarray:
        """Which cells of a column are written as numbers."""
        cells = self.frame[name]
        return (cells.str.fullmatch(NUMBER) if cells.dtype == TEXT else cells.notna()).to_numpy(bool)

    def numbers(self, name: str, valid: Callable[[np.ndarray], Any] = np.isfinite, rule: str = "") -> np.ndarray:
        """A column as finite float64, each of which must be `valid`, as `rule` says in words."""
        cells = self.frame[name]
        values = self._parse(name) if cells.dtype == TEXT else cells.to_numpy(np.float64, na_value=np.nan, copy=True)
        self.refuse(~np.isfinite(values), lambda at: f"{name} is {_describe(cells.iloc[at])}")
        self.refuse(~valid(values), lambda at: f"{name} must be {rule}, not {cells.iloc[at]}")
        return values

    def _parse(self, name: str) -> np.ndarray:
        """Numbers with a decimal point or comma; NaN for any other cell."""
        cells = self.frame[name]
        if self.delimiter != ";":
            with suppress(pa.ArrowInvalid):
                return _floats(cells)
        if (marked := cells[cells.str.contains(self._doubtful_mark, regex=False)]).size:
            grouped = marked.str.fullmatch(GROUPED).reindex(cells.index, fill_value=False)
            if grouped.any() and not self._mark_is_decimal:
                self.refuse(
                    grouped,
                    lambda at: (
                        f"{name} '{cells.iloc[at]}' may be a fraction or have a thousands separator; "
                        f"write {re.sub('[.,]', '', cells.iloc[at])} or {cells.iloc[at]}0"
                    ),
                )
        return _floats(cells.where(self.holds_numbers(name), "nan").str.replace(",", ".", regex=False))

    @property
    def _doubtful_mark(self) -> str:
        """The mark that groups thousands where files have this delimiter."""
        return "." if self.delimiter == ";" else ","

    @cached_property
    def _mark_is_decimal(self) -> bool:
        """Whether the table's fractions use that mark, and none the other: 0.5 shows what 1.234 means."""
        marks = set()
        for name in self.frame.columns[self.frame.dtypes == TEXT]:
            cells = self.frame[name][self.holds_numbers(name)]
            cells = cells[~cells.str.fullmatch(GROUPED)]
            marks |= {mark for mark in ".," if cells.str.contains(mark, regex=False).any()}
        return marks == {self._doubtful_mark}


def read_table(source: TableSource, required: Sequence[str], called: str) -> Table:
    """Read a CSV, TSV or Parquet file, or take a DataFrame, which messages know as `called`.

    It must have at least a row, and the `required` columns, by which the header is told from a title above it.
    """
    required, delimiter = [column_key(name) for name in required], ","
    if isinstance(source, pd.DataFrame):
        frame = _typed(source, required)
    else:
        path, called = Path(source), str(source)
        try:
            if path.suffix.lower() == ".parquet":
                frame = _typed(pd.read_parquet(path), required)
            else:
                frame, delimiter = _delimited(path, required)
        except UnicodeDecodeError as error:
            raise VmflError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from error
        except (OSError, pa.ArrowException, csv.Error) as error:
            raise VmflError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or brief(error)})") from error

    filled = (frame.notna() & (frame != "")).to_numpy(bool, na_value=False)
    names = [column_key(name) for name in frame.columns]
    for position, name in enumerate(names):
        if not name and position and filled[:, position].any():  # a first column without a name numbers the rows
            row = frame.index[filled[:, position].argmax()]
            raise VmflError(f"{called}, row {row}: column {position + 1} has a value but no name")
        if name and names.index(name) != position:
            raise VmflError(f"{called}: two columns are named '{name}'")
    named = np.array([bool(name) for name in names], bool)
    frame = frame.set_axis(names, axis=1).loc[filled[:, named].any(1), named]
    for name in required:
        if name not in names:
            found = ", ".join(frame.columns[:12]) + (", ..." if len(frame.columns) > 12 else "")
            raise VmflError(f"{called}: needs a column named '{name}', but has {found or 'none'}")
    if frame.empty:
        raise VmflError(f"{called}: has no rows below its header")
    return Table(called, frame, delimiter)


def column_key(name: object) -> str:
    """The form in which column names are compared. pandas' name for a column that has none becomes '' again."""
    return re.sub(r"^unnamed: \d+$", "", " ".join(unicodedata.normalize("NFC", str(name)).lower().split()))


def read_devices(path: TableSource) -> dict[str, np.ndarray]:
    """A row a client: `speed`, and whichever of `client`, `bandwidth`, `availability` and `dropout` are there."""
    table = read_table(path, ["speed"], "the devices")
    columns = {}
    for name in table.frame:
        if name == "client":
            columns[name] = table.text(name).to_numpy(object).astype(str)
            table.refuse_repeats({name: columns[name]})
        elif name in ("speed", "bandwidth"):
            columns[name] = table.numbers(name, lambda values: values > 0, "above 0")
        elif name in ("availability", "dropout"):
            columns[name] = table.numbers(name, lambda values: (values >= 0) & (values <= 1), "from 0 to 1")
        elif near := get_close_matches(name, {"bandwidth", "availability", "dropout"} - set(table.frame), 1, 0.8):
            raise VmflError(f"{table.source}: {unknown('column', name, near)}")
    return columns


def _floats(cells: pd.Series) -> np.ndarray:
    return np.array(pa.array(cells).cast(pa.float64()))


def _describe(cell: object) -> str:
    return "missing" if pd.isna(cell) or cell == "" else f"'{cell}', not a finite number"


def _typed(frame: pd.DataFrame, required: Sequence[str]) -> pd.DataFrame:
    """A frame that came with types: numbers stay, and all else becomes text. Rows count from 1."""
    wanted = {*required, "client"} - set(map(column_key, frame.columns))  # any other index only names the rows
    frame = frame.reset_index([name for name in frame.index.names if column_key(name) in wanted]).reset_index(drop=True)
    columns = [
        cells if cells.dtype.kind in "biuf" else cells.astype(TEXT).fillna("").str.strip().str.normalize("NFC")
        for _, cells in frame.items()
    ]
    return (pd.concat(columns, axis=1) if columns else frame).set_axis(frame.index + 1)


def _delimited(path: Path, required: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """Every cell below the header as stripped text, and the delimiter."""
    text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    if "\0" in text:
        raise VmflError(f"{path}: not UTF-8 text; save it as CSV UTF-8")
    delimiter, top, position = _find_header(text, required)
    header, below = top[position], [row for row in top[position + 1 :] if "".join(row).strip()]
    if not below and len(top) < HEADER_ROWS:
        return pd.DataFrame(columns=header), delimiter
    # The header and the rows may differ by delimiters at their ends.
    width = max(len(below[0]) if below else 0, len(list(dropwhile(lambda name: not name.strip(), header[::-1]))))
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
        if row.number > position + 1 and row.text.strip(f' \t"{delimiter}'):
            raise VmflError(f"{path}, row {row.number}: expected {width} cells, found {row.actual_columns}")
    rows = np.delete(np.arange(len(cells) + len(ragged)), [row.number - 1 for row in ragged]) + 1
    if cells[-1][-1].as_py().endswith("\n") and not text.rstrip().endswith('"'):
        raise VmflError(f"{path}, row {rows[-1]}: a quotation mark is never closed")
    cells = pa.table([pyarrow.compute.utf8_trim_whitespace(column) for column in cells.columns], names)
    frame = cells.to_pandas(types_mapper=lambda _: TEXT).set_axis((header + [""] * width)[:width], axis=1)
    return frame.set_axis(rows).loc[position + 2 :], delimiter


def _find_header(text: str, required: Sequence[str]) -> tuple[str, list[list[str]], int]:
    """The delimiter, the first rows, and which of them is the header: the one with most required names, then cells."""
    tops = {}
    for delimiter in DELIMITERS:
        with suppress(csv.Error):  # a wrong delimiter can make a cell too long
            tops[delimiter] = list(islice(csv.reader(io.StringIO(text[: 2**22]), delimiter=delimiter), HEADER_ROWS))

    def merit(delimiter: str, position: int) -> tuple[int, int]:
        names = [name for cell in tops[delimiter][position] if (name := column_key(cell))]
        return len(set(required) & set(names)), len(names)

    places = [(delimiter, position) for delimiter, top in tops.items() for position in range(len(top))]
    if not places:
        return ",", [[]], 0
    delimiter, position = max(places, key=lambda place: merit(*place))
    return delimiter, tops[delimiter], position
