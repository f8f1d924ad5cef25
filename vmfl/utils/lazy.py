"""`torch`, imported on first use, for the modules that a configuration is checked against."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]

if TYPE_CHECKING:
    import torch
else:

    class _Torch:
        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):  # tools that inspect a module's globals must not set off the import
                raise AttributeError(name)
            self.__dict__[name] = value = getattr(import_module("torch"), name)
            return value

    torch = _Torch()
