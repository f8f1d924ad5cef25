"""From samples as they were read to `Arrays`: the checks, class indices, owners and the hold-out."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vmfl.data import mapped
from vmfl.data.arrays import Arrays, Packing
from vmfl.utils.errors import VmflError

log = logging.getLogger("vmfl")

HOLD_OUT = 0.2
SPLIT_NAMES = {"train": "training", "test": "test", "val": "validation"}  # as messages call them
CHANNELS = (1, 3, 4)
# What programs write for a missing word. Letter case counts, since Na is sodium, and "none" can be a real answer.
MISSING_WORDS = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")


@dataclass(frozen=True)
class Split:
    """Samples as they were read, unchecked."""

    source: str  # what messages call them
    x: Any  # an array, or `Inputs` until they are packed
    y: np.ndarray
    owners: np.ndarray | None = None
    columns: tuple[str, ...] = ()
    rows: np.ndarray | None = None  # each sample's row in its table
    gaps: np.ndarray | None = None  # [samples, features]: true where a table's cell is still to be filled
    by_client: bool = False  # whether the source is stored client by client, as LEAF's is
    is_text: bool = False  # whether inputs and labels are characters
    classes: tuple[str, ...] | None = None  # if the labels are already indices into these
    packing: Packing | None = None

    def refuse(self, bad: np.ndarray, problem: str, first: int = 0) -> None:
        """Raise for the first sample with a true entry in `bad` [samples, ...], which begins at sample `first`."""
        if bad.any():
            index = first + int(bad.reshape(len(bad), -1).any(1).argmax())
            place = f"row {index} (from 0)" if self.rows is None else f"row {self.rows[index]}"
            raise VmflError(f"{self.source}, {place}: {problem}")


def assemble(given: Mapping[str, Split], regression: bool | None) -> Arrays:
    """Check the splits, number their classes and owners, and hold out a test split if there is none.

    `given` has the split `train` first, and perhaps `test` and `val`.
    """
    train, splits = given["train"], list(given.values())
    for split in splits:
        _check(split, needs_owners=split is train)
    xs = {name: _inputs(split) for name, split in given.items()}
    for name, split in given.items():
        _check_alike(split, SPLIT_NAMES[name], xs[name], xs["train"], train.y)
    labels, classes = _labels(splits, regression)
    ys = dict(zip(given, labels, strict=True))
    by_class = classes is not None and ys["train"].ndim == 1
    (owners,), owner_names = ([None], ()) if train.owners is None else _number([train.owners])

    held = None
    if "test" in given:
        test_owners = _test_owners(given["test"], owner_names)
    else:
        if len(train.y) < 2:
            raise VmflError(f"{train.source}: one sample is too few to hold out a test split")
        held = _hold_out(owners if owners is not None else ys["train"] if by_class else np.zeros(len(train.y), int))
        for arrays in (xs, ys):
            arrays["train"], arrays["test"] = (mapped.selected(arrays["train"], mask) for mask in (~held, held))
        test_owners = None
        if owners is not None:
            present = np.unique(owners[~held])  # an owner whose only sample was held out is no client
            numbers = np.full(len(owner_names), -1)
            numbers[present] = np.arange(len(present))
            owners, test_owners = numbers[owners[~held]], numbers[owners[held]]
            owner_names = tuple(owner_names[index] for index in present)
    if train.gaps is not None:
        _fill(xs, train)
    for name in list(given)[1:] if classes and by_class and not train.is_text else ():
        _check_test_classes(ys["train"], ys[name], classes or (), given[name].source, SPLIT_NAMES[name])
    return Arrays(
        xs["train"],
        ys["train"],
        xs["test"],
        ys["test"],
        classes,
        owners,
        owner_names,
        train.columns,
        test_owners=test_owners,
        x_val=xs.get("val"),
        y_val=ys.get("val"),
        by_client=train.by_client,
        held_out=held,
        packing=train.packing,
    )


def _check_alike(split: Split, name: str, x: np.ndarray, x_train: np.ndarray, y_train: np.ndarray) -> None:
    """A split must have the training split's shapes, and its kind of inputs: pixels, other integers or fractions."""
    for what, own, training in (("inputs", x, x_train), ("labels", split.y, y_train)):
        if own.shape[1:] != training.shape[1:]:
            raise VmflError(
                f"{split.source}: the {name} {what} have shape {own.shape[1:]}, "
                f"but the training {what} have {training.shape[1:]}"
            )
    if (x.dtype == np.uint8, x.dtype.kind == "f") != (x_train.dtype == np.uint8, x_train.dtype.kind == "f"):
        raise VmflError(f"{split.source}: the {name} inputs are {x.dtype}, but the training ones are {x_train.dtype}")


def _labels(splits: list[Split], regression: bool | None) -> tuple[list[np.ndarray], tuple[str, ...] | None]:
    """Each split's labels as the loss takes them, and the names of the classes if they are classes."""
    if splits[0].classes:
        return [split.y for split in splits], splits[0].classes
    width = splits[0].y.shape[-1]
    if regression is False and all(_is_one_hot(split, width) for split in splits):
        return [split.y.argmax(1).astype(np.int64) for split in splits], tuple(map(str, range(width)))
    if regression is None:
        regression = _are_values(splits)
    return ([_targets(split) for split in splits], None) if regression else _classes(splits)


def _test_owners(test: Split, owner_names: Sequence[str]) -> np.ndarray | None:
    """Each test sample's index into `owner_names`, or -1. None unless some of the samples belong to those owners."""
    if test.owners is None or not owner_names:
        return None
    (codes,), names = _number([test.owners])
    numbers = {name: number for number, name in enumerate(owner_names)}
    owners = np.array([numbers.get(name, -1) for name in names], np.int64)[codes]
    if strangers := [repr(name) for name in names if name not in numbers]:
        log.warning(
            f"{test.source}: {(owners < 0).sum():,} of {len(owners):,} test samples are of clients that have no "
            f"training samples ({listed(strangers, 3)}), so they count only in the test split as a whole"
        )
    return owners if (owners >= 0).any() else None


def listed(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    texts = [text if len(text) <= 40 else f"{text[:37]}..." for text in map(str, names)]
    return ", ".join(texts[:most] + ["..."] * (len(texts) > most))


def _fill(xs: Mapping[str, np.ndarray], train: Split) -> None:
    """Replace each NaN, in place, by its column's median over the training samples alone."""
    x_train = xs["train"]
    for column in np.flatnonzero(np.any([np.isnan(x).any(0) for x in xs.values()], 0)):
        if np.isnan(x_train[:, column]).all():
            raise VmflError(
                f"{train.source}: column '{train.columns[column]}' has no value among the training rows to fill "
                "its gaps with; add it to the task's ignore_columns"
            )
        median = np.nanmedian(x_train[:, column])
        for x in xs.values():
            x[np.isnan(x[:, column]), column] = median


def _check_test_classes(
    y_train: np.ndarray, y_test: np.ndarray, classes: Sequence[str], source: str, kind: str
) -> None:
    """A class that training never shows cannot be predicted. Usually the two splits name their classes differently."""
    unseen = ~np.isin(y_test, y_train)
    if not unseen.any():
        return
    new, known = ([classes[index] for index in np.unique(y)] for y in (y_test[unseen], y_train))
    problem = (
        f"{source}: {unseen.sum():,} of {len(unseen):,} {kind} samples are of classes that never occur in training "
        f"({listed(new)}; training has {listed(known)})"
    )
    words = [{name.casefold().strip(". ") for name in names if len(name) > 2} for names in (new, known)]
    if unseen.mean() >= 0.5 or words[0] & words[1]:  # Cat and cat are surely one class
        raise VmflError(f"{problem}; give each class the same label in both splits")
    log.warning(problem)


def _is_one_hot(split: Split, width: int) -> bool:
    """Whether each label is a row of `width` zeros with a single 1, and not a class for each step of a sequence."""
    x, y = split.x, split.y
    if y.shape[1:] != (width,) or width < 2 or y.dtype.kind == "U":
        return False
    is_sequence = x.dtype != np.uint8 and (x.ndim == 3 or x.dtype.kind == "i") and x.shape[1:2] == (width,)
    if split.packing:
        is_sequence = any(field.shape[:1] == (width,) and field.kind != "image" for field in split.packing.fields)
    return not is_sequence and bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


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


def check_lengths(split: Split) -> None:
    inputs = len(split.x) if getattr(split.x, "ndim", 1) else 0
    for what, values in (("label", split.y), ("client", split.owners)):
        if values is not None and (count := len(values) if values.ndim and values.size else 0) != inputs:
            raise VmflError(f"{split.source}: there are {inputs} inputs but {count} {what}s")


def _check(split: Split, needs_owners: bool) -> None:
    """Without `needs_owners`, a sample whose owner is missing belongs to no client."""
    if not split.x.ndim or not split.x.size:
        raise VmflError(f"{split.source}: there are no samples")
    if split.x.dtype.kind not in "biuf":
        raise VmflError(f"{split.source}: the inputs must be numbers, not {split.x.dtype}; turn text into token ids")
    if split.owners is not None and split.owners.ndim != 1:
        raise VmflError(f"{split.source}: the clients must be one id a sample, not of shape {split.owners.shape}")
    check_lengths(split)
    for what, values in (("label", split.y), ("client", split.owners)):
        if values is None or (what == "client" and not needs_owners):
            continue
        if values.dtype.kind == "f":
            split.refuse(~np.isfinite(values), f"the {what} is missing or not finite")
        elif values.dtype.kind == "U":
            split.refuse(values == "", f"the {what} is missing (empty, or a word such as NA)")
        elif values.dtype.kind not in "biu":
            raise VmflError(f"{split.source}: the {what}s must be numbers or text, not {values.dtype}")


def _float32(split: Split, values: np.ndarray, what: str, first: int = 0) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    split.refuse(~np.isfinite(values), f"{what} is missing, infinite or too large for float32", first)
    return values


def _inputs(split: Split) -> np.ndarray:
    """They are checked a block at a time, and copied only if their type or their layout must change."""
    x, dtype = channels_last(split.x), split.x.dtype.newbyteorder("=")
    for rows in mapped.blocks(x) if dtype.kind == "f" else ():
        _float32(split, x[rows], "an input value", rows.start)
    if dtype.kind == "f" and dtype != np.float16 and not split.packing:  # which may need float64 for large ids
        dtype = np.dtype(np.float32)
    if x.dtype != dtype or not x.flags.c_contiguous:
        stored = x
        x = mapped.rewritten(stored, lambda rows: stored[rows].astype(dtype, order="C"))
    if split.gaps is not None:  # they are filled once it is known which samples are for training
        x = np.ascontiguousarray(np.where(split.gaps, np.float32("nan"), x))
    return x


def _targets(split: Split) -> np.ndarray:
    if split.y.dtype.kind == "U":
        raise VmflError(
            f"{split.source}: regression needs numbers, but the labels are text such as '{split.y.flat[0]}'"
        )
    return _float32(split, split.y, "the target")


def _classes(splits: Sequence[Split]) -> tuple[list[np.ndarray], tuple[str, ...]]:
    for split in splits:
        if split.y.dtype.kind == "f":
            advice = "for regression, set the task's loss to mse"
            if split.y.ndim == 2 and np.allclose(split.y.sum(1), 1):
                advice = "for soft labels, give their argmax, or a loss of your own with `targets: values`"
            split.refuse(split.y % 1 != 0, f"the label is not a whole number; {advice}")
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
