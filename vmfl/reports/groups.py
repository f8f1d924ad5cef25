"""Gather the seeds of each configuration into a group, which becomes a row of the tables."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vmfl.config.schema import SEEDED_HASH, flattened
from vmfl.output.code_hashes import without_comments
from vmfl.output.results import CLIENT_TEST, TEST
from vmfl.reports import batchnorm
from vmfl.reports.runs import SavedRun
from vmfl.utils.choices import OBJECT

DATA_KEYS = [
    "data",
    "test_data",
    "label_column",
    "client_column",
    "per_client",
    "ignore_columns",
    "missing",
    "image_size",
    "loss",
    "targets",
    "keep_ids",
]
SHOWN_BY_VALUE = ("variant", "algorithm", "policy", "aggregator")  # 'oort' says as much as 'policy=oort'


@dataclass(frozen=True)
class Tuning:
    """The outcome of choosing among groups that differ only in `keys`."""

    keys: list[str]
    tried: list["Group"]  # with the chosen one
    data: str  # that the choice was made on
    metric: str  # "accuracy" or "loss"
    score: float  # of the chosen one, on that data; NaN if none of its runs counts


@dataclass(eq=False)
class Group:
    config: dict[str, Any]  # by dotted key
    runs: list[SavedRun]  # one for each seed
    repeats: list[SavedRun]  # further copies of those seeds
    keys: list[str] = field(default_factory=list)  # those that tell it from the other groups
    method: str = ""
    setting: str = ""
    baseline: "Group | None" = None
    tuning: "Tuning | None" = None  # how --tune chose this group
    by_hand: list[str] = field(default_factory=list)  # keys that the user gave each method its own value of
    shows_test: bool = False  # whether its final test scores lead the tables, instead of those on its hold-outs

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.method, self.setting)))

    @property
    def scored_on(self) -> str:
        """The clients' test data is the test split, shared out. So personalised and global models can be compared."""
        return self.runs[0].scored_on.replace(CLIENT_TEST, TEST)

    @property
    def tuned(self) -> list[str]:
        """The keys whose values were chosen for this method, by --tune or by hand."""
        return [key for key in [*(self.tuning.keys if self.tuning else ()), *self.by_hand] if key in self.config]

    @property
    def lost(self) -> list[SavedRun]:
        """The runs that diverged or failed."""
        return [run for run in self.runs if run.lost]

    def describe(self, keys: Iterable[str]) -> str:
        keys = [key for key in keys if key in self.config]
        if any(key.startswith("privacy.") for key in keys):
            keys = [key for key in keys if key != "privacy"]  # its settings show that it is on
        return ", ".join(
            text(self.config[key] if key in SHOWN_BY_VALUE else f"{key}={text(self.config[key])}") for key in keys
        )

    def counted(self, at: int | None) -> list[SavedRun]:
        return [run for run in self.runs if not run.omission(at)]


def text(value: object) -> str:
    """A value as one printable line."""
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else "".join(c if c.isprintable() else " " for c in str(value))


def rank(value: object) -> tuple[int, Any]:
    """To sort by: first what is switched off, then numbers ascending, then names alphabetically."""
    return (0, 0) if value is None else (1, value) if isinstance(value, int | float) else (2, text(value))


def planned_for_its_length(config: dict[str, Any]) -> bool:
    """Whether a run's early rounds depend on how many there are to be, so that it is not the start of a longer run."""
    return any(
        (key == "policy" and value == "proportional")  # it changes course for its last rounds
        or (key.endswith("local.schedule") and value == "cosine" and not config.get(f"{key}.rounds"))
        or (key == "privacy.epsilon" and value is not None)  # the noise is chosen for all the rounds
        for key, value in config.items()
    )


def comparable_configs(runs: list[SavedRun], at: int | None) -> list[dict[str, Any]]:
    """For each run, all that its results at round `at` (None: at its end) depend on but the seed, by dotted key."""
    configs = []
    for run, statistics in zip(runs, batchnorm.common_settings(runs), strict=True):
        config = {key: value for key, value in flattened(run.config) if key not in ("seed", "device", "save_every")}
        config |= {"mode": run.summary.get("mode"), "tasks": "+".join(map(str, run.tasks))}
        config["eval.batchnorm"] = statistics
        if run.config.get("privacy"):
            config["privacy"] = "on"  # unlike a choice it has no name, by which to tell it from null
        if at and not planned_for_its_length(config):
            config["rounds"] = at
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


def gather(runs: list[SavedRun], at: int | None = None) -> list[Group]:
    """A group for each configuration. Of several runs with one seed, it keeps the one that got furthest."""
    groups: list[Group] = []
    for run, config in zip(runs, comparable_configs(runs, at), strict=True):
        group = next((group for group in groups if belongs(run, config, group)), None)
        if group is None:
            groups.append(group := Group(config, [], []))
        group.runs.append(run)
    for group in groups:
        if variants := dict.fromkeys(run.summary["variant"] for run in group.runs if run.summary.get("variant")):
            group.config = {"variant": " = ".join(variants), **group.config}
        ranked = sorted(group.runs, key=lambda run: (run.seed, bool(run.omission(at)), -run.rounds))
        kept = {run.seed: run for run in reversed(ranked)}
        group.runs = [run for run in ranked if kept[run.seed] is run]
        group.repeats = [run for run in ranked if kept[run.seed] is not run]
    return groups


def versions(runs: list[SavedRun], configs: list[dict[str, Any]]) -> list[dict[str, str]]:
    """For each run, the hashes of whatever data or code differs between runs that give it the same name."""

    def source(name: str, config: dict[str, Any]) -> str:
        task, part = name.split("/", 1) if "/" in name else ("", name)
        keys = {"data": DATA_KEYS, "server": ["server"], "weights": ["init"]}.get(part, [part, f"metrics.{part}"])
        shared = {"devices": "speeds.path", "schedule": "local.schedule"}.get(part, part)
        return repr([name, config.get(shared), *(config.get(f"tasks.{task}.{key}") for key in keys)])

    code = {file: hashed for run in runs for file, hashed in run.summary.get("code", {}).items()}
    hashes = [without_comments(run.summary.get("hashes", {}), code) for run in runs]
    names = {name: None for own in hashes for name in own if name != SEEDED_HASH and not name.endswith("/init")}
    found: dict[str, dict[str, None]] = {}
    for own, config in zip(hashes, configs, strict=True):
        for name in names.keys() & own:
            found.setdefault(source(name, config), {})[own[name]] = None
    changed: list[dict[str, str]] = [{} for _ in runs]
    for own, config, entries in zip(hashes, configs, changed, strict=True):
        for name in names:
            if len(seen := found.get(source(name, config), {})) > 1:
                # A run that has not started has no hashes, and joins the first version. An old one may lack this one.
                version = own[name][:6] if name in own else "unknown" if own else next(iter(seen))[:6]
                entries[f"{name}/code" if name in config else name] = version  # 'policy' keeps the policy's name
    return changed


def by_setting(groups: Iterable[Group]) -> dict[str, list[Group]]:
    blocks: dict[str, list[Group]] = {}
    for group in groups:
        blocks.setdefault(group.setting, []).append(group)
    return blocks
