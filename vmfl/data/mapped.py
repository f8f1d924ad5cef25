"""Arrays that may be larger than memory.

A *mapped* array stays in its file, and the operating system reads the parts that are used. Whatever goes through all
of one takes a block of rows at a time.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vmfl.utils.errors import VmflError

BLOCK_BYTES = 2**25


def is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def blocks(array: np.ndarray) -> Iterator[slice]:
    rows = max(1, BLOCK_BYTES // max(1, array[:1].nbytes))
    return (slice(first, first + rows) for first in range(0, len(array), rows))


def rewritten(array: np.ndarray, change: Callable[[slice], np.ndarray]) -> np.ndarray:
    """A new array, for which `change` gives what each block of rows becomes.

    That of a large mapped array is mapped too, from a temporary file that vanishes with it.
    """
    if not is_mapped(array) or array.nbytes <= BLOCK_BYTES:
        return np.ascontiguousarray(change(slice(None)))
    try:
        with tempfile.TemporaryFile() as file:
            count = 0
            for rows in blocks(array):
                block = np.ascontiguousarray(change(rows))
                file.write(block.data)
                count += len(block)
            file.flush()
            return np.asarray(np.memmap(file, block.dtype, "r", shape=(count, *block.shape[1:])))
    except OSError as error:
        raise VmflError(
            f"cannot write a converted copy of the data to {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a folder with more room"
        ) from error


def selected(array: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`array[mask]`."""
    return rewritten(array, lambda rows: array[rows][mask[rows]])


def mean_and_std(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of the last axis."""
    axes, count = tuple(range(array.ndim - 1)), array.size // array.shape[-1]
    mean = np.sum([array[rows].sum(axes, float) for rows in blocks(array)], 0) / count
    squares = np.sum([np.square(array[rows] - mean).sum(axes) for rows in blocks(array)], 0)
    return mean, np.sqrt(squares / count)
