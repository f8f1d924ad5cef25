"""Which files hold data: the kinds that are read, and finding them in a folder."""

import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from vmfl.data.splits import listed
from vmfl.utils.errors import VmflError

log = logging.getLogger("vmfl")

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", ".train", ".test", *PARQUET_SUFFIXES)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst")
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # the first that is there is the test split


@dataclass(frozen=True)
class ParquetParts:
    """The Parquet files in a folder that together are one table."""

    root: Path
    paths: list[Path]
    split: str = ""

    def __str__(self) -> str:
        return f"{self.root} ({self.split})" if self.split else str(self.root)


def is_table(path: Path) -> bool:
    uncompressed = path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path
    return uncompressed.suffix.lower() in TABLE_SUFFIXES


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


def parquet_splits(root: Path) -> list[ParquetParts]:
    """A folder's table, or its training and test tables if the files are named so. None in a folder of images."""
    if any(path.suffix.lower() in IMAGE_SUFFIXES for path in files_below(root) if path.parent != root):
        return []
    whole = parquet_parts(root)
    named: dict[str, list[Path]] = {}
    for path in whole.paths:
        named.setdefault(_split_name(path.relative_to(root)), []).append(path)
    train, test = ([name for name in names if name in named][:1] for names in (TRAIN_NAMES, TEST_NAMES))
    if len(named) < 2:
        return [whole] if named else []
    if not train or "" in named:
        examples = listed(paths[0].relative_to(root) for paths in named.values())
        raise VmflError(f"{root}: cannot tell which files are for training ({examples}); name them train and test")
    splits = [ParquetParts(root, named[name], name) for name in train + test]
    announce_unread(root, whole.paths, {path for split in splits for path in split.paths})
    return splits


def _split_name(path: Path) -> str:
    """The split that a path such as train-00001.parquet or test/0.parquet names, or ''. label=train names none."""
    parts = [part for part in path.parts if "=" not in part or part.startswith("split=")]
    words = re.findall("[a-z]+", " ".join(parts).lower())
    return next((word for word in reversed(words) if word in TRAIN_NAMES + TEST_NAMES), "")
