"""Score several sets of weights on the same samples, in large batches that are decoded once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from vmfl.data.feed import Feed, upload
from vmfl.engine.losses import as_expected, sample_means
from vmfl.engine.model import Model, Weights
from vmfl.engine.replay import replay
from vmfl.engine.step import Form, Tensors, forward
from vmfl.engine.survey import Traits, private_generators, seed_generators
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
        self._replay, self._joins = None, cache(partial(self._outputs_join, feed))
        if fast and not traits.obstacle:
            with suppress(Exception):  # the module itself gives the same numbers, only more slowly
                self._replay = self._trace(feed)

    def scores(
        self,
        weights: Sequence[Weights],
        feed: Feed,
        samples: np.ndarray,
        metrics: Mapping[str, Metric],
        workers: Workers,
        whole: bool = False,
    ) -> list[dict[str, Tensor]]:
        """For each of `weights`, each metric's value on each sample.

        With `whole`, a metric may give one number, and sees all the outputs at once if they can be joined.
        """
        by_batch = whole and not self._joins()
        whole &= not by_batch
        # A model that uses a batch's statistics must not get batches of one class, as a sorted split would give it.
        order = np.arange(len(samples)) if self.traits.paddable else np.random.default_rng(0).permutation(len(samples))
        rows = upload(samples[order].astype(np.int64, copy=False), feed.store)
        targets = feed.y[rows.to(feed.device, non_blocking=True)]
        tensors = [self.model.tensors(one) for one in weights]

        def measure(outputs: Any, y: Tensor) -> dict[str, Tensor]:
            outputs = as_expected(outputs)
            values = {name: torch.as_tensor(metric(outputs, y)).float() for name, metric in metrics.items()}
            return {name: sample_means(value, len(y)) if value.dim() else value for name, value in values.items()}

        @torch.no_grad()
        def work(edges: list[int]) -> list[Any]:
            if self.traits.seeded:
                seed_generators(edges[0], feed.device)
            models = [self._bind(one) for one in tensors]
            batches = (feed.shaped(feed.decode(rows[first:last])) for first, last in pairwise(edges))
            outputs = map(_joined, zip(*([model(x) for model in models] for x in batches), strict=True))
            return [output if whole else measure(output, targets[edges[0] : edges[-1]]) for output in outputs]

        count = -(-len(samples) // self.rows)
        edges = [len(samples) * batch // count for batch in range(count + 1)]
        size = _BATCHES_A_JOB if self.traits.seeded else min(_BATCHES_A_JOB, -(-count // workers.count))
        size = 1 if by_batch else size
        parts: list[list[Any]] = []
        works = (partial(work, edges[first : first + size + 1]) for first in range(0, count, size))
        workers.run([Job(0, one, parts.append, self, self.traits.seeded) for one in works])
        results = [measure(one, targets) if whole else one for one in map(_joined, zip(*parts, strict=True))]
        if self.traits.paddable:
            return results
        back = upload(order.argsort(), feed.device)
        return [{name: value[back] if value.dim() else value for name, value in one.items()} for one in results]

    def _bind(self, tensors: Tensors) -> Callable[[Tensor], Any]:
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # a forward pass may write to its weights

        def run(x: Tensor) -> Any:
            if self._replay and len(x) > 1:
                return self._replay(tensors, {}, 1, len(x))(0, 1, x)
            return self._forward(self._form, tensors, x)

        return run

    def _forward(self, form: Form, tensors: Tensors, x: Tensor) -> Any:
        return forward(self.model, form, tensors, x, self._key, training=False)

    @torch.no_grad()
    def _outputs_join(self, feed: Feed) -> bool:
        """Whether the outputs of several batches, end to end, are those of one. With time first, they are not."""
        tensors, (x, _) = self.model.tensors(self.model.weights_of(self.model.module)), feed.example(5)
        with private_generators(feed.device):
            leaves = [tree_leaves(self._forward(self._form, tensors, part)) for part in (x[:2], x[2:], x)]

        def joins(first: Any, second: Any, both: Any) -> bool:
            if not isinstance(both, Tensor):
                return both is None or isinstance(both, (int, float, str))
            if both.dim() == 0 or (len(first), len(second)) == (2, 3):
                return first.shape[1:] == second.shape[1:]
            fits = first.shape[1:] == second.shape[1:] and len(first) + len(second) == len(both)
            return fits and torch.allclose(torch.cat([first, second]).float(), both.float(), 0.02, 1e-4)

        return len(set(map(len, leaves))) == 1 and all(map(joins, *leaves))

    @torch.no_grad()
    def _trace(self, feed: Feed) -> Callable[..., Callable[..., Tensor]] | None:
        tensors = self.model.tensors(self.model.weights_of(self.model.module))
        form = self.traits.for_images(self._form)
        traced = replay(
            lambda fixed, state: partial(self._forward, form, fixed),
            lambda lanes, rows, past: (tensors, {}, [feed.example(rows)[0]]),
        )
        x, _ = feed.example(9, skip=7)
        found, expected = traced(tensors, {}, 1, len(x))(0, 1, x), self._forward(self._form, tensors, x)
        tolerance = 0.05 if form.bf16 else 0.01 if x.is_cuda else 1e-4
        return traced if (found - expected).norm() <= tolerance * expected.norm() else None


def _joined(parts: Sequence[Any]) -> Any:
    """The outputs of several batches as those of one. A number for each batch becomes their mean."""

    def join(*leaves: Any) -> Any:
        if not isinstance(leaves[0], Tensor):
            return leaves[0]
        return torch.cat(leaves) if leaves[0].dim() else torch.stack(leaves).float().mean()

    return tree_map(join, *parts)
