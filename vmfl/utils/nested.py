"""Tensors inside tuples, lists and dicts, which is how models return several outputs."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def leaves(value: Any) -> Iterator[Any]:
    """Everything in `value` that is not itself a tuple, a list or a dict."""
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """`value` with each tensor replaced by `function` of it, and of the tensors at the same place in `others`."""
    if isinstance(value, Tensor):
        return function(value, *others)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_tensors(function, item, *(other[key] for other in others))
        return mapped
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, *same_place) for same_place in zip(value, *others, strict=True)]
        return _refilled(value, items)
    return value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with each of its `leaves` replaced by `function` of it."""
    if isinstance(value, dict):
        mapped = copy.copy(value)
        mapped.update((key, map_leaves(function, item)) for key, item in value.items())
        return mapped
    if isinstance(value, (tuple, list)):
        return _refilled(value, [map_leaves(function, item) for item in value])
    return function(value)


def _refilled(sequence: Any, items: list[Any]) -> Any:
    is_named_tuple = hasattr(sequence, "_fields")
    return type(sequence)(*items) if is_named_tuple else type(sequence)(items)


def tensors_like(form: Any, value: Any) -> list[Tensor]:
    """The tensors of `value`, in the order of those of `form`. The two have the same names, in any order."""
    return tensors_in(map_tensors(lambda _, tensor: tensor, form, value))


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """The opposite of `tensors_in`: `value` with these in place of its own."""
    given = iter(tensors)
    return map_tensors(lambda _: next(given), value)


def stacked(values: Sequence[Any]) -> Any:
    """Values of one form as one, whose tensors have a new first axis."""
    return map_tensors(lambda *same: torch.stack(same) if same[1:] else same[0][None], *values)


def unstacked(value: Any, count: int) -> list[Any]:
    """The opposite of `stacked`, as views."""
    if isinstance(value, Tensor):
        return [*value.unbind()]
    if not (isinstance(value, (tuple, list, dict)) and value):
        return [copy.copy(value) for _ in range(count)]
    if isinstance(value, dict):
        return [dict(zip(value, row, strict=True)) for row in unstacked([*value.values()], count)]
    return [_refilled(value, [*row]) for row in zip(*(unstacked(item, count) for item in value), strict=True)]


def on_host(value: Any) -> Any:
    """With NumPy arrays for its tensors, fetched in one wait for the device. Whole numbers must be under 2**53."""
    tensors = tensors_in(value)
    if not tensors:
        return value
    device = next((one.device for one in tensors if not one.is_cpu), tensors[0].device)
    flat = torch.cat([one.detach().flatten().to(device, torch.float64) for one in tensors]).cpu().numpy()
    pieces = np.split(flat, np.cumsum([one.numel() for one in tensors[:-1]]))
    kinds = (bool if one.dtype == torch.bool else float if one.is_floating_point() else np.int64 for one in tensors)
    arrays = zip(pieces, tensors, kinds, strict=True)
    return with_tensors(value, (piece.reshape(one.shape).astype(kind, copy=False) for piece, one, kind in arrays))
