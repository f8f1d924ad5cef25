"""Reading a data set from a known name, a path or a Python object. Heavy imports wait until a source needs them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vmfl.data import files, images
from vmfl.data.arrays import Arrays
from vmfl.data.images import Pictures
from vmfl.data.objects import as_array, as_labels, read_pairs
from vmfl.data.pixels import ImageSize
from vmfl.data.splits import SPLIT_NAMES, Split, assemble, listed
from vmfl.utils.errors import VmflError, brief, unknown

KNOWN = {
    "cifar10": "CIFAR-10: 50,000 colour photographs of 32x32, 10 classes",
    "gtsrb": "GTSRB: 39,209 colour traffic signs resized to 32x32, 43 classes",
    "mnist": "MNIST: 60,000 handwritten digits of 28x28, 10 classes",
    "fashion_mnist": "Fashion-MNIST: 60,000 articles of clothing of 28x28, 10 classes",
    "demo-digits": "UCI digits: 1,437 handwritten digits of 8x8, 10 classes (in the package)",
    "demo-fashion": "Part of Fashion-MNIST: 6,000 articles of clothing of 28x28, 10 classes (in the package)",
}
Found = dict[str, Split | Pictures]  # the splits that a source holds, by their keys in `SPLIT_NAMES`
KEYS = ("x_train", "y_train", "client_train", "x_test", "y_test", "client_test", "x_val", "y_val")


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
) -> Arrays:
    """Read and check a data set. `test` replaces its test split; with neither, a fixed 20% is held out.

    `label`, `client` and `ignore` name a table's columns, and `missing` says whether to drop or fill its gaps.
    With `regression=None` the targets decide, if they can.
    """
    images.check_size(image_size)
    given = {"data": data} if test is None else {"data": data, "test_data": test}
    tables = [_tables(source) for source in given.values()]
    of_tables = {"label_column": label, "client_column": client, "ignore_columns": ignore, "missing": missing}
    found: Found
    if all(tables):
        from vmfl.data.features import read_samples

        chosen = tables[0] if test is None else [tables[0][0], tables[1][-1]]
        found = _in_order(read_samples(chosen, label, client, ignore, missing, regression))
    elif any(tables):
        raise VmflError("if one of data and test_data is a table, the other must be a table too")
    elif used := [key for key, value in of_tables.items() if value]:
        raise VmflError(f"{used[0]} applies to a table, and this task's data is not one")
    else:
        found = _read(data, "data", image_size)
        if test is not None:
            other = _read(test, "test_data", image_size)
            found["test"] = other.get("test") or other["train"]
            del other
    names, splits = list(found), images.to_splits(list(found.values()))
    del found  # so that the images are not held a third time
    if image_size is not None:
        splits = images.resize(splits, image_size)
    return assemble(dict(zip(names, splits, strict=True)), regression)


def _in_order(splits: Sequence[Split | Pictures]) -> Found:
    """From a training split that a test split may follow."""
    return dict(zip(SPLIT_NAMES, splits, strict=False))


def _tables(source: Any) -> list[Any]:
    """The tables that `source` holds, the training one first; none if it is another kind of data."""
    if not isinstance(source, str | os.PathLike):
        return [source] if hasattr(source, "iloc") and source.ndim == 2 else []
    if source in KNOWN:
        return []
    path = Path(source)
    return files.parquet_splits(path) if path.is_dir() else [source] if files.is_table(path) else []


def _read(source: Any, key: str, image_size: ImageSize) -> Found:
    """The splits that `source` holds. `key` is the configuration's name for it."""
    if isinstance(source, str) and source in KNOWN:
        return _known(source, key)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.is_dir():
            return _in_order(images.read_folder(path, image_size))
        if not path.exists():
            if path.suffix or path.name != str(source):
                raise VmflError(f"{path}: no such file or folder")
            raise unknown("data set", source, KNOWN)
        if path.suffix.lower() != ".npz":
            raise VmflError(
                f"{path}: data must be an .npz file, a table ({', '.join(files.TABLE_SUFFIXES)}), "
                "or a folder of images or of Parquet files"
            )
        return _npz(path, key)
    if isinstance(source, Mapping):
        return _mapping(source, key, key)
    if isinstance(source, tuple) and len(source) == 2:
        return {"train": Split(key, as_array(source[0], key), as_labels(source[1], key))}
    if hasattr(source, "__getitem__") or isinstance(source, Iterable):
        return {"train": read_pairs(source, key, image_size)}
    raise VmflError(
        f"{key} must be a name, a path, a mapping, a tuple (x, y) or a Dataset, not {type(source).__name__}"
    )


def _known(name: str, key: str) -> Found:
    if name.startswith("demo-"):
        return _npz(Path(__file__).parent / "demo" / f"{name.removeprefix('demo-')}.npz", key)
    path = Path(os.environ.get("VMFL_DATA") or "~/.cache/vmfl").expanduser() / f"{name}.npz"
    if not path.exists():
        from vmfl.data.downloads import download

        download(name, path)
    try:
        return _npz(path, key)
    except VmflError as error:
        raise VmflError(f"{error}. Copy it again, or delete it to have it downloaded") from error


def _npz(path: Path, key: str) -> Found:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            arrays = {name: file[name] if name.lower() in KEYS else None for name in file}
    except Exception as error:  # zipfile, zlib and NumPy each raise their own kinds
        if "allow_pickle" in str(error):
            raise VmflError(
                f"{path}: holds pickled Python objects, which are never loaded; "
                "save arrays of numbers, or of text with .astype(str)"
            ) from error
        raise VmflError(f"{path}: not a readable .npz file, or cut short ({brief(error)})") from error
    return _mapping(arrays, str(path), key)


def _mapping(given: Mapping[str, Any], source: str, key: str) -> Found:
    arrays = {str(name).lower(): values for name, values in given.items()}  # X_train is as common as x_train
    if len(arrays) < len(given):
        raise VmflError(f"{source}: two of its keys differ only in letter case ({listed(given, 12)})")
    names = [name for name in SPLIT_NAMES if {f"x_{name}", f"y_{name}", f"client_{name}"} & {*arrays}]
    if "train" not in names and (key == "data" or "test" not in names):
        names = ["train"]
    needed = [f"{axis}_{name}" for name in names for axis in "xy"]
    if key == "data" and "client_test" in arrays:
        needed.append("client_train")
    if missing := [name for name in needed if name not in arrays]:
        raise VmflError(f"{source}: needs {' and '.join(missing)}, but holds {listed(given, 12) or 'nothing'}")
    if unread := [name for name in given if str(name).lower() not in KEYS]:
        raise VmflError(
            f"{source}: {listed(unread)} would not be read, since the keys are {', '.join(KEYS)}; "
            "rename or remove any other"
        )
    found = {
        name: (as_labels if name.startswith("y") else as_array)(values, f"{source}, {name}")
        for name, values in arrays.items()
    }
    return {
        name: Split(f"{source} ({name})", found[f"x_{name}"], found[f"y_{name}"], found.get(f"client_{name}"))
        for name in names
    }
