"""Settings that are checked on the way in, and the choices among them that a configuration makes by name."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, SupportsIndex

from pydantic import BaseModel, ConfigDict, model_validator

from vmfl.utils.errors import VmflError, brief, unknown

OBJECT = "<python object"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = {name.lower(): name for name in cls.model_fields}
        settings = {fields.get(str(key).lower(), str(key).lower()): value for key, value in given.items()}
        for key, value in settings.items():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
            if isinstance(value, bool) and cls.model_fields[key].annotation in (int, float, int | None, float | None):
                raise VmflError(f"{key} must be a number, not {str(value).lower()}")
        return settings


class Choice(Settings):
    """One of several ways to do something. Its fields are its settings, and its docstring's first line its summary."""

    name: ClassVar[str]
    _reference: str | None = None  # the `file.py:name` that it was loaded by

    @classmethod
    def summary(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]

    def declares(self, name: str) -> Any:
        """A class attribute, unless it is only inherited: a subclass may have changed what it promises."""
        return vars(type(self)).get(name)

    def overrides(self, base: type, *methods: str) -> bool:
        """Whether it has its own version of any of these methods of `base`."""
        return any(getattr(type(self), method) is not getattr(base, method) for method in methods)

    def __setattr__(self, name: str, value: Any) -> None:
        """A value kept on the object would be in no checkpoint, and shared by the runs of a sweep."""
        if name not in self.__private_attributes__:
            raise VmflError(
                f"{type(self).__name__} cannot set self.{name}: vmfl's choices are immutable. Keep what "
                "changes in the state that `init` returns, and declare a setting as a field, as in `size: int = 2`"
            )
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """One from a user's file goes to another process by name, since that process cannot import its class."""
        if self._reference:
            return choose, (self.described(), "choice", Choice, {})
        return super().__reduce_ex__(protocol)

    def described(self) -> dict[str, Any]:
        """As a configuration file gives it."""
        builtin = type(self).__module__.startswith("vmfl.")
        name = self._reference or (self.name if builtin else placeholder(type(self)))
        return {"name": name, **self.model_dump(mode="json")}


def placeholder(value: Any) -> str:
    """What stands in a saved configuration for an object that only the calling program can give."""
    return f"{OBJECT} {getattr(value, '__name__', type(value).__name__)}>"


def named(*choices: type[Choice]) -> dict[str, Any]:
    return {choice.name: choice for choice in choices}


def choose(given: Any, kind: str, base: type[Choice], known: Mapping[str, Any]) -> Any:
    """From a name, `file.py:name`, a mapping with `name` and settings, or a class or instance of `base`."""
    settings = (
        {str(key).lower(): value for key, value in given.items()} if isinstance(given, Mapping) else {"name": given}
    )
    found = name = settings.pop("name")
    if isinstance(name, str):
        found = load(name) if is_reference(name) else known.get(name.lower())
        if found is None:
            raise unknown(kind, name, known)
    if isinstance(found, base):
        choice = type(found)(**dict(found) | settings)
        choice._reference = found._reference
    elif isinstance(found, type) and issubclass(found, base):
        choice = found(**settings)
    else:
        raise VmflError(f"{name!r} is not a {kind}: it must be a subclass of {base.__name__}")
    if isinstance(name, str) and is_reference(name):
        choice._reference = name
    return choice


def is_reference(text: str) -> bool:
    return ":" in text or text.endswith(".py") or text.startswith(OBJECT)


def load(reference: str) -> Any:
    """The object at `file.py:name` or `package.module:name`."""
    if reference.startswith(OBJECT):
        raise VmflError("this was given as a Python object: pass it again, as in vmfl.resume(folder, {key: object})")
    where, _, name = reference.rpartition(":")
    if not where or not name.isidentifier():
        raise VmflError(f"'{reference}' lacks the name of what to take from it, as in file.py:name")
    if where.endswith(".py") and not Path(where).is_file():
        raise VmflError(f"no such file: {where}")
    try:
        module = _load_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise VmflError(f"cannot import {where}: {brief(error)}") from error
    if not hasattr(module, name):
        raise unknown(f"name in {where}", name, (key for key in vars(module) if not key.startswith("_")))
    return getattr(module, name)


def source_hash(reference: str) -> str:
    """Of the file that a reference points into."""
    load(reference)
    where = reference.rpartition(":")[0]
    path = where if where.endswith(".py") else sys.modules[where].__file__
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16] if path else ""


def _load_file(path: Path) -> Any:
    source = path.read_bytes()
    name = "vmfl_user_" + hashlib.sha256(os.fsencode(path.resolve()) + source).hexdigest()[:16]
    if name not in sys.modules:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        module.__file__ = str(path)
        sys.modules[name] = module
        if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
            sys.path.append(str(path.parent))
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
