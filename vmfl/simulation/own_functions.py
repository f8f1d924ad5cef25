"""A user's own losses and metrics: how they are made and called, and how one is told from another."""

import hashlib
import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from vmfl.engine.factory import CPU
from vmfl.engine.generators import private_generators
from vmfl.engine.losses import Metric
from vmfl.engine.python_state import describe, faithful_copy, reachable
from vmfl.utils.choices import load
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.nested import map_tensors


def own_function(given: Any, device: torch.device = CPU) -> Any:
    """From a function, a module, a class of either, or a `file.py:name` of any of these."""
    function = load(given) if isinstance(given, str) else given
    if isinstance(function, type):
        try:
            function = function()
        except Exception as error:
            raise VmflError(
                f"{function.__name__} is a class that cannot be made without arguments, so give an instance of it "
                f"({brief(error)})"
            ) from error
    if not callable(function):
        raise VmflError(f"{given} is not a function of (outputs, targets)")
    return faithful_copy(function).to(device) if isinstance(function, nn.Module) else function


def own_metric(given: Any) -> Metric:
    """It gets its tensors on the host, so that it may use NumPy whatever the device."""
    function, targets_first = own_function(given), False
    with suppress(ValueError):  # a function written in C may have no signature
        targets_first = [*inspect.signature(function).parameters][:1] == ["y_true"]  # as in scikit-learn

    def metric(outputs: Any, targets: Tensor) -> Any:
        outputs, targets = map_tensors(lambda tensor: tensor.detach().cpu(), (outputs, targets))
        return function(targets, outputs) if targets_first else function(outputs, targets)

    return metric


def try_out(function: Metric, outputs: Any, targets: Tensor) -> Tensor:
    """A trial call. Its warnings would be about samples that the user never chose."""
    with private_generators(CPU), warnings.catch_warnings(action="ignore"):
        return torch.as_tensor(function(outputs, targets.clone()))


def function_hash(function: Any, call: Callable[[Any], object]) -> str:
    """Of its code and of the values that it holds or refers to, alike in every process.

    What changes during `call(function)`, such as a counter or a log, does not define the function and is left out.
    """
    before = _contents(function)
    with suppress(Exception):  # whether it works is checked elsewhere
        call(function)
    after = _contents(function)
    changed = tuple(f"{path}." for path in before if before[path] != after.get(path))
    kept = [f"{path}={text}" for path, text in before.items() if not f"{path}.".startswith(changed)]
    text = "\n".join(sorted(re.sub(r" at 0x\w+", "", line) for line in kept if not line.endswith("=0 items")))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _contents(function: Any) -> dict[str, str]:
    """A text for each value that can be reached from the function, by the path to it."""
    owner = getattr(function, "__self__", function)
    kinds = () if isinstance(owner, (nn.Module, partial)) else reversed(type(owner).__mro__)
    members = {name: one for kind in kinds for name, one in vars(kind).items()}  # of a callable object's class
    members = {name: one for name, one in members.items() if name == "__call__" or not name.startswith("__")}
    texts = describe(root := (function, members), outside=True)
    for path, value in reachable(root, outside=True):
        if isinstance(value, FunctionType) and not str(value.__module__).startswith("torch."):
            texts[path] = _code_text(value.__code__)
        elif path not in texts:
            texts[path] = value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__
    return texts


def _code_text(code: Any) -> str:
    """Of compiled code or one of its constants, wherever in whichever file it was written."""
    if isinstance(code, CodeType):
        return repr([code.co_code, code.co_names, *map(_code_text, code.co_consts)])
    return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)
