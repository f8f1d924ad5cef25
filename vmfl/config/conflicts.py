"""Settings that are each valid, but that together would do nothing, or not what they say.

Only new runs are refused for these, so that a stored run can always be resumed.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vmfl.config.devices import Devices, SpeedTable
from vmfl.config.schema import LOSS_NAMES, Config, TaskRules, flattened, may_change
from vmfl.transforms.faults import Fault
from vmfl.utils.errors import VmflError

log = logging.getLogger("vmfl")


def refuse_conflicts(configs: Sequence[Config]) -> None:
    """`configs` are all the runs of an experiment, each with its number of clients settled.

    A setting that has an effect in some of the runs may have none in others, which are then a baseline.
    """
    for config in configs:
        _refuse_contradictions(config)
    runs = [[*_dependent_settings(config)] for config in configs]
    effective = {key for run in runs for key, reason in run if reason is None}
    for key, reason in {key: reason for run in runs for key, reason in run if key not in effective}.items():
        if all(key in dict(run) for run in runs):
            raise VmflError(f"{key} does nothing {reason}")
        log.warning(f"{key} does nothing {reason}")  # the sweep's other runs are still as they were meant


def _refuse_contradictions(config: Config) -> None:
    assert config.clients
    if config.per_round and config.per_round > config.clients:
        raise VmflError(f"per_round is {config.per_round:,}, but there are only {config.clients:,} clients")
    if config.stragglers.share and all(
        (rules.local.steps or rules.local.epochs) == 1 for rules in config.rules.values()
    ):
        raise VmflError(
            "stragglers.share does nothing with one epoch or one step, since a straggler does fewer of them: "
            "raise local.epochs or local.steps, or use devices.dropout"
        )
    for rules in config.rules.values():
        if (fault := rules.faulty) and fault.last is not None and fault.share != Fault.model_fields["share"].default:
            raise VmflError("faulty.share does nothing while faulty.last is set: set faulty.last to null")
    measured = [name for name, task in config.tasks.items() if task.cost is None]
    if 0 < len(measured) < len(config.tasks):
        raise VmflError(
            f"tasks.{measured[0]}.cost is left out, so it would be measured in FLOPs, while other tasks have "
            "relative costs: give a cost for every task, or for none"
        )


def _dependent_settings(config: Config) -> Iterator[tuple[str, str | None]]:
    """The settings in use that need another to have an effect, each with the reason if it has none."""

    def unless(effective: object, reason: str) -> str | None:
        return None if effective else reason

    if config.stragglers.drop:
        yield "stragglers.drop", unless(config.stragglers.share, "while stragglers.share is 0")
    if isinstance(config.speeds, SpeedTable):
        for name, value in config.devices:
            if value != Devices.model_fields[name].default:
                yield f"devices.{name}", unless(name not in config.speeds.read(), "since speeds.path has that column")
    for name, task in config.tasks.items():
        local = config.rules[name].local
        if local.weight_decay_on is not None:
            yield "local.weight_decay_on", unless(local.weight_decay, "while local.weight_decay is 0: set it to null")
        if local.nesterov:
            yield "local.nesterov", unless(local.momentum, "while local.momentum is 0")
        aggregator = config.rules[name].aggregator
        if aggregator.f is not None:
            yield "aggregator.f", unless(aggregator.keeps_rows, "with the aggregator mean")
        for key in ("momentum", "prox_mu"):
            if getattr(local, key):
                yield f"local.{key}", unless(local.steps != 1, "with local.steps 1: it acts from the second step on")
        if {"epochs", "steps"} & {str(key).lower() for key in task.local or ()} == {"epochs"}:
            advice = f"while local.steps is set: set tasks.{name}.local.steps to null"
            yield f"tasks.{name}.local.epochs", unless(not local.steps, advice)
        if task.targets:
            agrees = task.loss not in LOSS_NAMES or task.regression == (task.targets == "values")
            yield f"tasks.{name}.targets", unless(agrees, f"with the loss {task.loss}, which takes no {task.targets}")


def refuse_overruled(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Refuse an override that would lose against something in `settings`. Neither has been validated yet."""
    before, changes = ({key.lower(): value for key, value in flattened(one)} for one in (settings, overrides))
    if "local.epochs" in changes and "local.steps" not in changes and before.get("local.steps"):
        raise VmflError("local.epochs does nothing while local.steps is set: also set local.steps to null")
    tasks = settings.get("tasks")
    if not tasks or not isinstance(tasks, Mapping) or any(key.startswith("tasks") for key in changes):
        return
    for key in changes:
        section = key.partition(".")[0]
        if section in TaskRules.model_fields and not may_change(key, before.get(key)):
            own = [(f"tasks.{name}.{key}".lower(), f"tasks.{name}.{section}".lower()) for name in tasks]
            if all(setting in before or before.get(choice) is not None for setting, choice in own):
                raise VmflError(f"{key} does nothing, since every task has its own: set tasks.{min(tasks)}.{key}")
