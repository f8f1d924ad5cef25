"""From a preset, a YAML file or a mapping, with overrides by dotted key, to checked configurations."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vmfl.config.conflicts import refuse_overruled
from vmfl.config.hints import hint
from vmfl.config.schema import CHOICES, PATH_KEYS, Config, validated
from vmfl.config.yaml_text import parse
from vmfl.data.given import spelled_out
from vmfl.data.known import is_known
from vmfl.utils.choices import OBJECT, Choice
from vmfl.utils.errors import UnknownName, VmflError, unknown

Source = str | os.PathLike | Mapping[str, Any] | None
Overrides = Mapping[str, Any]


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read(source: Source) -> dict[str, Any]:
    """The settings as given, with paths made absolute. `extends` names a preset or file to start from."""
    return _read(source, ())


def _read(source: Source, parents: tuple[Path, ...]) -> dict[str, Any]:
    folder = parents[-1].parent if parents else Path.cwd()
    if not isinstance(source, Mapping):
        name = "demo" if source is None else os.fspath(source)
        path = folder / Path(name).expanduser()
        if source is None or not path.is_file():
            if name not in presets():
                raise (
                    VmflError(f"{name}: no such file")
                    if path.suffix or os.sep in name
                    else unknown("preset", name, presets())
                )
            path = presets()[name]
        if path.resolve() in parents:
            raise VmflError(f"{path}: extends itself")
        source, folder, parents = parse(path.read_bytes(), path), path.parent, (*parents, path.resolve())
        if not isinstance(source, Mapping):
            raise VmflError(f"{path}: must hold settings, one a line as `key: value`")
    settings = {str(key).lower(): _anchored(str(key), value, folder) for key, value in source.items()}
    if len(settings) < len(source):
        raise VmflError("a key is given twice, in different letter case")
    if "extends" not in settings:
        dotted = {key: settings.pop(key) for key in list(settings) if "." in key}
        return _merged(settings, dotted)
    inherited = _read(str(settings.pop("extends")), parents)
    return _merged({key: value for key, value in inherited.items() if key != "sweep"}, settings)


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """`value` with the paths in it made absolute."""
    if key.rpartition(".")[2].lower() == "partition":
        value = spelled_out(value)
    is_path = key.rpartition(".")[2].lower() in PATH_KEYS
    if isinstance(value, Mapping) and not (is_path and not any(isinstance(v, str) for v in value.values())):
        return {name: _anchored(str(name), item, folder) for name, item in value.items()}
    if isinstance(value, list) and (not is_path or all(isinstance(item, (str, os.PathLike)) for item in value)):
        return [_anchored(key, item, folder) for item in value]
    if isinstance(value, os.PathLike):
        return os.path.abspath(folder / Path(value).expanduser())
    if not isinstance(value, str) or value.startswith(OBJECT):
        return value
    if is_path and is_known(value, folder):
        return value.lower()
    path = folder / os.path.expanduser(value)
    if re.search(r"\.py(:\w*)?$", value) or (is_path and (path.suffix or os.sep in value or path.exists())):
        return os.path.abspath(path)
    return value


def overridden(settings: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """A copy with each dotted key set. Mappings merge; a choice given another name starts from its defaults."""
    refuse_overruled(settings, overrides)
    return _merged(settings, overrides)


def _merged(settings: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    result = dict(settings)
    if "participation" in overrides:
        result.pop("per_round", None)
    for key in sorted(overrides, key=lambda key: key.removesuffix(".name").count(".")):
        result = _set(result, key.split("."), _anchored(key, overrides[key], Path.cwd()), ())
    return result


def _set(old: Any, path: list[str], value: Any, where: tuple[str, ...]) -> Any:
    is_choice = bool(where) and where[-1] in CHOICES and where[:-1] != ("tasks",) and "sweep" not in where
    if is_choice and old is not None and not isinstance(old, Mapping):
        old = {"name": old}
    if not path:
        if is_choice and value is not None and not isinstance(value, Choice):
            value = value if isinstance(value, Mapping) else {"name": value}
            return {**old, **value} if old and value.get("name", old.get("name")) == old.get("name") else value
        if not (isinstance(old, Mapping) and isinstance(value, Mapping)) or where[-1] in (*PATH_KEYS, "sweep"):
            return value
        for name, item in value.items():
            old = _set(old, [name], item, where)
        return old
    if is_choice and path == ["name"]:
        return _set(old, [], value, where)
    result = dict(old) if isinstance(old, Mapping) else {}
    name = next((name for name in result if str(name).lower() == path[0].lower()), path[0])
    if where == ("tasks",) and name not in result and path[1:] not in ([], ["data"]) and result:
        raise unknown("task", name, result)
    result[name] = _set(result.get(name), path[1:], value, (*where, name if where == ("tasks",) else name.lower()))
    return {key: item for key, item in result.items() if where != ("tasks",) or item is not None}


def configure(settings: Mapping[str, Any], overrides: Overrides | None = None) -> Config:
    given = {key: value for key, value in overridden(settings, overrides or {}).items() if key != "sweep"}
    try:
        return validated(Config, given)
    except UnknownName as error:
        raise UnknownName(error.kind, error.name, hint(error) or error.advice, error.place) from None
