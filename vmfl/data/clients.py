"""A file or a folder for each client. A file's path says whose samples it holds, and of which split."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from vmfl.data import files, keyed
from vmfl.data.files import ClientTables
from vmfl.data.images import Pictures, read_clients
from vmfl.data.joining import join
from vmfl.data.pixels import ImageSize
from vmfl.data.splits import SPLIT_NAMES, Split
from vmfl.utils.errors import VmflError

_WORDS = "|".join(files.TRAIN_NAMES + files.TEST_NAMES)
_SPLIT_IN_NAME = re.compile(rf"^({_WORDS})(?:[-_. ]|$)|[-_. ]({_WORDS})$", re.IGNORECASE)

Owned = list[tuple[str, Path]]  # files or folders, each with its client's name


def read_arrays(root: Path, paths: Sequence[Path]) -> dict[str, Split]:
    """From .npz files, or from folders of .npy files. Those that name no client stay mapped."""
    in_folders: dict[Path, list[Path]] = {}
    for path in paths:
        in_folders.setdefault(path.parent if path.suffix.lower() == ".npy" else path, []).append(path)
    parts: dict[str, list[tuple[str, Split]]] = {}
    for split, owned in _by_split(root, list(in_folders)).items():
        for client, path in owned:
            arrays = keyed.map_npy(in_folders[path]) if path.is_dir() else keyed.read_npz(path)
            if client and path.is_dir():  # each mapped array keeps a file open, and there may be thousands
                arrays = {name: np.array(array) for name, array in arrays.items()}
            for name, part in _own_splits(arrays, str(path), split).items():
                parts.setdefault(name, []).append((client, part))
    return _joined(str(root), parts)


def read_mapping(clients: Mapping[Any, Any], source: str) -> dict[str, Split]:
    """From each client's tuple (x, y), or its mapping with the keys of an .npz."""
    parts: dict[str, list[tuple[str, Split]]] = {}
    for client, own in clients.items():
        arrays = own if isinstance(own, Mapping) else dict(zip("xy", own, strict=True))
        for name, part in _own_splits(arrays, f"{source}, client {client}", "train").items():
            parts.setdefault(name, []).append((str(client), part))
    return _joined(source, parts)


def find_tables(root: Path, paths: Sequence[Path]) -> dict[str, ClientTables]:
    return {split: ClientTables(root, owned, split) for split, owned in _by_split(root, paths).items()}


def read_images(root: Path, paths: Sequence[Path], size: ImageSize) -> dict[str, Pictures]:
    """From CLIENT/CLASS/*, with the split's folder, if there is one, before or after CLIENT."""
    named: dict[str, list[tuple[str, str, Path]]] = {}
    for path in paths:
        folders, word = list(path.relative_to(root).parent.parts), "train"
        if len(folders) < 2:
            raise VmflError(f"{path}: with per_client, an image must be in a folder CLIENT/CLASS")
        for position in (0, 1) if len(folders) > 2 else ():  # else "train" is a class, beside "truck"
            if re.fullmatch(_WORDS, folders[position].lower()):
                word = folders.pop(position).lower()
                break
        named.setdefault(_spelling(word), []).append((folders[0], folders[1], path))
    found = {}
    for split, images in _with_training(files.by_split(named)).items():
        owners, labels, own = zip(*images, strict=True)
        found[split] = read_clients(f"{root} ({split})", own, np.array(labels), np.array(owners), size)
    return found


def _by_split(root: Path, paths: Sequence[Path]) -> dict[str, Owned]:
    """The client is the first name in which the training paths differ. If there is none, it is ''."""
    named: dict[str, list[tuple[list[str], Path]]] = {}
    for path in paths:
        names, word = _place(root, path)
        named.setdefault(_spelling(word), []).append((names, path))
    splits = _with_training(files.by_split(named))
    levels = zip_longest(*(names for names, _ in splits["train"]))
    depth = next((depth for depth, level in enumerate(levels) if len(set(level)) > 1), None)
    found = {}
    for split, places in splits.items():
        found[split] = [("" if depth is None or depth >= len(names) else names[depth], path) for names, path in places]
        if 0 < len(nameless := [path for client, path in found[split] if not client]) < len(places):
            raise VmflError(f"{nameless[0]}: its path names no client, but the others in {root} do")
    return found


def _place(root: Path, path: Path) -> tuple[list[str], str]:
    """The other names and the word for the split, in a path such as train/ann.csv, ann/test.csv or ann_val.csv."""
    names = list(path.relative_to(root).parts)
    if path.is_file():
        uncompressed = files.uncompressed(path)
        names[-1] = uncompressed.name if uncompressed.suffix in (".train", ".test") else uncompressed.stem
    words = [match[1] or match[2] for name in names if (match := _SPLIT_IN_NAME.search(name))]
    others = [rest for name in names if (rest := _SPLIT_IN_NAME.sub("", name, 1))]
    return others, words[0].lower() if words else "train"


def _spelling(word: str) -> str:
    """One word for each split, since the clients may differ in theirs."""
    return next(name for name in SPLIT_NAMES if word.startswith(name))


def _with_training(splits: dict[str, Any]) -> dict[str, Any]:
    """Files of the test split alone are a source for a task's test_data."""
    return splits if "train" in splits else {"train": splits["test"]}


def _own_splits(arrays: Mapping[str, Any], source: str, split: str) -> dict[str, Split]:
    """A file with one split has it under any name, or as plain x and y: its path says which it is."""
    if {str(name).lower() for name in arrays} <= {"x", "y"}:
        if len(arrays) < 2:
            raise VmflError(f"{source}: needs x and y, but holds {', '.join(arrays) or 'nothing'}")
        arrays = {f"{name}_train": values for name, values in arrays.items()}
    found = keyed.to_splits(arrays, source, needs_training=False)
    return {split: found["train"]} if list(found) == ["train"] else found


def _joined(source: str, parts: Mapping[str, list[tuple[str, Split]]]) -> dict[str, Split]:
    found = {}
    for split in (name for name in SPLIT_NAMES if name in parts):
        (client, first), *others = parts[split]
        if others and not client:
            raise VmflError(f"{first.source} and {others[0][1].source} are the same split; keep one")
        if client and (owned := [part for _, part in parts[split] if part.owners is not None]):
            raise VmflError(f"{owned[0].source}: names clients inside, but is itself the samples of one client")
        found[split] = join(f"{source} ({split})", parts[split]) if client else first
    return found
