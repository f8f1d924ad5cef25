"""Tensors inside tuples, lists and dicts, which is how models return several outputs."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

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
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    return value


def tensors_like(form: Any, value: Any) -> list[Tensor]:
    """The tensors of `value`, in the order of those of `form`. The two have the same names, in any order."""
    return tensors_in(map_tensors(lambda _, tensor: tensor, form, value))


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """The opposite of `tensors_in`: `value` with these in place of its own."""
    given = iter(tensors)
    return map_tensors(lambda _: next(given), value)
