"""Gather the seeds of each configuration, and name it by how it differs from the others.

A group's name has two parts. Its *method* is what is compared, and its *setting* is the rest: marks, baselines and
figure panels all work among the groups of one setting.
"""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vmfl.config.schema import SEEDED_HASH, flattened
from vmfl.output.code_hashes import without_comments
from vmfl.reports import batchnorm
from vmfl.reports.runs import SavedRun
from vmfl.utils.choices import OBJECT
from vmfl.utils.errors import VmflError, unknown

DATA_KEYS = [
    "data",
    "test_data",
    "label_column",
    "client_column",
    "ignore_columns",
    "missing",
    "image_size",
    "loss",
    "targets",
    "keep_ids",
]
METHOD_KEYS = ("variant", "policy", "server")
SCORED_ON = "scored_on"  # a key beside the settings: scores on different data are never ranked or subtracted


@dataclass(eq=False)
class Group:
    config: dict[str, Any]  # by dotted key
    runs: list[SavedRun]  # one for each seed
    repeats: list[SavedRun]  # further copies of those seeds
    keys: list[str] = field(default_factory=list)  # those that tell it from the other groups
    method: str = ""
    setting: str = ""
    baseline: "Group | None" = None

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.method, self.setting)))

    @property
    def scored_on(self) -> str:
        return self.runs[0].scored_on

    @property
    def lost(self) -> list[SavedRun]:
        """The runs that diverged or failed."""
        return [run for run in self.runs if run.lost]

    def describe(self, keys: Iterable[str]) -> str:
        bare = ("variant", "policy")
        return ", ".join(
            text(self.config[key] if key in bare else f"{key}={text(self.config[key])}")
            for key in keys
            if key in self.config
        )

    def counted(self, at: int | None) -> list[SavedRun]:
        return [run for run in self.runs if not run.omission(at)]


def text(value: object) -> str:
    """A value as one printable line."""
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else "".join(c if c.isprintable() else " " for c in str(value))


def comparable_configs(runs: list[SavedRun]) -> list[dict[str, Any]]:
    """For each run, all that its results depend on apart from the seed, by dotted key."""
    configs = []
    for run, statistics in zip(runs, batchnorm.common_settings(runs), strict=True):
        config = {key: value for key, value in flattened(run.config) if key not in ("seed", "device", "save_every")}
        config |= {"mode": run.summary.get("mode"), "tasks": "+".join(map(str, run.tasks))}
        config["eval.batchnorm"] = statistics
        for key, label in run.summary.get("grid", {}).items():
            if re.search(rf"{OBJECT}.* \d+$", str(label)):  # a grid numbers the Python objects that share a name
                config[key] = label
        configs.append(config)
    return [config | changed for config, changed in zip(configs, versions(runs, configs), strict=True)]


def belongs(run: SavedRun, config: dict[str, Any], group: Group) -> bool:
    """Whether the run is a seed of the group. Two variants may differ inside a Python object, which no file shows."""
    if group.config != config:
        return False
    variants = {one.summary.get("variant") for one in (run, *group.runs)} - {None}
    return len(variants) < 2 or not any(OBJECT in str(value) for value in config.values())


def gather(runs: list[SavedRun]) -> list[Group]:
    """A group for each configuration. Of several runs with one seed, it keeps the one that got furthest."""
    groups: list[Group] = []
    for run, config in zip(runs, comparable_configs(runs), strict=True):
        group = next((group for group in groups if belongs(run, config, group)), None)
        if group is None:
            groups.append(group := Group(config, [], []))
        group.runs.append(run)
    for group in groups:
        if variants := dict.fromkeys(run.summary["variant"] for run in group.runs if run.summary.get("variant")):
            group.config = {"variant": " = ".join(variants), **group.config}
        ranked = sorted(group.runs, key=lambda run: (run.seed, run.status != "finished", -run.rounds))
        kept = {run.seed: run for run in reversed(ranked)}
        group.runs = [run for run in ranked if kept[run.seed] is run]
        group.repeats = [run for run in ranked if kept[run.seed] is not run]
    return groups


def versions(runs: list[SavedRun], configs: list[dict[str, Any]]) -> list[dict[str, str]]:
    """For each run, the hashes of whatever data or code differs between runs that give it the same name."""

    def source(name: str, config: dict[str, Any]) -> str:
        task, part = name.split("/", 1) if "/" in name else ("", name)
        keys = {"data": DATA_KEYS, "server": ["server"], "weights": ["init"]}.get(part, [part, f"metrics.{part}"])
        shared = "speeds.path" if name == "devices" else part
        return repr([name, config.get(shared), *(config.get(f"tasks.{task}.{key}") for key in keys)])

    code = {file: hashed for run in runs for file, hashed in run.summary.get("code", {}).items()}
    hashes = [without_comments(run.summary.get("hashes", {}), code) for run in runs]
    names = {name: None for own in hashes for name in own if name != SEEDED_HASH and not name.endswith("/init")}
    found: dict[str, dict[str, None]] = {}
    for own, config in zip(hashes, configs, strict=True):
        for name in names.keys() & own:
            found.setdefault(source(name, config), {})[own[name]] = None
    # A run that has not started has no hashes, and joins the first version. An older run may lack just this hash.
    return [
        {
            name: own[name][:6] if name in own else "unknown" if own else next(iter(seen))[:6]
            for name in names
            if len(seen := found.get(source(name, config), {})) > 1
        }
        for own, config in zip(hashes, configs, strict=True)
    ]


def differing(group: Group, peers: list[Group]) -> list[str]:
    """The group's keys on which `peers` disagree. A choice's settings are compared only within that choice."""

    def differs(key: str) -> bool:
        choices = [name for name, value in group.config.items() if key.startswith(f"{name}.") and value is not None]
        alike = (peer for peer in peers if all(peer.config.get(name) == group.config[name] for name in choices))
        return any(peer.config.get(key) != group.config[key] for peer in alike)

    return [key for key in group.config if differs(key)]


def name(groups: list[Group], axis: str | None) -> None:
    """Split each group's keys into method and setting, for a comparison along the key `axis` (None: along all)."""

    def is_setting(key: str) -> bool:
        if key == SCORED_ON or (key in ("tasks", "mode") and key != axis):
            return True
        if axis is None or f"{key}.".startswith(f"{axis}."):
            return False
        return len({text(group.config.get(axis)) for group in groups if key in group.config}) > 1

    named = [group for group in groups if "variant" in group.config] if axis == "variant" else groups
    settings = list(filter(is_setting, dict.fromkeys(key for group in named for key in group.keys)))
    taken: Counter[str] = Counter()
    for group in groups:
        own = [key for key in group.keys if key not in settings]
        group.method = group.describe(own) or group.describe(["policy"])
        group.setting = group.describe(settings)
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


def by_setting(groups: Iterable[Group]) -> dict[str, list[Group]]:
    blocks: dict[str, list[Group]] = {}
    for group in groups:
        blocks.setdefault(group.setting, []).append(group)
    return blocks


def order(group: Group) -> list[tuple[bool, Any]]:
    """Numbers ascending and names alphabetically."""
    values = [group.config[key] for key in group.keys]
    return [(False, value) if isinstance(value, int | float) else (True, text(value)) for value in values]


def compare(runs: list[SavedRun], baseline: str | None) -> list[Group]:
    """The named groups of `runs`, setting by setting, each linked to the baseline of its setting."""
    groups = gather(runs)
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
    groups.sort(key=order)
    varied = (key for key in METHOD_KEYS if len({g.config[key] for g in groups if key in g.keys}) > 1)
    name(groups, next(varied, None))
    if baseline is not None:
        chosen = [group for group in groups if group.method == baseline]
        if not chosen:
            axis, value = baseline_axis(groups, baseline)
            name(groups, axis)
            chosen = [group for group in groups if axis in group.config and text(group.config[axis]) == value]
        for setting, (first, *others) in by_setting(chosen).items():
            if others:
                raise VmflError(
                    f"baseline '{baseline}' is ambiguous: it fits '{first.method}' and '{others[0].method}'"
                )
            for group in by_setting(groups)[setting]:
                group.baseline = None if group is first else first
        if not any(group.baseline for group in groups):
            raise VmflError(f"no other runs have the same settings as baseline '{baseline}'")
    return [group for block in by_setting(groups).values() for group in block]
