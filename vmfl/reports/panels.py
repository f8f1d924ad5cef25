"""The kinds of panel that figures are made of. Each function draws on one pair of axes.

`looks` has the colour, marker and label of each line, by its name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from vmfl.reports.groups import Group, text
from vmfl.reports.metrics import kind, scale, title
from vmfl.reports.runs import SavedRun
from vmfl.reports.scores import interval

OMITTED, LOST, SURVIVORS = "run left out of the mean", "diverged or failed here", "mean of the surviving runs only"
NO_PRIVACY = "without privacy"
SYMBOLS: dict[str, dict[str, Any]] = {  # what the legend explains after the methods
    OMITTED: {"linestyle": ":", "linewidth": 0.8, "marker": "."},
    LOST: {"linestyle": "none", "marker": "x", "markersize": 5, "markeredgewidth": 1.2},
    SURVIVORS: {"linestyle": "none", "marker": "o", "markersize": 5, "markerfacecolor": "white"},
    NO_PRIVACY: {"linestyle": "--", "linewidth": 0.8},
}
STRIP = 0.07  # the share of a panel's height that a row of crosses takes


class Sweep(NamedTuple):
    """Groups along one axis, such as the learning rate."""

    label: str
    places: dict[Group, float]  # on that axis; infinite for the epsilon of a run without privacy
    lines: dict[str, list[Group]]  # by name, each in the order of its places
    measured: bool = False  # rather than set by the user, so that the places are no round numbers to put ticks at


@contextmanager
def intervals(axes: Axes, x: Any, y: Any) -> Iterator[None]:
    """What is drawn inside does not widen the axes. They reach to the points (x, y) instead, which are the runs' own.

    The interval of two seeds is about 13 times as wide as their distance, and would flatten everything else.
    """
    limits = axes.dataLim.frozen()
    yield
    axes.dataLim.set(limits)
    axes.update_datalim(np.column_stack([np.ravel(x), np.ravel(y)]))  # which ignores what is not finite
    axes.autoscale_view()


def logarithmic_if_wide(axes: Axes, values: list[float]) -> bool:
    """Make the x axis logarithmic if these ascending values span a factor of 50, and say whether it is."""
    positive = [value for value in values if value > 0]
    if not positive or values[0] < 0 or positive[-1] < 50 * positive[0]:
        return False
    if values[0] == 0:
        axes.set_xscale("symlog", linthresh=positive[0])
    else:
        axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")  # Matplotlib's own labels are formulas, which these figures do not parse
    axes.xaxis.set_minor_locator(NullLocator())
    return True


def explain(axes: Axes, symbol: str) -> None:
    """Put one of the `SYMBOLS` into the legend."""
    axes.plot([], [], color="0.4", label=symbol, **SYMBOLS[symbol])


def mark_lost_runs(axes: Axes, rows: list[tuple[dict[str, Any], dict[float, str]]]) -> None:
    """Draw crosses in a strip above the data, since a diverged run has no value to be drawn at.

    Each row has a look, and the crosses' places along the x axis, each with the words to put beside it.
    """
    rows = [(look, crosses) for look, crosses in rows if crosses]
    if not rows:
        return
    has_values = any(np.isfinite(np.asarray(line.get_ydata(), float)).any() for line in axes.lines)
    if not has_values:
        axes.set_yticks([])
        axes.text(0.5, 0.4, "no finite values", color="0.4", ha="center", transform=axes.transAxes)
    step, (low, high) = min(STRIP, 0.4 / len(rows)), axes.get_ylim()
    ticks = [tick for tick in axes.get_yticks() if low <= tick <= high]
    axes.set_yticks(ticks)  # so that the strip has none
    axes.set_ylim(low, low + (high - low) / (1 - step * len(rows)))
    place = axes.get_xaxis_transform()  # x as in the data, and y as a share of the panel's height
    axes.fill_between([0, 1], 1 - step * len(rows), 1, color="0.95", lw=0, zorder=2.1, transform=axes.transAxes)
    for index, (look, crosses) in enumerate(rows):
        height = 1 - step * (index + 0.5)
        style: dict[str, Any] = SYMBOLS[LOST] | {"color": look["color"], "zorder": 3, "clip_on": False}
        axes.plot(list(crosses), [height] * len(crosses), transform=place, scaley=False, **style)
        axes.plot([], [], **look)  # a method is in the legend even if none of its runs survived
        for x, words in crosses.items():
            axes.annotate(
                words, (x, height), (4, 0), place, "offset points", color=look["color"], size=6, va="center_baseline"
            )
    explain(axes, LOST)


def mark_survivors(axes: Axes, x: Any, y: Any, look: dict[str, Any]) -> None:
    """Hollow markers, for means that lack diverged or failed runs."""
    if np.isfinite(y).any():
        axes.plot(x, y, color=look["color"], **SYMBOLS[SURVIVORS] | {"marker": look["marker"]})
        explain(axes, SURVIVORS)


def curves(axes: Axes, groups: list[Group], looks: dict[str, Any], metric: str, by: str, at: int | None) -> None:
    def points(run: SavedRun) -> pd.DataFrame:
        values = run.metrics.assign(round=run.metrics.index).loc[:at].reindex(columns=[by, metric])
        return values[np.isfinite(values[metric])] * [scale(by), scale(metric)]

    def end(run: SavedRun) -> float:
        if by == "round" or not run.rounds:
            return run.rounds
        return run.metrics[by].iloc[-1] * scale(by) if by in run.metrics else np.nan

    for group in groups:
        seeds = [points(run) for run in group.counted(at)]
        x = pd.DataFrame([seed[by] for seed in seeds]).dropna(axis=1).mean()
        if len(x):
            values = pd.DataFrame([seed[metric] for seed in seeds])[x.index]
            mean, half = interval(values)[["mean", "ci95"]].to_numpy().T
            look = looks[group.method]
            axes.plot(x, mean, markevery=slice(None, None, -max(1, len(x) // 5)), **look)
            extremes = [values.min(), values.max()]
            band = extremes if len(values) == 2 else [mean - half, mean + half]  # which for two would fill the panel
            with intervals(axes, [x, x], extremes):
                axes.fill_between(x, *band, color=look["color"], alpha=0.15, lw=0)
    if axes.lines and kind(metric) == "loss":
        axes.set_ylim(axes.get_ylim())  # so that a diverging run does not flatten the others
    for group in groups:
        for line in (points(run) for run in group.runs if run.omission(at)):
            if len(line):
                look = looks[group.method]
                axes.plot(line[by], line[metric], markevery=[-1], color=look["color"], **SYMBOLS[OMITTED])
                axes.plot([], [], **look)
                explain(axes, OMITTED)
    ends = [
        (looks[group.method], {end(run): "" for run in group.lost if run.rounds <= (at or run.rounds)})
        for group in groups
    ]
    mark_lost_runs(axes, ends)
    axes.set(xlabel=title(by), ylabel=title(metric, groups))
    if by == "bytes_up":  # compression can save a factor of 100
        drawn = [x for line in axes.lines for x in np.asarray(line.get_xdata(), float) if np.isfinite(x)]
        if logarithmic_if_wide(axes, sorted(drawn)):
            return
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=by == "round"))
    if axes.get_xlim()[1] >= 1e4:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def estimates(numbers: pd.DataFrame, groups: list[Group], metric: str) -> np.ndarray:
    """Means, half-widths, and the least and greatest value among the seeds: [4, groups]."""
    rows = numbers[numbers["metric"] == metric].set_index(["setting", "method"])[["mean", "ci95", "min", "max"]]
    return rows.reindex([(group.setting, group.method) for group in groups]).to_numpy(float).T * scale(metric)


def trade_off(axes: Axes, groups: list[Group], looks: dict[str, Any], metric: str, numbers: pd.DataFrame) -> None:
    for group in groups:
        x, across, *x_range = estimates(numbers, [group], "fpc_mean")
        y, up, *y_range = estimates(numbers, [group], metric)
        if np.isfinite(y).all():
            with intervals(axes, x_range, y_range):
                axes.errorbar(x, y, up, across, color=looks[group.method]["color"], linewidth=0.8)
            axes.plot(x, y, **looks[group.method] | {"linestyle": "none", "markersize": 5})
            if group.lost:
                mark_survivors(axes, x, y, looks[group.method])
    if not axes.lines:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "no run that counts", color="0.4", ha="center", transform=axes.transAxes)
    axes.set(xlabel=title("fpc_mean"), ylabel=title(metric, groups))


def swept(axes: Axes, sweep: Sweep, looks: dict[str, Any], metric: str, numbers: pd.DataFrame) -> None:
    crosses, levels = [], []
    for name, line in sweep.lines.items():
        look, groups = looks[name], [group for group in line if np.isfinite(sweep.places[group])]
        levels += [(look, estimates(numbers, [group], metric)[0, 0]) for group in line if group not in groups]
        x, (y, half, *extremes) = [sweep.places[group] for group in groups], estimates(numbers, groups, metric)
        if groups:
            with intervals(axes, [x, x], extremes):
                axes.errorbar(x, y, half, color=look["color"], linestyle="none", linewidth=0.8, capsize=2, alpha=0.6)
        axes.plot(x, y, **look)
        mark_survivors(axes, x, np.where([bool(group.lost) for group in groups], y, np.nan), look)
        crosses.append((look, {sweep.places[g]: f"{len(g.lost)}/{len(g.runs)}" for g in groups if g.lost}))
    for look, level in levels:
        axes.axhline(level, color=look["color"], **SYMBOLS[NO_PRIVACY])
        explain(axes, NO_PRIVACY)
    values = sorted(set(filter(np.isfinite, sweep.places.values())))
    wide = logarithmic_if_wide(axes, values)
    if (wide or len(values) <= 5) and not sweep.measured:
        ticks = values[:: -(-len(values) // 8)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], rotation=45 * (len(ticks) > 5))
    mark_lost_runs(axes, crosses)
    axes.set(xlabel=sweep.label, ylabel=title(metric, sweep.places))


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
