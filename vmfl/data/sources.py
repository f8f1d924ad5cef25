"""Reading a data set from a known name, a path or a Python object. Heavy imports wait until a source needs them."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmfl.data import characters, clients, files, hdf5, images, keyed, known, leaf
from vmfl.data.arrays import Arrays
from vmfl.data.columns import Columns
from vmfl.data.files import ParquetParts
from vmfl.data.images import Pictures
from vmfl.data.known import KNOWN
from vmfl.data.objects import as_inputs, as_labels, read_dataset
from vmfl.data.packing import packed
from vmfl.data.pixels import ImageSize
from vmfl.data.splits import SPLIT_NAMES, Split, assemble, listed
from vmfl.utils.errors import VmflError, unknown

log = logging.getLogger("vmfl")

# What a source holds, under the keys of `SPLIT_NAMES`. Each is a `Split`, `Pictures`, or a table that is not yet read:
# the tables of all the splits are read together, so that they agree in their features.
Found = Mapping[str, Any]


def load(
    data: Any,
    *,
    test: Any = None,
    label: str | None = None,
    client: str | None = None,
    ignore: Sequence[str] = (),
    missing: str | None = None,
    regression: bool | None = False,
    image_size: ImageSize = None,
    per_client: bool = False,
) -> Arrays:
    """Read and check a data set. `test` replaces its test split; with neither, a fixed 20% is held out.

    `label`, `client` and `ignore` name columns, and `missing` says whether to drop or fill a table's gaps.
    With `regression=None` the targets decide, if they can. `per_client` says that a folder has an entry a client.
    """
    images.check_size(image_size)
    if per_client and not (isinstance(data, str | os.PathLike) and os.path.isdir(data)):
        raise VmflError("per_client applies to a folder, and this task's data is not one")
    columns = Columns(label, client, tuple(ignore))
    found = dict(_Reader("data", columns, image_size, per_client).read(data))
    if test is not None:
        found["test"] = _last_split(_Reader("test_data", columns, image_size, per_client).read(test))
    if "train" not in found:
        raise VmflError(f"{data}: has a test split, but no training split")
    names = [name for name in SPLIT_NAMES if name in found]
    splits = [found.pop(name) for name in names]  # so that images are not held a third time

    are_tables = [not isinstance(split, Split | Pictures) for split in splits]
    of_columns = {"label_column": label, "client_column": client, "ignore_columns": ignore}
    if all(are_tables):
        from vmfl.data.features import read_samples

        splits = read_samples(splits, label, client, ignore, missing, regression)
    elif any(are_tables):
        raise VmflError("if one of data and test_data is a table, the other must be a table too")
    elif unused := [key for key, value in of_columns.items() if value and not columns.used]:
        raise VmflError(f"{unused[0]} applies to a source with named columns, and this task's data is not one")
    elif missing:
        raise VmflError("missing applies to a table of numbers and words, and this task's data is not one")
    splits = packed(characters.numbered(images.to_splits(splits)))
    if image_size is not None:
        splits = images.resize(splits, image_size)
    return assemble(dict(zip(names, splits, strict=True)), regression)


def _last_split(found: Found) -> Any:
    return found["test"] if "test" in found else found["train"]


@dataclass(frozen=True)
class _Reader:
    """Tells which format a source has, and hands it to that format's module."""

    key: str  # what messages call a Python object
    columns: Columns
    size: ImageSize
    per_client: bool

    def read(self, source: Any) -> Found:
        if isinstance(source, str) and source in KNOWN:
            return known.read(source)
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            if path.exists():
                return self._folder(path) if path.is_dir() else self._file(path)
            if path.suffix or path.name != str(source):
                raise VmflError(f"{path}: no such file or folder")
            raise unknown("data set", source, KNOWN)
        if isinstance(source, Mapping):
            return self._mapping(source)
        return {"train": self._object(source, self.key)}

    def _file(self, path: Path) -> Found:
        kind = files.kind(path)
        if kind == "table":
            return {"train": path}
        if kind == "parquet":
            return self._parquet({"train": ParquetParts(path, [path])})
        if kind == "npz":
            return keyed.to_splits(keyed.read_npz(path), str(path), needs_training=self.key == "data")
        if kind == "hdf5":
            return {"train": hdf5.read(path, self.columns)}
        if path.suffix.lower() == ".json":
            return {"train": leaf.read([path], self.size)}
        if kind == "npy":
            raise VmflError(f"{path}: is one array; give the folder that holds x_train.npy and y_train.npy")
        raise VmflError(
            f"{path}: data must be an .npz file, a table ({', '.join(files.TABLE_SUFFIXES)}), "
            "LEAF's .json, TFF's .h5, or a folder"
        )

    def _folder(self, root: Path) -> Found:
        if (root / "dataset_dict.json").exists() or ((root / "state.json").exists() and any(root.glob("*.arrow"))):
            from vmfl.data.huggingface import load_saved

            return _Reader(str(root), self.columns, self.size, False).read(load_saved(root))
        if splits := leaf.find_splits(root):
            return {name: leaf.read(paths, self.size) for name, paths in splits.items()}
        kind, paths = files.data_files(root)
        if kind == "parquet" and not self.per_client:
            return self._parquet(files.parquet_splits(root, paths))
        if kind == "hdf5":
            return hdf5.read_folder(root, paths, self.columns)
        if not kind or (kind == "image" and not self.per_client):
            return dict(zip(SPLIT_NAMES, images.read_folder(root, self.size), strict=False))
        files.announce_unread(root, files.files_below(root), set(paths))
        if kind == "image":
            return clients.read_images(root, paths, self.size)
        return clients.read_arrays(root, paths) if kind in ("npy", "npz") else clients.find_tables(root, paths)

    def _parquet(self, splits: dict[str, ParquetParts]) -> Found:
        from vmfl.data import huggingface

        if not huggingface.is_table(splits["train"], self.columns):
            return {name: huggingface.read_parquet(parts, self.columns, self.size) for name, parts in splits.items()}
        if unread := splits.pop("val", None):  # its categories could change the features of the other splits
            files.announce_unread(unread.root, unread.paths, ())
        return {name: parts if parts.root.is_dir() else parts.root for name, parts in splits.items()}

    def _mapping(self, given: Mapping[Any, Any]) -> Found:
        """Of splits, as a DatasetDict is; of clients; or of arrays."""
        named = {str(name).lower(): source for name, source in given.items()}
        if "train" in (splits := files.by_split({name: name for name in named})):
            if unread := [name for name in named if name not in splits.values()]:
                log.warning(f"{self.key}: only train, test and validation are read, and not {listed(unread)}")
            return {split: self._object(named[name], f"{self.key} ({name})") for split, name in splits.items()}
        pairs = [isinstance(own, Mapping) or (isinstance(own, tuple) and len(own) == 2) for own in given.values()]
        if pairs and all(pairs) and not named.keys() & keyed.KEYS:
            return clients.read_mapping(given, self.key)
        return keyed.to_splits(given, self.key, needs_training=self.key == "data")

    def _object(self, source: Any, name: str) -> Any:
        """One split."""
        if hasattr(source, "iloc") and source.ndim == 2:
            return source
        if isinstance(source, tuple) and len(source) == 2:
            return Split(name, as_inputs(source[0], source[1], name), as_labels(source[1], name))
        # A Hugging Face Dataset is read whole, unless it has a transform, which only its single samples show.
        if hasattr(source, "with_format") and getattr(source, "format", {"type": "custom"})["type"] != "custom":
            from vmfl.data import huggingface

            return huggingface.read_dataset(source, name, self.columns, self.size)
        is_collection = hasattr(source, "__getitem__") or isinstance(source, Iterable)
        if is_collection and not isinstance(source, str | Mapping):
            return read_dataset(source, name, self.size, self.columns)
        kinds = "a name, a path, a mapping, " * (name == self.key) + "a tuple (x, y) or a Dataset"
        raise VmflError(f"{name} must be {kinds}, not {type(source).__name__}")
