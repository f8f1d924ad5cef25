"""Watch one forward pass, for what it does with its weights and its samples."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vmfl.engine.batching import batchable
from vmfl.engine.intercept import Intercept
from vmfl.engine.noise import keyed_noise
from vmfl.engine.trace import Observer

_LAYER_SHAPES = {Tensor.size, Tensor.dim, Tensor.shape.__get__, Tensor.dtype.__get__}  # type: ignore[attr-defined]


class Uses(Intercept):
    """Counts the calls that each weight takes part in."""

    def __init__(self, tensors: dict[str, Tensor], x: Tensor, key: Tensor) -> None:
        super().__init__(batchable(False), keyed_noise(key))
        self.names = {id(tensor): name for name, tensor in tensors.items()}
        self.count: Counter[str] = Counter()
        self.linear: dict[str, int] = {}
        self.conv_work = self.lstm_work = 0
        self.flat, self.inlet = x.view(len(x), -1), ""

    def read(self, values: Any) -> None:
        self.count.update(self.names[id(leaf)] for leaf in tree_leaves(values) if id(leaf) in self.names)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.multi_head_attention_forward and func not in _LAYER_SHAPES:
            self.read((args, kwargs))
            if func is torch.lstm and isinstance(args[3], bool):
                self.lstm_work += args[0].shape[:-1].numel() * sum(weight.numel() for weight in args[2])
            if (
                func is F.linear
                and torch.is_grad_enabled()
                and len(args) > 1
                and id(args[1]) in self.names
                and args[1].dim() == 2
            ):
                rows, rest = divmod(args[0].shape[:-1].numel(), len(self.flat))
                if not rest:
                    self.linear[self.names[id(args[1])]] = rows
                alike = (args[0].shape, args[0].layout) == (self.flat.shape, self.flat.layout)
                if alike and args[0].is_set_to(self.flat):
                    self.inlet = self.names[id(args[1])]
        result = super().__torch_function__(func, types, args, kwargs)
        if func in (F.conv1d, F.conv2d):
            self.conv_work += result.numel() * (args[1] if args[1:] else kwargs["weight"]).shape[1:].numel()
        return result


class Memory(Observer):
    """Adds up the size of every new tensor, and counts the operations that read or write the samples `x`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.samples, self.bytes, self.readers = x.untyped_storage()._cdata, 0, 0

    def read(self, values: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
        self.readers += sum(tensor.untyped_storage()._cdata == self.samples for tensor in tensors)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not function.is_view and function is not torch.ops.aten.is_set_to.default:
            self.read((args, kwargs))
        if not any(returned.alias_info for returned in function._schema.returns):
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result
