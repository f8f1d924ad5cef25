"""The figures, as PNG and PDF, sized for a paper's page."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from io import BytesIO
from textwrap import fill
from typing import Any, NamedTuple, Protocol

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from vmfl.reports.groups import Group, by_setting, text
from vmfl.reports.runs import SavedRun, reading
from vmfl.reports.scores import FPC, headline, interval, kind, scale, title

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.limits": (-4, 5),
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
}
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933"]
MARKERS = "osD^vPX<>*"
DASHES = ["-", "--", "-."]
ROWS = 4  # of panels in one figure; more go on to another
OMITTED = "run left out of the mean"


class Panel(Protocol):
    def __call__(self, axes: Axes) -> None: ...


class FigureOutline(NamedTuple):
    title: str
    caption: str
    panels: list[tuple[str, Panel]]  # each with its heading
    columns: int = 3


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes


def styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    return {
        label: {
            "color": COLOURS[index % len(COLOURS)],
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": DASHES[index // len(COLOURS) % len(DASHES)],
            "label": f" {label}",  # a legend skips a label that starts with an underscore
        }
        for index, label in enumerate(dict.fromkeys(labels))
    }


def curves(axes: Axes, groups: list[Group], looks: dict[str, Any], metric: str, by: str, at: int | None) -> None:
    def points(run: SavedRun) -> pd.DataFrame:
        values = run.metrics.assign(round=run.metrics.index).loc[:at].reindex(columns=[by, metric])
        return values[np.isfinite(values[metric])] * [1, scale(metric)]

    for group in groups:
        seeds = [points(run) for run in group.counted(at)]
        if any(len(seed) for seed in seeds):
            x = pd.DataFrame([seed[by] for seed in seeds]).dropna(axis=1).mean()
            y = interval(pd.DataFrame([seed[metric] for seed in seeds])[x.index])
            look = looks[group.method]
            axes.plot(x, y["mean"], markevery=slice(None, None, -max(1, len(x) // 5)), **look)
            axes.fill_between(x, y["mean"] - y["ci95"], y["mean"] + y["ci95"], color=look["color"], alpha=0.15, lw=0)
    if axes.lines and kind(metric) == "loss":
        axes.set_ylim(axes.get_ylim())  # so that a diverging run does not flatten the others
    for group in groups:
        for line in (points(run) for run in group.runs if run.omission(at)):
            if len(line):
                look = looks[group.method] | {"linestyle": ":", "linewidth": 0.8}
                axes.plot([], [], ":x", color="0.4", linewidth=0.8, label=OMITTED)
                axes.plot(line[by], line[metric], markevery=[-1], **look | {"marker": "x"})
    axes.set(xlabel=title(by), ylabel=title(metric))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=by == "round"))
    if axes.get_xlim()[1] >= 1e4:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def estimates(numbers: pd.DataFrame, groups: list[Group], metric: str) -> np.ndarray:
    """Means and half-widths, [2, groups]."""
    rows = numbers[numbers["metric"] == metric].set_index(["setting", "method"])[["mean", "ci95"]]
    return rows.reindex([(group.setting, group.method) for group in groups]).to_numpy(float).T * scale(metric)


def trade_off(axes: Axes, groups: list[Group], looks: dict[str, Any], metric: str, numbers: pd.DataFrame) -> None:
    for group in groups:
        (x, across), (y, up) = estimates(numbers, [group], "fpc_mean"), estimates(numbers, [group], metric)
        if np.isfinite(y).all():
            axes.errorbar(x, y, up, across, color=looks[group.method]["color"], linewidth=0.8)
            axes.plot(x, y, **looks[group.method] | {"linestyle": "none", "markersize": 5})
    axes.set(xlabel=title("fpc_mean"), ylabel=title(metric))


def swept(axes: Axes, lines: dict[str, list[Group]], key: str, metric: str, numbers: pd.DataFrame) -> None:
    for look, groups in zip(styles(lines).values(), lines.values(), strict=True):
        x, (y, half) = [group.config[key] for group in groups], estimates(numbers, groups, metric)
        axes.errorbar(x, y, half, color=look["color"], linestyle="none", linewidth=0.8, capsize=2)
        axes.plot(x, y, **look)
    values = sorted({group.config[key] for groups in lines.values() for group in groups})
    positive = [value for value in values if value > 0]
    wide = values[0] >= 0 and positive[-1] >= 50 * positive[0]
    if wide and values[0] == 0:
        axes.set_xscale("symlog", linthresh=positive[0])
    elif wide:
        axes.set_xscale("log")
    if wide or len(values) <= 5:
        ticks = values[:: -(-len(values) // 8)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], rotation=45 * (len(ticks) > 5))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel=text(key), ylabel=title(metric))


def partition(axes: Axes, counts: np.ndarray, task: str, classes: list[Any] | None) -> None:
    """Stack the `counts` [clients, classes] of each client."""
    clients, size = counts.shape
    colours = mpl.colormaps["tab10"](range(size)) if size <= 10 else mpl.colormaps["turbo"](np.linspace(0, 1, size))
    heights = np.vstack([counts, counts[-1]]).T
    axes.stackplot(np.arange(clients + 1) - 0.5, heights, colors=colours, step="post", linewidth=0)
    axes.set(xlabel="client", ylabel=f"{text(task)} samples", xlim=(-0.5, clients - 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.grid(False)
    if size > 1:
        key = ScalarMappable(Normalize(-0.5, size - 0.5), ListedColormap(colours))
        bar = axes.figure.colorbar(key, ax=axes, label="class", ticks=MaxNLocator(integer=True))
        if size <= 12:
            bar.set_ticks(range(size), labels=[text(name)[:16] for name in classes or range(size)])


def partition_panels(groups: list[Group]) -> list[tuple[str, Panel]]:
    """A panel for each different partition among the groups' first seeds."""
    found: dict[tuple[str, bytes], tuple[list[Group], SavedRun, Panel]] = {}
    for group in groups:
        for run in [run for run in group.runs if (run.folder / "partition.npz").exists()][:1]:
            with reading(run.folder / "partition.npz") as path, np.load(path) as arrays:
                for index, task in enumerate(run.tasks):
                    counts, classes = arrays[f"task{index}"], run.summary.get("tasks", {}).get(task, {}).get("classes")
                    panel = partial(partition, counts=counts, task=task, classes=classes)
                    found.setdefault((task, counts.tobytes()), ([], run, panel))[0].append(group)
    panels: list[tuple[str, Panel]] = []
    for (first, *others), run, draw in found.values():
        shared = [key for key in first.keys if all(other.config.get(key) == first.config[key] for other in others)]
        panels.append((", ".join(filter(None, [first.describe(shared), f"seed {run.seed}"])), draw))
    return panels


def outlines(groups: list[Group], numbers: pd.DataFrame, at: int | None) -> Iterator[FigureOutline]:
    looks, blocks, lead = styles(group.method for group in groups), by_setting(groups), headline(numbers)
    logged = {
        setting: {name: None for g in block for run in g.runs for name in run.metrics.dropna(axis=1, how="all")}
        for setting, block in blocks.items()
    }
    names = list(dict.fromkeys(name for metrics in logged.values() for name in metrics))
    accuracies = [name for name in names if kind(name) == "accuracy"]
    families = {
        "Accuracy": accuracies if len(accuracies) > 2 else accuracies[:1],
        "Loss": [name for name in names if kind(name) == "loss"],
        "Fairness": FPC,
    }
    bands = "Mean and Student-t 95% interval over seeds."
    for family, metrics in families.items():
        for by, caption in {"round": bands, "sim_time": f"{bands} Each round is placed at its mean time."}.items():
            panels: list[tuple[str, Panel]] = [
                (setting, partial(curves, groups=block, looks=looks, metric=metric, by=by, at=at))
                for setting, block in blocks.items()
                for metric in metrics
                if metric in logged[setting]
            ]
            yield FigureOutline(f"{family} by {title(by)}", caption, panels, 2 if len(metrics) == 2 else 3)

    if lead and len(groups) > 1:
        panels = [
            (setting, partial(trade_off, groups=block, looks=looks, metric=lead[0], numbers=numbers))
            for setting, block in blocks.items()
            if lead[0] in logged[setting]
        ]
        yield FigureOutline(f"{kind(lead[0]).capitalize()} against fairness", bands, panels)

    for key in dict.fromkeys(key for group in groups for key in group.keys):
        lines: dict[str, list[Group]] = {}
        for group in sorted(
            (g for g in groups if type(g.config.get(key)) in (int, float)), key=lambda g: g.config[key]
        ):
            lines.setdefault(group.describe(other for other in group.keys if other != key), []).append(group)
        if any(len(line) > 1 for line in lines.values()) and numbers["counted"].any():
            draw = partial(swept, lines=lines, key=key, numbers=numbers)
            yield FigureOutline(
                f"Against {text(key)}", bands, [("", partial(draw, metric=m)) for m in [*lead[:1], "fpc_mean"]]
            )

    yield FigureOutline(
        "Partitions", "Training samples by class, for the first 100 clients at most.", partition_panels(groups), 2
    )


def compose(panels: list[tuple[str, Panel]], columns: int) -> Figure:
    """The panels in a grid, with one legend below."""
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    width, height = (3.5 if columns == 1 else 7), (2.0 if columns == 3 else 2.3) * rows
    figure = Figure((width, height), layout="constrained")
    entries: dict[str, Any] = {}
    for index, (heading, draw) in enumerate(panels):
        draw(axes := figure.add_subplot(rows, columns, index + 1))
        axes.set_title(fill(heading, int(13 * width / columns)))
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            if label.strip():
                entries.setdefault(label, handle)
    if entries:
        keys = sorted(entries, key=lambda label: label == OMITTED)
        labels = [fill(label.strip(), int(14 * width)) for label in keys]
        across = max(1, int(15 * width) // (max(map(len, labels)) + 8))
        lines = -(-len(labels) // across)
        legend = figure.legend(
            [entries[key] for key in keys],
            [f" {label}" for label in labels],
            loc="outside lower center",
            ncols=-(-len(labels) // lines),
            frameon=False,
            handletextpad=0.3,
        )
        figure.set_figheight(height + legend.get_window_extent().height / figure.dpi)
    return figure


def pictures(groups: list[Group], numbers: pd.DataFrame, at: int | None) -> list[Picture]:
    drawn: dict[str, Picture] = {}
    with mpl.rc_context(STYLE):
        for outline in outlines(groups, numbers, at):
            for start in range(0, len(outline.panels), ROWS * outline.columns):
                figure = compose(outline.panels[start : start + ROWS * outline.columns], outline.columns)
                png, pdf = BytesIO(), BytesIO()
                figure.savefig(png, format="png", dpi=200)
                figure.set_layout_engine("none")  # the PDF keeps the PNG's layout
                figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
                stem = re.sub(r"[^a-z0-9]+", "-", outline.title.lower())[:80]
                name = next(n for n in (stem, *(f"{stem}-{i + 2}" for i in range(len(drawn)))) if n not in drawn)
                drawn[name] = Picture(name, outline.title, outline.caption, png.getvalue(), pdf.getvalue())
    return list(drawn.values())
