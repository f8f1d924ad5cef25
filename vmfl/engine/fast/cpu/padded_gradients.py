"""Some gradients are mostly zeros, around the part of a weight that was used. An update can skip building them."""

from collections.abc import Callable
from typing import Any

from vmfl.engine.fast.cpu.trace import Op, Trace, aten


def update_directly(trace: Trace, padding: Any, direct: Callable[[Trace, Op, Op], Op | None]) -> None:
    """Find each gradient that the function `padding` makes, and that only the optimiser reads, as a whole.

    `direct(trace, that operation, the optimiser's)` gives the one operation that replaces the two, or None.
    """
    for made in [op for op in trace.ops if op.function is padding]:
        memory = {trace.memory(value) for value in made.outputs if value}
        *views, last = [op for op in trace.ops if memory & set(map(trace.memory, op.inputs))] or [made]
        if last.function is not aten.addcmul_.default or not all(trace.is_view(op) for op in views):
            continue
        target, gradient, _ = (trace.tensors[value.number] for value in last.args)
        whole = trace.memory(last.args[1]) in memory and gradient.nbytes == gradient.untyped_storage().size()
        if whole and gradient.shape == target.shape and (update := direct(trace, made, last)):
            trace.ops = [update if op is last else op for op in trace.ops if op not in (made, *views)]
