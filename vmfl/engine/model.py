"""A user's module as a function of flat weights."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call


class Weights(NamedTuple):
    params: Tensor  # [..., parameters] float32: what is optimised
    buffers: Tensor  # [..., buffer entries] float64, which holds integer counters exactly: what is only averaged


def unflatten(flat: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Named views into the last axis of `flat`."""
    pieces = flat.split([shape.numel() for shape in shapes.values()], -1) if shapes else ()
    lead = flat.shape[:-1]
    return {name: piece.view(lead + shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


class Model:
    """Tied tensors count once. Frozen parameters and masks stay inside the module, shared by all lanes."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = clone(module).float().to(device)
        self.device = device
        params, buffers = _moving_tensors(self.module)
        self.params = {name: tensor.shape for name, tensor in params.items()}
        self.buffers = {name: tensor.shape for name, tensor in buffers.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in buffers.items()}
        names = {id(tensor): name for name, tensor in (params | buffers).items()}
        self._slots = {slot: names[id(tensor)] for slot, tensor in _slots(self.module) if id(tensor) in names}
        self.bytes = sum(tensor.nbytes for tensor in (params | buffers).values())
        self._threads = threading.local()

    def weights_of(self, module: nn.Module) -> Weights:
        """The weights of another instance of the same model."""
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())

        def flatten(names: Mapping[str, torch.Size], dtype: torch.dtype) -> Tensor:
            pieces = [tensors[name].detach().flatten().to(self.device, dtype) for name in names]
            return torch.cat([torch.empty(0, dtype=dtype, device=self.device), *pieces])

        return Weights(flatten(self.params, torch.float32), flatten(self.buffers, torch.float64))

    def views(self, weights: Weights) -> dict[str, Tensor]:
        return unflatten(weights.params, self.params) | unflatten(weights.buffers, self.buffers)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """Like `views`, with each buffer in the module's own type."""
        tensors = self.views(weights)
        for name, dtype in self.dtypes.items():
            tensors[name] = (tensors[name] if dtype.is_floating_point else tensors[name].round()).to(dtype)
        return tensors

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        module = clone(self.module)
        params, buffers = _moving_tensors(module)
        for name, value in self.tensors(weights).items():
            (params if name in params else buffers)[name].detach().copy_(value)
        return dict(module.cpu().state_dict())

    @property
    def instance(self) -> nn.Module:
        """This thread's copy of the module: `functional_call` swaps tensors in and out of it."""
        if not hasattr(self._threads, "module"):
            self._threads.module = clone(self.module).train()
            self._threads.training = True
            for child in self._threads.module.modules():
                if isinstance(child, nn.RNNBase):  # on a GPU it would move the lanes' weights to its own buffer
                    vars(child)["flatten_parameters"] = lambda: None
                    # and it would refuse bf16 inputs before its weights are lowered to match
                    vars(child)["check_input"] = lambda x, sizes, check=child.check_input: check(x.float(), sizes)
        return self._threads.module

    def reset(self) -> None:
        """Forget whatever forward passes have left in the threads' copies."""
        self._threads = threading.local()
        self.instance.train()  # made now, or a trace would record its making

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor, training: bool) -> Any:
        module = self.instance
        if self._threads.training != training:
            self._threads.training = training
            module.train(training)
        return self.holding(tensors, lambda: module(x))

    def holding(self, tensors: Mapping[str, Tensor], work: Callable[[], Any]) -> Any:
        """Do `work` while this thread's module has these tensors."""
        slots = {f"module.{slot}": tensors[name] for slot, name in self._slots.items()}
        result = functional_call(_Holder(self.instance), slots, (work,), tie_weights=False)
        for held, name in zip(slots.values(), self._slots.values(), strict=True):
            if held is not tensors[name] and name in self.buffers:  # assigned, not updated in place
                tensors[name].copy_(held.detach())
        return result


class _Holder(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def clone(module: nn.Module) -> nn.Module:
    """A deep copy, also of a module that keeps a tensor derived from its parameters, as `weight_norm` does."""
    values = (value for child in module.modules() for value in vars(child).values())
    return copy.deepcopy(module, {id(v): v.detach().clone() for v in values if isinstance(v, Tensor) and not v.is_leaf})


def fixed_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that `Weights` leaves inside the module."""
    moving = {id(tensor) for group in _moving_tensors(module) for tensor in group.values()}
    return {name: tensor for name, tensor in _slots(module) if id(tensor) not in moving}


def constants(module: nn.Module) -> Iterator[np.ndarray]:
    """The content of all that `Weights` leaves inside the module, plain attributes included."""
    standard = vars(nn.Module())
    own = [{k: v for k, v in vars(child).items() if k not in standard} for child in module.modules()]
    return _content([repr(module), fixed_tensors(module), own], depth=7)


def _content(value: Any, depth: int) -> Iterator[np.ndarray]:
    if isinstance(value, Tensor):
        value = None if value.requires_grad else value.to_dense().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value
    elif value is None or isinstance(value, (int, float, str, bytes, range, slice, np.generic)):
        yield np.frombuffer(repr(value).encode(), np.uint8)
    elif depth and not isinstance(value, (nn.Module, type, ModuleType)):
        if isinstance(value, FunctionType):
            value = [value.__qualname__, value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
        elif not isinstance(value, (list, tuple, set, np.ndarray)):
            value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
        for item in sorted(value, key=repr) if isinstance(value, set) else value:
            yield from _content(item, depth - 1)


def _moving_tensors(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    params: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if p.requires_grad}
    buffers = {name: b for name, b in module.named_buffers() if b.dtype != torch.bool and bool(b.isfinite().all())}
    return params, buffers


def _slots(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each attribute that holds a tensor. A submodule with two names appears once; a tied tensor appears twice."""
    for prefix, child in module.named_modules():
        yield from child.named_parameters(prefix, recurse=False, remove_duplicate=False)
        yield from child.named_buffers(prefix, recurse=False, remove_duplicate=False)
