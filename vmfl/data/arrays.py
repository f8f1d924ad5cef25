"""A data set on the host, whatever it was read from."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Arrays:
    """Checked, with both splits present. uint8 images are NHWC; any other input is as the model will see it."""

    x_train: np.ndarray
    y_train: np.ndarray  # int64 class indices from 0, or float32 targets
    x_test: np.ndarray
    y_test: np.ndarray
    classes: tuple[str, ...] | None  # the label behind each index; None for regression
    owners: np.ndarray | None = None  # [train] int64 index into `owner_names`
    owner_names: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()  # the features' names, if the data came from a table
    # [test] int64 index into `owner_names`, or -1 for a sample whose owner has no training samples.
    test_owners: np.ndarray | None = None
    x_val: np.ndarray | None = None  # a validation split, if the data has one, in the same form as the test split
    y_val: np.ndarray | None = None
    by_client: bool = False  # whether the source is stored client by client, so that its own clients are the default
    held_out: np.ndarray | None = None  # [samples of the source]: which became the test split, if it had none

    @property
    def is_image(self) -> bool:
        return self.x_train.dtype == np.uint8 and self.x_train.ndim == 4
