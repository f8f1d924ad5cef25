"""Where a client algorithm reaches into local training.

A hook is a pure function for one lane. The plain loop calls it as it is, and the stacked step through `vmap`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import vmap

from vmfl.utils.nested import map_tensors, tensors_in, with_tensors


@dataclass(frozen=True, eq=False)
class Hooks:
    """The functions that an algorithm adds to a step. A hook that is None leaves the step as it is.

    Each is called with the lane's parameters and its notes, and then with the arguments that its comment lists.
    """

    loss: Callable[..., Tensor] | None = None  # (..., x, y, losses, the pass, a function for other passes) -> losses
    second_pass: Callable[..., Mapping[str, Tensor]] | None = None  # (..., gradients) -> where to take them again
    correct: Callable[..., Mapping[str, Tensor]] | None = None  # (..., gradients) -> gradients
    nudge: Callable[..., Mapping[str, Tensor]] | None = None  # -> what is added after the optimiser's step
    layer: str | None = None  # the one whose activations `loss` sees
    simple_loss: bool = True  # `loss` treats the samples apart, and does not read the parameters
    notes: Any = ()  # an example of one lane's
    own_starts: frozenset[str] = frozenset()  # the parameters that lanes have their own start or anchor for

    @property
    def needs_gradients(self) -> bool:
        """Whether every gradient must exist as an ordinary tensor."""
        return bool(self.second_pass or self.correct or not self.simple_loss)

    def leaves_alone(self, name: str) -> bool:
        """Whether the algorithm has nothing to do with this parameter.

        That is, the lanes start from their group's value of it, and only the optimiser then reads or changes it.
        """
        return not (self.nudge or self.needs_gradients or name in self.own_starts)


class Own(NamedTuple):
    """The tensors that each lane of a chunk has for itself, and does not take from the global model.

    Every tensor is [lanes, ...], or [1, ...] if all lanes have the same.
    """

    weights: Mapping[str, Tensor] = {}  # to start from, in place of their groups'
    anchor: Mapping[str, Tensor] = {}  # what the proximal term pulls towards, in place of the start
    notes: Any = ()  # tensors that the hooks read in every step

    def of_lane(self, lane: int) -> "Own":
        """Without the axis of the lanes."""
        return map_tensors(lambda tensor: tensor[lane if len(tensor) > 1 else 0], self)


class Pass(NamedTuple):
    """One forward pass, as a loss sees it."""

    outputs: Any
    layer_input: Any = None
    layer_output: Any = None


@contextmanager
def watching(module: nn.Module, layer: str | None) -> Iterator[list[Any]]:
    """A list that holds the layer's input and output, once `module` has run."""
    seen: list[Any] = []
    if layer is None:
        yield seen
        return

    def keep(_: nn.Module, inputs: tuple, output: Any) -> None:
        seen[:] = inputs[0], map_tensors(Tensor.clone, output)  # the next layer may overwrite its input

    with module.get_submodule(layer).register_forward_hook(keep):
        yield seen


def over_lanes(function: Callable[..., Any], arguments: tuple, lanes: int, stacked: bool) -> Any:
    """Apply a function for one lane to nested tensors [lanes, ...] or [1, ...]. The results are [lanes, ...]."""
    tensors = tensors_in(arguments)
    if not stacked:
        each = ([one[i] if len(one) > 1 else one.squeeze(0) for one in tensors] for i in range(lanes))
        results = [function(*with_tensors(arguments, own)) for own in each]
        return map_tensors(lambda *same: torch.stack(same) if same[1:] else same[0].unsqueeze(0), *results)
    results = []

    def on_flat_lists(_: Tensor, *own: Tensor) -> list[Tensor]:
        results.append(function(*with_tensors(arguments, own)))
        return tensors_in(results[0])

    axes = [0 if len(one) == lanes else None for one in tensors]
    given = [one if len(one) == lanes else one[0] for one in tensors]
    found = vmap(on_flat_lists, (0, *axes))(torch.empty(lanes, 0), *given)  # the first tells vmap how many there are
    return with_tensors(results[0], found)
