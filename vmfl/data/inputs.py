"""Inputs that are not one array: several arrays a sample, or sequences of different lengths.

Sequences of different lengths are held as a *ragged* array: one of dtype object, with an array for each sample.
`packing.py` turns all of this into one ordinary array.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vmfl.utils.errors import VmflError

TOKENS = "input_ids"  # what Hugging Face's tokenizers and models call token ids
Name = str | int  # of an input: a keyword of the model, or a position among its arguments


@dataclass(frozen=True)
class Inputs:
    """Each of `arrays` is [samples, ...], or ragged."""

    arrays: Mapping[Name, np.ndarray]

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))


def gathered(arrays: Mapping[Name, np.ndarray], source: str) -> Inputs:
    """Checked against each other. The text that token ids were made from is left out."""
    if TOKENS in arrays:
        arrays = {name: array for name, array in arrays.items() if array.dtype.kind != "U"}
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if not any(counts.values()):
        raise VmflError(f"{source}: there are no samples")
    for name, array in arrays.items():
        if counts[name] != max(counts.values()):
            raise VmflError(f"{source}: input {name!r} has {counts[name]} samples, and another {max(counts.values())}")
        if array.dtype.kind not in "biufO":
            raise VmflError(
                f"{source}: input {name!r} must be numbers, not text; turn it into token ids, or, if it is a column "
                "that the model does not need, list it in the task's ignore_columns"
            )
    return Inputs(arrays)


def from_columns(arrays: Mapping[Name, np.ndarray], source: str) -> "np.ndarray | Inputs":
    """Several columns are the model's keywords. A single one is its first argument, whatever its name."""
    if len(arrays) > 1 or TOKENS in arrays:
        return gathered(arrays, source)
    (array,) = arrays.values()
    return alone(array, source)


def alone(array: np.ndarray, source: str) -> "np.ndarray | Inputs":
    return gathered({0: array}, source) if is_ragged(array) else array


def is_ragged(array: np.ndarray) -> bool:
    return array.dtype == object and array.ndim == 1 and len(array) > 0 and isinstance(array[0], np.ndarray)


def ragged(sequences: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter(sequences, object)


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The samples of all, which are ragged if their lengths differ."""
    if len({array.shape[1:] for array in arrays}) == 1 and not any(map(is_ragged, arrays)):
        return np.concatenate(arrays)
    return ragged(np.asarray(sample) for array in arrays for sample in array)


def names_of(x: "np.ndarray | Inputs") -> set[Name]:
    return set(x.arrays) if isinstance(x, Inputs) else {0}


def array_of(x: "np.ndarray | Inputs", name: Name) -> np.ndarray:
    return x.arrays[name] if isinstance(x, Inputs) else x
