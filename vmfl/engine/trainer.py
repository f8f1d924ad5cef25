"""Train a task's lanes on the fastest level that agrees with the plain loop."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed
from vmfl.engine import fast
from vmfl.engine.attempt import Attempt, MakeModule, Problem, Request
from vmfl.engine.audit import Audit, next_audit
from vmfl.engine.chunk import ChunkTrainer, Extent
from vmfl.engine.hooks import Hooks, Own
from vmfl.engine.lanes import Lanes
from vmfl.engine.losses import Loss
from vmfl.engine.model import Model, Tensors, Weights
from vmfl.engine.optimizers import Optimizer
from vmfl.engine.path import CACHE_BYTES, FastPath
from vmfl.engine.plain import PlainLoop
from vmfl.engine.precision import accept_bf16
from vmfl.engine.step import Forward, Step
from vmfl.engine.survey import ModelProperties, survey
from vmfl.engine.updates import LaneResults, TrainedChunk, Updates, dense_changes
from vmfl.engine.workers import Workers
from vmfl.utils.errors import VmflError
from vmfl.utils.nested import tensors_in
from vmfl.utils.ragged import owners

log = logging.getLogger("vmfl")


@dataclass(frozen=True)
class Execution:
    """How a task is trained: on which level, with which accelerations, and in chunks of what size.

    These choices change the rounding. So they are saved with a run, and a resume goes on with the same ones.
    """

    width: int | None = None  # lanes in a chunk; None to fit the device
    without: tuple[str, ...] = ()  # the accelerations that are switched off
    padded: bool = True  # short batches are filled up, if the survey allows that
    plain: bool = False  # the plain loop does all the training


class Trained(NamedTuple):
    sums: Weights  # [groups, ...]: the sum of weight x (trained - start)
    lanes: LaneResults
    sample_losses: Tensor | None  # the lanes' samples end to end: each one's last loss, NaN if it was not reached
    audit_error: float | None = None  # if the round was audited: see `Verdict`
    fallback: str | None = None  # if the round had to be redone on a lower level: how and why
    kept: Sequence[tuple[np.ndarray, Any]] = ()  # some lanes, and their `TrainedChunk.kept`


class Trainer:
    def __init__(
        self,
        name: str,
        model: Model,
        loss: Loss,
        optimizer: Optimizer,
        feed: Feed,
        extent: Extent,
        execution: Execution,
        bf16: bool = False,
        hooks: Hooks = Hooks(),
        properties: ModelProperties | None = None,
    ) -> None:
        """The model is surveyed for its `properties`, unless another trainer has done that."""
        self.name, self.model = name, model
        self.properties = properties = properties or survey(model, loss, feed, extent.rows)
        if extent.batch_size < properties.fewest_rows:
            raise VmflError("the model cannot train on a batch of one sample: raise local.batch_size")
        if properties.obstacle:
            log.warning(f"{name}: training a lane at a time in the plain loop, because {properties.obstacle}")
        step = Step(Forward(model, bf16=bf16), loss, optimizer, hooks=hooks)
        notes = sum(tensor.nbytes for tensor in tensors_in(hooks.notes))
        self.bare = ChunkTrainer(step, properties, feed, extent, model.bytes_in_fp32 + notes)
        self._asked_width = execution.width
        self._audited_rows: dict[ChunkTrainer, int] = {}  # the largest batch in each trainer's audits
        self._audited_round = 0
        self._run_loop = cache(self._plain_loop)  # a run's own, which keeps its Python state from round to round
        self.reference = lru_cache(maxsize=4)(self._plain_loop)  # for audits
        self.path: FastPath | None = None  # None on the plain level
        execution = replace(execution, padded=execution.padded and hooks.simple_loss)
        self._adopt(replace(execution, plain=execution.plain or bool(properties.obstacle)))

    def attempt(self, request: Request, workers: Workers) -> Attempt:
        attempt, lanes = Attempt(self.model, request), request.lanes
        if self.path is None:
            order = np.lexsort((lanes.client, lanes.group))
            order, width = order[lanes.steps[order] > 0], max(1, CACHE_BYTES // 4 // self.model.bytes)
            for first in range(0, len(order), width):
                chunk = order[first : first + width]
                attempt.add_chunk(partial(self._train_plain, request), chunk, 0, alone=True, stacked=False)
            return attempt

        tasks = self.path.divide(lanes, workers.count)
        for task in tasks:
            attempt.add_chunk(task.trainer, task.lanes, task.cost, alone=not self.properties.thread_safe)
        rows: dict[ChunkTrainer, int] = {}
        for task in tasks:
            largest = min(int(lanes.sizes[task.lanes].max()), self.bare.extent.batch_size)
            rows[task.trainer] = max(largest, rows.get(task.trainer, 0))
        # Besides the fixed rounds, a trainer is audited when it is new, or meets batches twice as large as before.
        due = request.round >= next_audit(self._audited_round)
        rows = {one: count for one, count in rows.items() if due or count >= 2 * self._audited_rows.get(one, 0)}
        if rows:
            self._audited_rows |= rows
            self._audited_round = request.round
            audited = [task for task in tasks if task.trainer in rows]
            own = partial(request.own, attempt.starts)
            attempt.audit = Audit(audited, lanes, attempt.starts, own, lambda i: self.reference(request.modules[i]))
            attempt.work += attempt.audit.work()
        attempt.catch_errors()
        return attempt

    def settle(self, attempt: Attempt, workers: Workers) -> Trained:
        """The result of an attempt whose work is done. If it does not count, the round is redone on a lower level."""
        outcome = self._outcome(attempt, workers)
        if isinstance(outcome, Trained):
            return outcome
        before, request = self.execution, attempt.request
        trained = self._redo(request, outcome, workers)
        now = self.execution
        dropped = [name for name in now.without if name not in before.without]
        how = "with unpadded batches" if now.padded != before.padded else "without accelerations"
        how = "in the plain loop" if now.plain else f"without {dropped[0]}" if len(dropped) == 1 else how
        fallback = f"from round {request.round} on it trains {how}, because {outcome.text}"
        log.warning(f"{self.name}: {fallback}. That may be slower, and needs nothing from you")
        return trained._replace(fallback=fallback)

    def evaluation_loop(self, make_module: MakeModule) -> PlainLoop:
        """The module that the run trains on, or a new one if it trains stacked."""
        return self._plain_loop(make_module) if self.path else self._run_loop(make_module)

    def release(self) -> None:
        if self.path:
            self.path.release()

    def _adopt(self, execution: Execution) -> None:
        self.release()
        self.model.reset()
        self._audited_rows.clear()
        properties = replace(self.properties, paddable=self.properties.paddable and execution.padded)
        if properties.paddable != self.bare.properties.paddable:
            self.bare = replace(self.bare, properties=properties)
            self.reference.cache_clear()
        self.path = None if execution.plain else FastPath(self.bare, execution.without, execution.width)
        self.execution = replace(execution, width=self.path.width) if self.path else execution

    def _outcome(self, attempt: Attempt, workers: Workers) -> Trained | Problem:
        verdict = attempt.caught(attempt.audit.verdict) if attempt.audit else None
        if attempt.failure and attempt.failure.out_of_memory:
            if self.execution.width in (None, 1):
                raise VmflError("one lane does not fit in the device's memory: lower local.batch_size")
            log.warning(f"{self.name}: out of memory, so halving the chunks")
            self._asked_width = (self.execution.width or 2) // 2
            return self._try(self.execution, attempt.request, workers)
        if attempt.failure or (verdict and verdict.problem):
            return attempt.failure or Problem(str(verdict and verdict.problem))
        return Trained(*attempt.results(), audit_error=verdict and verdict.error, kept=attempt.kept)

    def _try(self, execution: Execution, request: Request, workers: Workers) -> Trained | Problem:
        """Switch to `execution`, and train and audit the round with it."""
        self._adopt(replace(execution, width=self._asked_width))
        attempt = self.attempt(request, workers)
        workers.run(attempt.take_work())
        return self._outcome(attempt, workers)

    def _redo(self, request: Request, problem: Problem, workers: Workers) -> Trained:
        for execution in self._lower_levels(request, problem, workers):
            if isinstance(outcome := self._try(execution, request, workers), Trained):
                return outcome
        raise AssertionError("the plain loop raises its own errors")

    def _lower_levels(self, request: Request, problem: Problem, workers: Workers) -> Iterator[Execution]:
        """From the one that gives up least."""
        now, used = self.execution, self.path.used if self.path else []
        bare = replace(now, without=tuple(fast.ACCELERATIONS))
        if problem.acceleration:
            yield replace(now, without=(*now.without, problem.acceleration))
        if used and isinstance(self._try(bare, request, workers), Trained):  # so an acceleration is at fault
            yield from (replace(now, without=(*now.without, name)) for name in reversed(used))
            yield bare
        if self.properties.paddable and now.padded:
            yield replace(now, padded=False)
        yield replace(now, plain=True)

    def _plain_loop(self, make_module: MakeModule) -> PlainLoop:
        bare = self.bare
        module = accept_bf16(make_module()) if bare.step.forward.bf16 else make_module()
        return PlainLoop(module, bare.step.loss.copy(), bare.properties, bare.feed, bare.step.hooks)

    def _train_plain(self, request: Request, starts: Tensors, chunk: Lanes, own: Own) -> TrainedChunk:
        step, batch_size, results = self.bare.step, self.bare.extent.batch_size, []
        for i, group in enumerate(chunk.group.tolist()):
            loop, lane = self._run_loop(request.modules[group]), chunk.take(np.array([i]))
            start = {name: tensor[group] for name, tensor in starts.items()}
            results.append(loop.train(start, lane, own.of_lane(i), step.optimizer, batch_size, step.forward.bf16, True))
        changes = {name: torch.stack([result.change[name] for result in results]) for name in starts}
        counts = np.array([len(result.items) for result in results])
        return TrainedChunk(
            Updates(dense_changes(changes, self.model.params), self.model.params, chunk.group),
            counts=counts,
            lane=owners(counts),
            item=np.concatenate([result.items for result in results]),
            losses=torch.cat([result.losses for result in results]),
        )


def train(requests: Sequence[tuple[Trainer, Request]], workers: Workers) -> list[Trained]:
    """Train the lanes of several tasks side by side."""
    attempts = [trainer.attempt(request, workers) for trainer, request in requests]
    workers.run([item for attempt in attempts for item in attempt.take_work()])
    return [trainer.settle(attempt, workers) for (trainer, _), attempt in zip(requests, attempts, strict=True)]
