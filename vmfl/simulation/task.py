"""What the runs of a stack share for one task: its data on the device, its model, and the engine that trains it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from vmfl import models
from vmfl.config.schema import Config, TaskRules
from vmfl.data.feed import Feed
from vmfl.data.given import Given
from vmfl.data.partitions import Natural
from vmfl.engine.losses import LOSSES, Metric
from vmfl.engine.model import Model, constants
from vmfl.engine.work import flops_per_sample
from vmfl.simulation.definition import TaskDefinition
from vmfl.simulation.method import Method, step_key
from vmfl.utils.errors import VmflError


@contextmanager
def about(task: str) -> Iterator[None]:
    """Say which task an error is about."""
    try:
        yield
    except VmflError as error:
        raise VmflError(f"task {task}: {error}") from error.__cause__


class SharedTask:
    """Each part is made when it is first used, so a task that only waits its turn takes no memory on the device."""

    def __init__(self, definition: TaskDefinition, device: torch.device) -> None:
        self.definition, self.device = definition, device
        self.name, self.settings, self.arrays = definition.name, definition.settings, definition.arrays
        self._methods: dict[str, Method] = {}

    def method(self, rules: TaskRules) -> Method:
        """Runs that differ only in their seeds share one."""
        key = repr([rules.algorithm, rules.local, rules.aggregator, rules.compression, rules.faulty])
        classes = len(self.arrays.classes or ()) if self.arrays.has_one_class_each else 1
        return self._methods.setdefault(key, Method(rules, partial(getattr, weakref.proxy(self), "model"), classes))

    def has_client_tests(self, config: Config) -> bool:
        """Whether the run's clients own samples of the test split."""
        owners = self.arrays.test_owners
        natural = isinstance(config.rules[self.name].partition, Natural)
        return natural and owners is not None and bool((owners >= 0).any())

    def draws_partition(self, config: Config) -> bool:
        """Whether the clients' data is drawn by its labels alone, so that the test split can be divided alike."""
        return not isinstance(config.rules[self.name].partition, (Natural, Given))

    @cached_property
    def key(self) -> tuple:
        """Runs can share a stack if their tasks' keys are equal."""
        config = self.definition.config
        engine = step_key(config.rules[self.name]), config.precision, config.engine
        # Frozen parameters and the like stay inside the one module of a stack, and may differ from seed to seed.
        fixed = None if self.settings.model in models.MODELS else constants(self.definition.factory(config))
        return *self.definition.key, engine, fixed

    @cached_property
    def model(self) -> Model:
        return Model(self.definition.factory(self.definition.config), self.device)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return self.definition.metrics(self.device)

    @property
    def custom(self) -> bool:
        """Whether it is scored by any function that may want all the samples at once."""
        return bool(self.settings.metrics) or self.settings.loss not in LOSSES

    @cached_property
    def flops(self) -> float:
        return flops_per_sample(self.model.factory.copy(), self.definition.sample[0])

    @cached_property
    def feeds(self) -> dict[str, Feed]:
        """The splits `train` and `test`, and `val` if the data has it."""
        arrays = self.arrays
        size = arrays.x_train.nbytes + arrays.x_test.nbytes
        resident = self.device.type == "cpu" or size < torch.cuda.mem_get_info(self.device)[0] / 3
        options: dict[str, Any] = {"normalize": self.definition.normalize, "resident": resident}
        splits = {"test": (arrays.x_test, arrays.y_test), "val": (arrays.x_val, arrays.y_val)}
        return {
            "train": Feed(arrays.x_train, arrays.y_train, self.device, augment=self.settings.augment, **options),
            **{
                name: Feed(x, y, self.device, **options)
                for name, (x, y) in splits.items()
                if x is not None and y is not None
            },
        }

    def release(self) -> None:
        """Take the data off the device, to make room for the next stack's."""
        vars(self).pop("feeds", None)
