"""Which files hold data: the kinds that are read, and finding them in a folder."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from vmfl.data.splits import listed
from vmfl.utils.errors import VmflError, brief

log = logging.getLogger("vmfl")
T = TypeVar("T")

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", ".train", ".test", *PARQUET_SUFFIXES)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst")
TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation")
TEST_NAMES = ("test", "testing", *VALIDATION_NAMES)  # the first that is there is the test split
# A folder with files of several kinds is read as the first of them.
KINDS = {
    "image": IMAGE_SUFFIXES,
    "parquet": PARQUET_SUFFIXES,
    "hdf5": (".h5", ".hdf5"),
    "npy": (".npy",),
    "npz": (".npz",),
    "table": TABLE_SUFFIXES,
}


@dataclass(frozen=True)
class ParquetParts:
    """The Parquet files in a folder that together are one table."""

    root: Path
    paths: list[Path]
    split: str = ""

    def __str__(self) -> str:
        return f"{self.root} ({self.split})" if self.split else str(self.root)

    def columns_of(self, path: Path) -> dict[str, str]:
        """A folder named like client=007 gives that column to the rows of the files in it."""
        columns: dict[str, str] = {}
        for folder in path.relative_to(self.root).parent.parts:
            name, _, value = map(unquote, folder.partition("="))
            if value and (name, value) != ("split", self.split):
                columns.setdefault(name, "" if value == "__HIVE_DEFAULT_PARTITION__" else value)
        return columns


@dataclass(frozen=True)
class ClientTables:
    """The tables in a folder that together are one split. Each comes with its client's name, or with ''."""

    root: Path
    owned: list[tuple[str, Path]]
    split: str


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path


def kind(path: Path) -> str:
    """A key of `KINDS`, or ''. Only a table may be compressed."""
    if path.suffix in COMPRESSED_SUFFIXES:
        return "table" * (uncompressed(path).suffix.lower() in TABLE_SUFFIXES)
    return next((name for name, suffixes in KINDS.items() if path.suffix.lower() in suffixes), "")


def read_json(path: Path) -> Any:
    if path.suffix.lower() in (".pkl", ".pickle", ".pt"):
        raise VmflError(f"{path}: is a pickle, which could run code and is never loaded; save its content as JSON")
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise VmflError(f"{path}: not a readable JSON file, or cut short ({brief(error)})") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's own reader would keep only the last value of a repeated key, and so lose a client."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise VmflError(f"the key '{key}' is there twice")
        found[key] = value
    return found


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, apart from hidden files and those that operating systems leave behind."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise VmflError(f"{folder}: cannot be read ({error.strerror})") from error
    return [path for path in paths if not path.name.startswith((".", "__MACOSX", "Thumbs.db", "desktop.ini"))]


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Every file at any depth, in order. Links are followed, unless they lead back to a folder `above`."""
    real = folder.resolve()
    if any(outer.is_relative_to(real) for outer in above):
        return []
    files = []
    for path in entries(folder):
        if not path.exists():
            raise VmflError(f"{path}: is a link to something that does not exist")
        files += files_below(path, (*above, real)) if path.is_dir() else [path]
    return files


def announce_unread(root: Path, found: Iterable[Path], read: Collection[Path]) -> None:
    if unread := [path.relative_to(root) for path in found if path not in read]:
        log.warning(f"{root}: {len(unread):,} of its files are not read ({listed(unread, 3)})")


def parquet_parts(root: Path) -> ParquetParts:
    """All the Parquet files in a folder. Names that start with _ are Spark's own records."""
    paths = [path for path in files_below(root) if path.suffix.lower() in PARQUET_SUFFIXES]
    return ParquetParts(root, [path for path in paths if "/_" not in f"/{path.relative_to(root).as_posix()}"])


def data_files(root: Path) -> tuple[str, list[Path]]:
    """The kind of data that a folder holds, or '', and its files of that kind."""
    by_kind: dict[str, list[Path]] = {}
    for path in files_below(root):
        by_kind.setdefault(kind(path), []).append(path)
    by_kind["image"] = [path for path in by_kind.get("image", ()) if path.parent != root]  # each needs a class
    tables = by_kind.get("table", [])
    by_kind["table"] = [path for path in tables if path.suffix.lower() != ".txt"] or tables  # such as README.txt
    if not by_kind["image"] and "parquet" in by_kind:
        by_kind["parquet"] = parquet_parts(root).paths
    return next(((name, by_kind[name]) for name in KINDS if by_kind.get(name)), ("", []))


def by_split(named: Mapping[str, T]) -> dict[str, T]:
    """From words such as training and valid to `train`, `test` and `val`, as far as they are there."""
    test = next((word for word in TEST_NAMES if word in named), "")
    words = {
        "train": next((word for word in TRAIN_NAMES if word in named), ""),
        "test": test,
        "val": next((word for word in VALIDATION_NAMES if word in named and word != test), ""),
    }
    return {split: named[word] for split, word in words.items() if word}


def split_files(root: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """A folder's files by the split that their paths name. If they do not differ in that, all are for training."""
    named: dict[str, list[Path]] = {}
    for path in paths:
        named.setdefault(_split_name(path.relative_to(root)), []).append(path)
    if len(named) < 2:
        return {"train": list(paths)}
    splits = by_split(named)
    if "train" not in splits or "" in named:
        examples = listed(own[0].relative_to(root) for own in named.values())
        raise VmflError(f"{root}: cannot tell which files are for training ({examples}); name them train and test")
    announce_unread(root, paths, {path for own in splits.values() for path in own})
    return splits


def parquet_splits(root: Path, paths: Sequence[Path]) -> dict[str, ParquetParts]:
    splits = split_files(root, paths)
    words = {name: _split_name(own[0].relative_to(root)) for name, own in splits.items()}
    is_whole = len(splits["train"]) == len(paths)
    return {name: ParquetParts(root, own, "" if is_whole else words[name]) for name, own in splits.items()}


def _split_name(path: Path) -> str:
    """The split that a path such as train-00001.parquet or test/0.parquet names, or ''. label=train names none."""
    parts = [part for part in path.parts if "=" not in part or part.startswith("split=")]
    words = re.findall("[a-z]+", " ".join(parts).lower())
    return next((word for word in reversed(words) if word in TRAIN_NAMES + TEST_NAMES), "")
