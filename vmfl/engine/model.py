"""The weights of a user's module as two flat vectors, and the copies of the module that the stacked step runs."""

import hashlib
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vmfl.engine.factory import ModuleFactory
from vmfl.engine.precision import accept_bf16
from vmfl.engine.pretrained import base_tensors
from vmfl.engine.python_state import describe
from vmfl.utils.errors import VmflError

Tensors = Mapping[str, Tensor]  # by the name of a parameter or buffer
_EXACT_IN_FLOAT64 = 2**53


class Weights(NamedTuple):
    params: Tensor  # [..., parameters], float32 unless the model has float64 ones: what is optimised
    buffers: Tensor  # [..., buffer entries], float64: what is only averaged, such as BatchNorm's statistics


def unflatten(flat: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Named views into the last axis of `flat`."""
    pieces = flat.split([shape.numel() for shape in shapes.values()], -1) if shapes else ()
    lead = flat.shape[:-1]
    return {name: piece.view(lead + shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


class Model:
    """Tied tensors count once. Frozen parameters and masks stay inside the module, shared by all lanes."""

    def __init__(self, factory: ModuleFactory, device: torch.device) -> None:
        self.factory, self.device = factory, device
        params, buffers = _moving_tensors(factory.original)
        moving = params | buffers
        self.params = {name: tensor.shape for name, tensor in params.items()}
        self.buffers = {name: tensor.shape for name, tensor in buffers.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in moving.items()}
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in params.values()) else torch.float32
        self.bytes = sum(tensor.nbytes for tensor in moving.values())
        self.bytes_in_fp32 = sum(4 * tensor.numel() for tensor in moving.values())  # which chunks are sized by
        names = {id(tensor): name for name, tensor in moving.items()}
        self._slots = {f"0.{slot}": names[id(t)] for slot, t in _slots(factory.original) if id(t) in names}
        huge = {name: tensor.to(device) for name, tensor in _huge_integers(factory.original).items()}
        self._lost_in_float64 = {name: tensor - tensor.double().long() for name, tensor in huge.items()}
        self._threads = threading.local()
        base = factory.base.tensors.values() if factory.base else ()
        self.base_bytes = sum(tensor.nbytes for tensor in base)
        self.base_in_halves = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in base)

    @property
    def aliases(self) -> dict[str, str]:
        """From each key of a state dict that holds a moving tensor to that tensor's name. A tied one has several."""
        tensors, own = self.factory.original.state_dict(keep_vars=True), _moving_tensors(self.factory.original)
        names = {id(tensor): name for part in own for name, tensor in part.items()}
        return {key: names[id(tensor)] for key, tensor in tensors.items() if id(tensor) in names}

    def weights_of(self, module: nn.Module) -> Weights:
        """The weights of any instance of the model."""
        tensors = named_tensors(module)

        def flatten(names: Mapping[str, torch.Size], dtype: torch.dtype) -> Tensor:
            pieces = [tensors[name].flatten().to(self.device, dtype) for name in names]
            return torch.cat([torch.empty(0, dtype=dtype, device=self.device), *pieces])

        return Weights(flatten(self.params, self.dtype), flatten(self.buffers, torch.float64))

    def restored_buffers(self, stored: Tensor) -> Tensor:
        """From a checkpoint. One that is older than frozen bases has their constant buffers too."""
        if not self.factory.base or len(stored) == sum(shape.numel() for shape in self.buffers.values()):
            return stored
        pieces = unflatten(stored, {name: one.shape for name, one in real_buffers(self.factory.original).items()})
        return torch.cat([stored[:0], *(pieces[name].flatten() for name in self.buffers)])

    def initial_tensors(self) -> dict[str, Tensor]:
        """A copy of the parameters and buffers that the module is built with."""
        own = named_tensors(self.factory.original)
        return {
            name: own[name].to(self.device, memory_format=torch.contiguous_format, copy=True) for name in self.dtypes
        }

    def views(self, weights: Weights) -> dict[str, Tensor]:
        return unflatten(weights.params, self.params) | unflatten(weights.buffers, self.buffers)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """Like `views`, with each tensor in the type that the module has it in."""
        tensors = self.views(weights)
        for name, dtype in self.dtypes.items():
            tensors[name] = (tensors[name] if dtype.is_floating_point else tensors[name].round()).to(dtype)
        return tensors | {name: tensors[name] + lost for name, lost in self._lost_in_float64.items()}

    def module(self, weights: Weights) -> nn.Module:
        """A copy on the CPU with these weights."""
        module = self.factory.copy()
        load_tensors(module, self.tensors(weights))
        return module

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """Without a frozen base."""
        state = self.module(weights).state_dict()
        return {key: state[key] for key in (self.aliases if self.factory.base else state)}

    def instance(self, training: bool) -> nn.Module:
        """This thread's copy of the module in that mode. Threads cannot share one: `functional_call` changes it."""
        copies = vars(self._threads).setdefault("copies", {})
        if training not in copies:
            # In a container, because `functional_call` refuses a scripted module at the top.
            copies[training] = nn.Sequential(accept_bf16(self.factory.copy(self.device))).train().train(training)
            for child in copies[training].modules():
                if isinstance(child, nn.RNNBase):  # on a GPU it would move the lanes' weights to its own buffer
                    vars(child)["flatten_parameters"] = lambda: None
        return copies[training]

    def reset(self) -> None:
        """Forget whatever forward passes have left in the threads' copies."""
        self._threads = threading.local()

    def slots(self, tensors: Tensors) -> dict[str, Tensor]:
        """`tensors` by the attributes of `instance` that hold them. A tied tensor is held by several."""
        return {slot: tensors[name] for slot, name in self._slots.items()}

    def keep_assigned_buffers(self, slots: Tensors, tensors: Tensors) -> None:
        """A forward pass may assign a buffer (`self.mean = ...`) instead of updating it in place."""
        for slot, name in self._slots.items():
            if name in self.buffers and slots[slot] is not tensors[name]:
                tensors[name].copy_(slots[slot].detach())


def some_noise(like: Tensor) -> Tensor:
    """Numbers from -1 to 1 in the shape of `like`: always the same, and quick to make for a large model."""
    noise = torch.rand(10_007, generator=torch.Generator().manual_seed(0)).mul_(2).sub_(1).to(like.device)
    return noise.repeat(-(-like.numel() // len(noise)))[: like.numel()].view(like.shape)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, detached but not copied."""
    return {name: tensor.detach() for name, tensor in _slots(module)}


def load_tensors(module: nn.Module, tensors: Tensors) -> None:
    own = named_tensors(module)
    for name, tensor in tensors.items():
        if own[name].shape != tensor.shape:
            raise VmflError(f"'{name}' changes its shape, so it cannot be averaged: make it a plain attribute")
        own[name].copy_(tensor)


def layers_with_statistics(module: nn.Module) -> dict[str, nn.Module]:
    """Such as BatchNorm. They are known by their buffers, so that scripted layers and InstanceNorm count too."""
    return {name: one for name, one in module.named_modules() if isinstance(getattr(one, "running_var", None), Tensor)}


def fixed_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that `Weights` leaves inside the module."""
    moving = {id(tensor) for group in _moving_tensors(module) for tensor in group.values()}
    return {name: tensor for name, tensor in _slots(module) if id(tensor) not in moving}


def constants(factory: ModuleFactory) -> str:
    """A hash of all that `Weights` leaves inside the module, plain attributes included.

    Not all of that can be looked at, so it also covers the outputs for weights that are the same for every factory.
    """
    module = factory.copy()
    fixed = factory.base.hash if factory.base else fixed_tensors(module)
    content = describe([fixed, _huge_integers(module)]), describe(module, module)
    for tensors in _moving_tensors(module):
        for tensor in filter(Tensor.is_floating_point, tensors.values()):
            tensor.detach().copy_(some_noise(tensor).abs_().div_(tensor.shape[1:].numel()))
    outputs = describe(factory.outputs_of(module))
    return hashlib.sha256(
        repr([repr(module), *([*part.values()] for part in (*content, outputs))]).encode()
    ).hexdigest()


def as_dense_reals(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def real_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Those that can be averaged."""

    def can_be_averaged(buffer: Tensor) -> bool:
        real = buffer.layout == torch.strided and buffer.dtype != torch.bool and not buffer.is_complex()
        return real and bool(buffer.isfinite().all())

    return {name: buffer for name, buffer in module.named_buffers() if can_be_averaged(buffer)}


def _moving_tensors(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    params: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if p.requires_grad}
    base = base_tensors(module)
    return params, {name: buffer for name, buffer in real_buffers(module).items() if name not in base}


def _huge_integers(module: nn.Module) -> dict[str, Tensor]:
    """The buffers that float64 would round, such as the multiplier of a hash."""
    integers = {name: buffer for name, buffer in _moving_tensors(module)[1].items() if buffer.dtype == torch.int64}
    return {name: buffer for name, buffer in integers.items() if (buffer.double().abs() >= _EXACT_IN_FLOAT64).any()}


def _slots(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each attribute that holds a tensor. A submodule with two names appears once; a tied tensor appears twice."""
    for prefix, child in module.named_modules():
        yield from child.named_parameters(prefix, recurse=False, remove_duplicate=False)
        yield from child.named_buffers(prefix, recurse=False, remove_duplicate=False)
