"""Samples from Python objects: tensors, lists, pandas columns and torch `Dataset`s."""

import logging
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from PIL.Image import Image

from vmfl.data.columns import Columns, Roles
from vmfl.data.images import Pictures
from vmfl.data.inputs import Inputs, Name, alone, from_columns, gathered, ragged
from vmfl.data.pixels import ImageSize
from vmfl.data.splits import MISSING_WORDS, Split
from vmfl.utils.errors import VmflError, brief

log = logging.getLogger("vmfl")
_MOST_IN_A_TUPLE = 4  # a longer tuple with an entry for each label holds samples, as zip(*pairs) gives them


def read_dataset(dataset: Any, key: str, image_size: ImageSize, columns: Columns) -> Split | Pictures:
    """Go once through a torch `Dataset`, or any other collection of (x, y) pairs or dicts. Messages call it `key`."""
    _refuse_loader(dataset, key)
    xs: list[dict[Name, np.ndarray]] = []
    ys: list[np.ndarray] = []
    clients: list[np.ndarray] = []
    roles: Roles | None = None
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, Iterable)
    pictures = Pictures(key, image_size, expected=len(dataset) if indexed or isinstance(dataset, list) else 0)
    try:
        for pair in (dataset[index] for index in range(len(dataset))) if indexed else dataset:
            if isinstance(pair, Mapping):
                roles = roles or columns.roles(pair, "the sample")
                if lacking := [name for name in (*roles.inputs, *roles[1:]) if name and name not in pair]:
                    raise VmflError(f"the sample lacks '{lacking[0]}', which the first has")
                if roles.client:
                    clients.append(as_array(pair[roles.client], "the client"))
                x = {name: pair[name] for name in roles.inputs}
                is_picture = len(x) == 1 and isinstance(x[roles.inputs[0]], Image)
                pair = x[roles.inputs[0]] if is_picture else x, pair[roles.label]
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise VmflError("each sample must be a pair (x, y) or a dict")
            if _is_collated(pair):
                raise VmflError(
                    "this looks like one of a DataLoader's batches; give the loader's dataset instead "
                    "(or, if it is a single sample, make it a tuple)"
                )
            if isinstance(pair[0], Image):
                pictures.add(pair[0], f"{key}, row {len(ys)} (from 0)")
            else:
                xs.append(_one_samples_inputs(pair[0]))
                if xs[-1].keys() != xs[0].keys():
                    raise VmflError(f"the sample has the inputs {[*xs[-1]]}, but the first has {[*xs[0]]}")
            ys.append(as_array(pair[1], "y"))
    except Exception as error:  # the user's own code runs here
        raise VmflError(f"{key}, row {len(ys)} (from 0): {brief(error)}") from error
    owners = as_array(clients, key) if clients else None
    if pictures.names:
        pictures.labels, pictures.owners = as_labels(ys, key), owners
        return pictures
    first = xs[0] if xs else {0: np.empty(0)}
    arrays = {name: as_sequences([x[name] for x in xs], key) for name in first}
    only = next(iter(first.values()))
    if len(first) == 1 and only.ndim > 1 and ys[0].shape == only.shape[:1]:
        log.warning(
            f"{key}: each pair is read as one sample, a sequence with {len(ys[0])} labels. "
            "If the pairs are batches, give their samples one by one instead"
        )
    inputs = from_columns(arrays, key) if roles or 0 in arrays else gathered(arrays, key)
    return Split(key, inputs, as_labels(ys, key), owners)


def _one_samples_inputs(x: Any) -> dict[Name, np.ndarray]:
    """A tuple of plain numbers is one input, as a list of them is."""
    if isinstance(x, tuple) and not all(map(np.isscalar, x)):
        x = dict(enumerate(x))
    return {name: as_array(one, "x") for name, one in x.items()} if isinstance(x, Mapping) else {0: as_array(x, "x")}


def as_inputs(x: Any, y: Any, source: str) -> np.ndarray | Inputs:
    """The inputs of all samples: one array, a list of sequences, or a dict or a tuple of those. `y` has the labels."""
    samples = _length(y)
    may_be_several = isinstance(x, tuple) and not len(x) == samples > _MOST_IN_A_TUPLE
    if may_be_several and samples and samples in map(_length, x):
        x = dict(enumerate(x))
    if isinstance(x, Mapping):
        return gathered({name: as_sequences(one, f"{source}, input {name!r}") for name, one in x.items()}, source)
    return alone(as_sequences(x, source), source)


def _length(values: Any) -> int:
    """0 for a single number."""
    return len(values) if isinstance(values, Sized) and getattr(values, "ndim", None) != 0 else 0


def as_sequences(values: Any, source: str) -> np.ndarray:
    """As `as_array`, but samples of different lengths give a ragged array."""
    is_list = isinstance(values, Sequence) or (str(getattr(values, "dtype", "")) == "object" and values.ndim == 1)
    of_sequences = is_list and all(np.iterable(one) and not isinstance(one, str | bytes) for one in values)
    if of_sequences and len({len(one) for one in values}) > 1:
        return ragged(as_array(one, source) for one in values)
    return as_array(values, source)


def _refuse_loader(given: Any, source: str) -> None:
    """A loader may shuffle, repeat and leave out samples, so joining its batches again would not give the data."""
    if getattr(given, "batch_sampler", None) is not None or type(given).__name__.endswith("DataLoaderIter"):
        raise VmflError(
            f"{source}: a DataLoader gives batches, and vmfl makes its own from single samples; give loader.dataset"
        )


def _is_collated(pair: Any) -> bool:
    """Whether it is what a DataLoader yields: a list, where a Dataset has a tuple, of two equally long tensors."""
    if not isinstance(pair, list) or not all(hasattr(part, "detach") and part.ndim for part in pair):
        return False
    return len(pair[0]) == len(pair[1])


def as_labels(values: Any, source: str) -> np.ndarray:
    """As `as_sequences`, and words such as NA or nan become empty, so that they are refused as missing."""
    labels = as_sequences(values, source)
    return np.where(np.isin(labels, MISSING_WORDS), "", labels) if labels.dtype.kind == "U" else labels


def as_array(values: Any, source: str) -> np.ndarray:
    """An array of numbers or text from a tensor, a list or a pandas column. Missing text becomes empty."""
    _refuse_loader(values, source)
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
