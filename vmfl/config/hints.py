"""Where a key or a name belongs, when a configuration gives it in another place."""

from difflib import get_close_matches

from vmfl.config.schema import CHOICES, Config, Task
from vmfl.transforms.privacy import Privacy
from vmfl.utils.choices import Choice, Settings
from vmfl.utils.errors import UnknownName

_WHERE = {"schedule": "local.schedule"}  # the choices that are not at the top level
_OTHER_WORDS = {
    "learning_rate": "lr",
    "local_lr": "lr",
    "local_epochs": "epochs",
    "local_steps": "steps",
    "mu": "prox_mu",
    "dataset": "data",
}


def hint(error: UnknownName) -> str | None:
    """Advice that is better than the nearest spelling in the same place, if there is any."""
    name = error.name.lower().replace("-", "_")
    if error.kind == "key":
        return _for_key(name, error.place.rpartition(".")[2])
    keys = [key for key, (*_, known) in CHOICES.items() if error.name.lower() in known]
    advice = " or ".join(f"{_WHERE.get(key, key)}={error.name.lower()}" for key in keys)
    return f"did you mean {advice}?" if keys else None


def _for_key(name: str, section: str) -> str | None:
    """`section` is the last part of the dotted key under which `name` was given, and empty at the top."""
    if section in CHOICES:
        owners = [choice for choice, kind in CHOICES[section][2].items() if name in map(str.lower, kind.model_fields)]
        if owners:
            return f"it is a setting of {section} {' or '.join(owners)}"
    keys = _dotted_keys()
    name = _OTHER_WORDS.get(name, name)
    if not section and not get_close_matches(name, Config.model_fields):
        name = next(iter(get_close_matches(name, [key.rpartition(".")[2] for key in keys], cutoff=0.8)), name)
    found = [key for key in keys if name in (key.rpartition(".")[2], key.replace(".", "_"))]
    general = [key for key in found if key.partition(".")[0] != "algorithm" and ".schedule." not in key]
    found = general or found  # one that only some algorithm or schedule has is the less likely
    if found == [name] and section:
        return f"'{name}' belongs at the top level"
    return "did you mean " + " or ".join(f"'{key}'" for key in found[:2]) + "?" if found else None


def _dotted_keys() -> list[str]:
    """Every key of a configuration, with those that do not depend on a choice first."""
    keys = [*Config.model_fields]
    for section, field in Config.model_fields.items():
        if isinstance(field.default, Settings) and not isinstance(field.default, Choice):
            keys += [f"{section}.{name}" for name in type(field.default).model_fields]
    keys += [f"tasks.NAME.{name}" for name in Task.model_fields if name not in Config.model_fields]
    keys += [f"privacy.{name}" for name in Privacy.model_fields]
    for section in dict.fromkeys(["partition", *CHOICES]):
        keys += [
            f"{_WHERE.get(section, section)}.{name}"
            for kind in CHOICES[section][2].values()
            for name in kind.model_fields
        ]
    return [key for key in dict.fromkeys(keys) if key != "partition.seed"]
