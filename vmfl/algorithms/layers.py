"""Finding the parts of a module that algorithms treat apart."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from vmfl.utils.errors import VmflError, unknown
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import nn


def _listed(given: Any) -> Any:
    return given if given is None else tuple(map(str, given if isinstance(given, (list, tuple)) else [given]))


Names = Annotated[tuple[str, ...] | None, BeforeValidator(_listed)]  # a setting with one name or several


def last_linear(module: nn.Module, setting: str) -> str:
    """The name of the head. `setting` is how a user would name another."""
    names = [name for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)]
    if not names:
        raise VmflError(f"the model has no nn.Linear layer to take for its head: set algorithm.{setting}")
    return names[-1]


def tensors_under(module: nn.Module, names: Collection[str]) -> list[str]:
    """The parameters and buffers that have these names, or lie within the layers that have them."""
    names = [names] if isinstance(names, str) else names
    every = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]

    def within(name: str) -> Iterable[int]:
        return [id(tensor) for own, tensor in every if name in ("", own) or own.startswith(f"{name}.")]

    layers = dict(module.named_modules(remove_duplicate=False))
    for name in names:
        if name not in layers and not within(name):
            raise unknown("layer or parameter", name, [*filter(None, layers), *dict(every)])
    chosen = {one for name in names for one in within(name)}  # a tied tensor goes by its first name
    return [name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if id(tensor) in chosen]
