"""Reading a data set from a known name, a path or a Python object. Heavy imports wait until a source needs them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vmfl.data.arrays import Arrays
from vmfl.data.splits import Split, assemble
from vmfl.utils.errors import VmflError, brief, unknown

KNOWN = {
    "cifar10": "CIFAR-10: 50,000 colour photographs of 32x32, 10 classes",
    "gtsrb": "GTSRB: 39,209 colour traffic signs resized to 32x32, 43 classes",
    "mnist": "MNIST: 60,000 handwritten digits of 28x28, 10 classes",
    "fashion_mnist": "Fashion-MNIST: 60,000 articles of clothing of 28x28, 10 classes",
    "demo-digits": "UCI digits: 1,437 handwritten digits of 8x8, 10 classes (in the package)",
    "demo-fashion": "Part of Fashion-MNIST: 6,000 articles of clothing of 28x28, 10 classes (in the package)",
}
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
KEYS = ("x_train", "y_train", "x_test", "y_test", "client_train")

ImageSize = int | Sequence[int] | None  # a side, or height and width


def load(
    data: Any,
    *,
    test: Any = None,
    label: str | None = None,
    client: str | None = None,
    regression: bool | None = False,
    image_size: ImageSize = None,
) -> Arrays:
    """Read and check a data set. `test` replaces its test split; with neither, a fixed 20% is held out.

    `label` and `client` name a table's columns. With `regression=None` the targets decide, if they can.
    """
    given = {"data": data} if test is None else {"data": data, "test_data": test}
    if all(map(_is_table, given.values())):
        from vmfl.data.features import read_samples

        splits = read_samples(given, label, client, regression)
    elif any(map(_is_table, given.values())):
        raise VmflError("if one of data and test_data is a table, the other must be a table too")
    elif label is not None or client is not None:
        raise VmflError("label_column and client_column name columns of a table, and this task's data is not one")
    else:
        splits = _read(data, "data", image_size)
        if test is not None:
            splits = [splits[0], _read(test, "test_data", image_size)[-1]]
    if image_size is not None:
        from vmfl.data.images import resize

        splits = [replace(split, x=resize(split, image_size)) for split in splits]
    return assemble(splits[0], splits[1] if splits[1:] else None, regression)


def _is_table(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in TABLE_SUFFIXES and not Path(source).is_dir()
    return hasattr(source, "iloc")


def _read(source: Any, key: str, image_size: ImageSize) -> list[Split]:
    """The splits that `source` holds, the training one first. `key` is the configuration's name for it."""
    if isinstance(source, str) and source in KNOWN:
        return _known(source, key)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.is_dir():
            from vmfl.data.images import read_folder

            return read_folder(path, image_size)
        if not path.exists():
            if path.suffix or path.name != str(source):
                raise VmflError(f"{path}: no such file or folder")
            raise unknown("data set", source, KNOWN)
        if path.suffix.lower() != ".npz":
            raise VmflError(f"{path}: data must be an .npz, .csv, .tsv or .parquet file, or a folder of images")
        return _npz(path, key)
    if isinstance(source, Mapping):
        return _mapping(source, key, key)
    if isinstance(source, tuple) and len(source) == 2:
        return [Split(key, _array(source[0], key), _array(source[1], key))]
    if hasattr(source, "__getitem__") or isinstance(source, Iterable):
        return [_pairs(source, key, image_size)]
    raise VmflError(
        f"{key} must be a name, a path, a mapping, a tuple (x, y) or a Dataset, not {type(source).__name__}"
    )


def _known(name: str, key: str) -> list[Split]:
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


def _npz(path: Path, key: str) -> list[Split]:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            arrays = {name: file[name] if name in KEYS else None for name in file}
    except Exception as error:  # zipfile, zlib and NumPy each raise their own kinds
        if "allow_pickle" in str(error):
            raise VmflError(
                f"{path}: holds pickled Python objects, which are never loaded; "
                "save arrays of numbers, or of text with .astype(str)"
            ) from error
        raise VmflError(f"{path}: not a readable .npz file, or cut short ({brief(error)})") from error
    return _mapping(arrays, str(path), key)


def _mapping(arrays: Mapping[str, Any], source: str, key: str) -> list[Split]:
    names = [name for name in ("train", "test") if f"x_{name}" in arrays or f"y_{name}" in arrays]
    if not names or (key == "data" and "train" not in names):
        names = ["train"]
    if missing := [f"{axis}_{name}" for name in names for axis in "xy" if f"{axis}_{name}" not in arrays]:
        raise VmflError(
            f"{source}: needs {' and '.join(missing)}, but holds {', '.join(map(str, arrays)) or 'nothing'}"
        )
    found = {name: _array(arrays[name], f"{source}, {name}") for name in KEYS if name in arrays}
    return [
        Split(f"{source} ({name})", found[f"x_{name}"], found[f"y_{name}"], found.get(f"client_{name}"))
        for name in names
    ]


def _pairs(dataset: Any, key: str, image_size: ImageSize) -> Split:
    """Go once through a torch `Dataset`, or any other collection of (x, y) pairs."""
    from PIL.Image import Image

    from vmfl.data.images import pixels, stack

    xs: list[np.ndarray] = []
    ys: list[np.ndarray] = []
    indexed = hasattr(dataset, "__len__") and not isinstance(dataset, Iterable)
    pictures = False
    try:
        for pair in (dataset[index] for index in range(len(dataset))) if indexed else dataset:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise VmflError("each sample must be a pair (x, y)")
            pictures = isinstance(pair[0], Image)
            xs.append(pixels(pair[0], image_size) if pictures else _array(pair[0], "x"))
            ys.append(_array(pair[1], "y"))
    except Exception as error:  # the user's own code runs here
        raise VmflError(f"{key}, row {len(ys)} (from 0): {brief(error)}") from error
    x = stack(xs, [f"{key}, row {index} (from 0)" for index in range(len(xs))]) if pictures else _array(xs, key)
    return Split(key, x, _array(ys, key))


def _array(values: Any, source: str) -> np.ndarray:
    """An array of numbers or text from a tensor, a list or a pandas column. Missing text becomes empty."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O" or (array.dtype.kind == "U" and isinstance(values, list)):
            from pandas import isna

            array = np.asarray(values, object)
            blank = "" if any(isinstance(value, str) for value in array.flat) else np.nan
            array = np.array(np.where(isna(array), blank, array).tolist())
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except ValueError as error:
        shapes = [np.asarray(value, object).shape for value in values]
        for row, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise VmflError(
                    f"{source}, row {row} (from 0): has shape {shape}, but row 0 has {shapes[0]}"
                ) from error
        raise VmflError(f"{source}: cannot be made into an array ({brief(error)})") from error
