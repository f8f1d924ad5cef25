"""The weights that a task's `init` gives its model to start from."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vmfl.engine.factory import CPU
from vmfl.engine.generators import private_generators
from vmfl.engine.pretrained import base_tensors, has_adapter
from vmfl.utils.errors import VmflError


def load_weights(module: nn.Module, source: Any) -> None:
    weights = _read(source)
    try:
        if has_adapter(module):
            _load_adapter(module, weights)
        else:
            module.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise VmflError(f"init does not fit the model: {' '.join(str(error).split())[:300]}") from error


def _load_adapter(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The base is shared, so it is never written to. `weights` may leave it out, or else must have the same."""
    state, base = module.state_dict(keep_vars=True), {*map(id, base_tensors(module).values())}
    fixed = {key for key, tensor in state.items() if id(tensor) in base}
    found = module.load_state_dict({key: weights[key] for key in weights if key not in fixed}, strict=False)
    if missing := [key for key in found.missing_keys if key not in fixed]:
        raise RuntimeError(f"it lacks {missing[0]}")
    if found.unexpected_keys:
        raise RuntimeError(f"the model has no {found.unexpected_keys[0]}")
    if other := [key for key in weights if key in fixed and not torch.equal(weights[key].cpu(), state[key])]:
        raise RuntimeError(f"it has another frozen base ({other[0]} differs); load that in the model's factory")


def saved_classes(source: Any, build: Callable[[int], nn.Module], classes: int) -> int:
    """The number of classes that `build` was given when these weights were saved, or `classes` if nothing tells."""
    saved = _shapes(_read(source))
    with private_generators(CPU):
        module = build(classes)
        now, base = _shapes(module.state_dict()), base_tensors(module)
        if all(saved.get(name) == shape for name, shape in now.items() if name not in base):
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
