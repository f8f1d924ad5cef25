"""The reproduction page's tables and plots, from the result tables alone."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from tools.reproduce.libraries import Read, byzfl_table, niid_table, pfllib_table
from vmfl.reports.figures import STYLE, compose, styles
from vmfl.reports.metrics import scale
from vmfl.reports.scores import interval

ALPHA = "partition.alpha"
TITLES = {
    "cifar10/client_mean": "CIFAR-10 accuracy",
    "gtsrb/client_mean": "GTSRB accuracy",
    "fpc_inter": "FPC inter",
    "fpc_intra": "FPC intra",
}
WIDENING = 1.84  # the paper's FPC intervals count each of five runs twice
ROUNDING = 0.005  # and have two decimals


def estimate(values: pd.Series) -> pd.Series:
    return interval(values.to_frame()).iloc[0]


def shown(figure: pd.Series, metric: str, sign: str = "") -> str:
    digits = 1 if scale(metric) == 100 else 2
    return f"{figure['mean'] * scale(metric):{sign}.{digits}f} ± {figure['ci95'] * scale(metric):.{digits}f}"


def beside_the_paper(read: Read) -> Iterator[tuple[tuple, dict[str, tuple[pd.Series, pd.Series]]]]:
    """For each alpha and policy, and by metric: our figure and the published one."""
    ours = read("fpc-study").query("last == 1").groupby([ALPHA, "policy"])
    for key, rows in read("published-fairness").groupby([ALPHA, "policy"], sort=False):
        yield key, {row["metric"]: (estimate(ours.get_group(key)[row["metric"]]), row) for _, row in rows.iterrows()}


def widened(published: pd.Series) -> float:
    return published["ci95"] * WIDENING + ROUNDING if published["metric"].startswith("fpc") else published["ci95"]


def paper_table(read: Read, metrics: tuple[str, str]) -> Iterator[list]:
    yield ["alpha", "Policy", *(name for metric in metrics for name in (TITLES[metric], "Published", "Agree"))]
    for (alpha, policy), pairs in beside_the_paper(read):
        row = [f"{alpha:g}", f"`{policy}`"]
        for metric in metrics:
            ours, theirs = pairs[metric]
            agree = abs(ours["mean"] - theirs["mean"]) <= ours["ci95"] + widened(theirs)
            row += [shown(ours, metric), shown(theirs, metric), "yes" if agree else "**no**"]
        yield row


def all_policies(read: Read) -> pd.DataFrame:
    return pd.concat([read("fpc-study"), read("fpc-full-methods")]).query("last == 10").set_index("seed")


def by_accuracy(setting: pd.DataFrame) -> list[tuple]:
    """Each policy and its runs, the most accurate first."""
    return sorted(setting.groupby("policy"), key=lambda pair: -pair[1]["accuracy"].mean())


def against(base: pd.DataFrame, runs: pd.DataFrame) -> tuple[str, str, str]:
    """The runs' accuracy, and seed by seed against `base`: their gain in accuracy and their simulated time."""
    gain = "" if runs.equals(base) else shown(estimate(runs["accuracy"] - base["accuracy"]), "accuracy", "+")
    time = (runs["sim_time"] / base["sim_time"]).mean()
    return shown(estimate(runs["accuracy"]), "accuracy"), gain, f"{time:.2f}"


def policies_table(read: Read) -> Iterator[list]:
    yield ["alpha", "Policy", "Seeds", "Accuracy", "Over `multifedavg`", "Mean FPC", "Simulated time"]
    for alpha, setting in all_policies(read).groupby(ALPHA):
        base = setting.query("policy == 'multifedavg'")
        for policy, runs in by_accuracy(setting):
            accuracy, gain, time = against(base, runs)
            fairness = shown(estimate(runs["fpc_mean"]), "fpc_mean")
            yield [f"{alpha:g}", f"`{policy}`", len(runs), accuracy, gain, fairness, time]


def three_tasks_table(read: Read) -> Iterator[list]:
    """The worst task is the one whose mean accuracy over the seeds is lowest against that of `multifedavg`."""
    yield ["Variant", "Policy", "Accuracy", "Over `multifedavg`", "On its worst task", "Mean FPC", "Simulated time"]
    for variant, setting in read("three-tasks").set_index("seed").groupby("variant"):
        base = setting.query("policy == 'multifedavg'")
        for policy, runs in by_accuracy(setting):
            by_task = (runs.filter(like="/accuracy") - base.filter(like="/accuracy")).mean()
            worst = f"{100 * by_task.min():+.1f}" * (policy != "multifedavg")
            accuracy, gain, time = against(base, runs)
            yield [f"`{variant}`", f"`{policy}`", accuracy, gain, worst, f"{runs['fpc_mean'].mean():.3f}", time]


def clients_table(read: Read, study: str) -> Iterator[list]:
    """A published figure is one run, so it is held against the interval in which one more run of ours would fall."""
    yield ["Clients", "Round", "Accuracy", "Published", "Agree"]
    ours = read(study).groupby(["clients", "round"])
    for row in read("published-report").query("study == @study").itertuples():
        figure = estimate(ours.get_group((row.clients, row.round))["accuracy"])
        agree = abs(figure["mean"] - row.accuracy) <= figure["ci95"] * np.sqrt(figure["n"] + 1)
        published = f"{100 * row.accuracy:.1f}"
        yield [f"{row.clients:,}", row.round, shown(figure, "accuracy"), published, "yes" if agree else "**no**"]


def accuracy_table(read: Read, study: str, down: str, across: str, names: dict[str, dict]) -> Iterator[list]:
    """A row for each value of `down`. `names` has the columns, by metric and by the value of `across`."""
    columns = [(metric, value, name) for metric, values in names.items() for value, name in values.items()]
    yield [f"`{down}`", *(name for *_, name in columns)]
    for key, runs in read(study).groupby(down):
        cells = (estimate(runs[runs[across] == value][metric]) for metric, value, _ in columns)
        yield [f"{key:g}", *(shown(cell, "accuracy") for cell in cells)]


def stragglers_table(read: Read) -> Iterator[list]:
    names = {"fedprox": "FedProx, mu 2", "partial-work": "mu 0", "fedavg": "mu 0, stragglers dropped"}
    return accuracy_table(
        lambda study: read(study).query("round == 100"),
        "fedprox-stragglers",
        "stragglers.share",
        "variant",
        {"accuracy": names},
    )


def times_table(read: Read) -> Iterator[list]:
    yield ["Study", "Runs", "Seconds for all", "Seconds a run", "Published, seconds a run"]
    published = read("published-report").query("round == 100").groupby("study")["seconds"].agg(["min", "max"])
    published.loc["fedprox-5000"] = 1069.77, 1801.34  # the report's Table 3
    for study, (least, most) in published.drop("fedavgm-clients").iterrows():
        seconds = read(study).query("round == 100")["seconds"]
        whole = seconds.max()
        yield [
            f"`{study}`",
            len(seconds),
            f"{whole:,.0f}",
            f"{whole / len(seconds):.1f}",
            f"{least:,.0f} to {most:,.0f}",
        ]


SERVERS = {"fedavg": "FedAvg", "fedavgm": "FedAvgM"}
TABLES: dict[str, Callable[[Read], Iterator[list]]] = {
    "accuracy": partial(paper_table, metrics=("cifar10/client_mean", "gtsrb/client_mean")),
    "fairness": partial(paper_table, metrics=("fpc_inter", "fpc_intra")),
    "policies": policies_table,
    "three_tasks": three_tasks_table,
    "fedprox": partial(clients_table, study="fedprox-clients"),
    "fedavgm": partial(clients_table, study="fedavgm-clients"),
    "fresh": partial(
        accuracy_table,
        study="fedavgm-clients",
        down="clients",
        across="round",
        names={"accuracy": {100: "Fresh statistics"}, "averaged_accuracy": {100: "Averaged statistics"}},
    ),
    "stragglers": stragglers_table,
    "5000": partial(
        accuracy_table,
        study="fedprox-5000",
        down="per_round",
        across="round",
        names={"accuracy": {10: "Round 10", 100: "Round 100"}},
    ),
    "alphas": partial(
        accuracy_table,
        study="fedavgm-alphas",
        down=ALPHA,
        across="variant",
        names={"accuracy": SERVERS, "averaged_accuracy": {key: f"{name}, averaged" for key, name in SERVERS.items()}},
    ),
    "times": times_table,
    "niid": niid_table,
    "pfllib": pfllib_table,
    "byzfl": byzfl_table,
}


def filled(page: str, read: Read) -> str:
    """`page`, with the table after each `<!-- table NAME -->` written anew."""

    def table(match: re.Match) -> str:
        header, *rows = TABLES[match[1]](read)
        lines = (" | ".join(map(str, row)) for row in (header, ["---"] * len(header), *rows))
        return f"<!-- table {match[1]} -->\n" + "".join(f"| {line} |\n" for line in lines)

    return re.sub(r"<!-- table (\w+) -->\n(\|.*\n)*", table, page)


def against_published(axes: Axes, read: Read, metric: str) -> None:
    rows = list(beside_the_paper(read))
    looks = styles(policy for (_, policy), _ in rows)
    for (alpha, policy), pairs in rows:
        ours, theirs = pairs[metric]
        x, y, up, across = np.array([theirs["mean"], ours["mean"], ours["ci95"], widened(theirs)]) * scale(metric)
        axes.errorbar(x, y, up, across, color=looks[policy]["color"], linewidth=0.7)
        hollow = {"markerfacecolor": "white", "label": ""} if alpha < 1 else {}
        axes.plot(x, y, **looks[policy] | {"linestyle": "none", "markersize": 5} | hollow)
    axes.axline((x, x), slope=1, color="0.6", linewidth=0.7, zorder=1)
    axes.set(xlabel="published", ylabel="vmfl")


def trade_off(axes: Axes, runs: pd.DataFrame) -> None:
    for look, (_, own) in zip(styles(sorted(set(runs["policy"]))).values(), runs.groupby("policy"), strict=True):
        x, y = estimate(own["fpc_mean"]), estimate(100 * own["accuracy"])
        axes.errorbar(x["mean"], y["mean"], y["ci95"], x["ci95"], color=look["color"], linewidth=0.7)
        axes.plot(x["mean"], y["mean"], **look | {"linestyle": "none", "markersize": 5})
    axes.set(xlabel="mean FPC", ylabel="accuracy (%)")


def by_alpha(axes: Axes, runs: pd.DataFrame, metric: str) -> None:
    for variant, look in zip(SERVERS, styles(SERVERS.values()).values(), strict=True):
        y = interval(100 * runs[runs["variant"] == variant].pivot(index="seed", columns=ALPHA, values=metric))
        axes.errorbar(y.index, y["mean"], y["ci95"], linewidth=1, capsize=2, **look)
    axes.set(xscale="log", xlabel="alpha", ylabel="accuracy (%)", ylim=(0, 100))
    axes.xaxis.set_major_formatter("{x:g}")


def rebuild(docs: Path) -> None:
    def read(name: str) -> pd.DataFrame:
        return pd.read_csv(docs / "results" / f"{name}.csv")

    page = docs / "reproduction.md"
    page.write_text(filled(page.read_text("utf-8"), read), "utf-8")
    statistics = {"accuracy": "Fresh BatchNorm statistics", "averaged_accuracy": "Averaged statistics"}
    plots = {
        "published": [(title, partial(against_published, read=read, metric=m)) for m, title in TITLES.items()],
        "policies": [(f"alpha {a:g}", partial(trade_off, runs=runs)) for a, runs in all_policies(read).groupby(ALPHA)],
        "three-tasks": [(name, partial(trade_off, runs=runs)) for name, runs in read("three-tasks").groupby("variant")],
        "alphas": [
            (title, partial(by_alpha, runs=read("fedavgm-alphas"), metric=m)) for m, title in statistics.items()
        ],
    }
    with mpl.rc_context(STYLE):
        for name, panels in plots.items():
            compose(panels, 3 if len(panels) == 3 else 2).savefig(docs / "results" / f"{name}.png", dpi=150)
