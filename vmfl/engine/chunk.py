"""Take one chunk of lanes through all its steps, and fold it into sums."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, picker, upload
from vmfl.engine.dense import Factors
from vmfl.engine.gather import Gather
from vmfl.engine.graphs import Graphs
from vmfl.engine.schedule import Lanes, Schedule, schedule
from vmfl.engine.span import Span
from vmfl.engine.step import Step, Tensors
from vmfl.engine.survey import Traits, seed_generators

HYPER = ("lr", "momentum", "weight_decay", "prox_mu", "eps")
LOSS_FLOOR = 1e-8


class Outcome(NamedTuple):
    groups: np.ndarray
    sums: dict[str, Tensor]  # [groups, ...]: the sum of weight x (trained - start)
    lanes: Tensor  # [lanes, 6]: see `Trained`
    sample_losses: Tensor | None  # the last loss of each sample; NaN if it was not reached


@dataclass(frozen=True)
class Program:
    """A way to run the steps of a chunk."""

    step: Step
    traits: Traits
    feed: Feed
    batch_size: int
    replay: Callable[..., Callable[..., Tensor]] | None = None

    def allocate(self, starts: Tensors, group: np.ndarray, hyper: Tensor) -> tuple[dict, dict]:
        """The `fixed` and `state` of lanes that start from `starts` [groups, ...] with `hyper` [5, lanes]."""
        model, optimizer, form = self.step.model, self.step.optimizer, self.step.form
        lanes = len(group)
        pick = picker(group, model.device)

        def new(name: str, like: Tensor) -> Tensor:
            make = partial(new_like, like, form.images)
            return self.replay.buffer(name, lanes, make) if isinstance(self.replay, Graphs) else make(lanes)

        fixed = {name: new(name, values).copy_(values) for name, values in zip(HYPER, hyper, strict=True)}
        counters = [f"steps/{name}" for name in model.params if optimizer.adam]
        state = {name: new(name, hyper[0].double()).zero_() for name in counters}
        for name, start in starts.items():
            if name in form.shared:
                fixed[f"shared/{name}"] = start[group[0]]
                continue
            weight = state[f"weight/{name}"] = new(f"weight/{name}", start).copy_(pick(start))
            if name in model.params:
                state |= {f"{slot}/{name}": new(f"{slot}/{name}", start).zero_() for slot in optimizer.slots}
                if optimizer.proximal:
                    fixed[f"anchor/{name}"] = new(f"anchor/{name}", start).copy_(optimizer.anchor(name, weight, fixed))
        return fixed, state

    def history(self, lanes: int, samples: int) -> dict[str, Factors]:
        """Room for the factors of each shared layer."""
        model = self.step.model
        zeros = partial(torch.zeros, device=model.device)
        return {
            name: Factors(*(zeros(lanes, samples * self.traits.dense[name], size) for size in model.params[name]))
            for name in self.step.form.shared
        }

    def windows(self, history: dict[str, Factors], lanes: slice, past: int, rows: int) -> Iterator[Tensor]:
        """The `history` arguments of a step."""
        for name, factors in history.items():
            seen, new = past * self.traits.dense[name], rows * self.traits.dense[name]
            yield from (factor[lanes, :seen] for factor in factors)
            yield from (factor[lanes, seen : seen + new] for factor in factors)

    @torch.enable_grad()  # without it, oneDNN's LSTM keeps nothing for a replay's backward pass
    def __call__(self, starts: Tensors, lanes: Lanes, norms: bool = False, sample_losses: bool = False) -> Outcome:
        device, form = self.step.model.device, self.step.form
        span, trained = None, dict(starts)
        if form.inlet:
            span = Span(self.feed, lanes, starts[form.inlet.name])
            trained[form.inlet.name] = span.first_mix().expand(len(starts[form.inlet.name]), -1, -1)
        graphed = isinstance(self.replay, Graphs)
        joined = bool(self.replay) and device.type == "cpu" and not (form.shared or graphed)  # many steps at a time
        by_step = joined and not form.images and self.feed.shaped(self.feed.x).is_contiguous()
        gather = Gather(self.feed, lanes, self.batch_size, span, by_step)
        plan = schedule(
            lanes,
            self.batch_size,
            pad=self.traits.paddable,
            fewest_rows=self.traits.fewest_rows,
            fixed_shapes=graphed,
            block=gather.block if joined else 1,
        )
        hyper = upload(np.array([lanes.hyper[name] for name in HYPER], np.float32), device)
        fixed, state = self.allocate(trained, lanes.group, hyper)
        stride = max((call.rows for call in plan.calls), default=0)
        history = self.history(len(lanes), int(lanes.steps[0]) * stride)

        @cache
        def eager(low: int, high: int) -> Callable[..., Tensor]:
            return self.step(
                *({k: v if k.startswith("shared/") else v[low:high] for k, v in d.items()} for d in (fixed, state))
            )

        replayed = self.replay and self.replay(fixed, state, gather.table)
        losses, live = [torch.empty(0, device=device)], len(lanes)
        for i, (calls, x, *rest) in enumerate(gather.batches(plan, joined)):
            step, _, low, high, rows, alive = calls[0]
            if alive < min(live, high):
                fixed["lr"][alive:].zero_()
                live = alive
            if self.traits.seeded:
                seed_generators(int(plan.step_keys[i]), device)
            if history:
                rest += self.windows(history, slice(low, high), step * stride, rows)
            if replayed and rows > 1:  # a trace says nothing about code that treats an axis of size 1 apart
                shapes = [(call.low, call.high - call.low, call.rows, call.steps) for call in calls]
                losses.append(replayed(shapes, span.inputs.shape[1] if span else step * stride, x, *rest))
            else:
                losses.append(eager(low, high)(x if gather.table is None else gather.table[x], *rest))
        pick = picker(lanes.group, device)
        moved = {name: state[f"weight/{name}"].sub_(pick(one)) for name, one in trained.items() if name not in history}
        spans = {form.inlet.name: span} if span and form.inlet else {}
        return self._fold(lanes, plan, moved, spans, history, torch.cat(losses), norms, sample_losses)

    def _fold(
        self,
        lanes: Lanes,
        plan: Schedule,
        moved: Tensors,
        spans: dict[str, Span],
        history: dict[str, Factors],
        losses: Tensor,
        norms: bool,
        sample_losses: bool,
    ) -> Outcome:
        device = losses.device
        real = np.flatnonzero(plan.share)
        losses = losses.index_select(0, upload(real, device))
        by_lane = (upload(plan.lane[real], device),)
        samples, weight, power = upload(
            np.array([np.bincount(plan.lane[real], minlength=len(lanes)), lanes.weight, lanes.loss_power], float),
            device,
        )
        loss, square_loss = (
            torch.zeros_like(samples).index_put_(by_lane, values, accumulate=True) / samples
            for values in (losses.double(), losses.double().square())
        )

        factors = [factor for pair in history.values() for factor in pair]
        pieces = [_rows(tensor) for tensor in (*moved.values(), *factors) if tensor.is_floating_point()]
        finite = torch.stack([piece.sum(1).float() for piece in pieces]).sum(0).isfinite()
        weight = weight * (loss.clamp_min(0) + LOSS_FLOOR) ** power
        finite &= (loss.isfinite() & weight.float().isfinite()) | (samples == 0)
        if not (finite.is_cpu and finite.all()):  # asking a GPU would wait for it
            for piece in pieces:  # a weight of 0 would not be enough, since 0 x NaN is NaN
                piece.nan_to_num_(0, 0, 0)
        weight = torch.where(finite & (samples > 0), weight, 0)
        norm = torch.zeros_like(weight)
        if norms:
            squares = [
                spans[name].square_norm(moved[name]) if name in spans else _rows(moved[name]).square().sum(1)
                for name in self.step.model.params
                if name in moved
            ]
            norm = torch.stack(squares + [pair.square_norm() for pair in history.values()]).sum(0).double().sqrt()

        groups = np.unique(lanes.group)
        mixing = upload(groups[:, None] == lanes.group, device) * weight
        sums = {name: pair.weighted_sum(weight.float())[None] for name, pair in history.items()}
        for name, change in moved.items():
            if name in spans:
                sums[name] = spans[name].sums(change, weight.float())
                continue
            dtype = torch.float32 if name in self.step.model.params else torch.float64
            total = mixing.to(dtype) @ _rows(change).to(dtype)
            sums[name] = total.as_strided((len(groups), *change.shape[1:]), change.stride())

        latest = None
        if sample_losses:
            last = np.full(lanes.sizes.sum(), -1)
            np.maximum.at(last, plan.position[real], np.arange(len(real)))
            latest = torch.cat([losses, losses.new_full((1,), torch.nan)])[upload(last, device)]
        return Outcome(groups, sums, torch.stack([samples, weight, loss, square_loss, norm, finite], 1), latest)


def new_like(like: Tensor, channels_last: bool, lanes: int) -> Tensor:
    if channels_last and like.dim() == 5:  # a convolution's kernel
        _, out, channels, height, width = like.shape
        return like.new_empty(lanes, out, height, width, channels).permute(0, 1, 4, 2, 3)
    return like.new_empty(lanes, *like.shape[1:])


def _rows(tensor: Tensor) -> Tensor:
    """Each lane's entries in the order they lie in memory."""
    size = tensor.shape[1:].numel()
    return tensor.as_strided((len(tensor), size), (size, 1))
