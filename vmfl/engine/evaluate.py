"""Score several sets of weights on the same samples, in large batches that are decoded once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from vmfl.data.feed import Feed, upload
from vmfl.engine.losses import as_expected, sample_means
from vmfl.engine.model import Model, Weights
from vmfl.engine.replay import Replay, replay
from vmfl.engine.step import Form, Tensors, forward
from vmfl.engine.survey import Traits, private_generators, seed_generators, shaken
from vmfl.engine.workers import Job, Workers

Metric = Callable[[Any, Tensor], Tensor]
_BATCH_BYTES = {"cpu": 3 * 2**18, "cuda": 2**29}
_BATCHES_A_JOB = 16


class Evaluator:
    def __init__(self, model: Model, traits: Traits, feed: Feed, *, bf16: bool = False, fast: bool = True) -> None:
        self.model, self.traits = model, traits
        # A batch should fit in the cache, but also be worth the pass over the weights.
        room = max(_BATCH_BYTES[model.device.type], min(8 * model.bytes, 2**22))
        self.rows = max(32, room // (traits.activation_bytes + feed.sample_bytes))
        self._key = torch.zeros((), dtype=torch.int64, device=model.device)
        self._form = Form(stacked=False, noisy=traits.noisy, bf16=bf16)
        self._joins = cache(partial(self._outputs_join, feed))
        self._seeded = traits.seeded or traits.draws_in_eval
        traceable = fast and not (traits.obstacle or self._seeded)
        self._replay = cache(partial(self._traced, feed) if traceable else lambda stacked: None)
        # Where reading the samples is most of a model's work, a stack of weights shares that pass through vmap.
        self._width = 1 if traits.conv_work else feed.sample_bytes // max(traits.activation_bytes, 1)

    def scores(
        self,
        weights: Sequence[Weights],
        feed: Feed,
        samples: np.ndarray,
        metrics: Mapping[str, Metric],
        workers: Workers,
        custom: bool = False,
    ) -> list[dict[str, Tensor]]:
        """For each of `weights`, each metric's value on each sample.

        A `custom` metric may give one number, and sees all the outputs at once if they can be joined.
        """
        stacking = not custom and min(self._width, len(weights), len(samples)) > 1 and self._replay(True)
        width = self._width if stacking else 1
        stacks = [weights[first : first + width] for first in range(0, len(weights), width)]
        tensors, replays = [*map(self._tensors, stacks)], [self._replay(len(stack) > 1) for stack in stacks]
        whole = custom and self._joins()
        # A model that uses a batch's statistics must not get batches of one class, as a sorted split would give it.
        order = np.arange(len(samples)) if self.traits.paddable else np.random.default_rng(0).permutation(len(samples))
        rows = upload(samples[order].astype(np.int64, copy=False), feed.store)
        targets = feed.y[rows.to(feed.device, non_blocking=True)]

        def measure(outputs: Any, y: Tensor) -> dict[str, Tensor]:
            given = as_expected(outputs), y
            values = {
                name: torch.as_tensor(metric(*(_copied(given) if custom else given))).float()
                for name, metric in metrics.items()
            }
            return {name: sample_means(value, len(y)) if value.dim() else value for name, value in values.items()}

        def through(models: Sequence[Callable[[Tensor], Any]], first: int, last: int) -> Iterator[Any]:
            x = feed.shaped(feed.decode(rows[first:last]))
            for model in models:
                if self._seeded:
                    seed_generators(first, feed.device)
                yield model(x if model is models[-1] else x.clone())  # it may write to its inputs

        @torch.no_grad()
        def work(edges: list[int]) -> list[Any]:
            models, y = [*map(self._bind, tensors, replays, map(len, stacks))], targets[edges[0] : edges[-1]]
            outputs = map(_joined, zip(*([*through(models, *batch)] for batch in pairwise(edges)), strict=True))
            return [
                output if whole else measure(output, y.repeat_interleave(len(stack), 0) if stacking else y)
                for output, stack in zip(outputs, stacks, strict=True)
            ]

        count = -(-len(samples) // self.rows)
        edges = [len(samples) * batch // count for batch in range(count + 1)]
        jobs = -(-count // (_BATCHES_A_JOB * workers.count)) * workers.count
        size = 1 if custom and not whole else -(-count // jobs)
        parts: list[list[Any]] = []
        works = (partial(work, edges[first : first + size + 1]) for first in range(0, count, size))
        workers.run([Job(0, one, parts.append, self, self._seeded) for one in works])
        results = [measure(one, targets) if whole else one for one in map(_joined, zip(*parts, strict=True))]
        if stacking:
            lanes = {name: [lane for one in results for lane in one[name].view(len(samples), -1).T] for name in metrics}
            results = [dict(zip(lanes, values, strict=True)) for values in zip(*lanes.values(), strict=True)]
        if self.traits.paddable:
            return results
        back = upload(order.argsort(), feed.device)
        return [{name: value[back] if value.dim() else value for name, value in one.items()} for one in results]

    def _tensors(self, stack: Sequence[Weights]) -> Tensors:
        return self.model.tensors(Weights(*map(torch.stack, zip(*stack, strict=True))) if stack[1:] else stack[0])

    def _bind(self, tensors: Tensors, traced: Replay | None, lanes: int) -> Callable[[Tensor], Any]:
        """From a batch to its outputs. Those of a stack are [samples x lanes, ...]."""
        tensors = _copied(tensors)

        def run(x: Tensor) -> Any:
            if traced and len(x) > 1:
                return traced(tensors, {})([(0, lanes, len(x), 1)], 0, x)
            return self._forward(self._form, tensors, x)

        return run

    def _forward(self, form: Form, tensors: Tensors, x: Tensor) -> Any:
        return forward(self.model, form, tensors, x, self._key, training=False)

    @torch.no_grad()
    def _outputs_join(self, feed: Feed) -> bool:
        """Whether the outputs of several batches, end to end, are those of one. With time first, they are not."""
        tensors, (x, _) = self.model.tensors(self.model.weights_of(self.model.module)), feed.example(5)
        with private_generators(feed.device):
            leaves = [tree_leaves(self._forward(self._form, tensors, part.clone())) for part in (x[:2], x[2:], x)]

        def joins(first: Any, second: Any, both: Any) -> bool:
            if not isinstance(both, Tensor):
                return both is None or isinstance(both, (int, float, str))
            if both.dim() == 0 or (len(first), len(second)) == (2, 3):
                return first.shape[1:] == second.shape[1:]
            fits = first.shape[1:] == second.shape[1:] and len(first) + len(second) == len(both)
            return fits and torch.allclose(torch.cat([first, second]).float(), both.float(), 0.02, 1e-4)

        return len(set(map(len, leaves))) == 1 and all(map(joins, *leaves))

    @torch.no_grad()
    def _traced(self, feed: Feed, stacked: bool) -> Replay | None:
        """A replay of the forward pass, if it gives what the module itself does."""
        form = replace(self.traits.for_images(self._form), stacked=stacked)
        start, (x, _) = self.model.weights_of(self.model.module), feed.example(9, skip=7)
        with private_generators(feed.device):
            seed_generators(0, feed.device)
            stack = [shaken(start) for _ in range(4 if stacked else 1)]

        def step(tensors: Tensors, x: Tensor) -> Any:
            lane = partial(self._forward, form, x=x)
            return vmap(lane, out_dims=1)(tensors).flatten(0, 1) if stacked else lane(tensors)

        def example(lanes: int, rows: int, past: int) -> tuple[Tensors, Tensors, list[Tensor]]:
            return _copied(self._tensors(stack[:lanes])), {}, [feed.example(rows)[0]]

        try:
            traced = replay(lambda fixed, state: partial(step, fixed), example, self.rows)
            found = self._bind(self._tensors(stack), traced, len(stack))(x.clone())
            alone = [self._bind(self._tensors([one]), None, 1)(x.clone()) for one in stack]
            if stacked and len(alone[0]) != len(x):  # such as flat outputs, several to a sample
                return None
            expected = torch.stack(alone, 1).flatten(0, 1) if stacked else alone[0]
            tolerance = 0.05 if form.bf16 else 0.01 if x.is_cuda else 1e-4
            return traced if (found - expected).norm() <= tolerance * expected.norm() else None
        except Exception:  # the module itself gives the same numbers, only more slowly
            return None


def _copied(tensors: Any) -> Any:
    """A forward pass may write to its weights, and a metric to its arguments."""
    return tree_map_only(Tensor, partial(Tensor.clone, memory_format=torch.contiguous_format), tensors)


def _joined(parts: Sequence[Any]) -> Any:
    """The outputs of several batches as those of one. A number for each batch becomes their mean."""

    def join(*leaves: Any) -> Any:
        if not isinstance(leaves[0], Tensor):
            return leaves[0]
        return torch.cat(leaves) if leaves[0].dim() else torch.stack(leaves).float().mean()

    return tree_map(join, *parts)
