"""Choose how a model is run, and check that choice against the module itself."""

import time
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from vmfl.engine.chunk import HYPER, Outcome, Program
from vmfl.engine.replay import replay
from vmfl.engine.schedule import Lanes
from vmfl.engine.step import Tensors
from vmfl.engine.trace import Untraceable
from vmfl.ragged import starts

CACHE_BYTES = 48 * 2**20  # what a chunk should keep within on a CPU
MOST_LANES = {"cpu": 64, "cuda": 1024}
SPAN_WIDTHS = 4  # lanes in a span are so light that a chunk takes this many times more


@dataclass(frozen=True)
class Execution:
    """The choices that rounding depends on. They are recorded with a run, and a resume reuses them."""

    width: int  # lanes in a chunk
    fast: bool  # False is eager vmap
    unfold: bool = False
    span_width: int = 1  # lanes in a chunk that is trained in a span


def fitting_width(program: Program, largest_client: int, most_lanes: int) -> int:
    """As many lanes as keep a CPU's cache warm, or fill a quarter of a GPU's free memory."""
    model, optimizer, traits = program.step.model, program.step.optimizer, program.traits
    rows = min(program.batch_size, largest_client)
    weights = sum(4 * shape.numel() for shape in (model.params | model.buffers).values())
    activations = rows * (traits.activation_bytes + program.feed.sample_bytes)
    if model.device.type == "cuda":
        width = (
            torch.cuda.mem_get_info(model.device)[0] // 4 // (weights * (4 + len(optimizer.slots)) + 6 * activations)
        )
        return max(1, min(1 << max(width.bit_length() - 1, 0), most_lanes, MOST_LANES["cuda"]))
    # A loop over lanes cannot be traced. One lane's fused LSTM kernel beats the unrolled steps of many, and its large
    # convolutions beat grouped ones, unless the lanes would share weights.
    shared = shareable(program, largest_client)
    if traits.loops or rows * traits.lstm_work > 3_000_000 or (rows * traits.conv_work > 40_000_000 and not shared):
        return 1
    for name in shared:
        weights += 4 * (largest_client * traits.dense[name] * sum(model.params[name]) - model.params[name].numel())
    width = CACHE_BYTES // (weights * (1 + len(optimizer.slots)) + activations)
    width = min(width, max(3, CACHE_BYTES // (2 * activations)))  # a few large lanes already outweigh a step's overhead
    return max(1, min(width, most_lanes, MOST_LANES["cpu"]))


def shareable(program: Program, samples: int) -> tuple[str, ...]:
    """The dense layers whose factors, after this many samples, are still smaller than the layer itself."""
    step = program.step
    return tuple(
        name
        for name in step.form.dense
        if step.model.device.type == "cpu"
        and step.optimizer.is_plain(name)
        and samples * program.traits.dense[name] * sum(step.model.params[name]) < step.model.params[name].numel()
    )


def traced(program: Program) -> Program:
    weights, form, device = _initial(program), program.step.form, program.feed.device

    def example(lanes: int, rows: int, past: int) -> tuple[Tensors, Tensors, list[Tensor]]:
        lanes = lanes if form.stacked else 1
        x, y = program.feed.example(lanes * rows)
        history = [*program.windows(program.history(lanes, 17 * past), slice(None), past, rows)]
        if form.inlet:
            weights[form.inlet.name] = x.new_zeros(1, program.step.model.params[form.inlet.name][0], past)
            x, history = x.new_zeros(len(x), past), [torch.zeros(len(x), dtype=torch.int64, device=device)]
        fixed, state = program.allocate(weights, np.zeros(lanes, int), torch.ones(len(HYPER), lanes, device=device))
        return fixed, state, [x, y, torch.ones(len(x), device=device), torch.arange(lanes, device=device), *history]

    return replace(program, replay=replay(program.step, example, program.batch_size))


def check(program: Program, plain: Program, largest_client: int, repeats: int = 1) -> None:
    """Raise `Untraceable` unless a first step, of two lanes and of one, is what the module itself gives."""
    weights = _initial(program)
    form = program.step.form
    tolerance = 0.25 if form.bf16 else 0.1 if program.feed.device.type == "cuda" else 0.01  # TF32 has 10 bits
    rows = min(program.batch_size, 32 if form.inlet else largest_client)  # a span grows with the square of them
    lanes = trial_lanes(1 + form.stacked, max(2, rows), len(program.feed))

    @cache
    def alone(lane: int, shake: float) -> Outcome:
        """The module's own step, from weights that are off by up to that share. The sine stands in for noise."""
        names = plain.step.model.params if shake else ()
        shaken = {name: weights[name] * (1 + shake * weights[name].mul(1e4).sin()) for name in names}
        return plain(weights | shaken, lanes.take(np.array([lane])))

    def sums(count: int, shake: float = 0) -> Tensors:
        return {name: torch.stack([alone(i, shake).sums[name] for i in range(count)]).sum(0) for name in weights}

    def norms(one: Tensors, other: Tensors | None = None) -> Tensor:
        return torch.stack([(one[name] - other[name] if other else one[name]).norm().float() for name in weights])

    for count in range(len(lanes), 0, -1):
        for _ in range(repeats):
            found = program(weights, lanes.take(np.arange(count)))
        expected, losses = sums(count), torch.cat([alone(i, 0).lanes for i in range(count)])
        sizes = norms(expected)
        excess = norms(found.sums, expected) - tolerance * (sizes + sizes.norm() / 20)
        if (excess > 0).any():  # in a deep model, rounding alone can flip enough ReLUs for that
            excess -= 4 * norms(sums(count, 2**-19), expected)
        if not (found.lanes.allclose(losses, tolerance / 10, equal_nan=True) and (excess <= 0).all()):
            raise Untraceable("its first step differs from the module's own")


def seconds(program: Program, largest_client: int, width: int) -> float:
    """Of a few steps at full width, on a GPU."""
    weights, lanes = (
        _initial(program),
        trial_lanes(width, min(program.batch_size, largest_client), len(program.feed), 4),
    )
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        program(weights, lanes)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def trial_lanes(count: int, rows: int, available: int, steps: int = 1) -> Lanes:
    """Rates and eps of about 1, so that the update stands well clear of rounding in the weights."""
    sizes, ones = np.full(count, rows), np.ones(count)
    return Lanes(
        group=np.zeros(count, int),
        sizes=sizes,
        first=starts(sizes),
        samples=np.arange(count * rows) * 104729 % available,
        steps=np.full(count, steps),
        key=np.arange(count) * 2**40,
        weight=1 + np.arange(count),
        loss_power=0 * ones,
        hyper={name: ones * (1 if name in ("lr", "eps") else 0.01) for name in HYPER},
    )


def _initial(program: Program) -> dict[str, Tensor]:
    model = program.step.model
    return {name: tensor[None] for name, tensor in model.tensors(model.weights_of(model.module)).items()}
