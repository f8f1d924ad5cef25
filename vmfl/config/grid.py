"""From a sweep's variants, grid and seeds to its runs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from vmfl.config.loading import Overrides, configure, overridden
from vmfl.config.schema import CHOICES, MOST_RUNS, Config, plain, validated
from vmfl.utils.choices import OBJECT, Settings
from vmfl.utils.errors import VmflError

_NAME_BYTES = 100  # file systems limit a name's bytes, and one letter can take four


class Sweep(Settings):
    variants: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    seeds: Annotated[int, Field(ge=1)] | Annotated[list[int], Field(min_length=1)] = 1

    @field_validator("grid")
    @classmethod
    def _without_seed(cls, grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if "seed" in grid:
            raise VmflError("give the seeds as `seeds`, a count or a list, and not in the grid")
        return grid


def sweeping(settings: Mapping[str, Any], overrides: Overrides, grid: Any, variants: Any, seeds: Any) -> dict[str, Any]:
    """The settings with `overrides`, and with their sweep section amended by what else is given."""
    if both := overrides.keys() & dict(grid or {}):
        raise VmflError(f"{min(both)} is both set and in the grid")
    settings = overridden(settings, overrides)
    own = validated(Sweep, settings.get("sweep") or {}, "sweep")
    grid = {key: values for key, values in own.grid.items() if key not in overrides} | dict(grid or {})
    given: dict[str, Any] = {
        "variants": variants or own.variants,
        "grid": grid,
        "seeds": own.seeds if seeds is None else seeds,
    }
    for key in overrides:
        if given["variants"] and all(key in (changes or {}) for changes in given["variants"].values()):
            raise VmflError(f"{key} cannot be set, since every variant gives it its own value")
    return settings | {"sweep": given}


class Entry(NamedTuple):
    """One run of a sweep."""

    name: str  # of its folder
    config: Config
    variant: str | None
    grid: dict[str, Any]


def expand(settings: Mapping[str, Any], overrides: Overrides) -> list[Entry]:
    """Variants x grid x seeds. A count of seeds starts from the configuration's own seed."""
    sweep = validated(Sweep, settings.get("sweep") or {}, "sweep")
    count = len(sweep.variants or [0]) * math.prod(map(len, sweep.grid.values()))
    count *= sweep.seeds if isinstance(sweep.seeds, int) else len(sweep.seeds)
    if count > MOST_RUNS:
        raise VmflError(f"this sweep has {count:,} runs, and the limit is {MOST_RUNS:,}")
    entries: list[Entry] = []
    variants: list[tuple[Any, Any]] = [*sweep.variants.items()] or [(None, None)]
    axes = [zip(values, _labels(key, values), strict=True) for key, values in sweep.grid.items()]
    # A choice that the grid names starts from its defaults, so its settings are set again, wherever it has them.
    unused = {key for key in overrides if key.partition(".")[0] in sweep.grid.keys() & CHOICES}
    again = {key: overrides[key] for key in unused}
    for (variant, changes), *picks in itertools.product(variants, *axes):
        point, labels = (dict(zip(sweep.grid, (pick[part] for pick in picks), strict=True)) for part in (0, 1))
        words = [variant] * (variant is not None) + [f"{key.rpartition('.')[2]}={v}" for key, v in labels.items()]
        try:
            config = configure(overridden(settings, changes or {}), point)
            if own := {key: value for key, value in again.items() if _has_setting(config, key)}:
                config, unused = configure(overridden(settings, changes or {}), point | own), unused - own.keys()
            seeds = range(config.seed, config.seed + sweep.seeds) if isinstance(sweep.seeds, int) else sweep.seeds
            configs = [
                validated(Config, {key: getattr(config, key) for key in config.model_fields_set} | {"seed": seed})
                for seed in dict.fromkeys(seeds)
            ]
        except VmflError as error:
            raise VmflError(f"{error} (in the run with {', '.join(words)})" if words else str(error)) from None
        for config in configs:
            number = f"{len(entries):0{len(str(count - 1))}}"
            name = "-".join(filter(None, [number, _for_folder_name(words), f"seed={config.seed}"]))
            entries.append(Entry(name, config, variant, labels))
    if unused:
        raise VmflError(f"{min(unused)} is not a setting of any choice in the grid")
    return entries


def _for_folder_name(words: Sequence[str]) -> str:
    """The words as a short part of a folder's name. Of a path, only the file's name is kept."""
    joined = "-".join(re.sub(r"=.*[/\\]", "=", word) for word in words)
    safe = re.sub(r"[^\w.=-]+", "_", joined)
    return safe.encode()[:_NAME_BYTES].decode(errors="ignore")  # which drops a letter that was cut in two


def _has_setting(config: Config, key: str) -> bool:
    choice, _, setting = key.partition(".")
    return setting.lower() in map(str.lower, type(getattr(config, choice)).model_fields)


def _labels(key: str, values: Sequence[Any]) -> list[Any]:
    """Python objects of one name get numbers."""
    labels = [_label(plain(value, key.rpartition(".")[2])) for value in values]
    counts = Counter(labels)
    return [
        f"{label} {number}" if OBJECT in str(label) and counts[label] > 1 else label
        for number, label in enumerate(labels, 1)
    ]


def _label(value: Any) -> Any:
    if isinstance(value, Mapping):
        return " ".join(str(item) if key == "name" else f"{key}={item}" for key, item in value.items())
    return str(value) if isinstance(value, list) else value
