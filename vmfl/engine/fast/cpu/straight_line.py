"""Write the function that replays a step: straight-line code, which is one ATen operation after another.

A recording has fixed sizes in it, such as the 48 of `view(48, 10)` for 3 lanes of 16 samples. But the number of lanes
and the batch size change from step to step. So the step is recorded twice, with different sizes. An integer that
differs between the two recordings must be a product of those sizes, and is written as that product. One replay then
serves every number of lanes and every batch size.

One call of a replay takes many steps. Operations that do not depend on the batch are done only once in a call.
"""

import builtins
import itertools
import logging
import math
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from vmfl.engine.fast.cpu.trace import RESHAPES, Op, Trace, Untraceable, Value, aten, record
from vmfl.utils.nested import tensors_in

log = logging.getLogger("vmfl")

# Each size takes a pair of primes of its own, so that the ratio between the traces tells which sizes an integer holds.
# `length` is that of what a lane keeps in place of a linear layer's weights, if it keeps anything.
SIZES = {"lanes": (2, 3), "rows": (5, 7), "length": (11, 13)}

# Changes the operations of both traces alike. The number is how many times more rows than the last one's to expect.
Rewrite = Callable[[Sequence[Trace], float], None]
# replayed(state, table, calls, batch) takes many steps, and returns their results end to end. A call (low, lanes, rows,
# count) is `count` steps of that many lanes from `low` on. `state` and `batch` are the tensors in the function's two
# arguments, and each of `batch` holds those of all the steps, end to end. With a `table`, the first is rows of that.
Replayed = Callable[[list[Tensor], Tensor | None, list[tuple[int, int, int, int]], list[Tensor]], Tensor]
_SIGNATURE = "constants: List[Tensor], state: List[Tensor], table: Optional[Tensor], " + (
    "calls: List[Tuple[int, int, int, int]], batch: List[Tensor]"
)


def straight_line(
    function: Callable[[Any, Any], Tensor],
    example: Callable[[int, int, int], tuple[Any, Any]],
    rewrites: Sequence[Rewrite] = (),
    rows: int = 1,
) -> Replayed:
    """For `function(state, batch)`, whose inputs `example(lanes, rows, length)` makes. `rows` is the usual size."""

    def recorded(sizes: tuple[int, ...]) -> tuple[Trace, int]:
        state, batch = example(*sizes)
        return record(partial(function, state, batch), tensors_in([state, batch])), len(tensors_in(state))

    def alike() -> bool:
        return len({tuple((op.function, op.outputs) for op in trace.ops) for trace in traces}) == 1

    smaller, larger = zip(*SIZES.values(), strict=True)
    (first, state_tensors), (second, _) = recorded(smaller), recorded(larger)
    traces = [first, second]
    if not alike():  # the very first call may have filled a cache
        traces[0], _ = recorded(smaller)
    if not alike():
        raise Untraceable("its operations change from one batch to the next")
    for rewrite in rewrites:
        rewrite(traces, max(1, rows / SIZES["rows"][-1]))
    return _Writer(*traces).compile(state_tensors)


class _Writer:
    def __init__(self, trace: Trace, twin: Trace) -> None:
        self.trace, self.twin = trace, twin
        self.names: dict[str, Any] = vars(typing) | {"torch": torch, "Tensor": Tensor}
        self.constants: dict[Value, Tensor] = {}
        self.written = {trace.memory(value) for op in trace.ops for value in op.writes}
        for value in {value for op in trace.ops for value in op.inputs}.intersection(trace.constants):
            tensor, other = trace.tensors[value.number], twin.tensors[value.number]
            if trace.memory(value) in self.written or not (tensor is other or torch.equal(tensor, other)):
                raise Untraceable("it keeps a tensor that changes and is not a buffer")
            self.constants[value] = tensor.detach()

    def compile(self, state_tensors: int) -> Replayed:
        trace, changing = self.trace, self.written
        state, batch = trace.inputs[:state_tensors], trace.inputs[state_tensors:]
        known = {*state, *trace.constants}
        once: list[tuple[str, Op]] = []
        each: list[tuple[str, Op]] = []
        for op, twin in zip(trace.ops, self.twin.ops, strict=True):
            outputs = [value for value in op.outputs if value]
            reads, makes = ({trace.memory(value) for value in values} for values in (op.inputs, outputs))
            is_view = trace.is_view(op)
            line = self._line(op, twin, must_alias=is_view and bool(makes & changing))
            steady = is_view or not (reads | makes) & changing
            if steady and not op.writes and known.issuperset(op.inputs):
                once.append((line, op))
                known.update(outputs)
            else:
                each.append((line, op))
        in_step = {trace.result, *(value for _, op in each for value in op.inputs)}
        read = in_step.union(*(op.inputs for _, op in once))
        given = [*(f"v{value.number}" for value in sorted(in_step & known, key=lambda value: value.number)), *SIZES]
        cut = {value.number: self._leading(value) for value in batch if value in in_step}
        pieces = [f"all{number}.narrow(0, at{number}, {length})" for number, length in cut.items()]
        if batch[0] in in_step:
            pieces[0] = f"{pieces[0]} if table is None else table.index_select(0, {pieces[0]})"
        source = [
            f"def step({_typed([*given, *(f'v{number}' for number in cut)])}):",
            *(f"    {line}" for line in _freeing(each, keep={*known, trace.result})),
            f"    return v{trace.result.number}",
            f"def steps({_SIGNATURE}):",
            *(f"    v{value.number} = constants[{i}]" for i, value in enumerate(self.constants)),
            *(f"    all{value.number} = state[{i}]" for i, value in enumerate(state) if value in read),
            *(f"    all{value.number} = batch[{i}]" for i, value in enumerate(batch) if value in read),
            f"    length = {self._length_source(state, batch)}",
            "    results = []",
            *(f"    at{number} = 0" for number in cut),
            "    for low, lanes, rows, count in calls:",
            *(f"        v{value.number} = {self._own(value)}" for value in state if value in read),
            *(f"        {line}" for line, _ in once),
            "        for i in range(count):",
            f"            results.append(step({', '.join(given + pieces)}))",
            *(f"            at{number} += {length}" for number, length in cut.items()),
            "    return results[0] if len(results) == 1 else torch.cat(results)",
        ]
        exec(compile("\n".join(source), "<vmfl replay>", "exec"), self.names)
        return partial(_without_interpreter("\n".join(source), self.names), [*self.constants.values()])

    def _length_source(self, state: Sequence[Value], batch: Sequence[Value]) -> str:
        """How a replay finds the size `length`: from an axis of one of its arguments."""
        first, second = SIZES["length"]
        for name, values in (("state", state), ("batch", batch)):
            for i, value in enumerate(values):
                shapes = (trace.tensors[value.number].shape for trace in (self.trace, self.twin))
                for axis, (size, twin) in enumerate(zip(*shapes, strict=True)):
                    if size and size * second == twin * first:
                        return f"{name}[{i}].size({axis}) // {size // first}"
        return "0"

    def _leading(self, value: Value) -> str:
        return self._text(*(trace.tensors[value.number].shape[:1].numel() for trace in (self.trace, self.twin)))

    def _own(self, value: Value) -> str:
        """The part of a tensor of the state that belongs to a call's lanes."""
        return f"all{value.number}" + ".narrow(0, low, lanes)" * (self._leading(value) == "lanes")

    def _line(self, op: Op, twin: Op, must_alias: bool) -> str:
        arguments = [self._text(*pair) for pair in zip(op.args, twin.args, strict=True)]
        arguments += [f"{name}={self._text(value, twin.kwargs[name])}" for name, value in op.kwargs.items()]
        function = op.function
        if function is aten.view.dtype and not must_alias:  # TorchScript has only the copying form
            function, arguments[1] = aten.view_copy, f"dtype={arguments[1]}"
        elif function in RESHAPES and not must_alias:
            function = aten.reshape  # a kernel may choose another layout when an axis has size 1
        targets = "".join(f"v{value.number}, " if value else "_, " for value in op.outputs)
        return f"{targets if op.unpack else targets[:-2]} = {self._name(function)}({', '.join(arguments)})"

    def _text(self, value: Any, twin: Any) -> str:
        if isinstance(value, (list, tuple)) and len(value) == len(twin):
            items = "".join(f"{self._text(*pair)}, " for pair in zip(value, twin, strict=True))
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if repr(value) == repr(twin):  # so that NaN equals NaN
            return _literal(value)
        if isinstance(value, int) and value:
            for powers in itertools.product(range(3), repeat=len(SIZES)):
                sizes = [name for name, power in zip(SIZES, powers, strict=True) for _ in range(power)]
                first, second = (math.prod(SIZES[name][i] for name in sizes) for i in (0, 1))
                if Fraction(twin, value) == Fraction(second, first) and value % first == 0:
                    return " * ".join([str(value // first)] * (value != first) + sizes)
        raise Untraceable("it computes a number from the batch size")

    def _name(self, function: Any) -> str:
        if isinstance(function, FunctionType):
            self.names[function.__name__] = function
            return function.__name__
        return f"torch.ops.{getattr(function, 'overloadpacket', function)}"


def _typed(names: Sequence[str]) -> str:
    """TorchScript takes a parameter without a type for a tensor."""
    return ", ".join(f"{name}: int" if name in SIZES else name for name in names)


def _literal(value: Any) -> str:
    if isinstance(value, Value):
        return f"v{value.number}"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, (int, float, str, torch.dtype, torch.layout, torch.memory_format)):
        return repr(value)
    raise Untraceable(f"it passes a {type(value).__name__} to an operation")


def _freeing(lines: Sequence[tuple[str, Op]], keep: set[Value]) -> list[str]:
    """Delete each tensor after its last use, so that the next one finds its memory still in the cache."""
    last_use = {value: i for i, (_, op) in enumerate(lines) for value in (*op.outputs, *op.inputs) if value}
    text = [[line] for line, _ in lines]
    for value, i in last_use.items():
        if value not in keep:
            text[i].append(f"del v{value.number}")
    return list(itertools.chain(*text))


def _without_interpreter(source: str, names: Mapping[str, Any]) -> Callable[..., Tensor]:
    """Hand the step to TorchScript, which runs it without Python's lock, so that workers do not wait on each other.

    TorchScript only calls the same operations in the same order. If it cannot take one, Python does the calling.
    """
    try:
        unit, below_autograd = torch.jit.CompilationUnit(), torch._C._AutoDispatchBelowADInplaceOrView
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is no longer developed
            unit.define(f"{source}\n", (vars(builtins) | dict(names)).get)
        scripted = unit.steps
    except Exception as error:
        log.debug("the replay stays in Python", exc_info=error)
        return names["steps"]

    def steps(*arguments: Any) -> Tensor:
        with torch.jit.optimized_execution(False), below_autograd():
            return scripted(*arguments)

    return steps
