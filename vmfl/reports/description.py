"""Say in words what was run, so that the page can be read without the configuration beside it."""

from collections.abc import Iterable, Iterator
from typing import Any

from vmfl.config.schema import Local, cohort_size, flattened, plain
from vmfl.output.results import PLACES, TEST
from vmfl.reports.groups import Group, rank, text
from vmfl.reports.names import METHOD_CHOICES
from vmfl.reports.scores import Comparison

FPC_MEANING = (
    "Fairness Proportional to Contribution, from 0 to 1. It is 1 if each client is selected in proportion to what it "
    "can contribute: its speed times its samples, over the task's cost. 'Inter' compares the clients with each other, "
    "'intra' the tasks within a client, and 'mean' is the mean of the two."
)
_LABELS = {"server": "Server rule", "policy": "Selection policy", "faulty": "Faulty clients"}
_MOST_LISTED = 10
_ALWAYS_NAMED = ("epochs", "batch_size", "optimizer", "lr")  # of local training; the others only if they were changed


def describe(comparison: Comparison) -> dict[str, str]:
    """A line for each subject. Where the rows differ, it has all their values."""
    groups = comparison.groups
    configs = [group.config for group in groups]
    trained = [group for group in groups if group.config["mode"] == "train"]
    cohorts = [cohort_size(one["clients"], one["participation"], one["per_round"]) for one in configs if one["clients"]]
    runs = [run for group in groups for run in group.runs]
    lines = {
        "Seeds": either((run.seed for run in runs), "and"),
        "Clients": f"{either(one['clients'] for one in configs)}, of which {either(cohorts)} a round",
        "Rounds": either(run.config["rounds"] for run in runs),
        "Partition": section(configs, "partition"),
    }
    for task in dict.fromkeys(task for run in runs for task in run.tasks):
        lines[f"Task {text(task)}"] = "; ".join(about_task([g for g in groups if task in g.runs[0].tasks], task))
    if trained:
        lines["Local training"] = local_training([group.config for group in trained])
    for key in (*METHOD_CHOICES, "privacy", "faulty", "stop") if trained else ("policy",):
        lines[_LABELS.get(key, key.capitalize())] = section(configs, key)
    if comparison.shows_fairness:
        lines["FPC"] = FPC_MEANING
    return {subject: words for subject, words in lines.items() if words}


def either(values: Iterable[Any], joint: str = "or") -> str:
    """The different values, as in '0.1, 1 or 10'."""
    words = list(dict.fromkeys(map(text, sorted(values, key=rank))))
    if len(words) > _MOST_LISTED:
        return f"{words[0]}, ..., {words[-1]} ({len(words)} values)"
    return f" {joint} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def section(configs: list[dict[str, Any]], key: str) -> str:
    """A choice or a section with its settings, as in 'dirichlet (alpha 0.1 or 1; min_size 1)'. Empty if none has it."""
    by_name: dict[str, dict[str, list[Any]]] = {}
    for config in configs:
        settings = by_name.setdefault(text(config[key]) if key in config else "", {})
        for name, value in config.items():
            if name.startswith(f"{key}.") and value is not None:
                settings.setdefault(name.removeprefix(f"{key}."), []).append(value)
    parts = []
    for name, settings in by_name.items():
        own = "; ".join(f"{text(setting)} {either(values)}" for setting, values in settings.items())
        parts.append(f"{name} ({own})" if name and own else name or own)
    parts = [part for part in parts if part]
    return "" if parts == ["none"] else ", or ".join(parts)


def local_training(configs: list[dict[str, Any]]) -> str:
    defaults = dict(flattened(plain(Local())))
    parts = []
    for name in dict.fromkeys(key[6:] for config in configs for key in config if key.startswith("local.")):
        users = [config for config in configs if name != "epochs" or not config["local.steps"]]  # steps win over epochs
        values = [config[f"local.{name}"] for config in users if f"local.{name}" in config]
        if values and (name in _ALWAYS_NAMED or any(value != defaults.get(name) for value in values)):
            parts.append(f"{text(name)} {either(values)}")
    return "; ".join(parts)


def about_task(groups: list[Group], task: str) -> Iterator[str]:
    configs = [group.config for group in groups]
    for key in ("data", "model"):
        yield f"{key} {section(configs, f'tasks.{task}.{key}')}"
    for key in ("partition", "local", *METHOD_CHOICES, "faulty"):
        if own := section(configs, f"tasks.{task}.{key}"):
            yield f"its own {key}: {own}"
    if trained := [group for group in groups if group.config["mode"] == "train"]:
        kinds = [TEST if group.shows_test else group.runs[0].data_of(task) for group in trained]
        yield f"scored on {either(PLACES.get(kind, kind) for kind in kinds)}"
    if personal := [group.method for group in trained if group.runs[0].is_personalised(task)]:
        yield f"with each client's own model under {either(personal, 'and')}"


def units(groups: list[Group]) -> str:
    """What the simulated clock counts in, which depends on the speeds and on whether the tasks' costs were given."""
    if all(group.config["speeds"] == "fedscale" for group in groups):
        return "Simulated time is in seconds."
    costs = [group.config.get(f"tasks.{task}.cost") for group in groups for task in group.runs[0].tasks]
    work = either("one sample of cost 1" if cost else "one FLOP of the model's forward pass" for cost in costs)
    return f"A unit of simulated time is what a client of speed 1 takes for {work}."
