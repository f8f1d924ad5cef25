"""Partitions that were made elsewhere: lists of indices, and the partitioners of Flower Datasets."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vmfl.data.arrays import Arrays
from vmfl.data.columns import LABEL_NAMES, Columns
from vmfl.data.partitions import Partition
from vmfl.data.splits import listed, natural_order
from vmfl.utils.choices import placeholder
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.extras import import_extra

log = logging.getLogger("vmfl")

Samples = dict[str, np.ndarray]  # for each client's name, the positions of its samples in the training split
_ROW = "vmfl_row"  # the column from which a partitioner's choice is read back


class Given(Partition):
    """It names its own clients, and is the same for every seed."""

    def assign(self, arrays: Arrays, columns: Columns) -> Samples:
        raise NotImplementedError


class Indices(Given):
    """Each client's positions in the training data, from a JSON or an .npz file."""

    name = "indices"
    path: str

    def assign(self, arrays: Arrays, columns: Columns) -> Samples:
        from vmfl.data import files, keyed

        path = Path(self.path)
        if not path.is_file():
            raise VmflError(f"{path}: no such file")
        content = keyed.read_npz(path) if files.kind(path) == "npz" else files.read_json(path)
        return _from_indices(content, self.path, arrays)


class _FromObject(Given):
    content: Any

    def described(self) -> dict[str, Any]:
        return {"name": placeholder(self.content), "seed": self.seed}

    def __eq__(self, other: object) -> bool:
        """Arrays cannot be compared with ==."""
        return isinstance(other, _FromObject) and other.content is self.content and other.seed == self.seed


class IndexLists(_FromObject):
    """Each client's positions in the training data, as a mapping or a list."""

    name = "indices"

    def assign(self, arrays: Arrays, columns: Columns) -> Samples:
        return _from_indices(self.content, "partition", arrays)


class FlowerPartitioner(_FromObject):
    """A partitioner gives out rows, not their positions. So it divides a table with a column of those."""

    name = "flower"

    def assign(self, arrays: Arrays, columns: Columns) -> Samples:
        datasets = import_extra("datasets", "datasets", "a Flower partitioner")
        partitioner, kind = copy.deepcopy(self.content), type(self.content).__name__  # each takes a data set only once
        if partitioner.is_dataset_assigned():
            raise VmflError(f"this {kind} already has a data set, whose rows may be in another order: give a new one")
        table = _columns_to_divide_by(arrays, columns)
        try:
            partitioner.dataset = datasets.Dataset.from_dict({_ROW: np.arange(len(arrays.y_train)), **table})
            parts = (partitioner.load_partition(client) for client in range(partitioner.num_partitions))
            samples = [np.asarray(part.with_format("numpy", [_ROW])[:][_ROW], np.int64) for part in parts]
        except Exception as error:  # another library's code, or the user's own
            raise VmflError(
                f"{kind} fails on the columns {listed(table, 12) or 'of this data'} ({brief(error)}); "
                "its partition_by must be the task's label_column or client_column"
            ) from error
        return {str(client): own for client, own in enumerate(samples)}


def spelled_out(value: Any) -> Any:
    """The choice that a file's path, lists of indices or a Flower partitioner stands for. Anything else stays."""
    if isinstance(value, str | os.PathLike):
        return {"name": "indices", "path": value} if Path(value).suffix.lower() in (".json", ".npz") else value
    if hasattr(value, "load_partition") and hasattr(value, "is_dataset_assigned"):
        return FlowerPartitioner(content=value)
    if isinstance(value, Mapping | list | tuple | np.ndarray) and len(value):
        entries = value.values() if isinstance(value, Mapping) else value
        if all(isinstance(entry, list | tuple | set | range) or np.ndim(entry) for entry in entries):
            return IndexLists(content=value)
    return value


def _from_indices(content: Any, source: str, arrays: Arrays) -> Samples:
    """Indices count the samples as the source has them. Those that vmfl held out for testing go to no client."""
    if isinstance(content, list | tuple | np.ndarray):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or not content:
        raise VmflError(f"{source}: must hold a list of indices for each client, as in [[0, 2], [1]]")
    is_training = np.ones(len(arrays.y_train), bool) if arrays.held_out is None else ~arrays.held_out
    found = {str(name): _checked(own, f"{source}, client {name}", len(is_training)) for name, own in content.items()}
    if len(found) < len(content):
        raise VmflError(f"{source}: two clients have the same name")
    uses = np.bincount(np.concatenate(list(found.values())), minlength=len(is_training))
    if not uses[is_training].any():
        raise VmflError(f"{source}: gives no client a training sample")
    if repeated := (uses > 1).sum():
        log.warning(f"{source}: {repeated:,} samples are listed more than once, such as {(uses > 1).argmax()}")
    position = is_training.cumsum() - 1
    return {name: position[found[name][is_training[found[name]]]] for name in natural_order(found)}


def _checked(own: Any, source: str, samples: int) -> np.ndarray:
    if isinstance(own, Mapping):
        raise VmflError(f"{source}: must be a list of indices into the training data, but has the keys {listed(own)}")
    try:
        indices = np.asarray(sorted(own) if isinstance(own, set) else own)
    except ValueError as error:
        raise VmflError(f"{source}: must be a flat list of whole numbers") from error
    if indices.ndim != 1 or indices.dtype.kind not in "iuf" or (indices % 1 != 0).any():
        raise VmflError(f"{source}: must be a flat list of whole numbers")
    if (outside := (indices < 0) | (indices >= samples)).any():
        raise VmflError(f"{source}: has the index {indices[outside][0]}, but the samples run from 0 to {samples - 1}")
    return indices.astype(np.int64)


def _columns_to_divide_by(arrays: Arrays, columns: Columns) -> dict[str, np.ndarray]:
    """The labels and the owners, with the values that the source has, under each name that they may go by."""
    table = {}
    if arrays.owners is not None:
        table[columns.client or "client"] = _as_stored(arrays.owner_names)[arrays.owners]
    if arrays.y_train.ndim == 1:
        labels = _as_stored(arrays.classes)[arrays.y_train] if arrays.classes else arrays.y_train
        table = dict.fromkeys([columns.label] if columns.label else LABEL_NAMES, labels) | table
    return table


def _as_stored(names: tuple[str, ...]) -> np.ndarray:
    """Some partitioners sort the values, and 10 comes after 2 only as a number."""
    are_numbers = all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names)
    return np.array([int(name) for name in names] if are_numbers else names)
