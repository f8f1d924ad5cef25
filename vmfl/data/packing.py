"""All the inputs of a sample, padded and laid end to end as one row of numbers.

So batches stay single tensors everywhere. `engine/interface.py` cuts a batch up again as the model is called.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vmfl.data import inputs
from vmfl.data.arrays import Field, Packing
from vmfl.data.inputs import TOKENS, Inputs, Name, is_ragged
from vmfl.data.splits import Split, channels_last, check_lengths, listed
from vmfl.utils.errors import VmflError
from vmfl.utils.memory import require

IGNORED = -100  # the label of a position that is padding
_EXACT_IN_FLOAT32 = 2**24


def packed(splits: Sequence[Split]) -> list[Split]:
    """With ordinary arrays. Splits that have those already stay as they are."""
    if not any(isinstance(split.x, Inputs) for split in splits):
        for split in splits:
            if is_ragged(split.y):
                raise VmflError(
                    f"{split.source}: the labels differ in length, but the inputs do not; pad the labels with -100 "
                    "(or, for several labels a sample, give a row of 0 and 1)"
                )
        return list(splits)
    for split in splits:
        check_lengths(split)
    names, labels = common_names(splits), _labels(splits)
    if TOKENS in names:
        labels = _for_next_tokens(splits, labels)
    fields, columns = [], []
    for name in names:
        arrays, lengths = _padded([inputs.array_of(split.x, name) for split in splits], splits, f"input {name!r}", 0)
        is_image = lengths is None and arrays[0].dtype == np.uint8 and arrays[0].ndim in (3, 4)
        if is_image:
            arrays = [channels_last(array).transpose(0, 3, 1, 2) for array in arrays]
        kind = "image" if is_image else {"b": "bool", "f": "float"}.get(np.result_type(*arrays).kind, "int")
        fields.append(Field(name, arrays[0].shape[1:], kind, padded=lengths is not None))
        columns += [arrays] if lengths is None else [arrays, lengths]
    if names == [TOKENS]:  # a model's first argument, whatever it calls that
        fields = [replace(fields[0], name=0)]
        if not fields[0].padded:
            return [replace(split, x=x, y=y) for split, x, y in zip(splits, columns[0], labels, strict=True)]
    packing = Packing(tuple(fields))

    dtype = _common_type([array for column in columns for array in column])
    width = sum(math.prod(column[0].shape[1:]) for column in columns)
    samples = sum(len(split.x) for split in splits)
    require(samples * width * dtype.itemsize, f"the {samples:,} samples of {splits[0].source}, padded to the longest,")
    rows = [
        np.concatenate([array.reshape(len(array), -1) for array in own], 1, dtype=dtype, casting="unsafe")
        for own in zip(*columns, strict=True)
    ]
    return [replace(split, x=x, y=y, packing=packing) for split, x, y in zip(splits, rows, labels, strict=True)]


def common_names(splits: Sequence[Split]) -> list[Name]:
    """Of the inputs, which all of `splits` must share."""
    first = splits[0]
    for split in splits:
        if inputs.names_of(split.x) != inputs.names_of(first.x):
            own, others = (listed(sorted(map(repr, inputs.names_of(one.x)))) for one in (split, first))
            raise VmflError(f"{split.source}: has the inputs {own}, but {first.source} has {others}")
    return list(first.x.arrays) if isinstance(first.x, Inputs) else [0]


def _padded(
    arrays: list[np.ndarray], splits: Sequence[Split], what: str, filler: int
) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
    """Each split's array, filled up at the end to the longest sequence of all, and its lengths if they differ."""
    if len({array.shape[1:] for array in arrays}) == 1 and not any(map(is_ragged, arrays)):
        return arrays, None
    step_shape = np.shape(max(arrays[0], key=np.size))[1:]
    for array, split in zip(arrays, splits, strict=True):
        split.refuse(np.array([np.size(one) == 0 for one in array]), f"{what} is empty")
        misshapen = np.array([np.ndim(one) == 0 or one.shape[1:] != step_shape for one in array])
        split.refuse(misshapen, f"{what} has another shape than in other samples; only its first axis may differ")
        split.refuse(np.array([one.dtype.kind not in "biuf" for one in array]), f"{what} must be numbers")
    lengths = [np.array([len(one) for one in array]) for array in arrays]
    longest, filled = max(int(own.max()) for own in lengths), []
    for array, own, split in zip(arrays, lengths, splits, strict=True):
        steps = np.concatenate(list(array))
        dtype = np.result_type(steps.dtype, np.int8) if filler else steps.dtype
        size = len(array) * longest * steps[0].nbytes
        require(size, f"the {len(array):,} samples of {split.source}, padded to {longest:,} positions,")
        filled.append(np.full((len(array), longest, *step_shape), filler, dtype))
        filled[-1][np.arange(longest) < own[:, None]] = steps
    return filled, lengths


def _common_type(arrays: Sequence[np.ndarray]) -> np.dtype:
    """One that holds every whole number exactly."""
    whole = [array for array in arrays if array.dtype.kind != "f"]
    largest = max((max(int(array.max()), -int(array.min())) for array in whole), default=0)
    if len(whole) == len(arrays):
        return np.dtype(np.int32 if largest < 2**31 else np.int64)
    return np.dtype(np.float32 if largest <= _EXACT_IN_FLOAT32 else np.float64)


def _labels(splits: Sequence[Split]) -> list[np.ndarray]:
    labels, lengths = _padded([split.y for split in splits], splits, "the label", IGNORED)
    if lengths is not None and any(y.dtype.kind == "f" for y in labels):
        raise VmflError(f"{splits[0].source}: labels of different lengths must be class indices, not fractions")
    return labels


def _for_next_tokens(splits: Sequence[Split], labels: list[np.ndarray]) -> list[np.ndarray]:
    """Hugging Face's causal language models take labels that repeat the tokens, and shift them themselves.

    Here the loss is outside the model, so such labels are shifted now. Any others stay as they are.
    """

    def padded(name: str) -> list[np.ndarray]:
        return _padded([inputs.array_of(split.x, name) for split in splits], splits, name, 0)[0]

    pairs = list(zip(padded(TOKENS), labels, strict=True))
    if not all(y.shape == x.shape and y.dtype.kind in "iu" and ((y == x) | (y < 0)).all() for x, y in pairs):
        return labels
    labels = [y.astype(np.int64) for y in labels]
    if "attention_mask" in inputs.names_of(splits[0].x):
        labels = [np.where(mask, y, IGNORED) for mask, y in zip(padded("attention_mask"), labels, strict=True)]
    return [np.pad(y[:, 1:], [(0, 0), (0, 1)], constant_values=IGNORED) for y in labels]
