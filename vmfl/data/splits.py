"""From samples as they were read to `Arrays`: the checks, class indices, owners and the hold-out."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from vmfl.data.arrays import Arrays
from vmfl.utils.errors import VmflError

HOLD_OUT = 0.2
CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Split:
    """Samples as they were read, unchecked."""

    source: str  # what messages call them
    x: np.ndarray
    y: np.ndarray
    owners: np.ndarray | None = None
    columns: tuple[str, ...] = ()
    rows: np.ndarray | None = None  # each sample's row in its table

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise for the first sample with a true entry in `bad` [samples, ...], if there is one."""
        if bad.any():
            index = int(bad.reshape(len(bad), -1).any(1).argmax())
            place = f"row {index} (from 0)" if self.rows is None else f"row {self.rows[index]}"
            raise VmflError(f"{self.source}, {place}: {problem}")


def assemble(train: Split, test: Split | None, regression: bool | None) -> Arrays:
    """Check the splits, number their classes and owners, and hold out a test split if there is none."""
    splits = [train] if test is None else [train, test]
    for split in splits:
        _check(split)
    xs = [_inputs(split) for split in splits]
    for what, arrays in (("inputs", xs), ("labels", [split.y for split in splits])):
        if arrays[0].shape[1:] != arrays[-1].shape[1:]:
            raise VmflError(
                f"{splits[-1].source}: the test {what} have shape {arrays[-1].shape[1:]}, "
                f"but the training {what} have {arrays[0].shape[1:]}"
            )
    if (xs[0].dtype == np.uint8, xs[0].dtype.kind == "f") != (xs[-1].dtype == np.uint8, xs[-1].dtype.kind == "f"):
        raise VmflError(
            f"{splits[-1].source}: the test inputs are {xs[-1].dtype}, but the training ones are {xs[0].dtype}"
        )

    if regression is None:
        regression = _are_values(splits)
    ys, classes = ([_targets(split) for split in splits], None) if regression else _classes(splits)
    (owners,), owner_names = ([None], ()) if train.owners is None else _number([train.owners])

    if test is None:
        if len(train.y) < 2:
            raise VmflError(f"{train.source}: one sample is too few to hold out a test split")
        by_class = classes is not None and ys[0].ndim == 1
        held = _hold_out(owners if owners is not None else ys[0] if by_class else np.zeros(len(ys[0]), int))
        xs, ys = [xs[0][~held], xs[0][held]], [ys[0][~held], ys[0][held]]
        if owners is not None:
            present, owners = np.unique(owners[~held], return_inverse=True)
            owner_names = tuple(owner_names[index] for index in present)
    return Arrays(xs[0], ys[0], xs[1], ys[1], classes, owners, owner_names, train.columns)


def _are_values(splits: list[Split]) -> bool:
    """Whether targets are numbers to predict. Whole numbers with gaps could be either, and classes get renumbered."""
    labels = np.unique(np.concatenate([split.y.ravel() for split in splits]))
    if labels.dtype.kind not in "fiu" or (labels.dtype.kind != "f" and splits[0].y.shape[1:] not in ((), (1,))):
        return False
    if labels.dtype.kind == "f" and (not splits[0].columns or (labels % 1).any()):
        return True
    if (labels != np.arange(len(labels))).any():
        raise VmflError(f"{splits[0].source}: with a loss of your own, set the task's `targets` to classes or values")
    return False


def channels_last(x: np.ndarray) -> np.ndarray:
    """uint8 images as NHWC, from NHW or from what can only be NCHW. Any other array is returned as it is."""
    if x.dtype == np.uint8 and x.ndim == 3:
        return x[..., None]
    if x.dtype == np.uint8 and x.ndim == 4 and x.shape[1] in CHANNELS and x.shape[3] not in CHANNELS:
        return x.transpose(0, 2, 3, 1)
    return x


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort by value if all the names are numbers, else as text in which runs of digits count as numbers."""
    names = sorted(names)
    try:
        return sorted(names, key=float)
    except ValueError:
        return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _check(split: Split) -> None:
    if not split.x.ndim or not split.x.size:
        raise VmflError(f"{split.source}: there are no samples")
    if split.x.dtype.kind not in "biuf":
        raise VmflError(f"{split.source}: the inputs must be numbers, not {split.x.dtype}; turn text into token ids")
    if split.owners is not None and split.owners.ndim != 1:
        raise VmflError(f"{split.source}: the clients must be one id a sample, not of shape {split.owners.shape}")
    for what, values in (("label", split.y), ("client", split.owners)):
        if values is None:
            continue
        if (count := len(values) if values.ndim and values.size else 0) != len(split.x):
            raise VmflError(f"{split.source}: there are {len(split.x)} inputs but {count} {what}s")
        if values.dtype.kind == "f":
            split.refuse(~np.isfinite(values), f"the {what} is missing or not finite")
        elif values.dtype.kind == "U":
            split.refuse(values == "", f"the {what} is missing")
        elif values.dtype.kind not in "biu":
            raise VmflError(f"{split.source}: the {what}s must be numbers or text, not {values.dtype}")


def _float32(split: Split, values: np.ndarray, what: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    split.refuse(~np.isfinite(values), f"{what} is missing, infinite or too large for float32")
    return values


def _inputs(split: Split) -> np.ndarray:
    x = split.x.astype(split.x.dtype.newbyteorder("="), copy=False)
    if x.dtype == np.float16:
        split.refuse(~np.isfinite(x), "an input value is missing or infinite")
    elif x.dtype.kind == "f":
        x = _float32(split, x, "an input value")
    return np.ascontiguousarray(channels_last(x))


def _targets(split: Split) -> np.ndarray:
    if split.y.dtype.kind == "U":
        raise VmflError(
            f"{split.source}: regression needs numbers, but the labels are text such as '{split.y.flat[0]}'"
        )
    return _float32(split, split.y, "the target")


def _classes(splits: Sequence[Split]) -> tuple[list[np.ndarray], tuple[str, ...]]:
    for split in splits:
        if split.y.dtype.kind == "f":
            split.refuse(
                split.y % 1 != 0, "the label is not a whole number; for regression, set the task's loss to mse"
            )
    if splits[0].y.shape[1:] in ((), (1,)):
        return _number([split.y.reshape(-1) for split in splits])
    if any(split.y.dtype.kind == "U" for split in splits):
        raise VmflError(f"{splits[0].source}: labels with several axes must be class indices, not text")
    ys = [split.y.astype(np.int64, copy=False) for split in splits]
    if ys[0].max() < 0:
        raise VmflError(f"{splits[0].source}: every label is negative, and so ignored")
    return ys, tuple(map(str, range(max(int(y.max()) for y in ys) + 1)))


def _number(columns: Sequence[np.ndarray]) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Replace each value by its index among the names of all the columns' values, in natural order."""
    found = [np.unique(column, return_inverse=True) for column in columns]
    names = [
        [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values.tolist()]
        for values, _ in found
    ]
    index = {name: position for position, name in enumerate(natural_order(set().union(*names)))}
    codes = [np.array([index[name] for name in own], np.int64)[at] for own, (_, at) in zip(names, found, strict=True)]
    return codes, tuple(index)


def _hold_out(groups: np.ndarray) -> np.ndarray:
    """A fixed mask of test samples, from each group in proportion. Where it can, each group keeps one to train on."""
    order = np.random.RandomState(0).permutation(len(groups))  # NumPy never changes the legacy generator's stream
    shuffled = groups[order]
    sizes = np.bincount(groups)
    rank = np.argsort(np.argsort(shuffled, kind="stable")) - (sizes.cumsum() - sizes)[shuffled]  # within the group
    turn = np.where(rank + 1 < sizes[shuffled], (rank + 0.5) / sizes[shuffled], 1)
    held = np.zeros(len(groups), bool)
    held[order[np.argsort(turn, kind="stable")[: max(1, round(HOLD_OUT * len(groups)))]]] = True
    return held
