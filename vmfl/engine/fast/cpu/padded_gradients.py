"""Some gradients are mostly zeros, around the part of a weight that was used. An update can skip building them."""

from collections.abc import Callable
from typing import Any

from vmfl.engine.fast.cpu.trace import Op, Trace, aten


def update_directly(trace: Trace, padding: Any, direct: Callable[[Trace, Op, Op], Op | None]) -> None:
    """Find each gradient that the function `padding` makes, and that only the optimiser reads, as a whole.

    `direct(trace, that operation, the optimiser's)` gives the one operation that replaces the two, or None.
    """
    candidates = [op for op in trace.ops if op.function is padding]
    readers: dict[int, list[int]] = {}  # by memory: the places of the operations that read it
    for place, op in enumerate(trace.ops if candidates else ()):
        for value in op.inputs:
            readers.setdefault(trace.memory(value), []).append(place)

    changes: dict[int, Op | None] = {}  # by the id of an operation: what takes its place
    for made in candidates:
        memory = {trace.memory(value) for value in made.outputs if value}
        places = sorted({place for one in memory for place in readers.get(one, ())})
        *views, last = [trace.ops[place] for place in places] or [made]
        if last.function is not aten.addcmul_.default or not all(trace.is_view(op) for op in views):
            continue
        target, gradient, _ = (trace.tensors[value.number] for value in last.args)
        whole = trace.memory(last.args[1]) in memory and gradient.nbytes == gradient.untyped_storage().size()
        if whole and gradient.shape == target.shape and (update := direct(trace, made, last)):
            changes |= dict.fromkeys(map(id, (made, *views))) | {id(last): update}
    trace.ops = [kept for op in trace.ops if (kept := changes.get(id(op), op))]
