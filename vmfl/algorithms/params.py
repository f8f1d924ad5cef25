"""A model's tensors by name, with the arithmetic of one long vector."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class Params(dict[str, "Tensor"]):
    """`a + 0.5 * b` works name by name. The result has the names of the left one."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Params:
        return Params({name: function(tensor) for name, tensor in self.items()})

    def dot(self, other: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([(tensor * other[name]).sum() for name, tensor in self.items()]).sum()

    def norm(self) -> Tensor:
        """The Euclidean length of all the tensors together."""
        return torch.stack([torch.linalg.vector_norm(tensor) for tensor in self.values()]).norm()

    def _with(self, other: Any, operation: Callable[[Any, Any], Tensor]) -> Params:
        if isinstance(other, Mapping):
            return Params({name: operation(tensor, other[name]) for name, tensor in self.items()})
        return self.map(lambda tensor: operation(tensor, other))

    def __add__(self, other: Any) -> Params:
        return self._with(other, operator.add)

    def __sub__(self, other: Any) -> Params:
        return self._with(other, operator.sub)

    def __rsub__(self, other: Any) -> Params:
        return -self + other

    def __mul__(self, other: Any) -> Params:
        return self._with(other, operator.mul)

    def __truediv__(self, other: Any) -> Params:
        return self._with(other, operator.truediv)

    def __pow__(self, power: float) -> Params:
        return self._with(power, operator.pow)

    def __neg__(self) -> Params:
        return self.map(operator.neg)

    __radd__, __rmul__ = __add__, __mul__
