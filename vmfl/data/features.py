"""Samples from tables: a label column, perhaps a client column, and features."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from vmfl.data.cells import TEXT
from vmfl.data.client_tables import read_client_tables
from vmfl.data.columns import column_key
from vmfl.data.files import IMAGE_SUFFIXES, ClientTables
from vmfl.data.missing import settle
from vmfl.data.splits import Split, listed, natural_order
from vmfl.data.tables import Table, TableSource, read_table
from vmfl.utils.errors import VmflError

MAX_CATEGORIES = 100
SAMPLE_SUFFIXES = (*IMAGE_SUFFIXES, ".dcm", ".nii", ".nii.gz", ".npy", ".npz", ".pt", ".wav", ".flac", ".mp3", ".mp4")
LEAVE_OUT = "list it in the task's ignore_columns"
LOAD_THEM = f"give them as arrays, a Dataset or a folder of images for each class, or {LEAVE_OUT}"


def read_samples(
    sources: Sequence[TableSource | ClientTables],
    label: str | None,
    client: str | None,
    ignore: Sequence[str],
    missing: str | None,
    regression: bool | None,
) -> list[Split]:
    """A split from each table, the training one first, with the features in that table's order."""
    label, owner = column_key(label or "label"), column_key(client or "client")
    required, ignore = [label, owner] if client else [label], [column_key(name) for name in ignore]
    if needed := set(required) & set(ignore):
        raise VmflError(f"ignore_columns lists '{min(needed)}', which is the label or the client column")

    def read(source: TableSource | ClientTables, required: list[str], called: str) -> Table:
        if isinstance(source, ClientTables):
            return read_client_tables(source, required, ignore, owner)
        return read_table(source, required, called, ignore)

    tables = [read(sources[0], required, "data"), *(read(source, [label], "test_data") for source in sources[1:])]
    tables = _without(tables, ignore)
    names = _feature_names(tables, label, owner)
    has_owners = owner in tables[0].frame and owner != label
    tables, to_fill = settle(tables, names, label, owner if has_owners else None, missing)

    features = [feature for name in names for feature in _features(tables, name)]
    columns = tuple(name for name, _ in features)
    labels = _labels(tables, label, regression)
    gaps = [mask.reindex(columns=columns, fill_value=False).to_numpy(bool) for mask in to_fill if missing == "fill"]
    return [
        Split(
            table.source,
            np.stack([values[index] for _, values in features]).T,
            labels[index],
            owners=_owners(table, owner, for_training=index == 0) if has_owners else None,
            columns=columns,
            rows=table.frame.index.to_numpy(),
            gaps=gaps[index] if gaps else None,
            by_client=has_owners and isinstance(sources[0], ClientTables),
        )
        for index, table in enumerate(tables)
    ]


def _without(tables: Sequence[Table], ignore: Sequence[str]) -> list[Table]:
    known = list(dict.fromkeys(name for table in tables for name in table.frame))
    for name in ignore:
        if name not in known:
            raise VmflError(f"{tables[0].source}: ignore_columns lists '{name}', but it has {listed(known, 12)}")
    return [replace(table, frame=table.frame.drop(columns=ignore, errors="ignore")) for table in tables]


def _feature_names(tables: Sequence[Table], label: str, owner: str) -> list[str]:
    train = tables[0]
    names = [name for name in train.frame if name not in (label, owner)]
    if not names:
        raise VmflError(f"{train.source}: has no feature columns")
    for other in tables[1:]:
        if differing := set(names) ^ (set(other.frame) - {label, owner}):
            raise VmflError(f"{train.source} and {other.source}: only one has a column '{min(differing)}'; {LEAVE_OUT}")
    for name in names:
        if name in train.objects:
            raise VmflError(f"{train.source}: column '{name}' holds {train.objects[name]}; {LOAD_THEM}")
        first = str(train.frame[name].iloc[0])
        if first.lower().endswith(SAMPLE_SUFFIXES) and first.lower() not in SAMPLE_SUFFIXES:
            raise VmflError(
                f"{train.source}: column '{name}' holds paths of images or other files, such as '{first[-60:]}', "
                f"and a table's files are not opened; {LOAD_THEM}"
            )
    return names


def _strings(cells: pd.Series) -> np.ndarray:
    return cells.to_numpy(object).astype(str)


def _owners(table: Table, name: str, for_training: bool) -> np.ndarray | None:
    """A test table need not say who owns its rows, nor do so for all of them."""
    if for_training:
        return _strings(table.text(name))
    if name not in table.frame or name in table.objects:
        return None
    cells = table.frame[name]
    return _strings(cells) if cells.dtype == TEXT else np.array(cells.to_numpy(object, na_value=np.nan).tolist())


def _labels(tables: Sequence[Table], name: str, regression: bool | None) -> list[np.ndarray]:
    """Numbers if the column has no words, so that 1.0 is the class 1. Codes such as 007 stay text."""
    numeric = np.concatenate([table.holds_numbers(name) for table in tables])
    cells = pd.concat([table.frame[name].astype(TEXT).fillna("") for table in tables])
    if regression or (numeric.all() and not cells.str.fullmatch(r"0\d+").any()):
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
    except VmflError as error:
        has_words = any(character.isalpha() for cell in tables[0].text(name).unique() for character in cell)
        if not has_words or any(table.holds_numbers(name).any() for table in tables):  # 12%, $5 and dates are no words
            raise VmflError(f"{error}. To leave the column out, {LEAVE_OUT}") from error
    texts = _categories(tables, name)
    categories = natural_order(pd.concat(texts).unique())
    if len(categories) > MAX_CATEGORIES or (len(texts[0]) > 20 and texts[0].is_unique):
        kind = "paths" if texts[0].str.contains(r"[/\\]\S*[A-Za-z]").all() else "texts"
        raise VmflError(
            f"{tables[0].source}: column '{name}' has {len(categories)} different {kind}, too many for categories; "
            f"{LEAVE_OUT}, or name it as its client_column"
        )
    return [(f"{name}={value}", [(cells == value).to_numpy(np.float32) for cells in texts]) for value in categories]
