"""Turn a step into straight-line code that calls its ATen operations, with no vmap, autograd or modules in between.

The step is traced twice, with different sizes. An integer that differs between the traces is a product of those sizes,
so one replay serves every number of lanes and every batch size. What does not depend on the batch is done only once.
"""

import builtins
import itertools
import logging
import math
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


def replay(bind: Bind, example: Example) -> Callable[..., Callable[..., Tensor]]:
    """Like `bind`, except that the result also takes `lanes` and `rows`, and its step takes `past` and `count` first.

    That step cuts each of its tensors into `count` batches, takes them in turn, and joins the results.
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
        substitute(trace, traces[-1])
    return _Writer(*traces).compile(list(fixed), list(state))


class _Writer:
    def __init__(self, trace: Trace, twin: Trace) -> None:
        self.trace, self.twin = trace, twin
        self.names: dict[str, Any] = {"partial": partial, "torch": torch}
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
        once = [f"v{value.number} = {source}" for value, source in zip(bound, sources, strict=True)]
        each: list[tuple[str, Op]] = []
        for op, twin in zip(trace.ops, self.twin.ops, strict=True):
            outputs = [value for value in op.outputs if value]
            reads, makes = ({trace.memory(value) for value in values} for values in (op.inputs, outputs))
            is_view = trace.is_view(op)
            line = self._line(op, twin, must_alias=is_view and bool(makes & changing))
            steady = is_view or not (reads | makes) & changing
            if steady and not op.writes and known.issuperset(op.inputs) and "past" not in line:
                once.append(line)
                known.update(outputs)
            else:
                each.append((line, op))
        bound_values = sorted({value for _, op in each for value in op.inputs} & known, key=lambda value: value.number)
        given = [*(f"v{value.number}" for value in bound_values), "lanes", "rows"]
        names = [f"v{value.number}" for value in batch]
        used = [f"v{value.number}" for value in batch if any(value in op.inputs for _, op in each)]
        arguments = ", ".join([*given, "past", *(f"{name}s[i]" for name in used)])
        step = [
            f"def step({_typed([*given, 'past', *used])}):",
            *(f"    {line}" for line in _freeing(each, keep={*known, trace.result})),
            f"    return v{trace.result.number}",
            f"def steps({_typed([*given, 'past', 'count', *names])}):",
            *(f"    {name}s = {name}.chunk(count)" for name in used),
            f"    results = [step({arguments}) for i in range(count)]",
            "    return results[0] if count == 1 else torch.cat(results)",
        ]
        bind = [
            "def bind(fixed, state, lanes, rows):",
            *(f"    {line}" for line in once),
            f"    return partial(steps, {', '.join(given)})",
        ]
        exec(compile("\n".join(step + bind), "<vmfl replay>", "exec"), self.names)
        self.names["steps"] = _without_interpreter("\n".join(step), self.names)
        return self.names["bind"]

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
    """Parameters. TorchScript takes those without a type for tensors."""
    return ", ".join(name if name[0] == "v" else f"{name}: int" for name in names)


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
