"""A task as its configuration defines it: the data, the model, the loss and the metrics, checked against each other.

All of it is on the host. `task.py` puts it on a device.
"""

import logging
import re
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vmfl import models
from vmfl.config.schema import Config, Normalize, Task
from vmfl.data.arrays import Arrays, Packing
from vmfl.data.feed import Feed, channels_first
from vmfl.data.splits import listed
from vmfl.engine import losses
from vmfl.engine.factory import CPU, ModuleFactory, try_on
from vmfl.engine.generators import private_generators
from vmfl.engine.interface import Interface, logits_of, padding_keywords
from vmfl.engine.losses import LOSSES, Loss, Metric, accuracy, classes_second, threshold
from vmfl.engine.model import as_dense_reals, fixed_tensors, real_buffers
from vmfl.engine.pretrained import is_from_transformers
from vmfl.engine.python_state import faithful_copy
from vmfl.simulation import labels, perplexity
from vmfl.simulation.cache import Cache, digest, identity
from vmfl.simulation.initial_weights import load_weights, saved_classes
from vmfl.simulation.label_scores import SCORES
from vmfl.simulation.own_functions import function_hash, own_function, own_metric, try_out
from vmfl.utils import keys
from vmfl.utils.choices import is_reference, source_hash
from vmfl.utils.errors import VmflError, brief, unknown
from vmfl.utils.nested import map_tensors

log = logging.getLogger("vmfl")
_TRIED = 7  # samples that a model is tried on: not a likely number of classes


class TaskDefinition:
    def __init__(self, name: str, config: Config, cache: Cache) -> None:
        self.name, self.config, self.cache = name, config, cache
        self.settings = task = config.tasks[name]
        self.arrays = arrays = cache.arrays(task)
        _check_packing(task, arrays)
        self.normalize = _normalization(task, cache)
        if task.augment and not arrays.is_image:
            raise VmflError("augment needs uint8 images")
        if task.augment and task.augment.moves and arrays.x_train.shape[1:3] in pairwise(arrays.y_train.shape[1:]):
            raise VmflError(
                "augment would move the images but not their targets, which are images too: use only jitter"
            )
        if task.loss == "multi_label" and arrays.y_train.ndim > 1 and not labels.are_indicators(arrays):
            raise VmflError("the loss multi_label needs a row of 0 and 1 for each sample, with an entry for each label")
        self.sample = self._sample()
        ids = labels.label_ids(arrays) if task.keep_ids else []
        self._num_classes = self._outputs_to_build(ids)
        self.kept_ids = ids if ids != list(range(len(ids))) and self._has_output_for(max(ids)) else []
        if self.kept_ids:
            self.arrays = labels.with_ids(arrays, ids)
            self.sample = self._sample()

    def _sample(self) -> tuple[Tensor, Tensor]:
        feed = Feed(self.arrays.x_train[:_TRIED], self.arrays.y_train[:_TRIED], CPU, normalize=self.normalize)
        x, y = feed.example(_TRIED)
        return channels_first(x), y

    def _outputs_to_build(self, ids: list[int]) -> int:
        """The `num_classes` that the model's factory is given."""
        task, classes, y = self.settings, self.arrays.classes, self.sample[1]
        if not classes:
            return y[0].numel()
        if task.loss == "multi_label" and y.dim() == 2:
            return y.shape[1]
        if task.model in models.SEQUENCE_MODELS:  # it has one vocabulary for its inputs and its outputs
            return max(len(classes), max(ids, default=0) + 1, _vocabulary(self.arrays))
        if len(classes) <= 2 and self._loss_is_among(losses.BINARY):
            return y.shape[1] if y.dim() == 2 else 1
        if ids and task.init is not None:  # the weights may know classes that this data lacks
            build = partial(_build, task.model, self.sample, self.arrays.packing)
            saved = saved_classes(task.init, build, len(classes))
            return saved if saved > max(ids) else len(classes)
        return len(classes)

    def _has_output_for(self, label: int) -> bool:
        built_in = self.settings.model in models.MODELS
        width = self._num_classes if built_in else labels.output_width(self._tried, _TRIED)
        if width == 1 and self.settings.loss not in LOSSES:
            width = 2  # one output stands for the classes 0 and 1
        return label < width

    def _loss_is_among(self, stock: tuple) -> bool:
        return self.settings.loss not in LOSSES and losses.is_among(own_function(self.settings.loss), stock)

    @cached_property
    def _interface(self) -> Interface:
        """vmfl's and PyTorch's losses take logits. One of the user's own gets whatever the model returns."""
        task = self.settings
        is_stock = task.loss in LOSSES or losses.is_from_torch(own_function(task.loss))
        return Interface(self.arrays.packing, only_logits=is_stock and task.model not in models.MODELS)

    @property
    def key(self) -> tuple:
        """Equal for definitions with the same data, model, loss and metrics."""
        task = self.settings
        code = identity(task.model, task.loss, *task.metrics.values())
        classes = self._num_classes, bool(self.kept_ids)
        return self.name, Cache.key(task), task.normalize, task.augment, tuple(task.metrics), code, classes

    def factory(self, config: Config) -> ModuleFactory:
        """Of the model that the run with this configuration starts from."""
        task, x = config.tasks[self.name], self.sample[0]
        built_from = identity(task.model, task.init), self._num_classes, self._interface
        key = config.seed, Cache.key(task), task.normalize, built_from

        def initialize(module: nn.Module) -> None:
            if task.init is not None:
                load_weights(module, task.init)

        if self.cache.factories.get(self.name, (None,))[0] != key:
            build = partial(_build, task.model, self.sample, self.arrays.packing, self._num_classes)
            seed = keys.derive(config.seed, "init", self.name)
            factory = ModuleFactory(build, seed, x, initialize, self._interface, self.cache.bases)
            self.cache.factories[self.name] = key, factory
        return self.cache.factories[self.name][1]

    @cached_property
    def _tried(self) -> Any:
        """The model's outputs on the sample."""
        module = self.factory(self.config).copy()
        with private_generators(CPU), torch.enable_grad():
            return try_on(module, self.sample[0], self._interface)

    def _scores_classes(self, axis: int) -> bool:
        """Whether the outputs have the labels' shape, and a score for each class along `axis`."""
        outputs, y, classes = logits_of(self._tried), self.sample[1], self.arrays.classes
        if not (classes and isinstance(outputs, Tensor) and outputs.dim() == y.dim() + 1):
            return False
        return outputs.movedim(axis, -1).shape[:-1] == y.shape and outputs.shape[axis] >= len(classes)

    def loss(self, device: torch.device) -> Loss:
        """A loss of the user's own is a new copy each time."""
        if self.settings.loss not in LOSSES:
            return Loss(losses.with_matching_targets(own_function(self.settings.loss, device)), builtin=False).copy()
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
        one_each = isinstance(outputs, Tensor) and losses.pairs_up(outputs, y)
        metrics: dict[str, Metric] = {"loss": loss}
        if self._scores_classes(-1) or self._scores_classes(1):
            of_logits = accuracy if self._scores_classes(-1) else classes_second(accuracy)
            metrics["accuracy"] = lambda outputs, targets: of_logits(logits_of(outputs), targets)
            if self.settings.loss == "cross_entropy" and perplexity.labels_each_token(self.arrays):
                metrics |= perplexity.token_metrics(loss)
        elif self.settings.loss == "multi_label" and one_each and self._has_two_classes():
            metrics["accuracy"] = accuracy
        elif loss.builtin and (classes or not one_each):
            found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            wanted = (*y.shape, len(classes)) if classes else tuple(y.shape)
            other = "a loss of your own"
            if self.settings.loss == "multi_label" and y.dim() == 2:
                wanted = tuple(y.shape)
            elif labels.are_indicators(self.arrays):
                other = "`loss: multi_label`, if a sample may have several labels"
            raise VmflError(
                f"the model does not fit the data: {_TRIED} samples give {found}, and the labels need {wanted} "
                f"or {other}"
            )
        elif one_each and self._has_two_classes():
            metrics["accuracy"] = partial(accuracy, threshold=threshold(self.loss(CPU).function, outputs, y))
        return metrics | {name: _metric(given) for name, given in self.settings.metrics.items()}

    def _has_two_classes(self) -> bool:
        """Under a binary loss, the values 0.0 and 1.0 count as classes too."""
        arrays = self.arrays
        if arrays.classes:
            return len(arrays.classes) == 2
        splits = arrays.y_train, arrays.y_test
        return self._loss_is_among(losses.BINARY) and all(((y == 0) | (y == 1)).all() for y in splits)

    def _trial(self, name: str, metric: Metric) -> tuple[Tensor, int]:
        """A metric's values in a trial, and the number of samples that it was given."""
        outputs, y = self._tried, self.sample[1]
        try:
            if name in self.settings.metrics:
                with suppress(Exception):
                    return try_out(metric, outputs, y), len(y)
                # A metric such as AUC needs every class. It gets all the targets, and the few outputs over and over.
                y = torch.tensor(self.arrays.y_train if self.config.eval.holdout else self.arrays.y_test)
                rows = torch.arange(len(y)) % _TRIED
                outputs = map_tensors(lambda one: one.detach()[rows] if one.shape[:1] == (_TRIED,) else one, outputs)
            return try_out(metric, outputs, y), len(y)
        except Exception as error:
            given = f"outputs of shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else "the outputs"
            shapes = f"{given} and {y.dtype} targets of shape {tuple(y.shape)}"
            raise VmflError(f"{name} fails on {shapes}: {brief(error)}") from error

    def check(self) -> None:
        """Raise whatever can be found without running the engine."""
        if self.settings.model in models.MODELS and self._loss_is_among(losses.ON_PROBABILITIES):
            raise VmflError("BCELoss takes probabilities, and the built-in models give logits: use BCEWithLogitsLoss")
        if self.settings.loss not in LOSSES:
            self.factory(self.config).refuse_a_loss_tied_to_the_given_module(
                own_function(self.settings.loss), self.sample[1]
            )
        self._check_built_in_scores()
        self._warn_of_unmasked_padding()
        self._refuse_unshifted_labels()
        for name, metric in self.metrics(CPU).items():
            values, samples = self._trial(name, metric)
            if values.dim() and values.numel() % samples:
                raise VmflError(f"{name} must give one number, or one for each sample, not {len(values)} for {samples}")
            if name == "loss" and not values.requires_grad:
                raise VmflError("the loss has no gradient: it must follow from the model's parameters")
        parameters = self.factory(self.config).original.named_parameters()
        trained = [name for name, parameter in parameters if parameter.requires_grad]
        for name in self.config.rules[self.name].local.weight_decay_on or ():
            if name not in trained:
                raise unknown("parameter in weight_decay_on", name, trained)

    def _warn_of_unmasked_padding(self) -> None:
        """With a label at each position, the loss leaves the padding out, which is enough for a causal model."""
        packing, module = self.arrays.packing, self.factory(self.config).original
        if not (packing and packing.sequence) or self.arrays.y_train.ndim > 1 or padding_keywords(module, packing):
            return
        if sum(field.padded for field in packing.fields) == 1:
            log.warning(
                f"{self.name}: the sequences differ in length, and the model cannot tell the zeros that they are "
                "padded with from data: give its forward a parameter named mask or lengths"
            )

    def _refuse_unshifted_labels(self) -> None:
        """A language model from transformers would shift them in its own loss. Here it would learn to copy."""
        x, y = self.sample
        if y.dim() != 2 or x.dim() != 2 or x.shape[1] < y.shape[1] or not self.arrays.classes:
            return
        repeats = (y >= 0).any() and ((x[:, : y.shape[1]] == y) | (y < 0)).all()
        if repeats and is_from_transformers(self.factory(self.config).original):
            raise VmflError("the labels repeat the inputs: give those as {'input_ids': ...} to predict the next token")

    def _check_built_in_scores(self) -> None:
        names = [given for given in self.settings.metrics.values() if isinstance(given, str) and given in SCORES]
        if not names or (self.arrays.y_train.ndim == 1 and self._scores_classes(-1)):
            return
        one_each = isinstance(self._tried, Tensor) and losses.pairs_up(self._tried, self.sample[1])
        if "accuracy" not in self.metrics(CPU) or not one_each or self._loss_is_among(losses.ON_PROBABILITIES):
            raise VmflError(f"{names[0]} needs a logit for each class, and a class or a row of 0 and 1 for each sample")

    @cached_property
    def hashes(self) -> dict[str, str]:
        """Of the data and the code, which a resume must find unchanged."""
        task = self.settings
        code = {"model": task.model, "loss": task.loss, **task.metrics}
        found = {name: source_hash(item) for name, item in code.items() if isinstance(item, str) and is_reference(item)}
        found |= {
            name: self._object_hash(name, item) for name, item in code.items() if name != "model" and callable(item)
        }
        found["data"] = self.cache.hash(task)
        if self.kept_ids:
            found["data"] = digest(np.frombuffer(found["data"].encode(), np.uint8), np.array(self.kept_ids, np.int64))
        module = None if task.model in models.MODELS else self.factory(self.config).original
        base = module is not None and self.factory(self.config).base
        found["init"] = base.hash if base else self.fixed_hash()
        if callable(task.model):  # with no file to go by
            found["model"] = digest(np.frombuffer(re.sub(r"0x\w+", "", repr(module)).encode(), np.uint8))
        return {f"{self.name}/{name}": value for name, value in found.items()}

    def fixed_hash(self) -> str:
        """Of the model's tensors that no checkpoint has ever held. A frozen base has a quicker hash of its own."""
        fixed: dict[str, Tensor] = {}
        if self.settings.model not in models.MODELS:
            module = self.factory(self.config).original
            averaged = {*map(id, real_buffers(module).values())}
            fixed = {name: tensor for name, tensor in fixed_tensors(module).items() if id(tensor) not in averaged}
        rounded = (one.float() if one.is_floating_point() else one for one in map(as_dense_reals, fixed.values()))
        return digest(*(tensor.detach().double().numpy() for tensor in rounded))

    def _object_hash(self, name: str, given: Any) -> str:
        """Of a loss or a metric that was given as a Python object, and so has no file to go by."""
        if name == "loss":  # it is tried as a copy, since training must start from the state that it was given in
            return function_hash(faithful_copy(own_function(given)), partial(self._trial, name))
        return function_hash(own_function(given), lambda function: self._trial(name, own_metric(function)))


def _build(model: Any, sample: tuple[Tensor, Tensor], packing: Packing | None, num_classes: int) -> nn.Module:
    x, y = sample
    return models.build(model, packing.input_shape if packing else tuple(x.shape[1:]), num_classes, y.dim() > 1)


def _check_packing(task: Task, arrays: Arrays) -> None:
    if not (packing := arrays.packing):
        return
    if task.normalize:
        raise VmflError("normalize needs one input of a fixed shape: scale the arrays yourself")
    if task.model in models.MODELS and len(packing.fields) > 1:
        raise VmflError(
            f"the data has several inputs ({listed(packing.names, 12)}), and {task.model} takes one; list the others "
            "in the task's ignore_columns, or name one as its client_column"
        )
    if task.model in models.MODELS and task.model not in models.SEQUENCE_MODELS:
        raise VmflError(f"{task.model} takes one array of a fixed shape, and not the input {packing}")


def _metric(given: Any) -> Metric:
    return own_metric(SCORES.get(given, given) if isinstance(given, str) else given)


def _vocabulary(arrays: Arrays) -> int:
    """How many token ids the inputs need."""
    splits = [x for x in (arrays.x_train, arrays.x_test, arrays.x_val) if x is not None]
    if arrays.packing:  # a sequence's length follows it
        splits = [x[:, : arrays.packing.fields[0].shape[0]] for x in splits]
    if arrays.x_train.ndim != 2 or arrays.x_train.dtype.kind not in "iu" or min(x.min() for x in splits) < 0:
        raise VmflError("this model needs text, or a row of token ids from 0 for each sample")
    return max(int(x.max()) for x in splits) + 1


def _normalization(task: Task, cache: Cache) -> tuple[list[float], list[float]] | None:
    """A mean and a deviation for each channel or column."""
    arrays = cache.arrays(task)
    x = arrays.x_train
    if task.normalize is False or (task.normalize is None and not (arrays.is_image or arrays.columns)):
        takes_floats = task.model in models.MODELS and task.model not in models.SEQUENCE_MODELS
        needs_floats = takes_floats and x.dtype != np.float32 and not arrays.is_image
        return ([0.0], [1.0]) if needs_floats else None  # which changes only the type
    if isinstance(task.normalize, Normalize):
        if not {len(task.normalize.mean), len(task.normalize.std)} <= {1, x.shape[-1]}:
            raise VmflError(f"normalize needs 1 or {x.shape[-1]} values for mean and for std")
        return list(task.normalize.mean), list(task.normalize.std)
    return cache.mean_and_std(task)
