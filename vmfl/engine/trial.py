"""Forward passes of the user's own module on chosen samples, with a record of the torch functions that it calls."""

import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmfl.engine.batching import VISIBLE_DROPOUT, WRITTEN_OUT_ATTENTION
from vmfl.engine.intercept import Intercept, Rule
from vmfl.engine.losses import Loss
from vmfl.engine.mask_shortcuts import NO_MASK_SHORTCUTS
from vmfl.engine.model import Tensors, load_tensors, named_tensors
from vmfl.engine.noise import keyed_noise
from vmfl.engine.work import NewBytes
from vmfl.utils.nested import leaves, tensors_in

_SIZE_CALLS = (Tensor.__len__, Tensor.size, Tensor.numel, Tensor.shape.__get__)  # type: ignore[attr-defined]


class TorchCall(NamedTuple):
    function: Any
    numbers: list[Any]  # its arguments that are numbers, flags or texts
    shapes: list[torch.Size]  # of its arguments that are tensors
    result: torch.Size | None  # the shape of what it returned, if that was a tensor


class Trial(NamedTuple):
    rows: int
    results: Tensor  # the first sample's outputs and loss, flattened
    calls: list[TorchCall]  # of the forward pass
    loss_calls: list[TorchCall]  # of a loss of the user's own
    loss_per_sample: bool  # and not one number for the batch
    changes_buffers: bool
    looks_at_sizes: bool  # in code other than PyTorch's own layers


@dataclass(frozen=True)
class Trials:
    """Each trial starts from the same `tensors`, and draws the same dropout masks."""

    module: nn.Module
    loss: Loss
    tensors: Tensors
    x: Tensor
    y: Tensor

    @torch.enable_grad()
    def run(self, samples: Iterable[int]) -> Trial:
        rows = torch.tensor([*samples], device=self.x.device)
        x, y = self.x[rows], self.y[rows]
        load_tensors(self.module.train(), self.tensors)
        with _Recorder(NO_MASK_SHORTCUTS, *self._dropout_rules()) as forward:
            outputs = self.module(x)
        with _Recorder() as own_loss:
            values = self.loss.values(outputs, y)
        shown = [tensor[:1] for tensor in tensors_in(outputs) if tensor.dim()]
        shown.append(values.reshape(len(rows) if values.dim() else 1, -1)[0])
        now, buffers = named_tensors(self.module), [name for name, _ in self.module.named_buffers()]
        return Trial(
            rows=len(rows),
            results=torch.cat([tensor.detach().flatten().double() for tensor in shown]),
            calls=forward.calls,
            loss_calls=[] if self.loss.builtin else own_loss.calls,
            looks_at_sizes=forward.looks_at_sizes or (own_loss.looks_at_sizes and not self.loss.builtin),
            loss_per_sample=bool(values.dim()),
            changes_buffers=not all(torch.equal(now[n], self.tensors[n]) for n in buffers if n in self.tensors),
        )

    def attempt(self, samples: Iterable[int]) -> Trial | None:
        """None if the model or the loss cannot take so many samples."""
        try:
            return self.run(samples)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # each model has its own way of saying so
            return None

    @torch.enable_grad()
    def activation_bytes(self, rows: int) -> int:
        x, rules = self.x[:rows].clone(), Intercept(WRITTEN_OUT_ATTENTION, *self._dropout_rules())
        with NewBytes() as new_bytes, rules:
            self.module.train()(x)
        return new_bytes.total

    @torch.no_grad()
    def evaluate(self, rows: int, keyed_dropout: bool) -> Any:
        """With the weights that the module now has, and in the mode that it is in."""
        x = self.x[:rows].clone()
        with Intercept(*self._dropout_rules() if keyed_dropout else ()):
            return self.module(x)

    def _dropout_rules(self) -> tuple[Rule, Rule]:
        return VISIBLE_DROPOUT, keyed_noise(torch.zeros((), dtype=torch.int64, device=self.x.device))


def same_functions(one: Trial, other: Trial) -> bool:
    first, second = ([call.function for call in trial.calls + trial.loss_calls] for trial in (one, other))
    return first == second


def same_numbers(one: Trial, other: Trial) -> bool:
    """Whether the numbers that two trials give their functions are equal, or in proportion to their rows."""

    def alike(number: Any, twin: Any) -> bool:
        both_whole = type(number) is int and type(twin) is int
        return repr(number) == repr(twin) or (both_whole and number * other.rows == twin * one.rows)

    first, second = ([n for call in trial.calls + trial.loss_calls for n in call.numbers] for trial in (one, other))
    return len(first) == len(second) and all(map(alike, first, second))


class _Recorder(Intercept):
    def __init__(self, *rules: Rule) -> None:
        super().__init__(*rules)
        self.calls: list[TorchCall] = []
        self.looks_at_sizes = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in _SIZE_CALLS and not self.looks_at_sizes:
            self.looks_at_sizes = not _caller().startswith("torch.nn.")
        if func is torch._assert:  # its message often names the batch's shape, which changes nothing
            return result
        given = [*leaves((args, kwargs or {}))]
        given += [bound for one in given if isinstance(one, slice) for bound in (one.start, one.stop, one.step)]
        numbers = [one for one in given if isinstance(one, (int, float, str))]
        shapes = [one.shape for one in given if isinstance(one, Tensor)]
        self.calls.append(TorchCall(func, numbers, shapes, result.shape if isinstance(result, Tensor) else None))
        return result


def _caller() -> str:
    """The name of the Python module that called the torch function which is being recorded."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(name for name in names if name not in (__name__, "torch.overrides", "torch._tensor"))
