"""A task as its configuration defines it: the data, the model, the loss and the metrics, checked against each other.

All of it is on the host. `task.py` puts it on a device.
"""

import re
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vmfl import models
from vmfl.config.schema import Config, Normalize, Task
from vmfl.data.arrays import Arrays
from vmfl.data.feed import Feed, channels_first
from vmfl.engine.factory import CPU, ModuleFactory, try_on
from vmfl.engine.generators import private_generators
from vmfl.engine.losses import LOSSES, Loss, Metric, accuracy, classes_second, threshold
from vmfl.engine.model import fixed_tensors
from vmfl.engine.python_state import faithful_copy
from vmfl.simulation.cache import Cache, digest, identity, load_weights
from vmfl.utils import keys
from vmfl.utils.choices import is_reference, load, source_hash
from vmfl.utils.errors import VmflError, brief, unknown
from vmfl.utils.nested import map_tensors

_TRIED = 7  # samples that a model is tried on: not a likely number of classes


class TaskDefinition:
    def __init__(self, name: str, config: Config, cache: Cache) -> None:
        self.name, self.config, self.cache = name, config, cache
        self.settings = task = config.tasks[name]
        self.arrays = arrays = cache.arrays(task)
        self.normalize = _normalization(task, arrays)
        if task.augment and not arrays.is_image:
            raise VmflError("augment needs uint8 images")
        if task.augment and task.augment.moves and arrays.x_train.shape[1:3] in pairwise(arrays.y_train.shape[1:]):
            raise VmflError(
                "augment would move the images but not their targets, which are images too: use only jitter"
            )
        x, y = Feed(arrays.x_train[:_TRIED], arrays.y_train[:_TRIED], CPU, normalize=self.normalize).example(_TRIED)
        self.sample = channels_first(x), y

    @property
    def key(self) -> tuple:
        """Equal for definitions with the same data, model, loss and metrics."""
        task = self.settings
        code = identity(task.model, task.loss, *task.metrics.values())
        return self.name, Cache.key(task), task.normalize, task.augment, tuple(task.metrics), code

    def factory(self, config: Config) -> ModuleFactory:
        """Of the model that the run with this configuration starts from."""
        task, (x, y) = config.tasks[self.name], self.sample
        key = config.seed, Cache.key(task), task.normalize, identity(task.model, task.init)

        def initialize(module: nn.Module) -> None:
            if task.init is not None:
                load_weights(module, task.init)

        if self.cache.factories.get(self.name, (None,))[0] != key:
            outputs = len(self.arrays.classes) if self.arrays.classes else y[0].numel()
            build = partial(models.build, task.model, tuple(x.shape[1:]), outputs)
            seed = keys.derive(config.seed, "init", self.name)
            self.cache.factories[self.name] = key, ModuleFactory(build, seed, x, initialize)
        return self.cache.factories[self.name][1]

    @cached_property
    def _tried(self) -> Any:
        """The model's outputs on the sample."""
        module = self.factory(self.config).copy()
        with private_generators(CPU), torch.enable_grad():
            return try_on(module, self.sample[0])

    def _scores_classes(self, axis: int) -> bool:
        """Whether the outputs have the labels' shape, and a score for each class along `axis`."""
        outputs, y, classes = self._tried, self.sample[1], self.arrays.classes
        if not (classes and isinstance(outputs, Tensor) and outputs.dim() == y.dim() + 1):
            return False
        return outputs.movedim(axis, -1).shape[:-1] == y.shape and outputs.shape[axis] >= len(classes)

    def loss(self, device: torch.device) -> Loss:
        """A loss of the user's own is a new copy each time."""
        if self.settings.loss not in LOSSES:
            return Loss(_callable(self.settings.loss, device), builtin=False).copy()
        loss = LOSSES[self.settings.loss]
        second = self._scores_classes(1) and not self._scores_classes(-1)
        return Loss(classes_second(loss.function), builtin=True) if second else loss

    @cached_property
    def has_sample_losses(self) -> bool:
        """Whether the loss gives a value for each sample, and not one for the batch."""
        loss = self.loss(CPU)
        with private_generators(CPU):
            return loss.builtin or bool(loss.function(self._tried, self.sample[1].clone()).dim())

    def metrics(self, device: torch.device) -> dict[str, Metric]:
        """What is evaluated. Finding that out also shows whether the model fits the data."""
        outputs, y, classes, loss = self._tried, self.sample[1], self.arrays.classes, self.loss(device)
        one_each = isinstance(outputs, Tensor) and _pairs_up(outputs, y)
        metrics: dict[str, Metric] = {"loss": loss}
        if self._scores_classes(-1) or self._scores_classes(1):
            metrics["accuracy"] = accuracy if self._scores_classes(-1) else classes_second(accuracy)
        elif loss.builtin and (classes or not one_each):
            found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            wanted = (*y.shape, len(classes)) if classes else tuple(y.shape)
            raise VmflError(
                f"the model does not fit the data: {_TRIED} samples give {found}, and the labels need {wanted} "
                "or a loss of your own"
            )
        elif one_each and classes and len(classes) == 2:
            metrics["accuracy"] = partial(accuracy, threshold=threshold(self.loss(CPU).function, outputs, y))
        own = {name: _callable(metric, CPU) for name, metric in self.settings.metrics.items()}
        return metrics | {name: partial(_on_the_host, metric) for name, metric in own.items()}

    def check(self) -> None:
        """Raise whatever can be found without running the engine."""
        outputs, y = self._tried, self.sample[1]
        for name, metric in self.metrics(CPU).items():
            try:
                with private_generators(CPU):
                    values = torch.as_tensor(metric(outputs, y.clone()))
            except Exception as error:
                given = f"outputs of shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else "the outputs"
                shapes = f"{given} and {y.dtype} targets of shape {tuple(y.shape)}"
                raise VmflError(f"{name} fails on {shapes}: {brief(error)}") from error
            if values.dim() and values.numel() % _TRIED:
                raise VmflError(f"{name} must give one number, or one for each sample, not {len(values)} for {_TRIED}")
            if name == "loss" and not values.requires_grad:
                raise VmflError("the loss has no gradient: it must follow from the model's parameters")
        parameters = self.factory(self.config).original.named_parameters()
        trained = [name for name, parameter in parameters if parameter.requires_grad]
        for name in self.config.rules[self.name].local.weight_decay_on or ():
            if name not in trained:
                raise unknown("parameter in weight_decay_on", name, trained)

    @cached_property
    def hashes(self) -> dict[str, str]:
        """Of the data and the code, which a resume must find unchanged."""
        task = self.settings
        code = {"model": task.model, "loss": task.loss, **task.metrics}
        found = {name: source_hash(item) for name, item in code.items() if isinstance(item, str) and is_reference(item)}
        found["data"] = self.cache.hash(task)
        module = None if task.model in models.MODELS else self.factory(self.config).original
        frozen = [] if module is None else fixed_tensors(module).values()  # a checkpoint holds all its other weights
        rounded = (tensor.float() if tensor.is_floating_point() else tensor for tensor in frozen)
        found["init"] = digest(*(tensor.detach().double().numpy() for tensor in rounded))
        if callable(task.model):  # with no file to go by
            found["model"] = digest(np.frombuffer(re.sub(r"0x\w+", "", repr(module)).encode(), np.uint8))
        return {f"{self.name}/{name}": value for name, value in found.items()}


def _pairs_up(outputs: Tensor, targets: Tensor) -> bool:
    """Whether they match number for number. A flat one can, but channels-first and channels-last images do not."""
    axes = [[size for size in tensor.shape[1:] if size > 1] for tensor in (outputs, targets)]
    return outputs.numel() == targets.numel() and (axes[0] == axes[1] or min(map(len, axes)) < 2)


def _on_the_host(metric: Metric, outputs: Any, targets: Tensor) -> Any:
    """So that a user's metric may use NumPy, whatever the device."""
    return metric(*map_tensors(lambda tensor: tensor.detach().cpu(), (outputs, targets)))


def _callable(given: Any, device: torch.device) -> Any:
    function = load(given) if isinstance(given, str) else given
    if not callable(function):
        raise VmflError(f"{given} is not a function of (outputs, targets)")
    return faithful_copy(function).to(device) if isinstance(function, nn.Module) else function


def _normalization(task: Task, arrays: Arrays) -> tuple[list[float], list[float]] | None:
    """A mean and a deviation for each channel or column."""
    x = arrays.x_train
    if task.normalize is False or (task.normalize is None and not (arrays.is_image or arrays.columns)):
        return None
    if isinstance(task.normalize, Normalize):
        if not {len(task.normalize.mean), len(task.normalize.std)} <= {1, x.shape[-1]}:
            raise VmflError(f"normalize needs 1 or {x.shape[-1]} values for mean and for std")
        return list(task.normalize.mean), list(task.normalize.std)
    values = x[:: max(1, len(x) // 1000)] / np.float32(255) if arrays.is_image else x
    values = values.reshape(-1, x.shape[-1]).T.astype(float)
    std = values.std(1)
    return values.mean(1).tolist(), np.where(std > 0, std, 1).tolist()
