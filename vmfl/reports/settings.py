"""The settings that a saved run really had, in a form that can be compared across versions of vmfl."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel

from vmfl.config.schema import CHOICES, Config, Task, plain

# A run that was saved before a setting existed behaved as that setting's default says, except for these.
BEFORE_IT_EXISTED = {"eval.batchnorm": "averaged"}


def completed(saved: Mapping[str, Any], model: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """A saved configuration, or a section of it, with the settings that were added to vmfl since.

    This reads the schema without validating against it, which would run the user's files.
    """
    settings = dict(saved)
    for name, field in model.model_fields.items():
        key = prefix + name
        if name not in settings:
            if field.is_required():
                continue
            default = field.get_default(call_default_factory=True)
            if isinstance(default, BaseModel) and name not in CHOICES:
                settings[name] = {}  # a section, which is filled below
            else:
                settings[name] = BEFORE_IT_EXISTED.get(key, plain(default))
        value = settings[name]
        if key == "tasks":
            settings[name] = {task: completed(own, Task, "tasks.*.") for task, own in value.items()}
        elif isinstance(value, Mapping) and (section := _section_model(name, field.annotation, value)):
            settings[name] = completed(value, section, f"{key}.")
    return settings


def _section_model(name: str, annotation: Any, section: Mapping[str, Any]) -> type[BaseModel] | None:
    """The class that lists a section's settings. The user's own choices and a task's overrides have none."""
    if name in CHOICES:
        *_, built_in = CHOICES[name]
        return built_in.get(section.get("name", ""))
    types = get_args(annotation) or [annotation]
    return next((one for one in types if isinstance(one, type) and issubclass(one, BaseModel)), None)
