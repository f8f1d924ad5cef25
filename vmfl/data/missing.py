"""A table's missing cells: finding them, and refusing, dropping or marking them to be filled."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from vmfl.data.cells import MISSING_NUMBERS, TEXT
from vmfl.data.splits import MISSING_WORDS, listed
from vmfl.data.tables import Table
from vmfl.utils.errors import VmflError

log = logging.getLogger("vmfl")

UNKNOWN = "?"  # the category that `fill` gives a missing word


def settle(
    tables: Sequence[Table], features: Sequence[str], label: str, owner: str | None, missing: str | None
) -> tuple[list[Table], list[pd.DataFrame]]:
    """The tables without missing cells, and for each a mask of the numbers that hold a 0 until they are filled.

    A label or a client is never made up, so a row without one is dropped under `fill` too.
    """
    masks: list[dict[str, np.ndarray]] = [{} for _ in tables]
    numeric = set()
    for name in [*features, label]:
        as_numbers = [_no_number(table, name) for table in tables]
        if not any(gaps.any() for gaps in as_numbers):
            continue
        if name != label and as_numbers[0].all() and _no_word(tables[0], name, MISSING_WORDS).all():
            raise VmflError(f"{tables[0].source}: column '{name}' has no values; add it to the task's ignore_columns")
        if _is_numeric(tables, name, as_numbers):
            numeric.add(name)
        # Unless `missing` is set, a word such as NA in a feature is a category like any other.
        words = MISSING_WORDS if missing or name == label else ("",)
        for table, mask, gaps in zip(tables, masks, as_numbers, strict=True):
            mask[name] = gaps if name in numeric else _no_word(table, name, words)
    if owner:
        masks[0][owner] = _no_word(tables[0], owner, MISSING_WORDS if missing else ("",))

    settled, to_fill = [], []
    for table, mask in zip(tables, masks, strict=True):
        gaps = pd.DataFrame({name: found for name, found in mask.items() if found.any()}, table.frame.index)
        if missing is None:
            _refuse(table, gaps, features)
        fillable = [name for name in gaps if missing == "fill" and name in features]
        table = _drop(table, gaps.drop(columns=fillable))
        gaps = gaps.loc[table.frame.index, fillable]
        settled.append(_stand_ins(table, gaps, numeric))
        to_fill.append(gaps[[name for name in fillable if name in numeric]])
    return settled, to_fill


def _no_number(table: Table, name: str) -> np.ndarray:
    """The cells that would be missing or infinite in a column of numbers."""
    cells = table.frame[name]
    if cells.dtype == TEXT:
        return cells.str.lower().isin(MISSING_NUMBERS).to_numpy(bool)
    return ~np.isfinite(cells.to_numpy(np.float64, na_value=np.nan))


def _no_word(table: Table, name: str, words: Sequence[str]) -> np.ndarray:
    cells = table.frame[name]
    return cells.isin(words).to_numpy(bool) if cells.dtype == TEXT else _no_number(table, name)


def _is_numeric(tables: Sequence[Table], name: str, gaps: Sequence[np.ndarray]) -> bool:
    """Whether there are numbers, and nothing else but gaps."""
    numbers = np.concatenate([table.holds_numbers(name) for table in tables])
    return bool(numbers.any() and (numbers | np.concatenate(gaps)).all())


def _counts(gaps: pd.DataFrame) -> str:
    counts = gaps.sum().sort_values(ascending=False, kind="stable")
    return listed(f"{count:,} in {name}" for name, count in counts.items() if count)


def _refuse(table: Table, gaps: pd.DataFrame, features: Sequence[str]) -> None:
    def problem(position: int) -> str:
        name = gaps.iloc[position].idxmax()
        cell = table.frame[name].iloc[position]
        found = "missing" if pd.isna(cell) or cell == "" else f"'{cell}', which counts as missing"
        advice = "Set the task's `missing: drop` to leave such rows out"
        if name in features:
            advice += ", or `missing: fill` to fill them in, or list the column in `ignore_columns`"
        elif not pd.isna(cell) and cell != "":
            advice += ", or rename it if it is a real class"
        return f"{name} is {found} (missing cells: {_counts(gaps)}). {advice}"

    table.refuse(gaps.any(axis=1), problem)


def _drop(table: Table, gaps: pd.DataFrame) -> Table:
    dropped = gaps.any(axis=1)
    if not dropped.any():
        return table
    if dropped.all():
        raise VmflError(
            f"{table.source}: every row has a missing cell ({_counts(gaps)}). "
            "Gaps in features can be kept with `missing: fill`, or left out with `ignore_columns`"
        )
    log.warning(
        f"{table.source}: dropped {dropped.sum():,} of {len(dropped):,} rows for missing cells ({_counts(gaps)})"
    )
    return replace(table, frame=table.frame[~dropped])


def _stand_ins(table: Table, gaps: pd.DataFrame, numeric: set[str]) -> Table:
    """Write 0 for each missing number, and `UNKNOWN` for each missing word."""
    if not gaps.to_numpy().any():
        return table
    log.warning(f"{table.source}: filled missing cells ({_counts(gaps)})")
    frame = table.frame.copy()
    for name in gaps:
        cells = frame[name]
        if name not in numeric:
            frame[name] = cells.astype(TEXT).mask(gaps[name], UNKNOWN)
        else:
            frame[name] = (
                cells.mask(gaps[name], "0") if cells.dtype == TEXT else cells.astype(float).mask(gaps[name], 0)
            )
    return replace(table, frame=frame)
