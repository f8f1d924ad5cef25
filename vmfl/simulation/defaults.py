"""Defaults that follow from a task's data or from the devices. The saved configuration has them written out."""

from typing import Any

from vmfl.config.devices import FedScale
from vmfl.config.schema import SCORE_NAMES, Config, Task
from vmfl.models import MODELS, SEQUENCE_MODELS
from vmfl.simulation import labels
from vmfl.simulation.cache import Cache
from vmfl.simulation.task import about


def with_defaults(config: Config, cache: Cache) -> Config:
    tasks = {}
    for name, task in config.tasks.items():
        with about(name):
            tasks[name] = task.model_copy(update=_defaults(task, config, cache))
    settled = config.model_copy(update={"tasks": tasks})
    vars(settled).pop("rules", None)  # they were worked out from the old tasks
    return settled


def _defaults(task: Task, config: Config, cache: Cache) -> dict[str, Any]:
    arrays, found = cache.arrays(task), dict[str, Any]()
    if arrays.by_client and task.partition is None and "partition" not in config.model_fields_set:
        found["partition"] = "natural"
    # A model of the user's own may mean something else by such labels, as in tagging each step of a sequence.
    scores_each_label = task.model in MODELS and task.model not in SEQUENCE_MODELS
    if "loss" not in task.model_fields_set and scores_each_label and labels.are_indicators(arrays):
        found["loss"] = "multi_label"
    if found.get("loss", task.loss) == "multi_label":
        found["metrics"] = {name: name for name in SCORE_NAMES} | task.metrics
    if isinstance(config.speeds, FedScale) and all(one.cost is None for one in config.tasks.values()):
        found["cost"] = 1.0  # its speeds are in samples a second
    return found
