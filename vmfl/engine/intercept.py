"""Replace some torch functions while a model's forward pass runs, without changing the model.

A *rule* says which functions to replace, and by what. One rule, for example, makes `F.dropout` draw from a lane's key.
"""

import types
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

Call = Callable[..., Any]
# A rule maps a torch function to its replacement, which gets `call` and then that function's arguments.
# `call(function, ...)` runs any torch function through the rules that come after it.
Rule = Mapping[Any, Call]
OTHERS = object()  # a rule's entry under this key is called, with no arguments, before each function that it lacks

# Attention hands itself whole to any active mode. This twin skips that hand-over, so rules reach the layers inside.
_attention = F.multi_head_attention_forward
_open_attention = types.FunctionType(
    _attention.__code__,
    {**_attention.__globals__, "has_torch_function": lambda _: False},
    argdefs=_attention.__defaults__,
)


class Intercept(TorchFunctionMode):
    def __init__(self, *rules: Rule) -> None:
        super().__init__()
        self.rules = [rule for rule in rules if rule]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _attention:
            with self:
                return _open_attention(*args, **(kwargs or {}))
        return self._call(0, func, *args, **(kwargs or {}))

    def _call(self, first: int, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        for position in range(first, len(self.rules)):
            rule = self.rules[position]
            if func in rule:
                return rule[func](partial(self._call, position + 1), *args, **kwargs)
            if OTHERS in rule:
                rule[OTHERS]()
        return func(*args, **kwargs)
