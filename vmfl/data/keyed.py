"""Arrays under keys such as `x_train`: in a mapping, an .npz file or a folder of .npy files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vmfl.data.objects import as_array, as_inputs, as_labels
from vmfl.data.splits import SPLIT_NAMES, Split, listed
from vmfl.utils.errors import VmflError, brief

KEYS = ("x_train", "y_train", "client_train", "x_test", "y_test", "client_test", "x_val", "y_val")


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with _reading(path), path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
        return {name: file[name] for name in file}


def map_npy(paths: Sequence[Path]) -> dict[str, np.ndarray]:
    """Each file's array under the file's name. They stay on disk, and cannot be written to."""
    arrays: dict[str, np.ndarray] = {}
    for path in paths:
        with _reading(path):
            arrays[path.stem] = np.lib.format.open_memmap(path, "r")
    return arrays


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib and NumPy each raise their own kinds
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise VmflError(
                f"{path}: holds pickled Python objects, which are never loaded; "
                "save arrays of numbers, or of text with .astype(str)"
            ) from error
        raise VmflError(f"{path}: not a readable {path.suffix} file, or cut short ({brief(error)})") from error


def to_splits(given: Mapping[str, Any], source: str, needs_training: bool = True) -> dict[str, Split]:
    """The splits that the keys name. Without `needs_training`, a test split alone will do."""
    arrays = {_standard(name): values for name, values in given.items()}
    if len(arrays) < len(given):
        raise VmflError(f"{source}: two of its keys differ only in letter case, or mean the same ({listed(given, 12)})")
    names = [name for name in SPLIT_NAMES if {f"x_{name}", f"y_{name}", f"client_{name}"} & {*arrays}]
    if "train" not in names and (needs_training or "test" not in names):
        names = ["train"]
    needed = [f"{axis}_{name}" for name in names for axis in "xy"]
    if needs_training and "client_test" in arrays:
        needed.append("client_train")
    if missing := [name for name in needed if name not in arrays]:
        if any(re.fullmatch(_MEDMNIST, str(name).lower()) for name in given):
            missing = [{"x": f"{name[2:]}_images", "y": f"{name[2:]}_labels"}.get(name[0], name) for name in missing]
        raise VmflError(f"{source}: needs {' and '.join(missing)}, but holds {listed(given, 12) or 'nothing'}")
    if unread := [name for name in given if _standard(name) not in KEYS]:
        raise VmflError(
            f"{source}: {listed(unread)} would not be read, since the keys are {', '.join(KEYS)}; "
            "rename or remove any other"
        )
    found: dict[str, Any] = {}
    for name, values in given.items():
        key = _standard(name)
        if key.startswith("x"):
            found[key] = as_inputs(values, arrays[f"y{key[1:]}"], f"{source}, {name}")
        else:
            found[key] = (as_labels if key.startswith("y") else as_array)(values, f"{source}, {name}")
        if re.fullmatch(_MEDMNIST, str(name).lower()) and key.startswith("x"):
            found[key] = _medmnist_inputs(found[key])
    return {
        name: Split(f"{source} ({name})", found[f"x_{name}"], found[f"y_{name}"], found.get(f"client_{name}"))
        for name in names
    }


_MEDMNIST = r"(train|val|test)_(images|labels)"


def _standard(name: object) -> str:
    """The key as `KEYS` spells it. X_train is as common as x_train, and MedMNIST calls it train_images."""
    key = str(name).lower()
    if parts := re.fullmatch(_MEDMNIST, key):
        return f"{'x' if parts[2] == 'images' else 'y'}_{parts[1]}"
    return key


def _medmnist_inputs(x: np.ndarray) -> np.ndarray:
    """Volumes [N, depth, height, width] would pass for images with many channels. They get one, and run from 0 to 1."""
    is_volume = x.dtype == np.uint8 and x.ndim == 4 and x.shape[1] == x.shape[2] == x.shape[3] > 4
    return x[:, None] / np.float32(255) if is_volume else x
