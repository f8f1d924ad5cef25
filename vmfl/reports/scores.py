"""From runs to numbers: means and intervals over seeds, the best of each setting, and paired differences."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from vmfl.output.results import untrained_tasks
from vmfl.reports.groups import Group, by_setting
from vmfl.reports.metrics import CUMULATIVE, FPC, TO_TARGET, data_of, is_evaluated, kind, sign
from vmfl.reports.runs import SavedRun
from vmfl.reports.uniform import uniform_scores
from vmfl.utils.errors import VmflError

COLUMNS = ["setting", "method", "runs", "metric", "mean", "ci95", "n", "counted", "mark", "diff", "diff_ci95", "pairs"]
COLUMNS += ["scored_on", "lost", "diverged_updates", "untrained", "sd", "min", "max"]


@dataclass(frozen=True)
class Reading:
    """Where and how each run's figures are read."""

    at: int | None
    last: int
    targets: Mapping[str, float] | None = None  # accuracies by task; "" stands for the mean over the tasks


@dataclass(frozen=True)
class Comparison:
    """All the numbers of a report."""

    groups: list[Group]
    reading: Reading
    seeds: dict[Group, pd.DataFrame]  # each group's figures [seeds, metrics]
    numbers: pd.DataFrame  # a row for each group and metric, as in table.csv

    def headline(self, groups: list[Group] | None = None) -> list[str]:
        """The measures of quality that lead: accuracy, each task's if there are several, and loss for a regression."""
        leading: list[str] = []
        for group in groups or self.groups:
            have, data = self.seeds[group].columns, "test_" * group.shows_test
            tasks = [f"{task}/{data}" for task in group.runs[0].tasks]
            accuracies = [f"{task}accuracy" for task in tasks if f"{task}accuracy" in have]
            losses = [f"{task}loss" for task in tasks if f"{task}accuracy" not in have]
            names = [f"{data}accuracy", *accuracies * (len(accuracies) > 1), *losses]
            leading += [name for name in names if name in have]
        return list(dict.fromkeys(leading))

    def differs(self, metric: str, groups: list[Group], tolerance: float = 1e-9) -> bool:
        """Whether any two of the groups differ in the metric on the same seed, by more than this share."""
        values = pd.DataFrame([self.seeds[group][metric] for group in groups if metric in self.seeds[group]])
        return bool((values.max() - values.min() > tolerance * values.abs().max()).any())

    def bytes_differ(self, groups: list[Group]) -> bool:
        """Whether some of the groups send clearly more than others. A few dropouts make no such difference."""
        return self.differs("bytes_up", groups, tolerance=0.05)

    @cached_property
    def shows_fairness(self) -> bool:
        """False if methods are compared that all select the same clients, so that FPC cannot tell them apart."""
        blocks = [block for block in by_setting(self.groups).values() if len(block) > 1]
        return not (blocks and self.headline()) or any(self.differs(name, one) for one in blocks for name in FPC)


def interval(values: pd.DataFrame) -> pd.DataFrame:
    """A row for each column of `values` [seeds, columns]: mean, half-width of the Student-t 95% interval, and count."""
    count = values.count()
    with np.errstate(invalid="ignore"):  # an infinite loss has no spread
        half = stdtrit(count - 1, 0.975) * values.std() / np.sqrt(count)
    return pd.DataFrame({"mean": values.mean(), "ci95": half, "n": count})


def read(run: SavedRun, reading: Reading) -> dict[str, float]:
    """One run's figures. Evaluations are averaged over the last rounds, and cumulative metrics read at the end."""
    end = reading.at or run.rounds
    history = run.metrics.loc[:end].dropna(axis=1, how="all")
    evaluated = [name for name in history.columns if is_evaluated(name)]
    window = history.loc[end - reading.last + 1 :, evaluated].dropna(how="all")
    if window.empty and run.summary.get("mode") == "train":
        rounds = run.metrics.filter(regex="/loss$").dropna(how="all").index
        hint = f": the nearest is at round {min(rounds, key=lambda r: abs(r - end))}" if len(rounds) else ""
        raise VmflError(f"{run.folder} has no evaluation at round {end}{hint}")
    scores = window.mean().to_dict() | history.iloc[-1].filter(CUMULATIVE).to_dict()
    if end == run.rounds:  # a run with hold-outs is scored on the test split at its end, and only the summary has that
        final = run.summary.get("final", {})
        scores |= {key: value for key, value in final.items() if kind(key).startswith("test_") and key not in scores}
        accuracies = [scores[name] for task in run.tasks if (name := f"{task}/test_accuracy") in scores]
        if accuracies:
            scores["test_accuracy"] = np.mean(np.array(accuracies, float))
    for task, target in (reading.targets or {}).items():
        prefix = f"{task}/" if task else ""
        if f"{prefix}accuracy" in history:
            reached = history[history[f"{prefix}accuracy"] >= target].reset_index()
            for name, column in TO_TARGET.items():
                if column in reached:
                    scores[prefix + name] = reached[column].iloc[0] if len(reached) else np.nan
    return scores


def by_seed(group: Group, reading: Reading) -> pd.DataFrame:
    """The figures [seeds, metrics] of the runs that count."""
    runs = group.counted(reading.at)
    uniform = uniform_scores(runs, reading.at)
    rows = [read(run, reading) | uniform.get(run.seed, {}) for run in runs]
    return pd.DataFrame(rows, index=[run.seed for run in runs], dtype=float)


def tally(group: Group, at: int | None) -> str:
    """How many runs count: '5', or '3 of 5 (1 diverged, 1 stopped)'."""
    omitted = Counter(filter(None, (run.omission(at) for run in group.runs)))
    reasons = ", ".join(f"{count} {reason}" for reason, count in sorted(omitted.items()))
    return f"{len(group.counted(at))} of {len(group.runs)} ({reasons})" if omitted else str(len(group.runs))


def count_dropped(group: Group, at: int | None) -> int:
    """The updates that were not finite, over the whole length of the runs that count."""
    return sum(run.summary.get("diverged_updates", 0) for run in group.counted(at))


def count_untrained(group: Group, at: int | None) -> Counter[str]:
    """For each task, in how many of the runs that count it never trained."""
    return Counter(task for run in group.counted(at) for task in untrained_tasks(run.summary))


def marks(rivals: pd.DataFrame) -> pd.Series:
    """'best' and 'overlaps' among the rows of one setting and metric. A mean that lacks some seeds takes no part."""
    better = sign(rivals["metric"].iloc[0]) * (rivals["mean"].nunique(dropna=False) > 1)
    rivals = rivals[(rivals["n"] == rivals["counted"]) & (rivals["lost"] == 0)]
    if not better or rivals.empty:
        return pd.Series("", rivals.index)
    merit, half = better * rivals["mean"], rivals["ci95"].fillna(0)
    best = merit == merit.max()
    return pd.Series(
        np.select([best, merit + half >= (merit - half)[best].min()], ["best", "overlaps"], ""), best.index
    )


def summarise(groups: list[Group], reading: Reading) -> Comparison:
    """Read every run. A group with no run that counts has one row of numbers, with no metric."""
    seeds = {group: by_seed(group, reading) for group in groups}
    parts = []
    for group, values in seeds.items():
        part = interval(values) if len(values) else pd.DataFrame({"n": [0]}, index=[""])
        with np.errstate(invalid="ignore"):
            part = part.assign(sd=values.std(), min=values.min(), max=values.max())
        if group.baseline and len(values):
            paired = interval(values - seeds[group.baseline])
            part = part.join(paired.set_axis(["diff", "diff_ci95", "pairs"], axis=1))
        names = {"setting": group.setting, "method": group.method, "runs": tally(group, reading.at)}
        keys = {key: [group.config[key]] * len(part) for key in group.keys + group.tuned}
        caveats = {
            "scored_on": [data_of(metric, [group]) for metric in part.index],
            "lost": len(group.lost),
            "diverged_updates": count_dropped(group, reading.at),
            "untrained": ", ".join(count_untrained(group, reading.at)),
        }
        parts.append(part.assign(metric=part.index, counted=len(values), mark="", **names, **keys | caveats))
    table = pd.concat(parts, ignore_index=True)
    table = table.reindex(columns=list(dict.fromkeys([*COLUMNS, *table])))
    for setting in by_setting(groups):
        for _, rivals in table[table["setting"] == setting].groupby("metric"):
            marked = marks(rivals)
            table.loc[marked.index, "mark"] = marked
    return Comparison(groups, reading, seeds, table)
