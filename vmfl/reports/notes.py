"""What a reader must know before trusting a report's numbers."""

from collections.abc import Iterator

from vmfl.output.results import training_warnings
from vmfl.reports import batchnorm
from vmfl.reports.groups import Group, text
from vmfl.reports.tuning import notes_on_tuning

MISSING_LETTERS = (
    "The figures show boxes for letters that their font lacks. "
    "To get the letters, name a font that has them as font.family in your matplotlibrc file"
)


def notes_on(groups: list[Group], at: int | None) -> list[str]:
    """Those about the whole report come first, since the terminal shows only the first few."""
    kinds = _on_batchnorm(groups, at), _on_baselines(groups), notes_on_tuning(groups, at), _on_runs(groups, at)
    return [text(note) for notes in kinds for note in notes]


def _on_batchnorm(groups: list[Group], at: int | None) -> Iterator[str]:
    has_layers = batchnorm.models_with_batchnorm([run for group in groups for run in group.runs + group.repeats])
    rows: dict[str, dict[str, dict[str, None]]] = {}  # their labels, by task and by kind of statistics
    for group in groups:
        for run in group.counted(at):
            for task in run.tasks:
                if statistics := batchnorm.statistics(run, task, has_layers):
                    rows.setdefault(task, {}).setdefault(statistics, {})[group.label] = None
    for task, labels in rows.items():
        if len(labels) > 1:
            yield (
                f"Rows differ in the BatchNorm statistics that {task} was scored with: "
                f"averaged ({_some(list(labels['averaged']))}) or fresh ({_some(list(labels['fresh']))}). "
                "That alone can change the scores. To make them comparable, run them all with eval.batchnorm: fresh"
            )


def _some(labels: list[str], shown: int = 3) -> str:
    return "; ".join(labels[:shown]) + (f"; and {len(labels) - shown} more" if len(labels) > shown else "")


def _on_baselines(groups: list[Group]) -> Iterator[str]:
    if paired := {group.setting for group in groups if group.baseline}:
        for setting in dict.fromkeys(group.setting for group in groups):
            if setting not in paired:
                yield f"No differences for {setting}"


def _on_runs(groups: list[Group], at: int | None) -> Iterator[str]:
    """A line for each run that is not in the means, is not finished, or did not train as it should."""
    for group in groups:
        for run in group.runs:
            omission, remarks = run.omission(at), training_warnings(run.summary)
            if omission or run.status != "finished":
                state = (omission or run.status) + f" at round {run.rounds}" * bool(run.rounds)
                error = f" ({run.summary['error']})" if run.summary.get("error") else ""
                remarks.insert(0, state + error)
            if remarks:
                yield f"{'Left out' if omission else 'Counted'}: {run.folder}, {'; '.join(remarks)}"
        for run in group.repeats:
            yield f"Left out: {run.folder}, which repeats seed {run.seed} of {group.label}"
