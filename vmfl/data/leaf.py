"""LEAF's JSON files (Caldas et al., 2018), in which each user has a list of inputs `x` and a list of labels `y`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vmfl.data import characters, files
from vmfl.data.images import Pictures, read_clients
from vmfl.data.joining import join
from vmfl.data.objects import as_array, as_labels
from vmfl.data.pixels import ImageSize
from vmfl.data.splits import Split, check_lengths, listed
from vmfl.utils.errors import VmflError

log = logging.getLogger("vmfl")

CELEBA_IMAGES = "raw/img_align_celeba"  # beside the folders train and test


def find_splits(root: Path) -> dict[str, list[Path]]:
    """Each split's files, if `root` is LEAF's. Its other folders, such as raw_data, are not looked into."""
    folders = files.by_split({path.name.lower(): path for path in files.entries(root) if path.is_dir()})
    training = folders.get("train", root)
    has_others = any(path.is_dir() or (files.kind(path) and path.suffix != ".txt") for path in files.entries(training))
    if has_others or not _json_files(training):
        return {}
    if training == root:
        return files.split_files(root, _json_files(root))
    if empty := [folder for folder in folders.values() if not _json_files(folder)]:
        raise VmflError(f"{empty[0]}: has no .json files")
    return {split: _json_files(folder) for split, folder in folders.items()}


def _json_files(folder: Path) -> list[Path]:
    return [path for path in files.entries(folder) if path.suffix.lower() == ".json"]


def read(paths: Sequence[Path], size: ImageSize) -> Split | Pictures:
    """One split, from all its files."""
    source = paths[0] if len(paths) == 1 else paths[0].parent
    parts = [part for path in paths for part in _users(path)]
    if parts and all(part.x.dtype.kind == "U" for _, part in parts):
        return _pictures(source, parts, paths[0].parent.parent / CELEBA_IMAGES, size)
    return join(str(source), parts)


def _users(path: Path) -> Iterator[tuple[str, Split]]:
    content = files.read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("user_data"), dict):
        found = listed(content) if isinstance(content, dict) else f"a {type(content).__name__}"
        raise VmflError(f"{path}: needs LEAF's key user_data, with each user's x and y, but holds {found or 'nothing'}")
    users, counts = content.get("users", []), content.get("num_samples", [])
    if not (isinstance(users, list) and isinstance(counts, list)):
        raise VmflError(f"{path}: users and num_samples must be lists")
    if absent := [user for user in map(str, users) if user not in content["user_data"]]:
        raise VmflError(f"{path}: users lists {listed(absent)}, which user_data lacks")
    expected, miscounted = dict(zip(map(str, users), counts, strict=False)), []
    for user, samples in content["user_data"].items():
        source = f"{path}, user {user}"
        if lacking := [key for key in "xy" if not (isinstance(samples, dict) and isinstance(samples.get(key), list))]:
            raise VmflError(f"{source}: needs a list named {' and one named '.join(lacking)}")
        if expected.get(user, len(samples["x"])) != len(samples["x"]):
            miscounted.append(user)
        if samples["x"] or samples["y"]:
            yield user, _samples(source, samples["x"], samples["y"])
    if miscounted:
        log.warning(f"{path}: num_samples differs from the samples that are there for {listed(miscounted, 3)}")


def _samples(source: str, x: list[Any], y: list[Any]) -> Split:
    """Inputs that are names of image files stay text."""
    is_text = bool(x) and isinstance(x[0], str)
    is_picture = is_text and x[0].lower().endswith(files.IMAGE_SUFFIXES)
    if is_text and x[0] and not is_picture and all(isinstance(label, str) and len(label) == 1 for label in y):
        return characters.next_characters(source, x, y)
    inputs = as_array(x, f"{source}, x")
    if inputs.dtype.kind not in "biuf" and not is_picture:
        raise VmflError(f"{source}: x holds text where numbers belong; if it is words, turn it into token ids")
    with np.errstate(over="ignore"):  # a value that is too large is refused with the other checks
        inputs = inputs.astype(np.float32) if inputs.dtype.kind == "f" else inputs
    return Split(source, inputs, as_labels(y, f"{source}, y"))


def _pictures(source: Path, parts: Sequence[tuple[str, Split]], folder: Path, size: ImageSize) -> Pictures:
    if not folder.is_dir():
        raise VmflError(f"{source}: its inputs are names of images, and the folder {folder} is missing")
    for _, part in parts:
        check_lengths(part)
    paths = [folder / Path(name).name for _, part in parts for name in part.x]
    owners = np.array([user for user, part in parts for _ in part.x])
    return read_clients(str(source), paths, np.concatenate([part.y for _, part in parts]), owners, size)
