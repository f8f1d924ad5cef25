"""The figures, as PNG and PDF, sized for a paper's page."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from io import BytesIO
from textwrap import fill, wrap
from typing import Any, NamedTuple, Protocol

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vmfl.reports import sweeps
from vmfl.reports.description import units
from vmfl.reports.groups import Group, by_setting, text
from vmfl.reports.metrics import FPC, data_of, kind, quantity
from vmfl.reports.panels import SYMBOLS, Sweep, curves, partition, swept, trade_off
from vmfl.reports.runs import SavedRun, reading
from vmfl.reports.scores import Comparison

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
MISSING_LETTER = r"Glyph \d+ .*missing from"  # Matplotlib's warning
METHODS_NAMED = 4  # methods whose diverged runs a panel's heading lists
BANDS = "Mean and Student-t 95% interval over seeds. The axes cover the runs' own values, and may cut an interval off."
ROWS = 4  # of panels in one figure; more go on to another


class Panel(Protocol):
    def __call__(self, axes: Axes) -> None: ...


class FigureOutline(NamedTuple):
    """What one figure is to show."""

    name: str  # from which its files are named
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
    panels: list[bytes]  # a PNG of each panel alone, for the page
    lacks_letters: bool  # whether a name has letters that the font does not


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


def heading(setting: str, groups: list[Group]) -> str:
    """A panel's setting, and below it the methods that lost runs, so that none is missing without a word."""
    lines = []
    for group in groups:
        if statuses := Counter(run.status for run in group.lost):
            counts = ", ".join(f"{count} of {len(group.runs)} {status}" for status, count in sorted(statuses.items()))
            lines.append(f"{group.method}: {counts}")
    if len(lines) > METHODS_NAMED + 1:
        lines[METHODS_NAMED:] = [f"and runs of {len(lines) - METHODS_NAMED} more methods"]
    return "\n".join(filter(None, [setting, *lines]))


def logged_metrics(groups: list[Group]) -> list[str]:
    """The metrics that have values. The loss of a diverged run is among them even if it was never finite."""
    names: list[str] = []
    for run in (run for group in groups for run in group.runs):
        names += list(run.metrics.dropna(axis=1, how="all").columns)
        if run.status == "diverged":
            names += [name for name in run.metrics.columns if kind(name) == "loss"]
    return list(dict.fromkeys(names))


def titled(subject: str, metrics: list[str], groups: list[Group]) -> str:
    """A figure's title with the data that its scores come from, as in 'Test accuracy by round'."""
    data = data_of(metrics[0], groups) if metrics else ""
    return f"{data} {subject}".strip().capitalize()


def curve_outlines(comparison: Comparison) -> Iterator[FigureOutline]:
    groups, at = comparison.groups, comparison.reading.at
    looks, blocks = styles(group.method for group in groups), by_setting(groups)
    logged = {setting: logged_metrics(block) for setting, block in blocks.items()}
    names = list(dict.fromkeys(name for metrics in logged.values() for name in metrics))
    accuracies = [name for name in names if kind(name) == "accuracy"]
    families = {
        "accuracy": accuracies if len(accuracies) > 2 else accuracies[:1],
        "loss": [name for name in names if kind(name) == "loss"],
        "fairness": FPC if comparison.shows_fairness else [],
    }
    bands = BANDS
    if any(len(group.counted(at)) == 2 for group in groups):
        bands += " With only two seeds, the band spans the two runs instead."
    for family, metrics in families.items():
        across = {  # a column of metrics.csv, with its name in the title and the figure's caption
            "round": ("round", bands),
            "sim_time": ("simulated time", f"{bands} Each round is placed at its mean time. {units(groups)}"),
        }
        if family == "accuracy" and any(map(comparison.bytes_differ, blocks.values())):
            across["bytes_up"] = "bytes", f"{bands} The bytes are those that all clients together have sent so far."
        for by, (words, caption) in across.items():
            panels: list[tuple[str, Panel]] = [
                (heading(setting, block), partial(curves, groups=block, looks=looks, metric=metric, by=by, at=at))
                for setting, block in blocks.items()
                for metric in metrics
                if metric in logged[setting]
            ]
            name = f"{family} by {words}"
            yield FigureOutline(name, titled(name, metrics, groups), caption, panels, 2 if len(metrics) == 2 else 3)


def outlines(comparison: Comparison) -> Iterator[FigureOutline]:
    groups, numbers, lead = comparison.groups, comparison.numbers, comparison.headline()[:1]
    yield from curve_outlines(comparison)

    if lead and len(groups) > 1 and comparison.shows_fairness:
        looks = styles(group.method for group in groups)
        panels: list[tuple[str, Panel]] = [
            (heading(setting, block), partial(trade_off, groups=block, looks=looks, metric=lead[0], numbers=numbers))
            for setting, block in by_setting(groups).items()
            if any(lead[0] in comparison.seeds[group] or group.lost for group in block)
        ]
        name = f"{quantity(lead[0])} against fairness"
        yield FigureOutline(name, titled(name, lead, groups), BANDS, panels)

    def along(sweep: Sweep, metrics: list[str]) -> list[tuple[str, Panel]]:
        draw = partial(swept, sweep=sweep, looks=styles(sweep.lines), numbers=numbers)
        return [("", partial(draw, metric=metric)) for metric in metrics]

    for subject, sweep in sweeps.of_costs(comparison).items() if lead else ():
        name = f"{quantity(lead[0])} against {subject}"
        yield FigureOutline(name, titled(name, lead, groups), BANDS, along(sweep, lead))
    for key, sweep in sweeps.of_settings(groups).items() if numbers["counted"].any() else ():
        metrics = lead + ["fpc_mean"] * comparison.shows_fairness
        yield FigureOutline(f"against {text(key)}", f"Against {text(key)}", BANDS, along(sweep, metrics))

    caption = "Training samples by class, for the first 100 clients at most."
    yield FigureOutline("partitions", "Partitions", caption, partition_panels(groups), 2)


def compose(panels: list[tuple[str, Panel]], columns: int) -> Figure:
    """The panels in a grid, with one legend below."""
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    width = 3.5 if columns == 1 else 7
    headings = [
        [part for line in words.splitlines() for part in wrap(line, int(13 * width / columns))] for words, _ in panels
    ]
    extra_lines = max(1, *map(len, headings)) - 1
    height = ((2.0 if columns == 3 else 2.3) + 0.13 * extra_lines) * rows
    figure = Figure((width, height), layout="constrained")
    entries: dict[str, Any] = {}
    for index, (_, draw) in enumerate(panels):
        draw(axes := figure.add_subplot(rows, columns, index + 1))
        axes.set_title("\n".join(headings[index]))
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            if label.strip():
                entries.setdefault(label, handle)
    if entries:
        keys = sorted(entries, key=lambda label: label in SYMBOLS)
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


def render(panels: list[tuple[str, Panel]], columns: int) -> tuple[bytes, bytes, list[bytes], bool]:
    """A figure's PNG, its PDF, a PNG of each panel, and whether the font lacked a letter.

    Matplotlib would warn of each such letter each time.
    """
    png, pdf, singles = BytesIO(), BytesIO(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", MISSING_LETTER)
        figure = compose(panels, columns)
        figure.savefig(png, format="png", dpi=200)
        figure.set_layout_engine("none")  # the PDF keeps the PNG's layout
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        for panel in panels if len(panels) > 1 else ():
            compose([panel], 1).savefig(single := BytesIO(), format="png", dpi=200)
            singles.append(single.getvalue())
    others = [warning for warning in caught if not re.match(MISSING_LETTER, str(warning.message))]
    for warning in others:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return png.getvalue(), pdf.getvalue(), singles or [png.getvalue()], len(others) < len(caught)


def pictures(comparison: Comparison) -> list[Picture]:
    drawn: dict[str, Picture] = {}
    with mpl.rc_context(STYLE):
        for outline in outlines(comparison):
            for start in range(0, len(outline.panels), ROWS * outline.columns):
                rendered = render(outline.panels[start : start + ROWS * outline.columns], outline.columns)
                stem = re.sub(r"[^a-z0-9]+", "-", outline.name.lower())[:80]
                name = next(n for n in (stem, *(f"{stem}-{i + 2}" for i in range(len(drawn)))) if n not in drawn)
                drawn[name] = Picture(name, outline.title, outline.caption, *rendered)
    return list(drawn.values())
