"""The one reader of tables, as people and spreadsheets save them."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from vmfl.data.cells import NUMBER, TEXT
from vmfl.data.columns import column_key
from vmfl.data.delimited import read_delimited
from vmfl.data.files import PARQUET_SUFFIXES, ParquetParts, parquet_parts
from vmfl.data.frames import from_frame, read_parts
from vmfl.data.splits import listed
from vmfl.utils.errors import VmflError, brief

TableSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame | ParquetParts

GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # a fraction, or a whole number with a thousands separator


@dataclass(frozen=True)
class Table:
    """Columns under lower-case names, indexed by the row numbers that a spreadsheet shows. Empty text cells are ''."""

    source: str
    frame: pd.DataFrame
    delimiter: str = ","
    objects: dict[str, str] = field(default_factory=dict)  # what a column holds, if neither numbers nor text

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
        if name in self.objects:
            raise VmflError(f"{self.source}: column '{name}' holds {self.objects[name]}, not numbers or text")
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


def read_table(source: TableSource, required: Sequence[str], called: str, ignore: Sequence[str] = ()) -> Table:
    """Read a text file, a Parquet file or a folder of them, or take a DataFrame, which messages know as `called`.

    It must have at least a row, and the `required` columns, by which the header is told from a title above it.
    Columns that the caller will `ignore` may share a name.
    """
    required, delimiter = [column_key(name) for name in required], ","
    objects: dict[str, str] = {}
    if isinstance(source, pd.DataFrame):
        frame, objects = from_frame(source, required)
    else:
        called = str(source)
        try:
            if isinstance(source, ParquetParts):
                frame, objects = from_frame(read_parts(source), required)
            elif Path(source).is_dir():
                frame, objects = from_frame(read_parts(parquet_parts(Path(source))), required)
            elif Path(source).suffix.lower() in PARQUET_SUFFIXES:
                frame, objects = from_frame(pd.read_parquet(source), required)
            else:
                frame, delimiter = read_delimited(Path(source), required)
        except (OSError, pa.ArrowException) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else brief(error)
            raise VmflError(f"{called}: cannot be read ({reason})") from error

    filled = (frame.notna() & (frame != "")).to_numpy(bool, na_value=False)
    names = [column_key(name) for name in frame.columns]
    first = {name: position for position, name in reversed(list(enumerate(names)))}
    for name in required:
        if name not in first:
            raise VmflError(
                f"{called}: needs a column named '{name}', but has {listed(filter(None, names), 12) or 'none'}"
            )
    for position, name in enumerate(names):
        if not name and position and filled[:, position].any():  # a first column without a name numbers the rows
            row = frame.index[filled[:, position].argmax()]
            raise VmflError(f"{called}, row {row}: column {position + 1} has a value but no name")
        repeated = name and first[name] != position and name not in ignore
        if repeated and not frame.iloc[:, position].equals(frame.iloc[:, first[name]]):
            raise VmflError(f"{called}: two columns are named '{name}', and their values differ; rename one")
    kept = np.array([bool(name) and first[name] == position for position, name in enumerate(names)], bool)
    frame = frame.set_axis(names, axis=1)
    frame = frame.loc[filled[:, kept].any(1), kept]
    if frame.empty:
        raise VmflError(f"{called}: has no rows below its header")
    return Table(called, frame, delimiter, objects)


def _floats(cells: pd.Series) -> np.ndarray:
    return np.array(pa.array(cells).cast(pa.float64()))


def _describe(cell: object) -> str:
    return "missing" if pd.isna(cell) or cell == "" else f"'{cell}', not a finite number"
