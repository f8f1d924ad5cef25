"""Lay the numbers out as tables of plain text. `formats.py` and `page.py` write those out."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vmfl.output.results import HOLD_OUT, dropped_updates
from vmfl.reports.description import either, units
from vmfl.reports.groups import Group, by_setting, text
from vmfl.reports.metrics import EPSILONS, FPC, TO_TARGET, data_of, kind, scale, title, unit, words_for
from vmfl.reports.scores import Comparison, count_dropped, count_untrained, tally
from vmfl.reports.tuning import edge, values_tried

SPREADS = {"ci": ("ci95", "Student-t 95% interval"), "sd": ("sd", "standard deviation")}  # a column, and its name
MEGABYTES = (
    "Uploaded is what all clients together have sent, and downloaded what they received. 1 MB is 1,000,000 bytes."
)


class Cell(NamedTuple):
    text: str
    bold: bool = False


class TextTable(NamedTuple):
    title: str
    caption: str
    header: list[str]  # a heading may have several lines
    blocks: dict[str, list[list[Cell]]]  # rows, under the setting that they share if it is not empty
    detail: bool = False  # kept out of the terminal
    over: tuple[str, ...] = ()  # if not empty: for each column, a heading above it that neighbours may share


def estimate(mean: float, half: float, metric: str, sign: str = "") -> str:
    """'mean ± half' in the metric's unit."""
    mean, half = mean * scale(metric), half * scale(metric)
    size = abs(mean)
    if unit(metric) == "%":
        form = ".2f"
    elif kind(metric) == "rounds_to_target" or 10 <= size < 1000:
        form = ".1f"
    elif size < 10:
        form = ".5f" if 0 < size < 0.01 and not sign else ".3f"  # FPC is this small with few slots for many clients
    else:
        form = ",.0f" if size < 1e9 else ".2e"
    return (f"{mean:{sign}z{form}}" + (f" ± {half:{form}}" if np.isfinite(half) else "")).replace("-", "\N{MINUS SIGN}")


def warnings(group: Group, at: int | None) -> str:
    """What went wrong in the training of the runs that count."""
    dropped, runs = count_dropped(group, at), len(group.counted(at))
    words = [dropped_updates(dropped)] if dropped else []
    words += [f"{task} never trained in {count} of {runs}" for task, count in count_untrained(group, at).items()]
    return text("; ".join(words))


class Layout:
    """Makes a report's tables. `metrics` are the main table's, if the user chose them, and `spread` follows the ±."""

    def __init__(self, comparison: Comparison, metrics: list[str], spread: str) -> None:
        self.comparison, self.chosen, self.spread = comparison, metrics, spread
        self.groups, self.at = comparison.groups, comparison.reading.at
        self.blocks = by_setting(self.groups)
        self.known = list(comparison.numbers["metric"].unique())
        named = {(group.setting, group.method): group for group in self.groups}
        self.rows: dict[Group, dict[str, Any]] = {group: {} for group in self.groups}  # its numbers, by metric
        for row in comparison.numbers.itertuples():
            self.rows[named[row.setting, row.method]][row.metric] = row

    def tables(self) -> list[TextTable]:
        """The main table first."""
        metrics = self.chosen or [*self.comparison.headline(), *self.extras(FPC)]
        by_row = self.by_row(f"Results {self.when()}", self.caption(metrics), metrics)
        tables = [self.by_column() if len(self.blocks) > 1 else by_row]
        if any(group.tuned for group in self.groups):
            tables.append(self.tuned_values())
        if len(self.blocks) > 1:
            tables.append(by_row._replace(title=f"Setting by setting {self.when()}", detail=True))
        if baseline := next((group.baseline for group in self.groups if group.baseline), None):
            about = "Mean ± Student-t 95% interval of the differences, paired by seed. Bold: the interval excludes 0."
            if any(group.lost for group in self.groups):
                about += " A difference is never bold if either row has diverged or failed runs."
            compared = [metric for metric in metrics if metric not in EPSILONS]
            tables.append(self.by_row(f"Difference from {baseline.method} {self.when()}", about, compared, paired=True))
        return tables + [other for other in self.others() if len(other.header) > 2]

    def others(self) -> Iterator[TextTable]:
        costs = units(self.groups) + f" {MEGABYTES}" * ("bytes_up" in self.known)
        for task, target in (self.comparison.reading.targets or {}).items():
            prefix = f"{task}/" if task else ""
            name = f"To reach {100 * target:g}% {words_for(f'{prefix}accuracy', self.groups)}"
            about = "Up to the first evaluation that reaches it, for all tasks together. (n of m): the mean of only "
            about += f"the n seeds that did. {self.plus_minus()}{costs}"
            yield self.by_row(name, about, [prefix + metric for metric in TO_TARGET], with_task=False)
        if self.comparison.shows_fairness:
            about = "Coverage: the clients ever selected. "
            about += "Uniform: the same clients, drawn evenly and split evenly among tasks."
            metrics = ["fpc_mean", "uniform_fpc_mean", "coverage", "uniform_coverage"]
            yield self.by_row("Beside uniform selection", about, metrics)
        about = f"Seconds are wall clock, which runs that train together share. {costs}"
        yield self.by_row("Costs", about, ["sim_time", "seconds", "bytes_up", "bytes_down"])._replace(detail=True)
        for task in dict.fromkeys(task for group in self.groups for task in group.runs[0].tasks):
            own = [name for name in self.known if name == f"{task}/{kind(name)}" and kind(name) not in TO_TARGET]
            table = self.by_row(f"Task {text(task)} {self.when()}", self.caption(own), own, with_task=False)
            yield table._replace(detail=True)

    def extras(self, fairness: list[str]) -> list[str]:
        """What the main table shows beside the scores, where it says something."""
        sent = any(map(self.comparison.bytes_differ, self.blocks.values()))
        metrics = fairness * self.comparison.shows_fairness + EPSILONS + ["bytes_up"] * sent
        return [metric for metric in metrics if metric in self.known]

    def when(self) -> str:
        ends = {self.at or run.rounds for group in self.groups for run in group.counted(self.at)}
        ends = ends or {self.at or group.config["rounds"] for group in self.groups}
        return f"at round {min(ends)}" if len(ends) == 1 else "at each run's last round"

    def plus_minus(self, seeds: str = "seeds") -> str:
        column, name = SPREADS[self.spread]
        return f"Mean ± {name} over {seeds}. " if self.comparison.numbers[column].notna().any() else ""

    def caption(self, metrics: list[str], seeds: str = "seeds") -> str:
        numbers = self.comparison.numbers[self.comparison.numbers["metric"].isin(metrics)]
        last, tuned = self.comparison.reading.last, dict.fromkeys(key for g in self.groups for key in g.tuned)
        personal = [
            group.method for group in self.groups if any(map(group.runs[0].is_personalised, group.runs[0].tasks))
        ]
        sentences = [self.plus_minus(seeds)]
        if last > 1:
            final = ", but test scores are those of the last round" * any(group.shows_test for group in self.groups)
            sentences.append(f"Evaluations are averaged over the last {last} rounds{final}.")
        if (numbers["mark"] != "").any():
            sentences.append("Bold: the best of its setting.")
        if (numbers["mark"] == "overlaps").any():
            sentences.append("†: its 95% interval overlaps the best's.")
        if any(group.lost for group in self.groups):
            sentences.append("A row with diverged or failed runs shows the mean of the others, and is not ranked.")
        if (numbers["scored_on"] == HOLD_OUT).any():
            sentences.append("Hold-out: scored on samples that the clients set aside from their own data.")
        if personal:
            sentences.append(f"Under {either(personal, 'and')}, each client's own model is scored.")
        if tuned:
            sentences.append(f"Each method has its own {text(', '.join(tuned))} in each setting.")
        if set(EPSILONS) & set(metrics):
            deltas = [group.config["privacy.delta"] for group in self.groups if group.config.get("privacy.delta")]
            at_delta = f", at delta {either(deltas)}" if deltas else ""
            sentences.append(f"Epsilon is the largest among the seeds, rounded up{at_delta}.")
        if "imagined_epsilon" in metrics:
            sentences.append("Imagined: that of the cohort in privacy.noise_cohort, and not of the run itself.")
        if any(kind(metric) in ("sim_time", "time_to_target") for metric in metrics):
            sentences.append(units(self.groups))
        if any(unit(metric) == "MB" for metric in metrics):
            sentences.append(MEGABYTES)
        return " ".join(sentence.strip() for sentence in sentences if sentence)

    def entry(self, group: Group, metric: str, paired: bool = False) -> Cell:
        """A mean or a paired difference, with its count if some seeds lack the figure, diverged or failed."""
        if (row := self.rows[group].get(metric)) is None:
            return Cell("n/a")
        spread = getattr(row, SPREADS[self.spread][0])
        mean, half, count = (row.diff, row.diff_ci95, row.pairs) if paired else (row.mean, spread, row.n)
        if not count > 0:
            return Cell("not reached" if kind(metric) in TO_TARGET and not paired else "n/a")
        if metric in EPSILONS:  # a mean, or a figure that is rounded down, would promise more than holds
            return Cell(f"{math.ceil(round(row.max * 100, 9)) / 100:.2f}" if np.isfinite(row.max) else "inf")
        exact = unit(metric) == "MB" and half == 0  # most methods send the same on every seed
        words = estimate(mean, np.nan if exact else half, metric, "+" * paired)
        if count < (seeds := row.counted + row.lost):
            words += f" ({count:.0f} of {seeds})"
        if paired:
            only_survivors = bool(group.lost or (group.baseline and group.baseline.lost))
            return Cell(words, abs(mean) > half and not only_survivors)
        return Cell(words + "†" * (row.mark == "overlaps"), row.mark == "best")

    def by_row(
        self, name: str, caption: str, metrics: list[str], paired: bool = False, with_task: bool = True
    ) -> TextTable:
        """A row for each method in each setting, and a column for each metric."""
        metrics = [metric for metric in metrics if metric in self.known]
        shown = [group for group in self.groups if group.baseline or not paired]
        header = ["method", "runs"]
        header += [title(metric, [g for g in self.groups if metric in self.rows[g]], with_task) for metric in metrics]
        warned = any(data_of(metric, shown) for metric in metrics) and any(warnings(g, self.at) for g in shown)
        blocks: dict[str, list[list[Cell]]] = {}
        for group in shown:
            cells = [Cell(group.method), Cell(tally(group, self.at))]
            cells += [self.entry(group, metric, paired) for metric in metrics]
            blocks.setdefault(group.setting, []).append(cells + [Cell(warnings(group, self.at))] * warned)
        return TextTable(name, caption, header + ["warnings"] * warned, blocks)

    def by_column(self) -> TextTable:
        """The table for a paper: a row for each method, and each setting's metrics side by side."""
        columns = []  # each is a setting and a metric
        for setting, block in self.blocks.items():
            leading = self.comparison.headline(block) or self.comparison.headline()[:1]
            scores = [metric for metric in leading if "/" not in metric or unit(metric) != "%"] or leading
            metrics = self.chosen or [*scores, *self.extras(["fpc_mean"])]
            had = [metric for metric in metrics if any(metric in self.rows[group] for group in block)]
            columns += [(setting, metric) for metric in had or metrics[:1]]
        seeds = max(len(group.counted(self.at)) for group in self.groups)

        def cell(group: Group | None, metric: str) -> Cell:
            if group is None:
                return Cell("not run")
            if not (counted := len(group.counted(self.at))):
                return Cell(tally(group, self.at))
            own = self.entry(group, metric)
            unsaid = counted < seeds and not group.lost and metric in self.rows[group]
            return own._replace(text=f"{own.text} (n={counted})") if unsaid else own

        rows, warned = [], any(warnings(group, self.at) for group in self.groups)
        for method in dict.fromkeys(group.method for group in self.groups):
            own = {group.setting: group for group in self.groups if group.method == method}
            problems = [f"{setting}: {words}" for setting, g in own.items() if (words := warnings(g, self.at))]
            cells = [cell(own.get(setting), metric) for setting, metric in columns]
            rows.append([Cell(method), *cells, *[Cell(". ".join(problems))] * warned])

        settings = [setting.replace(", ", ",\n") or "default" for setting, _ in columns]
        titles = [title(metric, self.blocks[setting]) for setting, metric in columns]
        name, last = f"Results {self.when()}", ["warnings"] * warned
        unless = ", unless a cell gives its own number" * any(len(g.counted(self.at)) < seeds for g in self.groups)
        caption = self.caption([metric for _, metric in columns], f"{seeds} seeds{unless}")
        if len(set(titles)) == 1:
            return TextTable(f"{name}: {titles[0]}", caption, ["method", *settings, *last], {"": rows})
        return TextTable(name, caption, ["method", *titles, *last], {"": rows}, over=("", *settings, *[""] * warned))

    def tuned_values(self) -> TextTable:
        """What --tune chose, and the values that the user gave each method."""
        keys = list(dict.fromkeys(key for group in self.groups for key in group.tuned))
        tunings = [group.tuning for group in self.groups if group.tuning and group.tuning.data]
        blocks: dict[str, list[list[Cell]]] = {}
        for group in self.groups:
            cells = [group.method, *(chosen_value(group, key) for key in keys)]
            if tunings and (own := group.tuning):
                cells += [estimate(own.score, np.nan, own.metric) if own.data else "n/a", tried(group)]
            blocks.setdefault(group.setting, []).append(list(map(Cell, cells)))
        header = ["method", *map(text, keys)]
        if not tunings:
            return TextTable("Values tuned by hand", "The report cannot tell how these were chosen.", header, blocks)
        score = either(f"{tuning.data} {title(tuning.metric)}" for tuning in tunings)
        about = f"Chosen by the best mean {score} over the seeds that all values share, and not by test data."
        if any(edge(group, key) for group in self.groups if group.tuning for key in group.tuning.keys):
            about += " (edge): no value beyond it was tried."
        if by_hand := self.groups[0].by_hand:
            about += f" Set by hand: {text(', '.join(by_hand))}."
        return TextTable("Tuned values", about, [*header, score, "tried"], blocks)


def chosen_value(group: Group, key: str) -> str:
    if key not in group.tuned or (key not in group.by_hand and group.tuning and not group.tuning.data):
        return "n/a"
    return text(group.config[key]) + " (edge)" * bool(key not in group.by_hand and edge(group, key))


def tried(group: Group) -> str:
    """The values that --tune chose among, as in '0.01, 0.1, 1 (lost runs)'."""
    assert group.tuning
    family, lists = group.tuning.tried, []
    for key in group.tuning.keys:
        words = []
        for value in values_tried(family, key):
            lost = all(one.lost for one in family if one.config.get(key) == value)
            words.append(text(value) + " (lost runs)" * lost)
        lists.append(", ".join(words))
    lists = [*filter(None, lists)]
    return " x ".join(f"[{one}]" if lists[1:] else one for one in lists)
