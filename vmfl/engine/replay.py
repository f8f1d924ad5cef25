"""Turn a step into straight-line code that calls its ATen operations, with no vmap, autograd or modules in between.

The step is traced twice, with different sizes. An integer that differs between the traces is a product of those sizes,
so one replay serves every number of lanes and every batch size. What does not depend on the batch is done once a call.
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

from vmfl.engine.kernels import substitute
from vmfl.engine.lookups import sparse_updates
from vmfl.engine.step import Bind, Tensors
from vmfl.engine.tiles import tiled
from vmfl.engine.trace import RESHAPES, Op, Trace, Untraceable, Value, aten, record

log = logging.getLogger("vmfl")

# Each size takes a pair of primes of its own, so that the ratio between the traces tells which sizes an integer holds.
# `past` is the length of what a lane keeps in place of a dense layer's weights: its factors, or its span.
SIZES = {"lanes": (2, 3), "rows": (5, 7), "past": (11, 13)}

Example = Callable[..., tuple[Tensors, Tensors, Sequence[Tensor]]]  # (lanes, rows, past) -> fixed, state, batch
Replay = Callable[..., Callable[..., Tensor]]
# TorchScript takes a parameter without a type for a tensor.
_TYPES = {"table": "Optional[Tensor]", "calls": "List[Tuple[int, int, int, int]]"} | dict.fromkeys(SIZES, "int")


def replay(bind: Bind, example: Example, rows: int = 1) -> Replay:
    """Like `bind`, except that the result's step takes many steps: `step(calls, past, *batches)`.

    A call `(low, lanes, rows, count)` is `count` steps of that many lanes from `low` on. Each of `batches` holds one
    argument for all the steps, end to end, and so does the result. If a `table` is bound after `fixed` and `state`,
    the first argument is rows to look up there. The `rows` given here, the most expected, only guide the kernels.
    """
    traces = []
    for sizes in zip(*SIZES.values(), strict=True):
        fixed, state, batch = example(*sizes)
        inputs = [*fixed.values(), *state.values(), *batch]
        traces.append(record(lambda: bind(fixed, state)(*batch), inputs))  # noqa: B023 (called at once)
    if len({tuple((op.function, op.outputs) for op in trace.ops) for trace in traces}) > 1:
        raise Untraceable("its operations change from one batch to the next")
    for trace in traces:
        sparse_updates(trace)
        tiled(trace)
    for trace in traces:
        substitute(trace, traces[-1], max(1, rows / SIZES["rows"][-1]))
    return _Writer(*traces).compile(list(fixed), list(state))


class _Writer:
    def __init__(self, trace: Trace, twin: Trace) -> None:
        self.trace, self.twin = trace, twin
        self.names: dict[str, Any] = vars(typing) | {"partial": partial, "torch": torch, "Tensor": Tensor}
        self.written = {trace.memory(value) for op in trace.ops for value in op.writes}
        for value in {value for op in trace.ops for value in op.inputs}.intersection(trace.constants):
            tensor, other = trace.tensors[value.number], twin.tensors[value.number]
            if trace.memory(value) in self.written or not (tensor is other or torch.equal(tensor, other)):
                raise Untraceable("it keeps a tensor that changes and is not a buffer")
            self.names[f"v{value.number}"] = tensor.detach()

    def compile(self, fixed: Sequence[str], state: Sequence[str]) -> Any:
        trace = self.trace
        sources = [f"fixed[{name!r}]" for name in fixed] + [f"state[{name!r}]" for name in state]
        bound, batch = trace.inputs[: len(sources)], trace.inputs[len(sources) :]
        changing = self.written | {trace.memory(value) for value in bound[len(fixed) :]}
        known = {*bound, *trace.constants}
        once: list[tuple[str, Op]] = []
        each: list[tuple[str, Op]] = []
        for op, twin in zip(trace.ops, self.twin.ops, strict=True):
            outputs = [value for value in op.outputs if value]
            reads, makes = ({trace.memory(value) for value in values} for values in (op.inputs, outputs))
            is_view = trace.is_view(op)
            line = self._line(op, twin, must_alias=is_view and bool(makes & changing))
            steady = is_view or not (reads | makes) & changing
            if steady and not op.writes and known.issuperset(op.inputs) and "past" not in line:
                once.append((line, op))
                known.update(outputs)
            else:
                each.append((line, op))
        in_step = {trace.result, *(value for _, op in each for value in op.inputs)}
        read = in_step.union(*(op.inputs for _, op in once))
        held = {f"all{value.number}": source for value, source in zip(bound, sources, strict=True) if value in read}
        held |= {f"v{value.number}": f"v{value.number}" for value in trace.constants if value in read}
        given = [*(f"v{value.number}" for value in sorted(in_step & known, key=lambda value: value.number)), *SIZES]
        cut = {value.number: self._length(value) for value in batch if value in in_step}
        pieces = [f"all{number}.narrow(0, at{number}, {length})" for number, length in cut.items()]
        if batch[0] in in_step:
            pieces[0] = f"{pieces[0]} if table is None else table.index_select(0, {pieces[0]})"
        source = [
            f"def step({_typed([*given, *(f'v{number}' for number in cut)])}):",
            *(f"    {line}" for line in _freeing(each, keep={*known, trace.result})),
            f"    return v{trace.result.number}",
            f"def steps({_typed([*held, 'table', 'calls', 'past', *(f'all{value.number}' for value in batch)])}):",
            "    results = []",
            *(f"    at{number} = 0" for number in cut),
            "    for low, lanes, rows, count in calls:",
            *(f"        v{value.number} = {self._own(value)}" for value in bound if value in read),
            *(f"        {line}" for line, _ in once),
            "        for i in range(count):",
            f"            results.append(step({', '.join(given + pieces)}))",
            *(f"            at{number} += {length}" for number, length in cut.items()),
            "    return results[0] if len(results) == 1 else torch.cat(results)",
        ]
        bind = f"def bind(fixed, state, table=None): return partial(steps, {', '.join([*held.values(), 'table'])})"
        exec(compile("\n".join([*source, bind]), "<vmfl replay>", "exec"), self.names)
        self.names["steps"] = _without_interpreter("\n".join(source), self.names)
        return self.names["bind"]

    def _length(self, value: Value) -> str:
        return self._text(*(trace.tensors[value.number].shape[:1].numel() for trace in (self.trace, self.twin)))

    def _own(self, value: Value) -> str:
        """The part of a bound tensor that belongs to a call's lanes."""
        return f"all{value.number}" + ".narrow(0, low, lanes)" * (self._length(value) == "lanes")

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
        if value == twin:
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
    return ", ".join(f"{name}: {_TYPES[name]}" if name in _TYPES else name for name in names)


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
        unit = torch.jit.CompilationUnit()
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is no longer developed
            unit.define(f"{source}\n", (vars(builtins) | dict(names)).get)
        scripted = unit.steps
    except Exception as error:
        log.debug("the replay stays in Python", exc_info=error)
        return names["steps"]

    def steps(*arguments: Any) -> Tensor:
        with torch.jit.optimized_execution(False), torch._C._AutoDispatchBelowADInplaceOrView():
            return scripted(*arguments)

    return steps
