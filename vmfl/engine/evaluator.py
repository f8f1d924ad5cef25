"""Score several runs' weights on the same samples, in large batches that are decoded once."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, upload
from vmfl.engine.acceleration import accelerations
from vmfl.engine.attempt import MakeModule
from vmfl.engine.audit import next_audit
from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.losses import Metric, as_expected, sample_means
from vmfl.engine.model import Weights
from vmfl.engine.plain import PlainLoop
from vmfl.engine.precision import without_tf32
from vmfl.engine.predictor import Predictor
from vmfl.engine.python_state import tensors_within
from vmfl.engine.trainer import Trainer
from vmfl.engine.workers import Workers, WorkItem
from vmfl.utils.errors import brief
from vmfl.utils.nested import leaves, map_tensors

log = logging.getLogger("vmfl")
_BATCH_BYTES = {"cpu": 3 * 2**18, "cuda": 2**29}  # at least
_BATCHES_IN_A_GPU = 32
_MOST_ROWS = 65_535  # that cuDNN takes
_BATCHES_AN_ITEM = 16
# Larger batches leave the cache, but spread the cost of each call and of each pass over the weights. That gains more.
_LARGE_ROWS, _LARGE_BYTES = 128, 2**28
_ENOUGH_BATCHES = 16  # to keep the cores busy
_TOLERANCE = {False: 1e-4, True: 0.05}  # of the outputs, by bf16


class Scored(NamedTuple):
    """One run's model."""

    weights: Weights
    module: MakeModule
    round: int


class Evaluator:
    """Like training, it has three levels, and drops to a lower one if its outputs are not those of the plain module."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.model, self.properties = trainer, trainer.model, trainer.properties
        feed = trainer.bare.feed
        self.batch_bytes = room = _batch_bytes(feed.device, self.model.bytes)
        bytes_each = self.properties.activation_bytes + feed.sample_bytes
        self.rows = int(np.clip(room // bytes_each, 32, _MOST_ROWS))
        self._large_rows = min(_LARGE_ROWS, _LARGE_BYTES // bytes_each)
        bare = predictor = Predictor(trainer.bare.step.forward, self.properties, feed, self.rows)
        self._accelerations = accelerations(feed.device.type, trainer.execution.without) if trainer.path else []
        for acceleration in self._accelerations:
            predictor = acceleration.evaluation(predictor)
        # The first is in use. With none left, the plain module is.
        self._levels = [] if self.properties.caches_in_eval else [predictor, bare]
        self._audited: dict[bool, int] = {}  # the last round, by whether several runs were stacked
        self._joins: bool | None = None

    @property
    def used(self) -> list[str]:
        accelerated = self.trainer.path and len(self._levels) == 2
        return [acceleration.name for acceleration in self._accelerations if accelerated and acceleration.used]

    def scores(
        self,
        runs: Sequence[Scored],
        feed: Feed,
        samples: np.ndarray,
        metrics: Mapping[str, Metric],
        workers: Workers,
        custom: bool = False,
    ) -> list[dict[str, Tensor]]:
        """For each run, each metric's value on each sample.

        A `custom` metric may give one number, and sees all the outputs at once if they can be joined.
        """
        # A model that uses a batch's statistics must not get batches of one class, as a sorted split would give it.
        apart = self.properties.paddable
        order = np.arange(len(samples)) if apart else np.random.default_rng(0).permutation(len(samples))
        rows = upload(samples[order].astype(np.int64, copy=False), feed.store)
        targets = feed.y[rows.to(feed.device, non_blocking=True)]
        most_rows = max(self.rows, min(self._large_rows, len(samples) // _ENOUGH_BATCHES))
        count = -(-len(samples) // most_rows)
        edges = [len(samples) * batch // count for batch in range(count + 1)]

        def inputs(first: int, last: int) -> Tensor:
            return feed.shaped(feed.decode(rows[first:last]))

        predictor, stacks = self._audited_stacks(runs, partial(inputs, 0, edges[1]), not custom and len(samples) > 1)
        alone = not (predictor and self.properties.thread_safe) or self.properties.draws_in_eval
        whole = custom and self._outputs_join(runs[0], feed)

        plain_models = [] if predictor else [self._plain(self.trainer.evaluation_loop(run.module), run) for run in runs]

        def through(models: Sequence[Callable[[Tensor], Any]], first: int, last: int) -> Iterator[Any]:
            x = inputs(first, last)
            for model in models:
                if alone:
                    seed_generators(first, feed.device)
                yield model(x if model is models[-1] else x.clone())  # it may write to its inputs

        @torch.no_grad()
        def work(edges: list[int]) -> list[Any]:
            models = [self._bound(predictor, stack) for stack in stacks] if predictor else plain_models
            y = targets[edges[0] : edges[-1]]
            outputs = map(_joined, zip(*([*through(models, *batch)] for batch in pairwise(edges)), strict=True))
            return [
                output
                if whole
                else measured(metrics, output, y.repeat_interleave(len(stack), 0) if stack[1:] else y, custom)
                for output, stack in zip(outputs, stacks, strict=True)
            ]

        items = -(-count // (_BATCHES_AN_ITEM * workers.count)) * workers.count
        size = 1 if custom and not whole else -(-count // items)
        parts: list[list[Any]] = []
        works = (partial(work, edges[first : first + size + 1]) for first in range(0, count, size))
        workers.run([WorkItem(one, parts.append, alone=alone) for one in works])

        results = []
        for stack, joined in zip(stacks, map(_joined, zip(*parts, strict=True)), strict=True):
            if whole:
                with private_generators(feed.device):
                    seed_generators(0, feed.device)
                    joined = measured(metrics, joined, targets, custom)
            by_run = [value.view(len(samples), -1).T if stack[1:] else [value] for value in joined.values()]
            results += [dict(zip(joined, values, strict=True)) for values in zip(*by_run, strict=True)]
        if apart:
            return results
        back = upload(order.argsort(), feed.device)
        return [{name: value[back] if value.dim() else value for name, value in one.items()} for one in results]

    def _audited_stacks(
        self, runs: Sequence[Scored], first_batch: Callable[[], Tensor], may_stack: bool
    ) -> tuple[Predictor | None, list[Sequence[Scored]]]:
        """The level to use, which is None for the plain module, and the runs that it scores together."""
        round = max(1, runs[0].round)  # a probe comes before round 1
        while self.trainer.path and self._levels:
            predictor = self._levels[0]
            width = predictor.width if may_stack else 1
            stacks = [runs[first : first + width] for first in range(0, len(runs), width)]
            forms = {len(stack) > 1: stack for stack in stacks}
            due = [stack for form, stack in forms.items() if round >= next_audit(self._audited.get(form, 0))]
            problem = next(filter(None, (self._problem(predictor, stack, first_batch()) for stack in due)), None)
            if not problem:
                self._audited |= {len(stack) > 1: round for stack in due}
                return predictor, stacks
            log.debug(f"{self.trainer.name}: evaluation drops a level, because {problem}")
            self._levels.pop(0)
            self._audited.clear()
        return None, [[run] for run in runs]

    @torch.no_grad()
    def _problem(self, predictor: Predictor, stack: Sequence[Scored], x: Tensor) -> str | None:
        """What is wrong with the outputs of the stack's last run, if anything."""
        plain = self.trainer.reference(stack[-1].module)
        with private_generators(x.device), without_tf32(x.device):
            seed_generators(0, x.device)
            expected = self._plain(plain, stack[-1])(x.clone())
            try:
                seed_generators(0, x.device)
                outputs = self._bound(predictor, stack)(x.clone())
                found = outputs[len(stack) - 1 :: len(stack)] if stack[1:] else outputs
                return mismatch(found, expected, predictor.forward.bf16 or self.model.base_in_halves)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the plain module has just taken the same batch
                return brief(error)

    def _bound(self, predictor: Predictor, stack: Sequence[Scored]) -> Callable[[Tensor], Any]:
        """From a batch to its outputs. Those of several runs are [samples x runs, ...]."""
        weights = [run.weights for run in stack]
        tensors = self.model.tensors(
            Weights(*map(torch.stack, zip(*weights, strict=True))) if stack[1:] else weights[0]
        )
        return partial(predictor.predict, predictor, _copied(tensors), stacked=len(stack) > 1)

    def _plain(self, loop: PlainLoop, run: Scored) -> Callable[[Tensor], Any]:
        return loop.predictor(self.model.tensors(run.weights), self.trainer.bare.step.forward.bf16)

    @torch.no_grad()
    def _outputs_join(self, run: Scored, feed: Feed) -> bool:
        """Whether the outputs of several batches, end to end, are those of one. With time first, they are not."""

        def joins(first: Any, second: Any, both: Any) -> bool:
            if not isinstance(both, Tensor):
                return both is None or isinstance(both, (int, float, str))
            if both.dim() == 0 or (len(first), len(second)) == (2, 3):
                return first.shape[1:] == second.shape[1:]
            fits = first.shape[1:] == second.shape[1:] and len(first) + len(second) == len(both)
            return fits and torch.allclose(torch.cat([first, second]).float(), both.float(), 0.02, 1e-4)

        if self._joins is None:
            x = feed.example(5)[0]
            model = self._plain(self.trainer.reference(run.module), run)
            with private_generators(feed.device):
                outputs = [[*leaves(model(part.clone()))] for part in (x[:2], x[2:], x)]
            self._joins = len(set(map(len, outputs))) == 1 and all(map(joins, *outputs))
        return self._joins


def _batch_bytes(device: torch.device, model_bytes: int) -> int:
    """How much memory the activations of one batch may take."""
    if device.type == "cuda":  # a large card finishes a small batch before the host has issued the next
        return max(_BATCH_BYTES["cuda"], torch.cuda.mem_get_info(device)[1] // _BATCHES_IN_A_GPU)
    # A batch should fit in the cache, but also be worth the pass over the weights.
    return max(_BATCH_BYTES["cpu"], min(8 * model_bytes, 2**22))


def measured(metrics: Mapping[str, Metric], outputs: Any, y: Tensor, custom: bool) -> dict[str, Tensor]:
    """Each metric's value on each sample. A `custom` one may give one number."""
    given, found = (as_expected(outputs), y), {}
    for name, metric in metrics.items():
        value = torch.as_tensor(metric(*(_copied(given) if custom else given))).float().to(y.device)
        found[name] = sample_means(value, len(y)) if value.dim() else value
    return found


def mismatch(found: Any, expected: Any, bf16: bool) -> str | None:
    """How some outputs differ from those of the plain module, if by more than rounding."""
    for one, other in zip(tensors_within(found), tensors_within(expected), strict=True):
        gap, size = (one.double() - other.double()).norm(), other.double().norm()
        if size.isfinite() and not gap <= _TOLERANCE[bf16] * size:
            return f"its outputs differed from the plain module's by {gap / size:.1%}"
    return None


def _copied(tensors: Any) -> Any:
    """A forward pass may write to its weights, and a metric to its arguments."""
    return map_tensors(partial(Tensor.clone, memory_format=torch.contiguous_format), tensors)


def _joined(parts: Sequence[Any]) -> Any:
    """The outputs of several batches as those of one. A number for each batch becomes their mean."""
    return map_tensors(lambda *same: torch.cat(same) if same[0].dim() else torch.stack(same).float().mean(), *parts)
