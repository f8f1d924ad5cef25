"""Which BatchNorm statistics the runs of a report were scored with: the clients' averaged ones, or fresh ones."""

from collections import Counter
from collections.abc import Mapping, Sequence

from vmfl.reports.runs import SavedRun

Model = tuple[str, str | None]  # its name in the configuration, and the hash of its code


def models_with_batchnorm(runs: Sequence[SavedRun]) -> dict[Model, bool]:
    """Whether each model has such layers. An old summary does not say, but a newer run of the same model does."""
    return {
        _model(run, task): entry["batchnorm"] is not None
        for run in runs
        for task, entry in run.summary.get("tasks", {}).items()
        if "batchnorm" in entry and run.summary.get("mode") == "train"
    }


def statistics(run: SavedRun, task: str, has_layers: Mapping[Model, bool]) -> str | None:
    """The task's statistics, "fresh" or "averaged". None if its model is not known to have any."""
    if not has_layers.get(_model(run, task)):
        return None
    recorded = run.summary.get("tasks", {}).get(task, {}).get("batchnorm")
    return recorded or _resolved(run.config["eval"]["batchnorm"], run, task)


def common_settings(runs: Sequence[SavedRun]) -> list[str]:
    """A value of `eval.batchnorm` for each run, such that runs that it affects alike have the same one.

    Under plain FedAvg, `auto` and `averaged` mean the same. Of the values that fit a run, it gets the one that fits
    most of the other runs too, so that rows differ in this setting only where they must.
    """
    has_layers = models_with_batchnorm(runs)
    given = Counter(run.config["eval"]["batchnorm"] for run in runs)
    fitting = [[value for value in sorted(given) if _fits(value, run, has_layers)] for run in runs]
    fitted = Counter(value for values in fitting for value in values)
    return [max(values, key=lambda value: (fitted[value], given[value])) for values in fitting]


def _fits(value: str, run: SavedRun, has_layers: Mapping[Model, bool]) -> bool:
    """Whether the run would have had the same scores with this value of `eval.batchnorm`."""
    if run.summary.get("mode") != "train":
        return True
    own = run.config["eval"]["batchnorm"]
    affected = [task for task in run.tasks if has_layers.get(_model(run, task), True)]
    return all(_resolved(value, run, task) == _resolved(own, run, task) for task in affected)


def _resolved(value: str, run: SavedRun, task: str) -> str:
    """What `auto` stands for, as simulation/batchnorm.py decides it from a live run."""
    if value != "auto":
        return value
    own = run.config["tasks"][task]["server"] or {}
    own = {"name": own} if isinstance(own, str) else {key.lower(): item for key, item in own.items()}
    server = own if "name" in own else run.config["server"] | own  # a task that names a rule starts from its defaults
    return "averaged" if server["name"].lower() == "fedavg" and float(server.get("lr", 1)) == 1 else "fresh"


def _model(run: SavedRun, task: str) -> Model:
    return run.config["tasks"][task]["model"], run.summary.get("hashes", {}).get(f"{task}/model")
