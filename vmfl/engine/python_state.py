"""What a module or a loss holds besides parameters and buffers: attributes, lists, dicts and closures.

`copy.deepcopy` and `state_dict` both overlook some of it. This file finds it, copies it and describes it.
"""

import copy
import hashlib
import logging
import random
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

T = TypeVar("T")
SCALARS = (bool, int, float, complex, str, bytes, range, slice, np.generic, type(None))
_NOT_STATE = (ModuleType, logging.Logger, RemovableHandle)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEEPEST = 40


def reachable(root: Any, name: str = "", outside: bool = False) -> Iterator[tuple[str, Any]]:
    """Every value that can be reached from `root`, with the path to it.

    With `outside`, that includes the class attributes and global variables that the user's own code refers to.
    All copies of `root` share those.
    """
    seen: dict[int, Any] = {}  # holding each value keeps its id from being used again
    waiting = deque([(name, root, 0)])
    while waiting:
        path, value, depth = waiting.popleft()
        if isinstance(value, SCALARS):
            yield path, value
        elif id(value) not in seen and depth < _DEEPEST:
            seen[id(value)] = value
            yield path, value
            if not isinstance(value, _NOT_STATE):
                parts = [*_parts(value), *(_outside_parts(value) if outside else ())]
                waiting.extend((f"{path}.{key}" if path else str(key), part, depth + 1) for key, part in parts)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        yield from value.named_children()  # first, so that their paths are the names that users know
    if isinstance(value, dict):
        yield from list(value.items())
    elif isinstance(value, (list, tuple, deque)):
        yield from enumerate(list(value))
    elif isinstance(value, set):
        yield from enumerate(sorted(value, key=repr))
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), (value.__name__, value.__func__))
    elif isinstance(value, partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, FunctionType):
        yield "defaults", (value.__defaults__, value.__kwdefaults__)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield variable, cell.cell_contents
    if not isinstance(value, type):
        yield from list(getattr(value, "__dict__", {}).items())


def _outside_parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(_INSTALLED):
        yield from ((name, value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__)
    elif isinstance(value, nn.Module):
        for kind in type(value).__mro__:
            if not kind.__module__.startswith(("torch.", "builtins")):
                yield from ((name, item) for name, item in vars(kind).items() if not name.startswith("__"))


def faithful_copy(original: T) -> T:
    """A deep copy in which lambdas and hooks refer to the copy's own layers, not to the original's.

    It also keeps the hooks on parameters, and takes tensors that were derived from parameters (as by `weight_norm`).
    """
    values = [value for _, value in reachable(original)]
    copies: dict[int, Any] = {}  # by the id of what they copy: deepcopy looks here first
    cells: dict[int, tuple[CellType, CellType]] = {}  # the variables of closures, each with its copy
    functions = [value for value in values if isinstance(value, FunctionType) and "<" in value.__qualname__]
    for function in functions:
        closure = tuple(cells.setdefault(id(cell), (cell, CellType()))[1] for cell in function.__closure__ or ())
        copies[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    for value in values:
        if isinstance(value, ModuleType):
            copies[id(value)] = value
        elif isinstance(value, Tensor) and not value.is_leaf:
            copies[id(value)] = value.detach().clone()

    def copied(value: Any) -> Any:
        try:
            return copy.deepcopy(value, copies)
        except TypeError:  # such as a lock or an open file, which the copies then share
            return value

    with torch.enable_grad():  # a scripted module's copy would otherwise come out frozen
        result = copy.deepcopy(original, copies)
    for cell, twin in cells.values():
        with suppress(ValueError):
            twin.cell_contents = copied(cell.cell_contents)
    for function in functions:
        for attribute in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(copies[id(function)], attribute, copied(getattr(function, attribute)))
    if isinstance(original, nn.Module) and isinstance(result, nn.Module):
        for source, parameter in zip(original.parameters(), result.parameters(), strict=True):
            if not parameter.is_leaf:  # of a scripted module
                parameter.detach_().requires_grad_()
            before, after = gradient_hooks(source)
            for hook in before:
                parameter.register_hook(copied(hook))
            for hook in after:
                parameter.register_post_accumulate_grad_hook(copied(hook))
    return result


def gradient_hooks(parameter: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks that run before its gradient is stored, and after. PyTorch has no public way to list them."""
    before, after = (
        getattr(parameter, name, None) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    )
    return [*before.values()], [*after.values()]


def describe(root: Any, name: str = "", outside: bool = False) -> dict[str, str]:
    """The Python state of `root` as a text for each path, to compare with another such description."""
    found = list(reachable(root, name, outside))
    modules = [value for _, value in found if isinstance(value, nn.Module)]
    registered = {id(tensor) for one in modules for tensor in (*one.parameters(False), *one.buffers(False))}
    texts = {path: _text(value) for path, value in found if id(value) not in registered}
    return {path: text for path, text in texts.items() if text}


def _text(value: Any) -> str:
    if isinstance(value, (*SCALARS, Iterator)):
        return repr(value).partition(" at 0x")[0]
    if isinstance(value, (list, dict, set, deque)):
        return f"{len(value)} items"
    if isinstance(value, FunctionType):
        return value.__qualname__
    if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
        return repr(value.__reduce__()[2] or value.bit_generator.state)  # type: ignore[union-attr]
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    return ""
