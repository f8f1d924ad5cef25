"""How the user's module is called. To the rest of vmfl, a batch is one tensor, and so are its class scores.

Two hooks on the module translate, so its parameters' names and its state dict stay as they are.
"""

import inspect
import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vmfl.data.arrays import Field, Packing
from vmfl.data.inputs import TOKENS
from vmfl.engine.pretrained import is_from_transformers

MASKS = ("attention_mask", "mask")  # keywords for [batch, positions]: true or 1 at real positions, and 0 at padding
LENGTHS = "lengths"  # the keyword for [batch]: each sequence's number of real positions
_TYPES = {"float": torch.float32, "image": torch.float32, "int": torch.int64, "bool": torch.bool}


@dataclass(frozen=True)
class Interface:
    packing: Packing | None = None  # if a sample's row holds several inputs, or a padded one
    only_logits: bool = False  # whether the loss wants nothing else of the outputs

    def attach(self, module: nn.Module) -> ExitStack:
        """Closing the result takes the hooks off again."""
        hooks = ExitStack()
        # Through the class, since a scripted module refuses hooks that its own code would not see.
        if self.packing:
            unpack = _Unpack(self.packing, padding_keywords(module, self.packing), _padding_token(module))
            hooks.enter_context(nn.Module.register_forward_pre_hook(module, unpack, prepend=True, with_kwargs=True))
        if self.only_logits:
            hooks.enter_context(nn.Module.register_forward_hook(module, _keep_logits))
        return hooks


def logits_of(outputs: Any) -> Any:
    """The attribute or the entry `logits`, if the outputs have one."""
    return outputs.get("logits", outputs) if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)


def _keep_logits(module: nn.Module, arguments: tuple, outputs: Any) -> Any:
    return logits_of(outputs)


def padding_keywords(module: nn.Module, packing: Packing) -> tuple[str, ...]:
    """Those through which the module asks where the padding is, and which the data does not fill itself."""
    if not packing.sequence:
        return ()
    asked: list[str] = []
    with suppress(ValueError):  # a scripted module has no signature
        asked = [*inspect.signature(module.forward).parameters]
    if is_from_transformers(module):  # peft may hide the signature behind **kwargs
        asked.append(MASKS[0])
    filled = {*packing.names, *asked[: sum(isinstance(name, int) for name in packing.names)]}
    return tuple(name for name in (*MASKS, LENGTHS) if name in asked and name not in filled)


def _padding_token(module: nn.Module) -> int:
    """Some of transformers' models find a sequence's end by their own padding token, and not by the mask."""
    return getattr(module.config, "pad_token_id", None) or 0 if is_from_transformers(module) else 0


@dataclass(frozen=True)
class _Unpack:
    """A hook that turns the batch [samples, row] into the module's arguments."""

    packing: Packing
    asked: tuple[str, ...]  # see `padding_keywords`
    padding_token: int

    def __call__(self, module: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict]:
        (rows,), first = arguments, 0
        given: dict[Any, Tensor] = {}
        for field in self.packing.fields:
            last = first + math.prod(field.shape)
            given[field.name] = _restored(rows[:, first:last], field)
            if field is self.packing.sequence:
                given |= self._about_padding(field, given[field.name], lengths=rows[:, last].long())
            first = last + field.padded
        in_order = tuple(value for name, value in given.items() if isinstance(name, int))
        return in_order, {name: value for name, value in given.items() if isinstance(name, str)}

    def _about_padding(self, field: Field, values: Tensor, lengths: Tensor) -> dict[Any, Tensor]:
        mask = torch.arange(field.shape[0], device=lengths.device) < lengths[:, None]
        offered = {"attention_mask": mask.long(), "mask": mask, LENGTHS: lengths}
        found: dict[Any, Tensor] = {name: offered[name] for name in self.asked}
        if self.padding_token and field.name in (TOKENS, 0) and field.kind == "int":
            found[field.name] = values.masked_fill(~mask, self.padding_token)
        return found


def _restored(columns: Tensor, field: Field) -> Tensor:
    values = columns.to(_TYPES[field.kind]).contiguous()
    values = values.unflatten(1, field.shape) if field.shape else values.squeeze(1)
    return values / 255 if field.kind == "image" else values
