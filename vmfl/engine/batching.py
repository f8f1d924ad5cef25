"""Layers that vmap cannot batch, or batches wrongly, restated in operations that it can."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmfl.engine.intercept import Call, Rule
from vmfl.errors import VmflError


def batchable(stacked: bool) -> Rule:
    """One lane alone needs only dense gradients, and the dropout between recurrent layers that fused kernels hide."""
    cells: dict[str, Call] = {
        "lstm": _lstm,
        "gru": _gru,
        "rnn_tanh": lambda x, h, state: [(x + h).tanh()],
        "rnn_relu": lambda x, h, state: [(x + h).relu()],
    }

    def recurrent(function: Call, cell: Call, call: Call, input: Tensor, *args: Any) -> Any:
        packed = not isinstance(args[2], bool)
        if packed or not (stacked or (args[4] and args[5])):
            return call(function, input, *args)
        layer = partial(_unrolled, cell, call) if stacked else partial(call, function)
        return _by_layer(layer, call, input, *args)

    rule: dict[Any, Call] = {
        getattr(torch, n): partial(recurrent, getattr(torch, n), cell) for n, cell in cells.items()
    }
    if not stacked:
        rule |= {function: partial(_dense, function) for function in (F.embedding, F.embedding_bag)}
    else:
        rule |= {getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in cells.items()}
        rule |= {F.embedding: _embedding, F.embedding_bag: _bag}
    return rule


def _dense(function: Call, call: Call, *args: Any, **options: Any) -> Tensor:
    return call(function, *args, **options | {"sparse": False})


def _embedding(call: Call, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """vmap shields only the first lane's padding row from the gradient."""
    if options.get("scale_grad_by_freq"):
        raise VmflError("it would count an embedding's tokens over all lanes")
    vectors = _dense(F.embedding, call, input, weight, **options)
    if padding_idx is None:
        return vectors
    return torch.where((input == padding_idx % len(weight))[..., None], vectors.detach(), vectors)


def _bag(call: Call, input: Tensor, weight: Tensor, mode: str, **options: Any) -> Tensor:
    """Whole rows of tokens are looked up and then summed. vmap loops over the lanes for any other bags."""
    unusual = any(options[name] is not None for name in ("max_norm", "per_sample_weights", "padding_idx"))
    if unusual or options["scale_grad_by_freq"] or input.dim() != 2 or mode == "max":
        return _dense(F.embedding_bag, call, input, weight, mode=mode, **options)
    vectors = call(F.embedding, input, weight)
    return vectors.sum(1) if mode == "sum" else vectors.mean(1)


def _one_step(cell: Call, call: Call, x: Tensor, state: Any, *params: Tensor | None) -> Any:
    parts = [state] if isinstance(state, Tensor) else state
    parts = cell(call(F.linear, x, *params[::2]), call(F.linear, parts[0], *params[1::2]), parts)
    return parts[0] if isinstance(state, Tensor) else tuple(parts)


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = torch.addcmul(forget.sigmoid() * state[1], admit.sigmoid(), candidate.tanh())
    return [emit.sigmoid() * memory.tanh(), memory]


def _gru(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    size = state[0].shape[-1]
    (x_gates, x_new), (h_gates, h_new) = (part.split([2 * size, size], -1) for part in (from_input, from_hidden))
    reset, update = (x_gates + h_gates).sigmoid().chunk(2, -1)
    candidate = (x_new + reset * h_new).tanh()
    return [candidate + update * (state[0] - candidate)]


def _by_layer(
    layer: Call,
    call: Call,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`layer` takes the arguments of `torch.lstm` and its kin, for one layer."""
    each, finals = len(params) // layers, []
    for i in range(layers):
        own = slice(i * (1 + bidirectional), (i + 1) * (1 + bidirectional))
        state = initial[own] if isinstance(initial, Tensor) else [part[own] for part in initial]
        x = call(F.dropout, x, dropout, training and i > 0)
        x, *final = layer(
            x, state, params[i * each : (i + 1) * each], biased, 1, 0.0, training, bidirectional, batch_first
        )
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _unrolled(
    cell: Call,
    call: Call,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    biased: bool,
    *options: Any,
) -> tuple[Tensor, ...]:
    time, directions = int(options[-1]), 1 + options[-2]
    each, outputs, finals = len(params) // directions, [], []
    for backwards in range(directions):
        input_weight, hidden_weight, *rest = params[backwards * each : (backwards + 1) * each]
        input_bias, hidden_bias, *projection = rest if biased else (None, None, *rest)
        state = [part[backwards] for part in ([initial] if isinstance(initial, Tensor) else initial)]
        order, hidden = slice(None, None, -1 if backwards else 1), []
        for from_input in call(F.linear, x, input_weight, input_bias).unbind(time)[order]:
            state = cell(from_input, call(F.linear, state[0], hidden_weight, hidden_bias), state)
            if projection:
                state[0] = call(F.linear, state[0], *projection)
            hidden.append(state[0])
        outputs.append(torch.stack(hidden[order], time))
        finals.append(state)
    return torch.cat(outputs, -1) if outputs[1:] else outputs[0], *map(torch.stack, zip(*finals, strict=True))
