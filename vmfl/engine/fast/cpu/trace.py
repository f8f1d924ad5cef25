"""Record the ATen operations of one call. Such a recording is a *trace*.

ATen is PyTorch's library of basic tensor operations. Modules, autograd and vmap all end up calling it, so a trace has
both the forward and the backward pass, for all lanes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmfl.engine.work import Observer
from vmfl.utils.nested import leaves, map_tensors

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Untraceable(Exception):
    """A replay would not do what the call does."""


@dataclass(frozen=True)
class Value:
    number: int


class Op(NamedTuple):
    function: Any
    args: tuple
    kwargs: dict
    outputs: tuple[Value | None, ...]
    unpack: bool  # the function returns a sequence
    writes: tuple[Value, ...]

    @property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]


@dataclass
class Trace:
    """The recorded operations, and the tensors that they read and make, which are numbered as *values*.

    Tensors that are the same view of the same memory are one value. So reshaping a tensor and back records nothing.
    """

    ops: list[Op] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # by value number; kept alive so that no address is reused
    inputs: list[Value] = field(default_factory=list)
    constants: list[Value] = field(default_factory=list)
    result: Value = Value(-1)
    _values: dict[tuple, Value] = field(default_factory=dict)
    _varying: set[int] = field(default_factory=set)  # the memory that follows from the inputs
    _reshaped_from: dict[Value, Value] = field(default_factory=dict)

    def memory(self, value: Value) -> int:
        return self.tensors[value.number].untyped_storage()._cdata

    def is_view(self, op: Op) -> bool:
        reads = set(map(self.memory, op.inputs))
        return not op.writes and all(self.memory(value) in reads for value in op.outputs if value)

    def _add(self, tensor: Tensor) -> Value:
        self.tensors.append(tensor)
        value = Value(len(self.tensors) - 1)
        self._values[_identity(tensor)] = value
        return value

    def find(self, tensor: Tensor) -> Value:
        """A tensor that no operation has made is a constant."""
        if _identity(tensor) not in self._values:
            self.constants.append(self._add(tensor))
        return self._values[_identity(tensor)]

    def _record(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        schema = function._schema
        if restrides := torch.Tag.inplace_view in function.tags:  # it changes no memory, only which view a tensor is
            function = getattr(aten, function.overloadpacket.__name__[:-1])
        unpack = isinstance(result, (tuple, list))
        results = list(result) if unpack else [result]
        varies = any(self.memory(v) in self._varying for v in leaves((args, kwargs)) if isinstance(v, Value))
        if not all(item is None or isinstance(item, Tensor) for item in results):
            if schema.name == "aten::is_same_size" or not varies:  # such as whether a fixed mask is causal
                return
            raise Untraceable(f"it reads a tensor's value ({function})")
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(argument.name)
            for argument in schema.arguments
            if (argument.alias_info and argument.alias_info.is_write)
            or (argument.name.startswith("running_") and given.get("training"))  # batch norm's schema omits these
        ]
        writes = tuple(leaf for leaf in leaves(written) if isinstance(leaf, Value) and not restrides)
        outputs = tuple(
            None if item is None or _identity(item) in self._values else self._add(item) for item in results
        )
        if varies:
            self._varying.update(self.memory(value) for value in (*writes, *outputs) if value)
        if function in RESHAPES and outputs[0] is not None:
            self._reshaped_from[outputs[0]] = source = self._reshaped_from.get(args[0], args[0])
            args = source, list(result.shape)
        if writes or any(outputs):
            self.ops.append(Op(function, args, kwargs, outputs, unpack, writes))


class _Recorder(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = map_tensors(self.trace.find, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        self.trace._record(function, values[0], values[1], result)
        return result


def record(call: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Trace:
    """Run `call`, and keep the operations that its result and its in-place writes depend on."""
    trace = Trace()
    trace.inputs = [trace._add(tensor) for tensor in inputs]
    trace._varying.update(map(trace.memory, trace.inputs))
    with _Recorder(trace):
        result = call()
    trace.result = trace.find(result)
    needed, kept = {trace.result}, []
    for op in reversed(trace.ops):
        if op.writes or needed.intersection(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    trace.ops = kept[::-1]
    return trace


def changed_by(rewrite: Callable[[Trace], None], traces: Sequence[Trace]) -> bool:
    """Rewrite each trace, and tell whether any now calls other functions."""
    before = [op.function for trace in traces for op in trace.ops]
    for trace in traces:
        rewrite(trace)
    return before != [op.function for trace in traces for op in trace.ops]


def _identity(tensor: Tensor) -> tuple:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
