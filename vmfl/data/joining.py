"""One split from the samples of each client."""

import math
from collections.abc import Sequence

import numpy as np

from vmfl.data.inputs import Inputs, array_of, concatenated
from vmfl.data.packing import common_names
from vmfl.data.splits import Split, check_lengths
from vmfl.utils.errors import VmflError
from vmfl.utils.memory import require


def join(source: str, parts: Sequence[tuple[str, Split]]) -> Split:
    """`parts` pairs a client's name with samples of its own. Their inputs may still be in a file, as HDF5's are."""
    for _, part in parts:
        check_lengths(part)
    parts = [(client, part) for client, part in parts if isinstance(part.x, Inputs) or (part.x.ndim and len(part.x))]
    if not parts:
        raise VmflError(f"{source}: there are no samples")
    splits = [part for _, part in parts]
    first, sizes = splits[0], np.array([len(part.x) for part in splits])
    owners = np.repeat([client for client, _ in parts], sizes)
    if any(isinstance(part.x, Inputs) for part in splits):
        arrays = {name: concatenated([array_of(part.x, name) for part in splits]) for name in common_names(splits)}
        return Split(source, Inputs(arrays), concatenated([part.y for part in splits]), owners, by_client=True)
    for part in splits:
        if _form(part) != _form(first):
            raise VmflError(f"{part.source}: has {_form(part)}, but {first.source} has {_form(first)}")
    shape, dtype = (int(sizes.sum()), *first.x.shape[1:]), np.result_type(*{part.x.dtype for part in splits})
    require(math.prod(shape) * dtype.itemsize, f"the {shape[0]:,} samples of {source}")
    x = np.empty(shape, dtype)
    for part, end, size in zip(splits, sizes.cumsum(), sizes, strict=True):
        x[end - size : end] = part.x[:]
    y = np.concatenate([part.y for part in splits])
    return Split(source, x, y, owners, by_client=True, is_text=first.is_text)


def _form(split: Split) -> str:
    """What the clients must agree in."""
    is_text = split.is_text or split.x.dtype.kind == "U"
    inputs = "text" if is_text else "uint8 inputs" if split.x.dtype == np.uint8 else "inputs"
    labels = "text labels" if split.y.dtype.kind == "U" else "labels"
    return f"{inputs} of shape {split.x.shape[1:]} and {labels} of shape {split.y.shape[1:]}"
