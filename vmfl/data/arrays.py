"""A data set on the host, whatever it was read from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vmfl.data.inputs import TOKENS


@dataclass(frozen=True)
class Field:
    """One of a sample's inputs, within the row that holds them all."""

    name: str | int  # a keyword of the model, or a position among its arguments
    shape: tuple[int, ...]
    kind: str  # float, int, bool, or image: channels first, from 0 to 255
    padded: bool  # along its first axis. In the row, its real length then follows it


@dataclass(frozen=True)
class Packing:
    """What a row holds, from left to right."""

    fields: tuple[Field, ...]

    @property
    def names(self) -> list[str | int]:
        return [field.name for field in self.fields]

    @property
    def sequence(self) -> Field | None:
        """The padded input that a mask is made for: the token ids, or else the first."""
        padded = [field for field in self.fields if field.padded]
        return min(padded, key=lambda field: field.name != TOKENS, default=None)

    @property
    def input_shape(self) -> Any:
        """As a model's factory gets it: a dict or a tuple of shapes, or the shape of a single sequence."""
        shapes = {field.name: field.shape for field in self.fields}
        return shapes[0] if self.names == [0] else tuple(shapes.values()) if 0 in shapes else shapes

    def __str__(self) -> str:
        return ", ".join(f"{field.name!r} ({field.kind} of shape {field.shape})" for field in self.fields)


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
    packing: Packing | None = None  # if each row of the inputs holds several, or a padded sequence

    @property
    def has_one_class_each(self) -> bool:
        """As opposed to a number, or a label at each position of a sequence or an image."""
        return bool(self.classes) and self.y_train.ndim == 1

    @property
    def is_image(self) -> bool:
        return self.x_train.dtype == np.uint8 and self.x_train.ndim == 4
