"""Layers that vmap cannot batch, or batches wrongly, restated in operations that it can."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmfl.engine.intercept import Call, Rule
from vmfl.engine.mask_shortcuts import NO_MASK_SHORTCUTS
from vmfl.utils.errors import VmflError

# vmap loops over the lanes inside an operation that it has no rule for, and says so at length each time.
NO_BATCHING_RULE = "There is a performance drop because we have not yet implemented the batching rule"
_LARGE_WEIGHT = 2**16  # entries


def batchable(stacked: bool) -> Rule:
    """The rule for the stacked step. A lane that is alone keeps the fused recurrent kernels."""
    return _INSIDE_VMAP if stacked else _ONE_LANE


def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = call(torch.matmul, query * (scale or query.shape[-1] ** -0.5), key.mT)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        blind = scores.isneginf().all(-1, keepdim=True)  # a query that may see no key gets zeros
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return call(torch.matmul, call(F.dropout, weights.flatten(0, -3), dropout_p).view_as(weights), value)


def _attention_if_dropout(call: Call, *args: Any, **options: Any) -> Tensor:
    if args[4] if len(args) > 4 else options.get("dropout_p"):
        return _attention(call, *args, **options)
    return call(F.scaled_dot_product_attention, *args, **options)


def _recurrent(function: Call, cell: Call | None, call: Call, input: Tensor, *args: Any) -> Any:
    """With a `cell`, unrolled in time. Without, fused, but a layer at a time if there is dropout between layers."""
    packed = not isinstance(args[2], bool)
    if packed or not (cell or (args[4] and args[5])):
        return call(function, input, *args)
    layer = partial(_unrolled, cell, call) if cell else partial(call, function)
    return _by_layer(layer, call, input, *args)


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


def _weight_norm(call: Call, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """As in PyTorch, a `dim` of -1 means one norm over all of `v`."""
    if v.is_cpu and v.numel() > _LARGE_WEIGHT:  # PyTorch's one kernel is then faster, even a lane at a time
        return call(torch._weight_norm, v, g, dim)
    others = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]
    return v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()))


def _normalize(call: Call, *args: Any, out: Tensor | None = None, **options: Any) -> Tensor:
    """Spectral norm passes `out`, which vmap does not take."""
    result = call(F.normalize, *args, **options)
    return result if out is None else out.copy_(result)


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


_CELLS: dict[str, Call] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, state: [(from_input + from_hidden).relu()],
}
WRITTEN_OUT_ATTENTION: Rule = {F.scaled_dot_product_attention: _attention}
# Fused kernels draw their dropout masks themselves. With this rule, they call `F.dropout` for them.
VISIBLE_DROPOUT: Rule = {
    F.scaled_dot_product_attention: _attention_if_dropout,
    **{getattr(torch, name): partial(_recurrent, getattr(torch, name), None) for name in _CELLS},
}
_ONE_LANE: Rule = {
    **NO_MASK_SHORTCUTS,
    **VISIBLE_DROPOUT,
    **WRITTEN_OUT_ATTENTION,
    **{function: partial(_dense, function) for function in (F.embedding, F.embedding_bag)},
}
_INSIDE_VMAP: Rule = {
    **NO_MASK_SHORTCUTS,
    **WRITTEN_OUT_ATTENTION,
    **{getattr(torch, name): partial(_recurrent, getattr(torch, name), cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in _CELLS.items()},
    F.embedding: _embedding,
    F.embedding_bag: _bag,
    torch._weight_norm: _weight_norm,
    F.normalize: _normalize,
}
