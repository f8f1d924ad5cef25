"""Models from transformers that peft has given an adapter. Neither library is imported here.

The *base* of such a model is what never changes: its frozen parameters, and constants such as position ids. It can be
a thousand times larger than the adapter, so all copies of the model share one.
"""

import hashlib
from collections.abc import MutableMapping

import torch
from torch import Tensor, nn

from vmfl.engine.python_state import faithful_copy


def is_from_transformers(module: nn.Module) -> bool:
    """With or without peft around it."""
    inner = module.get_base_model() if hasattr(module, "get_base_model") else module  # type: ignore[operator]
    kinds = type(inner).__mro__
    return any(kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.") for kind in kinds)


def has_adapter(module: nn.Module) -> bool:
    return bool(getattr(module, "peft_config", None)) and is_from_transformers(module)


def base_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Empty for a model without an adapter. Buffers that a state dict holds, such as BatchNorm's, may still change."""
    if not has_adapter(module):
        return {}
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    frozen = {name: parameter for name, parameter in module.named_parameters() if not parameter.requires_grad}
    return frozen | {name: buffer for name, buffer in module.named_buffers() if id(buffer) not in saved}


class FrozenBase:
    """The one copy of a base on each device."""

    def __init__(self, module: nn.Module, known: MutableMapping[str, Tensor]) -> None:
        """`known` has the tensors of other runs' bases by their hashes. An equal one is used in place of this one's."""
        tensors = {name: tensor.detach().cpu() for name, tensor in base_tensors(module).items()}
        self._hashes = {name: _hash(tensor) for name, tensor in tensors.items()}
        self.tensors = {name: known.setdefault(self._hashes[name], tensor) for name, tensor in tensors.items()}
        self.hash = hashlib.sha256(repr(self._hashes).encode()).hexdigest()[:16]
        self._addresses = {tensor.data_ptr() for tensor in self.tensors.values()}
        self._known, self._on_device = known, {torch.device("cpu"): self.tensors}

    def copy_around(self, module: nn.Module, device: torch.device) -> nn.Module:
        """A copy of `module` on the device, with this base as its own."""
        if device not in self._on_device:
            self._on_device[device] = {name: self._moved(name, device) for name in self.tensors}
        shared = {}
        for name, own in base_tensors(module).items():
            # Another object over the same memory, since `module.to` changes a parameter in place.
            tensor = self._on_device[device][name].detach()
            shared[id(own)] = nn.Parameter(tensor, requires_grad=False) if isinstance(own, nn.Parameter) else tensor
        return faithful_copy(module, shared).to(device)

    def holds(self, tensor: Tensor) -> bool:
        """Whether it is a parameter of this base on the CPU. A lane's own tensors are never parameters."""
        return isinstance(tensor, nn.Parameter) and tensor.data_ptr() in self._addresses

    def changed(self, module: nn.Module) -> list[str]:
        """The tensors that forward passes of this copy have written to."""
        return [name for name, tensor in base_tensors(module).items() if _hash(tensor) != self._hashes.get(name)]

    def _moved(self, name: str, device: torch.device) -> Tensor:
        key = f"{self._hashes[name]} on {device}"
        moved = self._known.get(key)
        return self._known.setdefault(key, self.tensors[name].to(device)) if moved is None else moved


def _hash(tensor: Tensor) -> str:
    hashed = hashlib.sha256(repr((tensor.dtype, tensor.shape)).encode())
    hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()
