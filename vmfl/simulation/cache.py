"""What an experiment reads or builds once, however many runs use it."""

import hashlib
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from vmfl.config.schema import Task
from vmfl.data import mapped, sources
from vmfl.data.arrays import Arrays
from vmfl.data.columns import Columns
from vmfl.data.given import Given, Samples
from vmfl.engine.factory import ModuleFactory

MeanAndStd = tuple[list[float], list[float]]


def identity(*values: Any) -> tuple:
    """A key under which equal settings meet, and Python objects meet themselves."""
    return tuple(value if value is None or isinstance(value, (str, int, float)) else id(value) for value in values)


class Cache:
    def __init__(self) -> None:
        self._arrays: dict[tuple, Arrays] = {}
        self._hashes: dict[int, str] = {}
        self._statistics: dict[tuple, MeanAndStd] = {}
        self._assigned: dict[tuple, Samples] = {}
        self.factories: dict[str, tuple[tuple, ModuleFactory]] = {}  # the one built last for each task
        self.bases = WeakValueDictionary[str, Tensor]()  # see `FrozenBase`

    @staticmethod
    def key(task: Task) -> tuple:
        return (
            *identity(task.data, task.test_data),
            task.label_column,
            task.client_column,
            task.ignore_columns,
            task.missing,
            task.per_client,
            task.image_size,
            task.regression,
        )

    def arrays(self, task: Task) -> Arrays:
        key = self.key(task)
        if key not in self._arrays:
            self._arrays[key] = sources.load(
                task.data,
                test=task.test_data,
                label=task.label_column,
                client=task.client_column,
                ignore=task.ignore_columns,
                missing=task.missing,
                regression=task.regression,
                image_size=task.image_size,
                per_client=task.per_client,
            )
        return self._arrays[key]

    def assigned(self, task: Task, partition: Given) -> Samples:
        """Each client's samples under a partition that was made elsewhere."""
        key = self.key(task), identity(*(value for name, value in partition if name != "seed"))
        if key not in self._assigned:
            self._assigned[key] = partition.assign(self.arrays(task), Columns(task.label_column, task.client_column))
        return self._assigned[key]

    def mean_and_std(self, task: Task) -> MeanAndStd:
        """Of each channel or column of the training inputs."""
        key = self.key(task)
        if key not in self._statistics:
            self._statistics[key] = _measured(self.arrays(task))
        return self._statistics[key]

    def hash(self, task: Task) -> str:
        arrays = self.arrays(task)
        if id(arrays) not in self._hashes:
            splits = arrays.x_train, arrays.y_train, arrays.x_test, arrays.y_test
            parts = *splits, arrays.owners, arrays.x_val, arrays.y_val
            self._hashes[id(arrays)] = digest(*(part for part in parts if part is not None))
        return self._hashes[id(arrays)]


def _measured(arrays: Arrays) -> MeanAndStd:
    x = arrays.x_train
    values = x[:: max(1, len(x) // 1000)] if arrays.is_image else x
    if mapped.is_mapped(x):
        mean, std = (one / (255 if arrays.is_image else 1) for one in mapped.mean_and_std(values))
    else:
        values = values / np.float32(255) if arrays.is_image else values
        values = values.reshape(-1, x.shape[-1]).T.astype(float)
        mean, std = values.mean(1), values.std(1)
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


def digest(*arrays: np.ndarray) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()[:16]
