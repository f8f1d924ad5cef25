"""Arrange the groups in lines along something that varies, for the figures 'against' it."""

from collections.abc import Callable

import numpy as np

from vmfl.reports.groups import Group, text
from vmfl.reports.metrics import EPSILONS, scale, title
from vmfl.reports.names import all_keys
from vmfl.reports.panels import Sweep
from vmfl.reports.scores import Comparison

FAULTY_SHARE = "faulty.share"


def lines(places: dict[Group, float], along: Callable[[str], bool], section: str = "") -> dict[str, list[Group]]:
    """A line for the groups that differ only in the keys that `along` accepts.

    A group in which `section` is switched off joins every line that equals it otherwise. So the run without faulty
    clients starts the line of each kind of fault.
    """

    def outside(group: Group) -> str:
        return group.describe(key for key in group.keys if not f"{key}.".startswith(f"{section}."))

    plain = [group for group in places if section and not group.config.get(section)]
    found: dict[str, list[Group]] = {}
    for group in places:
        if group not in plain:
            found.setdefault(group.describe(key for key in group.keys if not along(key)), []).append(group)
    for group in plain:
        alike = [line for line in found.values() if outside(line[0]) == outside(group)]
        for line in alike or [found.setdefault(outside(group), [])]:
            line.append(group)
    return {name: sorted(line, key=places.__getitem__) for name, line in found.items()}


def of_settings(groups: list[Group]) -> dict[str, Sweep]:
    """By key: a sweep along each number that varies while all else stays the same."""
    sweeps = {}
    for key in all_keys(groups):
        places = {group: group.config[key] for group in groups if type(group.config.get(key)) in (int, float)}
        own = lines(places, key.__eq__)
        if key != FAULTY_SHARE and any(len(line) > 1 for line in own.values()):
            sweeps[key] = Sweep(text(key), places, own)
    return sweeps


def of_costs(comparison: Comparison) -> dict[str, Sweep]:
    """By subject: the sweeps along epsilon, the bytes sent and the share of faulty clients, for those that vary."""
    groups, seeds = comparison.groups, comparison.seeds
    sweeps = {}

    for metric in EPSILONS:
        places = {group: seeds[group][metric].max() for group in groups if metric in seeds[group]}
        if places:
            places |= {group: np.inf for group in groups if not group.config.get("privacy") and len(seeds[group])}
        if len(set(places.values())) > 1:
            own = lines(places, ("privacy", "privacy.noise", "privacy.epsilon").__contains__, "privacy")
            sweeps[title(metric)] = Sweep(f"{title(metric)} (less is more private)", places, own, measured=True)

    if comparison.bytes_differ(groups):
        places = {g: seeds[g]["bytes_up"].mean() * scale("bytes_up") for g in groups if "bytes_up" in seeds[g]}
        own = lines(places, lambda key: key.startswith("compression."), "compression")
        sweeps["bytes"] = Sweep(title("bytes_up"), places, own, measured=True)

    places = {group: 100 * group.config.get(FAULTY_SHARE, 0) for group in groups}
    if len(set(places.values())) > 1:
        sweeps["faulty share"] = Sweep("faulty clients (%)", places, lines(places, FAULTY_SHARE.__eq__, "faulty"))
    return sweeps
