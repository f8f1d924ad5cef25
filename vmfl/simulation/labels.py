"""Labels that stand for a model's outputs as they are: ids, which must not be renumbered, and rows of 0 and 1."""

from dataclasses import replace
from typing import Any

import numpy as np

from vmfl.data.arrays import Arrays
from vmfl.utils.nested import tensors_in


def label_ids(arrays: Arrays) -> list[int]:
    """Each class's label as a number. Empty unless the labels are distinct whole numbers, none of them negative."""
    names = arrays.classes or ()
    ids = [int(name) for name in names if name.isdecimal()]
    return ids if len(set(ids)) == len(names) else []


def are_indicators(arrays: Arrays) -> bool:
    """Whether a sample's target is a row with a 0 or a 1 for each label."""
    return arrays.y_train.ndim == 2 and arrays.classes == ("0", "1")


def output_width(outputs: Any, samples: int) -> int:
    """How many scores a model gives a sample. Where several tensors or axes could hold them, the narrowest counts."""
    shapes = [one.shape[1:] for one in tensors_in(outputs) if one.shape[:1] == (samples,)]
    rows = [shape for shape in shapes if len(shape) == 1 and shape[0] > 1]
    return min((size for shape in rows or shapes for size in shape if size > 1), default=1)


def with_ids(arrays: Arrays, ids: list[int]) -> Arrays:
    """The same data, where a class's index is its id. Ids that no sample has become classes without samples."""
    table, classes = np.array(ids, np.int64), tuple(map(str, range(max(ids) + 1)))
    y_val = None if arrays.y_val is None else table[arrays.y_val]
    return replace(arrays, y_train=table[arrays.y_train], y_test=table[arrays.y_test], y_val=y_val, classes=classes)
