"""Samples from tables: a label column, perhaps a client column, and features."""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from vmfl.data.splits import Split, natural_order
from vmfl.data.tables import TEXT, Table, TableSource, column_key, read_table
from vmfl.utils.errors import VmflError

MAX_CATEGORIES = 100
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")  # among numbers, these stand for a missing one


def read_samples(
    sources: Mapping[str, TableSource], label: str | None, client: str | None, regression: bool | None
) -> list[Split]:
    """A split from each table, the training one first, with the features in that table's order."""
    label, owner = column_key(label or "label"), column_key(client or "client")
    tables = [
        read_table(source, [label, owner] if client and key == "data" else [label], key)
        for key, source in sources.items()
    ]
    train = tables[0]
    names = [name for name in train.frame if name not in (label, owner)]
    if not names:
        raise VmflError(f"{train.source}: has no feature columns")
    if differing := set(names) ^ (set(tables[-1].frame) - {label, owner}):
        raise VmflError(f"{train.source} and {tables[-1].source}: only one has a column '{min(differing)}'")
    features = [feature for name in names for feature in _features(tables, name)]
    columns = tuple(name for name, _ in features)
    owners = _strings(train.text(owner)) if owner in train.frame and owner != label else None
    return [
        Split(
            table.source,
            np.stack([values[index] for _, values in features]).T,
            labels,
            owners if table is train else None,
            columns,
            table.frame.index.to_numpy(),
        )
        for index, (table, labels) in enumerate(zip(tables, _labels(tables, label, regression), strict=True))
    ]


def _strings(cells: pd.Series) -> np.ndarray:
    return cells.to_numpy(object).astype(str)


def _labels(tables: Sequence[Table], name: str, regression: bool | None) -> list[np.ndarray]:
    """Numbers if the column has no words, so that 1.0 is the class 1. Codes such as 007 stay text."""
    numeric = np.concatenate([table.holds_numbers(name) for table in tables])
    cells = pd.concat([table.frame[name].astype(TEXT).fillna("") for table in tables])
    has_words = not numeric.any() or not cells[~numeric].str.lower().isin(MISSING).all()
    has_codes = numeric.all() and cells.str.fullmatch(r"0\d+").any()
    if regression or not (has_words or has_codes):
        return [table.numbers(name) for table in tables]
    return [_strings(cells) for cells in _categories(tables, name)]


def _categories(tables: Sequence[Table], name: str) -> list[pd.Series]:
    """A column of categories in each table. Two spellings of one word are refused; short codes (a, A) may differ so."""
    texts = [table.text(name) for table in tables]
    spellings: dict[str, str] = {}
    for table, cells in zip(tables, texts, strict=True):
        for value in cells.unique():
            word = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
            if len(word) > 2 and (first := spellings.setdefault(word, value)) != value:
                row = (cells == value).idxmax()
                raise VmflError(f"{table.source}, row {row}: {name} is '{value}' here and '{first}' before; choose one")
    return texts


def _features(tables: Sequence[Table], name: str) -> list[tuple[str, list[np.ndarray]]]:
    """The features that a column gives, each with its values in every table: itself, or one for each category."""
    try:
        return [(name, [table.numbers(name) for table in tables])]
    except VmflError:
        has_words = any(character.isalpha() for cell in tables[0].text(name).unique() for character in cell)
        if not has_words or any(table.holds_numbers(name).any() for table in tables):  # 12%, $5 and dates are no words
            raise
    texts = _categories(tables, name)
    categories = natural_order(pd.concat(texts).unique())
    if len(categories) > MAX_CATEGORIES or (len(texts[0]) > 20 and texts[0].is_unique):
        raise VmflError(
            f"{tables[0].source}: column '{name}' has {len(categories)} different texts, too many for categories; "
            "remove it, or name it as the task's client_column"
        )
    return [(f"{name}={value}", [(cells == value).to_numpy(np.float32) for cells in texts]) for value in categories]
