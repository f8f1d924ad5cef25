"""The built-in models, and how any model is built. Each is an ordinary module that the engine knows nothing about."""

from __future__ import annotations

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from vmfl.utils.choices import load
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch.nn import Module


def logreg(input_shape: Sequence[int], num_classes: int) -> Module:
    """One linear layer: logistic or linear regression (the FedProx baseline's model)."""
    nn = torch.nn
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), num_classes))


def mlp(input_shape: Sequence[int], num_classes: int) -> Module:
    """Two hidden layers of 200."""
    nn = torch.nn
    hidden = nn.Linear(math.prod(input_shape), 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, num_classes))


def lenet(input_shape: Sequence[int], num_classes: int) -> Module:
    """5x5 convolutions of 6 and 16 channels, then layers of 120 and 84."""
    nn = torch.nn
    first = nn.Conv2d(input_shape[0], 6, 5), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return _image_classifier([*first, *second], input_shape, [120, 84], num_classes)


def cnn(input_shape: Sequence[int], num_classes: int) -> Module:
    """3x3 convolutions of 32 and 64 channels, then a layer of 128 (the fairness paper's model)."""
    nn = torch.nn
    first = nn.Conv2d(input_shape[0], 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return _image_classifier([*first, *second], input_shape, [128], num_classes)


def fedavgm_cnn(input_shape: Sequence[int], num_classes: int) -> Module:
    """Two 5x5 convolutions of 64 with BatchNorm, then layers of 384 and 192 (the FedAvgM baseline's model)."""
    nn = torch.nn
    norms = [nn.BatchNorm2d(64, eps=1e-3, momentum=0.01) for _ in range(2)]
    first = nn.Conv2d(input_shape[0], 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2), norms[0]
    second = nn.Conv2d(64, 64, 5, padding=2), nn.ReLU(), norms[1], nn.MaxPool2d(3, 2)
    model = _image_classifier([*first, *second], input_shape, [384, 192], num_classes)
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)) and layer.bias is not None:  # as Keras starts them
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def resnet18(num_classes: int) -> Module:
    """torchvision's ResNet-18, untrained, for colour images."""
    from torchvision.models import resnet18

    return resnet18(num_classes=num_classes)


def _image_classifier(layers: list[Module], input_shape: Sequence[int], hidden: list[int], classes: int) -> Module:
    nn = torch.nn
    features = nn.Sequential(*layers, nn.Flatten())
    size = features.eval()(torch.zeros(1, *input_shape)).shape[1]
    parts: OrderedDict[str, Module] = OrderedDict(features=features.train())
    for number, width in enumerate(hidden, 1):
        parts[f"hidden{number}"], parts[f"relu{number}"], size = nn.Linear(size, width), nn.ReLU(), width
    parts["output"] = nn.Linear(size, classes)
    return nn.Sequential(parts)


MODELS: dict[str, Callable[..., Module]] = {
    factory.__name__.replace("_", "-"): factory for factory in (logreg, mlp, lenet, cnn, fedavgm_cnn, resnet18)
}


def build(model: Any, input_shape: tuple[int, ...], num_classes: int) -> Module:
    """From a name, `file.py:factory`, a factory, or a module, which is then every run's starting point."""
    factory = (MODELS.get(model) or load(model)) if isinstance(model, str) else model
    if isinstance(factory, torch.nn.Module):
        return factory
    try:
        offered = {"input_shape": input_shape, "num_classes": num_classes}
        module = factory(**{name: offered[name] for name in inspect.signature(factory).parameters if name in offered})
    except Exception as error:
        raise VmflError(f"cannot build the model for samples of shape {input_shape}: {brief(error)}") from error
    if not isinstance(module, torch.nn.Module):
        raise VmflError(f"the model factory returned {type(module).__name__}, not an nn.Module")
    return module
