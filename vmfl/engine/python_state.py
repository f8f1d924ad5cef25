"""What a module or a loss holds besides parameters and buffers: attributes, lists, dicts and closures.

`copy.deepcopy` and `state_dict` both overlook some of it. This file finds it, copies it and describes it.
"""

import copy
import hashlib
import logging
import random
import sys
import sysconfig
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from operator import length_hint
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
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


def reachable(root: Any, outside: bool = False) -> Iterator[tuple[str, Any]]:
    """Every value that can be reached from `root`, with the path to it.

    With `outside`, that includes the class attributes and global variables that the user's own code refers to.
    All copies of `root` share those.
    """
    seen: dict[int, Any] = {}  # holding each value keeps its id from being used again
    waiting = deque([("", root, 0)])
    while waiting:
        path, value, depth = waiting.popleft()
        if isinstance(value, SCALARS):
            yield path, value
        elif id(value) not in seen and depth < _DEEPEST:
            seen[id(value)] = value
            yield path, value
            is_empty = type(value) in (dict, OrderedDict, set) and not value  # as most of a module's attributes are
            if not (is_empty or isinstance(value, _NOT_STATE)):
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
    elif isinstance(value, Tensor):
        yield from enumerate(hook for hooks in gradient_hooks(value) for hook in hooks)
    elif isinstance(value, partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, FunctionType):
        yield "defaults", (value.__defaults__, value.__kwdefaults__)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield variable, cell.cell_contents
    if not isinstance(value, type):
        yield from list(getattr(value, "__dict__", {}).items())
        yield from ((name, getattr(value, name, None)) for name in _slots_of(value.__class__))


@lru_cache(maxsize=256)
def _slots_of(kind: type) -> list[str]:
    attributes = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for own in attributes for name, one in own.items() if isinstance(one, MemberDescriptorType)]


def _outside_parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, FunctionType):
        if not value.__code__.co_filename.startswith(_INSTALLED):
            names = value.__code__.co_names
            yield from ((name, value.__globals__[name]) for name in names if name in value.__globals__)
        return
    for kind in filter(_is_users_class, (value if isinstance(value, type) else type(value)).__mro__):
        members = {name: one for name, one in vars(kind).items() if name == "__call__" or not name.startswith("__")}
        yield from ((f"{kind.__name__}.{name}", one) for name, one in members.items())


@lru_cache(maxsize=256)
def _is_users_class(kind: type) -> bool:
    """And not one of Python, of an installed library or of vmfl."""
    package = kind.__module__.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in (*sys.stdlib_module_names, "vmfl") and not path.startswith(_INSTALLED)


def tensors_within(value: Any) -> list[Tensor]:
    """In any kind of object, such as a dataclass that a model returns."""
    return [one for _, one in reachable(value) if isinstance(one, Tensor)]


def faithful_copy(original: T, shared: Mapping[int, Any] | None = None) -> T:
    """A deep copy in which lambdas, hooks and weak references lead to the copy's own layers, not to the original's.

    Its parameters also keep their hooks, their attributes and any memory that they share. `shared` has, by their
    ids, what to use in place of copies of some values.
    """
    copies = dict(shared or {})  # by the id of what they copy: deepcopy looks here first
    values = [value for _, value in reachable(original) if id(value) not in copies]

    def copied(value: Any) -> Any:
        try:
            return copy.deepcopy(value, copies)
        except TypeError:  # such as a lock or an open file, which the copies then share
            return value

    # What deepcopy would get wrong is made first, as an empty shell, and filled in once all the rest has its copy.
    cells: dict[int, tuple[CellType, CellType]] = {}  # the variables of closures, each with its copy
    functions = [value for value in values if isinstance(value, FunctionType) and "<" in value.__qualname__]
    for function in functions:
        closure = tuple(cells.setdefault(id(cell), (cell, CellType()))[1] for cell in function.__closure__ or ())
        copies[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    modules = {id(value): value for value in values if isinstance(value, nn.Module)}
    weakly_held = {}
    for value in values:
        if isinstance(value, ModuleType):
            copies[id(value)] = value
        elif type(value) is nn.Parameter:
            copies[id(value)] = nn.Parameter(copied(value.detach()), value.requires_grad)
        elif isinstance(value, Tensor) and not value.is_leaf:  # derived from parameters, as by `weight_norm`
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, weakref.ref) and (target := id(value())) in modules:
            weakly_held[target] = modules[target]
            copies[id(value)] = weakref.ref(copies.setdefault(target, object.__new__(type(modules[target]))))

    with torch.enable_grad():  # a scripted module's copy would otherwise come out frozen
        result = copy.deepcopy(original, copies)
        for module in weakly_held.values():
            vars(copies[id(module)]).update(copy.deepcopy(vars(module), copies))
    for cell, twin in cells.values():
        with suppress(ValueError):
            twin.cell_contents = copied(cell.cell_contents)
    for function in functions:
        for attribute in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(copies[id(function)], attribute, copied(getattr(function, attribute)))
    for source in (value for value in values if type(value) is nn.Parameter):
        parameter, (before, after) = copies[id(source)], gradient_hooks(source)
        vars(parameter).update(copied(vars(source)))
        for hook in before:
            parameter.register_hook(copied(hook))
        for hook in after:
            parameter.register_post_accumulate_grad_hook(copied(hook))
    for parameter in result.parameters() if isinstance(result, nn.Module) else ():
        if not parameter.is_leaf:  # of a scripted module
            parameter.detach_().requires_grad_()
    return result


def gradient_hooks(parameter: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks that run before its gradient is stored, and after. PyTorch has no public way to list them."""
    before, after = (
        getattr(parameter, name, None) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    )
    return [*before.values()], [*after.values()]


def describe(root: Any, model: nn.Module | None = None, outside: bool = False) -> dict[str, str]:
    """The Python state of `root` as a text for each path, without the parameters and buffers of `model`."""
    registered = {*map(id, model.parameters()), *map(id, model.buffers())} if model is not None else set()
    texts = {path: _text(value) for path, value in reachable(root, outside) if id(value) not in registered}
    return {path: text for path, text in texts.items() if text}


def _text(value: Any) -> str:
    if isinstance(value, SCALARS):
        return repr(value)
    if isinstance(value, Iterator):
        return f"{repr(value).partition(' at 0x')[0]}, {length_hint(value)} left"
    if isinstance(value, (list, dict, set, deque)):
        return f"{len(value)} items"
    if isinstance(value, FunctionType):
        return value.__qualname__
    if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
        return repr(value.__reduce__()[2] or value.bit_generator.state)  # type: ignore[union-attr]
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        value = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    return ""
