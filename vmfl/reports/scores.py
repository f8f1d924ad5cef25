"""From runs to numbers: means and intervals over seeds, the best of each setting, and paired differences."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from vmfl.output.results import HOLD_OUT, TEST, untrained_tasks
from vmfl.reports.groups import Group, by_setting, text
from vmfl.reports.runs import SavedRun
from vmfl.reports.uniform import uniform_scores
from vmfl.utils.errors import VmflError

FPC = ["fpc_inter", "fpc_intra", "fpc_mean"]
CUMULATIVE = [*FPC, "coverage", "sim_time", "seconds"]
TO_TARGET = ["rounds_to_target", "time_to_target"]
ACCURACIES = ["accuracy", "test_accuracy", "client_mean", "client_worst"]
SIGN = dict.fromkeys([*ACCURACIES, *FPC], 1) | dict.fromkeys(["loss", "client_std", *TO_TARGET], -1)
TITLES = {
    "fpc_inter": "FPC inter",
    "fpc_intra": "FPC intra",
    "fpc_mean": "FPC mean",
    "uniform_fpc_mean": "uniform FPC mean",
    "uniform_coverage": "uniform coverage",
    "sim_time": "simulated time",
    "rounds_to_target": "rounds",
    "time_to_target": "simulated time",
    "test_accuracy": "accuracy",
    "client_mean": "client mean",
    "client_std": "client spread",
    "client_worst": "worst tenth",
}
COLUMNS = ["setting", "method", "runs", "metric", "mean", "ci95", "n", "counted", "mark", "diff", "diff_ci95", "pairs"]
COLUMNS += ["scored_on", "lost", "diverged_updates", "untrained"]


@dataclass(frozen=True)
class Reading:
    """Where and how each run's figures are read."""

    at: int | None
    last: int
    target: float | None


def kind(metric: str) -> str:
    """A metric without its task."""
    return metric.rpartition("/")[2]


def scale(metric: str) -> int:
    """100 for a metric that is shown in percent."""
    return 100 if kind(metric) in (*ACCURACIES, "client_std", "coverage", "uniform_coverage") else 1


def is_evaluated(metric: str) -> bool:
    """Whether it is a score of the global model, as opposed to a figure about selection, time or local training."""
    return metric == "accuracy" or ("/" in metric and kind(metric) not in ("slots", "train_loss"))


def data_of(metric: str, groups: Iterable[Group]) -> str:
    """The data that these groups' values of `metric` come from. It is empty for what is not a score."""
    if not is_evaluated(metric):
        return ""
    if kind(metric) == "test_accuracy":
        return TEST
    if kind(metric) in ("client_mean", "client_std", "client_worst"):
        return HOLD_OUT
    return " or ".join(sorted({group.scored_on for group in groups}, reverse=True))


def title(metric: str, groups: Iterable[Group] = (), with_task: bool = True) -> str:
    """The heading of a column or an axis that shows `metric` for `groups`, such as 'digits test accuracy (%)'."""
    task, _, name = metric.rpartition("/")
    words = [task if with_task else "", data_of(metric, groups), TITLES.get(name, name)]
    return text(" ".join(filter(None, words))) + (" (%)" if scale(metric) == 100 else "")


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
    if end == run.rounds:
        scores |= {key: value for key, value in run.summary.get("final", {}).items() if kind(key) == "test_accuracy"}
    if reading.target is not None and "accuracy" in history:
        reached = history.loc[history["accuracy"] >= reading.target, "sim_time"]
        scores |= zip(TO_TARGET, next(reached.items(), (np.nan, np.nan)), strict=True)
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
    sign = SIGN.get(kind(rivals["metric"].iloc[0]), 0) * (rivals["mean"].nunique(dropna=False) > 1)
    rivals = rivals[(rivals["n"] == rivals["counted"]) & (rivals["lost"] == 0)]
    if not sign or rivals.empty:
        return pd.Series("", rivals.index)
    merit, half = sign * rivals["mean"], rivals["ci95"].fillna(0)
    best = merit == merit.max()
    return pd.Series(
        np.select([best, merit + half >= (merit - half)[best].min()], ["best", "overlaps"], ""), best.index
    )


def summarise(groups: list[Group], reading: Reading) -> pd.DataFrame:
    """A row for each group and metric. A group with no run that counts has one row, with no metric."""
    seeds = {group: by_seed(group, reading) for group in groups}
    parts = []
    for group, values in seeds.items():
        part = interval(values) if len(values) else pd.DataFrame({"n": [0]}, index=[""])
        if group.baseline and len(values):
            paired = interval(values - seeds[group.baseline])
            part = part.join(paired.set_axis(["diff", "diff_ci95", "pairs"], axis=1))
        names = {"setting": group.setting, "method": group.method, "runs": tally(group, reading.at)}
        keys = {key: [group.config[key]] * len(part) for key in group.keys}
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
    return table


def headline(table: pd.DataFrame) -> list[str]:
    """The measures of quality that lead: accuracy, each task's if there are several, and loss for a regression."""
    metrics = list(table["metric"].unique())
    tasks = [metric.removesuffix("/loss") for metric in metrics if metric.endswith("/loss")]
    accuracies = [f"{task}/accuracy" for task in tasks if f"{task}/accuracy" in metrics]
    losses = [f"{task}/loss" for task in tasks if f"{task}/accuracy" not in metrics]
    return ["accuracy"] * ("accuracy" in metrics) + accuracies * (len(accuracies) > 1) + losses
