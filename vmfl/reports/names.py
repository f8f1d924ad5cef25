"""Name each group by how it differs from the others.

A group's name has two parts. Its *method* is what is compared, and its *setting* is the rest: marks, baselines and
figure panels all work among the groups of one setting.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from vmfl.reports.groups import SHOWN_BY_VALUE, Group, by_setting, rank, text
from vmfl.utils.errors import VmflError, unknown

METHOD_CHOICES = ("algorithm", "policy", "aggregator", "server", "compression", "asynchrony")
SCORED_ON = "scored_on"  # a key beside the settings: scores on different data are never ranked or subtracted
# A key of one of those or of `local`, as in 'server', 'server.lr' and 'tasks.digits.server.lr', or the hash of its
# code, as in 'digits/server' and 'policy/code'.
_METHOD_KEY = re.compile(
    rf"(?:tasks\..+\.|[^/]+/)?(?P<section>local|{'|'.join(METHOD_CHOICES)})(?:/code|\.(?P<setting>.+))?"
)


def choice_of(key: str) -> str | None:
    """Which of the `METHOD_CHOICES` the key belongs to."""
    found = _METHOD_KEY.fullmatch(key)
    return found["section"] if found and found["section"] != "local" else None


def is_hyperparameter(key: str) -> bool:
    """Whether the key is one that people tune: a setting of local training or of a method."""
    found = _METHOD_KEY.fullmatch(key)
    return bool(found and found["setting"])


def distinct(groups: Iterable[Group], keys: list[str]) -> set[str]:
    """The combinations of values that the groups have for these keys."""
    return {repr([text(group.config.get(key)) for key in keys]) for group in groups}


def all_keys(groups: Iterable[Group]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group.keys))


def short_paths(values: Iterable[Any]) -> dict[str, str]:
    """For each absolute path among `values`, its file's name, with as few folders as tell it from the others."""
    paths = {value: PurePath(value).parts for value in values if isinstance(value, str) and os.path.isabs(value)}
    short = {}
    for path, parts in paths.items():
        length = 1
        while any(other != parts and other[-length:] == parts[-length:] for other in paths.values()):
            length += 1
        short[path] = PurePath(*parts[-length:]).as_posix()
    return short


def differing(group: Group, peers: list[Group]) -> list[str]:
    """The group's keys on which `peers` disagree. A choice's settings are compared only within that choice."""

    def differs(key: str) -> bool:
        choices = [name for name, value in group.config.items() if key.startswith(f"{name}.") and value is not None]
        alike = (peer for peer in peers if all(peer.config.get(name) == group.config[name] for name in choices))
        return any(peer.config.get(key) != group.config[key] for peer in alike)

    tuned = [f"{key}." for key in (group.tuning.keys if group.tuning else ())]
    keys = [key for key in group.config if differs(key) and not f"{key}.".startswith(tuple(tuned))]
    recoded = {choice_of(key) for key in keys if "/" in key}  # a hash alone would not say what the method is
    return [key for key in group.config if key in keys or key in recoded]


def method_axes(groups: list[Group]) -> list[str]:
    """Which of the variant and the `METHOD_CHOICES` vary."""
    varied = [key for key in all_keys(groups) if len(distinct((g for g in groups if key in g.keys), [key])) > 1]
    choices = [choice_of(key) for key in varied if not is_hyperparameter(key)]
    axes = [choice for choice in METHOD_CHOICES if choice in choices]
    if "variant" in varied and not (axes and variants_are_scenarios(groups)):
        axes.append("variant")
    return axes


def variants_are_scenarios(groups: list[Group]) -> bool:
    """Whether all variants run the same methods, as 'iid' and 'skewed' would under a grid of algorithms."""
    variants: dict[Any, list[Group]] = {}
    for group in groups:
        variants.setdefault(group.config.get("variant"), []).append(group)
    keys = sorted({key for group in groups for key in group.config if _METHOD_KEY.fullmatch(key)})
    keys = [key for key in keys if not any(key in group.tuned for group in groups)]
    return len({frozenset(distinct(own, keys)) for own in variants.values()}) == 1


def setting_keys(groups: list[Group], axes: list[str]) -> list[str]:
    """The keys that make up the setting, in a comparison along `axes` (without any: along all keys)."""

    def on_an_axis(key: str) -> bool:
        return choice_of(key) in axes or any(f"{key}.".startswith(f"{axis}.") for axis in axes)

    naming = [key for key in all_keys(groups) if key in axes or (on_an_axis(key) and not is_hyperparameter(key))]

    def is_setting(key: str) -> bool:
        if key == SCORED_ON or (key in ("tasks", "mode") and key not in axes):
            return True
        # A key that only one method has is part of that method.
        return not on_an_axis(key) and len(distinct((g for g in groups if key in g.config), naming)) > 1

    named = [group for group in groups if "variant" in group.config] if "variant" in axes else groups
    return list(filter(is_setting, all_keys(named)))


def tuned_by_hand(groups: list[Group], settings: list[str]) -> list[str]:
    """The hyperparameters among `settings` that have one value for each method in each setting, but not the same."""
    hyperparameters = list(filter(is_hyperparameter, settings))
    blocks: dict[str, list[Group]] = {}
    rows: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        setting = group.describe(key for key in settings if key not in hyperparameters)
        method = group.describe(key for key in group.keys if key not in settings)
        blocks.setdefault(setting, []).append(group)
        rows.setdefault((setting, method), []).append(group)
    return [
        key
        for key in hyperparameters
        if all(len(distinct(row, [key])) == 1 for row in rows.values())
        and any(len(distinct((g for g in block if key in g.config), [key])) > 1 for block in blocks.values())
    ]


def name(groups: list[Group], axes: list[str]) -> None:
    """Give each group its method and its setting."""
    settings = setting_keys(groups, axes)
    by_hand = tuned_by_hand(groups, settings)
    settings = [key for key in settings if key not in by_hand]
    if len(distinct(groups, settings)) == len(groups):  # no two would be compared: each method has a grid of its own
        settings = [key for key in settings if not is_hyperparameter(key)]
    taken: Counter[str] = Counter()
    for group in groups:
        own = [key for key in group.keys if key not in settings + by_hand]
        own.sort(key=lambda key: key not in SHOWN_BY_VALUE)
        shared = "policy" if group.config.get("algorithm", "fedavg") == "fedavg" else "algorithm"
        group.method = group.describe(own) or group.describe([shared])
        group.setting, group.by_hand = group.describe(settings), by_hand
        taken[group.label] += 1
        if taken[group.label] > 1:  # say, a variant that is named after another run's policy
            group.method += f" ({taken[group.label]})"


def baseline_axis(groups: list[Group], baseline: str) -> tuple[str, str]:
    """The key and value that `baseline` means. It is a value, or KEY=VALUE."""
    values = {(key, text(group.config[key])) for group in groups for key in group.keys}
    spellings = {("", baseline), baseline.partition("=")[::2]}
    for key, value in list(spellings):
        with suppress(ValueError):
            spellings.add((key, text(float(value))))
    matches = sorted((key, value) for key, value in values if {("", value), (key, value)} & spellings)
    if not matches:
        raise unknown("baseline", baseline, {value for _, value in values})
    if len(matches) > 1:
        raise VmflError(f"baseline '{baseline}' is ambiguous: give one of {', '.join(map('='.join, matches))}")
    return matches[0]


def link_baselines(groups: list[Group], baseline: str) -> None:
    """Give each group the baseline of its setting. If that is no method's name, its key becomes the method."""
    chosen = [group for group in groups if group.method == baseline]
    if not chosen:
        axis, value = baseline_axis(groups, baseline)
        name(groups, [axis])
        chosen = [group for group in groups if axis in group.config and text(group.config[axis]) == value]
    for setting, (first, *others) in by_setting(chosen).items():
        if others:
            raise VmflError(
                f"baseline '{baseline}' is ambiguous: it fits '{first.method}' and '{others[0].method}'. "
                "Give one of those, or choose between them with --tune"
            )
        for group in by_setting(groups)[setting]:
            group.baseline = None if group is first else first
    if not any(group.baseline for group in groups):
        raise VmflError(f"no other runs have the same settings as baseline '{baseline}'")


def order(group: Group) -> list[tuple[int, Any]]:
    return [rank(group.config[key]) for key in group.keys]


def compare(groups: list[Group], baseline: str | None = None) -> list[Group]:
    """The groups with their names, setting by setting, each linked to the baseline of its setting."""
    everyone = [one for group in groups for one in (group.tuning.tried if group.tuning else [group])]
    short = short_paths(value for group in everyone for key, value in group.config.items() if key != "variant")
    for group in everyone:  # a paper under blind review must not show its author's home folder
        group.config = {key: short.get(v, v) if isinstance(v, str) else v for key, v in group.config.items()}
    for group in groups:
        if variant := group.config.get("variant"):  # which stands for all the keys that it sets
            group.keys = ["variant", *differing(group, [g for g in groups if g.config.get("variant") == variant])]
        else:
            group.keys = differing(group, groups)
    trained = [group for group in groups if group.config["mode"] == "train"]
    if len({group.scored_on for group in trained}) > 1:
        for group in trained:
            group.config[SCORED_ON] = group.scored_on
            group.keys.append(SCORED_ON)
    groups = sorted(groups, key=order)
    name(groups, method_axes(groups))
    if baseline is not None:
        for path in sorted(short, key=len, reverse=True):
            baseline = baseline.replace(path, short[path])
        link_baselines(groups, baseline)
    for group in groups:
        group.keys = [key for key in group.keys if key not in group.by_hand]
    return [group for block in by_setting(groups).values() for group in block]


def renamed(groups: list[Group], names: Mapping[str, str]) -> list[Group]:
    """With the user's own names for some methods."""
    now = {group.method: names.get(group.method, group.method) for group in groups}
    for old in sorted(names.keys() - now.keys()):
        raise unknown("method to rename", old, now)
    if "" in now.values() or len({*now.values()}) < len(now):
        raise VmflError("rename must leave each method a name of its own")
    for group in groups:
        group.method = now[group.method]
    return groups
