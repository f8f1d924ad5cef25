"""Find the linear layers that `fused_linear` may take over, by watching one forward pass.

A layer qualifies if nothing but that one layer uses its weights.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vmfl.data.feed import Feed, channels_first
from vmfl.engine.intercept import Call, Rule
from vmfl.engine.model import Model
from vmfl.engine.step import Forward
from vmfl.engine.survey import ROWS
from vmfl.engine.work import Observer
from vmfl.utils.nested import leaves, tensors_in

_SHAPE_READS = {Tensor.size, Tensor.dim, Tensor.shape.__get__, Tensor.dtype.__get__}  # type: ignore[attr-defined]


class LinearLayers(NamedTuple):
    rows: dict[str, int]  # by the name of each such layer's weight: the rows of its input for each sample
    first: str | None  # the one that takes the flattened samples, if nothing else reads those


def find_linear_layers(model: Model, feed: Feed) -> LinearLayers:
    tensors = model.initial_tensors()
    x = channels_first(feed.example(ROWS)[0])
    uses, forward = _WeightUses(tensors, x), Forward(model, stacked=False, arrange_inputs=lambda x: x)
    model.instance(training=True)
    with _SampleReaders(x) as readers, torch.enable_grad():
        returned = [*leaves(forward(tensors, x, torch.tensor(0), uses))]
    readers.count(returned)
    uses.count(returned)
    if not all(leaf is None or isinstance(leaf, (Tensor, int, float, str)) for leaf in returned):
        return LinearLayers({}, None)  # the loss may find weights or samples in there
    sole = {name: rows for name, rows in uses.linear.items() if uses.counts[name] == 1 and name in model.params}
    sole = {name: rows for name, rows in sole.items() if model.dtypes[name] == torch.float32}
    return LinearLayers(sole, uses.first if uses.first in sole and readers.total == 1 else None)


class _WeightUses(Rule):
    """A rule that has an entry for every function, and counts the calls that each weight takes part in."""

    def __init__(self, tensors: dict[str, Tensor], x: Tensor) -> None:
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._flat = x.view(len(x), -1)
        self.counts: Counter[str] = Counter()
        self.linear: dict[str, int] = {}
        self.first = ""

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Any:
        return iter(())

    def __getitem__(self, function: Any) -> Call:
        if function in _SHAPE_READS or not callable(function):
            raise KeyError(function)

        def counted(call: Call, *args: Any, **kwargs: Any) -> Any:
            self.count((args, kwargs))
            if function is F.linear and len(args) > 1 and id(args[1]) in self._names and torch.is_grad_enabled():
                self._note_linear(args[0], args[1])
            return call(function, *args, **kwargs)

        return counted

    def count(self, values: Any) -> None:
        self.counts.update(self._names[id(leaf)] for leaf in leaves(values) if id(leaf) in self._names)

    def _note_linear(self, input: Tensor, weight: Tensor) -> None:
        rows, rest = divmod(input.shape[:-1].numel(), len(self._flat))
        if weight.dim() == 2 and not rest:
            self.linear[self._names[id(weight)]] = rows
        if (input.shape, input.layout) == (self._flat.shape, self._flat.layout) and input.is_set_to(self._flat):
            self.first = self._names[id(weight)]


class _SampleReaders(Observer):
    """Counts the operations that read or write the samples `x`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._samples, self.total = x.untyped_storage()._cdata, 0

    def count(self, values: Any) -> None:
        dense = (tensor for tensor in tensors_in(values) if tensor.layout == torch.strided)
        self.total += sum(tensor.untyped_storage()._cdata == self._samples for tensor in dense)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not function.is_view and function is not torch.ops.aten.is_set_to.default:
            self.count((args, kwargs or {}))
        return function(*args, **(kwargs or {}))
