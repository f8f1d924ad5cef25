"""From runs to numbers: means and intervals over seeds, the best of each setting, and paired differences."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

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
    "test_accuracy": "test accuracy",
    "client_mean": "client mean",
    "client_std": "client spread",
    "client_worst": "worst tenth",
}
COLUMNS = ["setting", "method", "runs", "metric", "mean", "ci95", "n", "counted", "mark", "diff", "diff_ci95", "pairs"]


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


def title(metric: str) -> str:
    task, _, name = metric.rpartition("/")
    return text(f"{task} {TITLES.get(name, name)}".strip()) + (" (%)" if scale(metric) == 100 else "")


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
    evaluated = [c for c in history if c == "accuracy" or ("/" in c and kind(c) not in ("slots", "train_loss"))]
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


def marks(rivals: pd.DataFrame) -> pd.Series:
    """'best' and 'overlaps' among the rows of one setting and metric. A mean that lacks some seeds takes no part."""
    sign = SIGN.get(kind(rivals["metric"].iloc[0]), 0) * (rivals["mean"].nunique(dropna=False) > 1)
    rivals = rivals[rivals["n"] == rivals["counted"]]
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
        parts.append(part.assign(metric=part.index, counted=len(values), mark="", **names, **keys))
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
