"""The weights that a task's `init` gives its model to start from."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vmfl.engine.factory import CPU
from vmfl.engine.generators import private_generators
from vmfl.utils.errors import VmflError


def load_weights(module: nn.Module, source: Any) -> None:
    weights = _read(source)
    try:
        module.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise VmflError(f"init does not fit the model: {' '.join(str(error).split())[:300]}") from error


def saved_classes(source: Any, build: Callable[[int], nn.Module], classes: int) -> int:
    """The number of classes that `build` was given when these weights were saved, or `classes` if nothing tells."""
    saved = _shapes(_read(source))
    with private_generators(CPU):
        now = _shapes(build(classes).state_dict())
        if all(saved.get(name) == shape for name, shape in now.items()):
            return classes
        wider = _shapes(build(classes + 1).state_dict())
    for name, shape in now.items():
        for size, wider_size, saved_size in zip(shape, wider.get(name, ()), saved.get(name, ()), strict=False):
            if wider_size == size + 1:  # an axis with an entry for each class
                return classes + saved_size - size
    return classes


def _shapes(weights: Any) -> dict[str, torch.Size]:
    items = weights.items() if isinstance(weights, Mapping) else ()
    return {name: one.shape for name, one in items if isinstance(one, Tensor) and not nn.parameter.is_lazy(one)}


def _read(source: Any) -> Any:
    if not isinstance(source, str):
        return source
    if not Path(source).is_file():
        raise VmflError(f"init: no such file: {source}")
    try:
        return torch.load(source, map_location="cpu", weights_only=True)
    except Exception as error:
        raise VmflError(f"init: {source} is not a plain state_dict saved with torch.save") from error
