"""Samples from Python objects: tensors, lists, pandas columns and torch `Dataset`s."""

import logging
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from PIL.Image import Image

from vmfl.data.columns import Columns, Roles
from vmfl.data.images import Pictures
from vmfl.data.pixels import ImageSize
from vmfl.data.splits import MISSING_WORDS, Split
from vmfl.utils.errors import VmflError, brief

log = logging.getLogger("vmfl")


def read_dataset(dataset: Any, key: str, image_size: ImageSize, columns: Columns) -> Split | Pictures:
    """Go once through a torch `Dataset`, or any other collection of (x, y) pairs or dicts. Messages call it `key`."""
    _refuse_loader(dataset, key)
    xs: list[np.ndarray] = []
    ys: list[np.ndarray] = []
    clients: list[np.ndarray] = []
    roles: Roles | None = None
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, Iterable)
    pictures = Pictures(key, image_size, expected=len(dataset) if indexed or isinstance(dataset, list) else 0)
    try:
        for pair in (dataset[index] for index in range(len(dataset))) if indexed else dataset:
            if isinstance(pair, Mapping):
                roles = roles or columns.roles(pair, "the sample")
                if lacking := [name for name in roles if name and name not in pair]:
                    raise VmflError(f"the sample lacks '{lacking[0]}', which the first has")
                if roles.client:
                    clients.append(as_array(pair[roles.client], "the client"))
                pair = pair[roles.input], pair[roles.label]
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
                xs.append(as_array(pair[0], "x"))
            ys.append(as_array(pair[1], "y"))
    except Exception as error:  # the user's own code runs here
        raise VmflError(f"{key}, row {len(ys)} (from 0): {brief(error)}") from error
    owners = as_array(clients, key) if clients else None
    if pictures.names:
        pictures.labels, pictures.owners = as_labels(ys, key), owners
        return pictures
    if xs and xs[0].ndim > 1 and ys[0].shape == xs[0].shape[:1]:
        log.warning(
            f"{key}: each pair is read as one sample, a sequence with {len(ys[0])} labels. "
            "If the pairs are batches, give their samples one by one instead"
        )
    return Split(key, as_array(xs, key), as_labels(ys, key), owners)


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
    """As `as_array`, and words such as NA or nan become empty, so that they are refused as missing."""
    labels = as_array(values, source)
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
