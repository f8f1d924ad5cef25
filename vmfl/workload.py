"""What the runs of a stack share for one task: its data on the device, its model, and the engine for them."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vmfl import keys, models
from vmfl.choice import is_reference, load, source_hash
from vmfl.config import Config, Normalize, Task
from vmfl.data.arrays import Arrays
from vmfl.data.feed import Feed
from vmfl.engine.evaluate import Evaluator, Metric
from vmfl.engine.images import channels_first
from vmfl.engine.losses import LOSSES, Loss, accuracy, classes_second, threshold
from vmfl.engine.model import Model, clone, constants, fixed_tensors
from vmfl.engine.optimizers import Optimizer
from vmfl.engine.survey import flops_per_sample, private_generators, seed_generators
from vmfl.engine.trainer import Trainer
from vmfl.errors import VmflError, brief, unknown
from vmfl.library import Library, digest, identity, load_weights

CPU = torch.device("cpu")
_TRIED = 7  # samples that a model is tried on: not a likely number of classes


class Workload:
    def __init__(self, name: str, config: Config, library: Library, device: torch.device) -> None:
        self.name, self.config, self.library, self.device = name, config, library, device
        self.task = task = config.tasks[name]
        self.arrays = arrays = library.arrays(task)
        self.normalize = _normalization(task, arrays)
        if task.augment and not arrays.is_image:
            raise VmflError("augment needs uint8 images")
        if task.augment and task.augment.moves and arrays.x_train.shape[1:3] in pairwise(arrays.y_train.shape[1:]):
            raise VmflError(
                "augment would move the images but not their targets, which are images too: use only jitter"
            )
        self.sample = Feed(arrays.x_train[:_TRIED], arrays.y_train[:_TRIED], CPU, normalize=self.normalize).example(
            _TRIED
        )
        self._loss = LOSSES[task.loss] if task.loss in LOSSES else Loss(_callable(task.loss, device), False)

    @cached_property
    def key(self) -> tuple:
        """Runs can share a stack if their tasks' keys are equal."""
        config, task, local = self.config, self.task, self.config.rules[self.name].local
        code = identity(task.model, task.loss, *task.metrics.values())
        engine = local.batch_size, local.optimizer, local.weight_decay_on, config.precision, config.engine
        # Frozen parameters and the like stay inside the one module of a stack, and may differ from seed to seed.
        fixed = None if task.model in models.MODELS else digest(*constants(self.module(config)))
        return self.name, Library.key(task), task.normalize, task.augment, tuple(task.metrics), code, engine, fixed

    def module(self, config: Config) -> nn.Module:
        """The model that a run starts from. It is shared: change only a clone."""
        task = config.tasks[self.name]
        key = config.seed, Library.key(task), task.normalize, identity(task.model, task.init)
        if self.library.modules.get(self.name, (None,))[0] != key:
            self.library.modules[self.name] = key, self._build(config)
        return self.library.modules[self.name][1]

    def _build(self, config: Config) -> nn.Module:
        task, (x, y) = config.tasks[self.name], self.sample
        with private_generators(CPU), torch.no_grad():
            seed_generators(keys.derive(config.seed, "init", self.name), CPU)
            outputs = len(self.arrays.classes) if self.arrays.classes else y[0].numel()
            module = clone(models.build(task.model, tuple(x.shape[1:]), outputs)).cpu().float()
            if any(map(nn.parameter.is_lazy, module.parameters())):
                self._outputs(module)
        if task.init is not None:
            load_weights(module, task.init)
        if any(tensor.is_complex() for tensor in module.state_dict().values() if isinstance(tensor, Tensor)):
            raise VmflError("the model has complex weights: store them as pairs of reals (torch.view_as_complex)")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise VmflError("the model has no parameter to train")
        return module

    @cached_property
    def model(self) -> Model:
        return Model(self.module(self.config), self.device)

    @cached_property
    def flops(self) -> float:
        return flops_per_sample(self.module(self.config), self.sample[0])

    @cached_property
    def _tried(self) -> Any:
        """The model's outputs on the sample."""
        with private_generators(CPU), torch.enable_grad():
            return self._outputs(clone(self.module(self.config)))

    @property
    def has_sample_losses(self) -> bool:
        """Whether the loss gives a value for each sample, and not one for the batch."""
        return self.loss.builtin or bool(_callable(self.task.loss, CPU)(self._tried, self.sample[1].clone()).dim())

    def _scores_classes(self, axis: int) -> bool:
        """Whether the outputs have the labels' shape, and a score for each class along `axis`."""
        outputs, y, classes = self._tried, self.sample[1], self.arrays.classes
        if not (classes and isinstance(outputs, Tensor) and outputs.dim() == y.dim() + 1):
            return False
        return outputs.movedim(axis, -1).shape[:-1] == y.shape and outputs.shape[axis] >= len(classes)

    @cached_property
    def loss(self) -> Loss:
        second = self._loss.builtin and self._scores_classes(1) and not self._scores_classes(-1)
        return Loss(classes_second(self._loss.function), True) if second else self._loss

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """What is evaluated. Finding that out also shows whether the model fits the data."""
        outputs, y, classes = self._tried, self.sample[1], self.arrays.classes
        one_each = isinstance(outputs, Tensor) and _pairs_up(outputs, y)
        metrics: dict[str, Metric] = {"loss": self.loss}
        if self._scores_classes(-1) or self._scores_classes(1):
            metrics["accuracy"] = accuracy if self._scores_classes(-1) else classes_second(accuracy)
        elif self.loss.builtin and (classes or not one_each):
            found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            wanted = (*y.shape, len(classes)) if classes else tuple(y.shape)
            raise VmflError(
                f"the model does not fit the data: {_TRIED} samples give {found}, and the labels need {wanted} "
                "or a loss of your own"
            )
        elif one_each and classes and len(classes) == 2:
            metrics["accuracy"] = partial(accuracy, threshold=threshold(_callable(self.task.loss, CPU), outputs, y))
        metrics |= {name: _callable(metric, self.device) for name, metric in self.task.metrics.items()}
        return metrics

    @cached_property
    def feeds(self) -> dict[str, Feed]:
        arrays = self.arrays
        size = arrays.x_train.nbytes + arrays.x_test.nbytes
        resident = self.device.type == "cpu" or size < torch.cuda.mem_get_info(self.device)[0] / 3
        options: dict[str, Any] = {"normalize": self.normalize, "resident": resident}
        return {
            "train": Feed(arrays.x_train, arrays.y_train, self.device, augment=self.task.augment, **options),
            "test": Feed(arrays.x_test, arrays.y_test, self.device, **options),
        }

    def check(self) -> None:
        """Raise whatever can be found without running the engine."""
        metrics, outputs, y = self.metrics, self._tried, self.sample[1]
        for name, metric in metrics.items():
            try:
                values = torch.as_tensor(metric(outputs, y.clone()))
            except Exception as error:
                given = f"outputs of shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else "the outputs"
                shapes = f"{given} and {y.dtype} targets of shape {tuple(y.shape)}"
                raise VmflError(f"{name} fails on {shapes}: {brief(error)}") from error
            if values.dim() and values.numel() % _TRIED:
                raise VmflError(f"{name} must give one number, or one for each sample, not {len(values)} for {_TRIED}")
            if name == "loss" and not values.requires_grad:
                raise VmflError("the loss has no gradient: it must follow from the model's parameters")
        for name in self.config.rules[self.name].local.weight_decay_on or ():
            if name not in self.model.params:
                raise unknown("parameter in weight_decay_on", name, self.model.params)

    def start(self, configs: Sequence[Config], largest_client: int, most_lanes: int, plan: Mapping[str, Any]) -> None:
        """Set up the engine for these runs, with the `plan` of an earlier start if there was one."""
        settings = [config.rules[self.name].local for config in configs]
        local, model = settings[0], self.model
        decayed = model.params if local.weight_decay_on is None else local.weight_decay_on
        optimizer = Optimizer(
            adam=local.optimizer == "adam",
            momentum=any(one.momentum for one in settings),
            decayed=frozenset(decayed if any(one.weight_decay for one in settings) else ()),
            proximal=any(one.prox_mu for one in settings),
        )
        options = {"fast": self.config.engine.fast, "width": self.config.engine.chunk, **plan}
        options |= {
            "batch_size": local.batch_size,
            "largest_client": largest_client,
            "most_lanes": most_lanes,
        }
        bf16 = self.config.precision == "bf16"
        self.trainer = Trainer(self.name, model, self.loss, optimizer, self.feeds["train"], bf16=bf16, **options)
        self.evaluator = Evaluator(model, self.trainer.traits, self.feeds["train"], bf16=bf16, fast=options["fast"])

    @cached_property
    def hashes(self) -> dict[str, str]:
        code = {"model": self.task.model, "loss": self.task.loss, **self.task.metrics}
        found = {name: source_hash(item) for name, item in code.items() if isinstance(item, str) and is_reference(item)}
        found["data"] = self.library.hash(self.task)
        module = None if self.task.model in models.MODELS else self.module(self.config)
        frozen = [] if module is None else fixed_tensors(module).values()  # a checkpoint holds all its other weights
        found["init"] = digest(*(tensor.detach().double().numpy() for tensor in frozen))
        if callable(self.task.model):  # with no file to go by
            found["model"] = digest(np.frombuffer(re.sub(r"0x\w+", "", repr(module)).encode(), np.uint8))
        return {f"{self.name}/{name}": value for name, value in found.items()}

    def _outputs(self, module: nn.Module) -> Any:
        x = channels_first(self.sample[0])
        try:
            return module.eval()(x)
        except Exception as error:
            first = next((tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p)), None)
            shapes = f"a sample is {x.dtype} of shape {tuple(x.shape[1:])}, and its first weight has shape {first}"
            raise VmflError(f"the model does not fit the data: {shapes} ({brief(error)})") from error


def _pairs_up(outputs: Tensor, targets: Tensor) -> bool:
    """Whether they match number for number. A flat one can, but channels-first and channels-last images do not."""
    axes = [[size for size in tensor.shape[1:] if size > 1] for tensor in (outputs, targets)]
    return outputs.numel() == targets.numel() and (axes[0] == axes[1] or min(map(len, axes)) < 2)


def _callable(given: Any, device: torch.device) -> Any:
    function = load(given) if isinstance(given, str) else given
    if not callable(function):
        raise VmflError(f"{given} is not a function of (outputs, targets)")
    return clone(function).to(device) if isinstance(function, nn.Module) else function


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
