"""`--tune`: keep each method's best value of a setting, judged on validation data and never on test data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from vmfl.output.results import HOLD_OUT, VALIDATION
from vmfl.reports.groups import Group, Tuning, rank, text
from vmfl.reports.metrics import data_of
from vmfl.reports.runs import SavedRun
from vmfl.reports.scores import Reading, read
from vmfl.utils.errors import VmflError, unknown


def tune(groups: list[Group], keys: list[str], reading: Reading) -> list[Group]:
    """Of the groups that differ only in `keys`, the best one each."""
    known = {key for group in groups for key in group.config}
    spellings = {key.lower(): key for key in known}
    keys = list(dict.fromkeys(key if key in known else spellings.get(key.lower(), key) for key in keys))
    families: dict[str, list[Group]] = {}
    for group in groups:
        rest = [item for item in group.config.items() if not any(f"{item[0]}.".startswith(f"{key}.") for key in keys)]
        families.setdefault(repr(sorted((key, text(value)) for key, value in rest)), []).append(group)
    for key in keys:
        if key not in known:
            if nested := sorted(name for name in known if name.endswith(f".{key}")):
                raise VmflError(f"--tune takes the whole key, such as {' or '.join(nested[:2])}, and not {key}")
            raise unknown("key to tune", key, known)
        if all(len(values_tried(family, key)) < 2 for family in families.values()):
            raise VmflError(f"there is nothing to tune: no method was run with two values of {key} in one setting")

    chosen = [best_of(family, keys, reading) for family in families.values()]
    for group in chosen:
        group.shows_test = HOLD_OUT in group.scored_on
        for run in group.counted(reading.at):
            if group.shows_test and reading.at and (reading.at != run.rounds or run.status != "finished"):
                raise VmflError(
                    f"{run.folder} has hold-outs, so it is scored on the test split only in its last round: "
                    "with --tune, leave out --at"
                )
    return chosen


def values_tried(family: list[Group], key: str) -> list[Any]:
    """Each once, in order."""
    values = {text(group.config[key]): group.config[key] for group in family if key in group.config}.values()
    return sorted(values, key=rank)


def best_of(family: list[Group], keys: list[str], reading: Reading) -> Group:
    """The group with the best mean on validation data. One that lost a run wins only if all the others did too."""
    usable = [group for group in family if group.counted(reading.at)]
    if not usable:
        family[0].tuning = Tuning(keys, family, "", "", np.nan)
        return family[0]
    columns, data = validation_columns(usable[0].counted(reading.at)[0])
    rivals = [group for group in usable if not group.lost] or usable
    # [rivals, seeds]
    scores = pd.DataFrame(
        [{run.seed: validation_score(run, reading) for run in group.counted(reading.at)} for group in rivals]
    )
    shared = scores.dropna(axis=1)  # so that no value wins by having been run on easier seeds
    means = (scores if shared.empty else shared).mean(axis=1).to_numpy()
    metric = columns[0].rpartition("/")[2].removeprefix("val_")
    place = int(np.argmax(means) if metric == "accuracy" else np.argmin(means))
    rivals[place].tuning = Tuning(keys, family, data, metric, means[place])
    return rivals[place]


def validation_score(run: SavedRun, reading: Reading) -> float:
    columns, _ = validation_columns(run)
    figures = read(run, reading)
    return float(np.mean([figures[name] for name in columns]))


def validation_columns(run: SavedRun) -> tuple[list[str], str]:
    """The metrics to choose by, and their data: the tasks' accuracies, or their losses if none has classes."""
    if run.summary.get("mode") != "train":
        raise VmflError(f"{run.folder} was run without training, so it has no score to tune by")
    logged = run.metrics.dropna(axis=1, how="all").columns
    prefixes, kinds = [], set()
    for task in run.tasks:
        has_both = run.data_of(task) == HOLD_OUT and f"{task}/test_loss" in run.summary.get("final", {})
        if run.is_personalised(task) and not has_both:
            raise VmflError(
                f"--tune never chooses on test data, and {run.folder} is personalised, with only one kind of data to "
                "score on. It needs eval.holdout to choose by, and test samples for each client: a partition that vmfl "
                "draws, or client_test with the partition natural"
            )
        if f"{task}/val_loss" in logged:
            prefixes.append(f"{task}/val_")
            kinds.add(VALIDATION)
        elif run.data_of(task) == HOLD_OUT:
            prefixes.append(f"{task}/")
            kinds.add(HOLD_OUT)
        else:
            raise VmflError(
                f"--tune never chooses on test data, and {run.folder} has scored {task} only on the test split: "
                "run it with --set eval.holdout=0.2, or give its data a validation split (x_val and y_val)"
            )
    accuracies = [f"{prefix}accuracy" for prefix in prefixes if f"{prefix}accuracy" in logged]
    return accuracies or [f"{prefix}loss" for prefix in prefixes], " and ".join(sorted(kinds))


def edge(group: Group, key: str) -> str:
    """'smallest' or 'largest' if the chosen value is that of the numbers tried, and more could be; else empty."""
    assert group.tuning
    numbers = [value for value in values_tried(group.tuning.tried, key) if type(value) in (int, float)]
    value = group.config.get(key)
    if len(numbers) < 2 or not group.tuning.data:
        return ""
    return "smallest" if value == numbers[0] != 0 else "largest" if value == numbers[-1] else ""


def notes_on_metrics(groups: list[Group], metrics: list[str]) -> Iterator[str]:
    """Some metrics, such as the worst tenth of the clients, exist only for the hold-outs."""
    tuned = [group for group in groups if group.shows_test]
    if flattered := [metric for metric in metrics if data_of(metric, tuned) == HOLD_OUT]:
        yield f"Flattered by tuning: {', '.join(flattered)} come from the hold-outs that the values were chosen on"


def notes_on_tuning(groups: list[Group], at: int | None) -> Iterator[str]:
    for group in groups:
        if not group.tuning:
            continue
        for key in group.tuning.keys:
            if side := edge(group, key):
                yield (
                    f"At the edge of the grid: {group.label} is best with {group.describe([key])}, the {side} value "
                    "tried. A better one may lie beyond it"
                )
        others = [one for one in group.tuning.tried if one is not group]
        for other in others:
            if not other.counted(at) and not other.lost:
                yield f"Not tuned fully: {group.label} has no finished run with {other.describe(group.tuning.keys)}"
        seeds = {frozenset(run.seed for run in one.counted(at)) for one in group.tuning.tried if not one.lost}
        if len(seeds := seeds - {frozenset()}) > 1 and not frozenset.intersection(*seeds):
            yield f"The values tried for {group.label} have no seed in common, so the choice may be down to the seeds"
    if any(group.tuning and group.config.get("privacy") for group in groups):
        yield "Epsilon is that of one run. It does not cover choosing among several runs by their scores"
