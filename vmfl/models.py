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
    from torch import Tensor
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
    return _image_classifier(_two_convolutions(input_shape, 6, 16), input_shape, [120, 84], num_classes)


def cnn(input_shape: Sequence[int], num_classes: int) -> Module:
    """3x3 convolutions of 32 and 64 channels, then a layer of 128 (the fairness paper's model)."""
    nn = torch.nn
    first = nn.Conv2d(_image_shape(input_shape)[0], 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return _image_classifier([*first, *second], input_shape, [128], num_classes)


def fedavgm_cnn(input_shape: Sequence[int], num_classes: int) -> Module:
    """Two 5x5 convolutions of 64 with BatchNorm, then layers of 384 and 192 (the FedAvgM baseline's model)."""
    nn = torch.nn
    norms = [nn.BatchNorm2d(64, eps=1e-3, momentum=0.01) for _ in range(2)]
    first = nn.Conv2d(_image_shape(input_shape)[0], 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2), norms[0]
    second = nn.Conv2d(64, 64, 5, padding=2), nn.ReLU(), norms[1], nn.MaxPool2d(3, 2)
    model = _image_classifier([*first, *second], input_shape, [384, 192], num_classes)
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)) and layer.bias is not None:  # as Keras starts them
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def femnist_cnn(input_shape: Sequence[int], num_classes: int) -> Module:
    """5x5 convolutions of 32 and 64 channels, then a layer of 2,048 (LEAF's model for FEMNIST)."""
    nn = torch.nn
    first = nn.Conv2d(_image_shape(input_shape)[0], 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    return _image_classifier([*first, *second], input_shape, [2048], num_classes)


def pfllib_cnn(input_shape: Sequence[int], num_classes: int) -> Module:
    """5x5 convolutions of 32 and 64 channels, then a layer of 512 (PFLlib's model)."""
    return _image_classifier(_two_convolutions(input_shape, 32, 64), input_shape, [512], num_classes)


def byzfl_cnn(input_shape: Sequence[int], num_classes: int) -> Module:
    """5x5 convolutions of 20 and 50 channels, then a layer of 500 (ByzFL's model for MNIST)."""
    return _image_classifier(_two_convolutions(input_shape, 20, 50), input_shape, [500], num_classes)


def char_lstm(num_classes: int, each_position: bool = False) -> Module:
    """An embedding of 8 and two LSTM layers of 256, to predict the next character (LEAF's model for Shakespeare)."""
    nn = torch.nn

    class CharLSTM(torch.nn.Module):  # in here, so that torch is imported only when a model is built
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(num_classes, 8)
            self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)
            self.output = nn.Linear(256, num_classes)

        def forward(self, tokens: Tensor) -> Tensor:
            states, _ = self.lstm(self.embedding(tokens.long()))  # [batch, positions, 256]
            return self.output(states if each_position else states[:, -1])

    return CharLSTM()


def resnet18(num_classes: int) -> Module:
    """torchvision's ResNet-18, untrained, for colour images."""
    from torchvision.models import resnet18

    return resnet18(num_classes=num_classes)


def _image_shape(input_shape: Sequence[int]) -> tuple[int, ...]:
    """Channels, height and width. TFF stores a grey image without the first, and LEAF a square one as a flat row."""
    if len(input_shape) == 1 and (side := math.isqrt(input_shape[0])) ** 2 == input_shape[0]:
        return 1, side, side
    return (1, *input_shape) if len(input_shape) == 2 else tuple(input_shape)


def _two_convolutions(input_shape: Sequence[int], channels: int, then: int) -> list[Module]:
    """Both are 5x5 without padding, and each is followed by a ReLU and by pooling."""
    nn = torch.nn
    first = nn.Conv2d(_image_shape(input_shape)[0], channels, 5), nn.ReLU(), nn.MaxPool2d(2)
    return [*first, nn.Conv2d(channels, then, 5), nn.ReLU(), nn.MaxPool2d(2)]


def _image_classifier(layers: list[Module], input_shape: Sequence[int], hidden: list[int], classes: int) -> Module:
    nn = torch.nn
    features, image_shape = nn.Sequential(*layers, nn.Flatten()), _image_shape(input_shape)
    size = features.eval()(torch.zeros(1, *image_shape)).shape[1]
    parts: OrderedDict[str, Module] = OrderedDict()
    if image_shape != tuple(input_shape):
        parts["image"] = nn.Sequential(nn.Flatten(), nn.Unflatten(1, image_shape))
    parts["features"] = features.train()
    for number, width in enumerate(hidden, 1):
        parts[f"hidden{number}"], parts[f"relu{number}"], size = nn.Linear(size, width), nn.ReLU(), width
    parts["output"] = nn.Linear(size, classes)
    return nn.Sequential(parts)


MODELS: dict[str, Callable[..., Module]] = {
    factory.__name__.replace("_", "-"): factory
    for factory in (logreg, mlp, lenet, cnn, fedavgm_cnn, femnist_cnn, pfllib_cnn, byzfl_cnn, char_lstm, resnet18)
}
SEQUENCE_MODELS = ("char-lstm",)  # they take token ids


def build(model: Any, input_shape: tuple[int, ...], num_classes: int, each_position: bool = False) -> Module:
    """From a name, `file.py:factory`, a factory, or a module, which is then every run's starting point.

    `each_position` tells a built-in model of sequences that every position has a label, and not only the last.
    """
    factory = (MODELS.get(model) or load(model)) if isinstance(model, str) else model
    if isinstance(factory, torch.nn.Module):
        return factory
    if model in SEQUENCE_MODELS:
        return factory(num_classes, each_position)
    try:
        offered = {"input_shape": input_shape, "num_classes": num_classes}
        module = factory(**{name: offered[name] for name in inspect.signature(factory).parameters if name in offered})
    except Exception as error:
        raise VmflError(f"cannot build the model for samples of shape {input_shape}: {brief(error)}") from error
    if not isinstance(module, torch.nn.Module):
        raise VmflError(f"the model factory returned {type(module).__name__}, not an nn.Module")
    return module
