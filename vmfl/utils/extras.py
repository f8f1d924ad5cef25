"""Libraries that only some users need, and that an extra of the package installs."""

from importlib import import_module
from types import ModuleType

from vmfl.utils.errors import VmflError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise VmflError(f"{purpose} needs {module}: in vmfl's folder, pip install '.[{extra}]'") from error
