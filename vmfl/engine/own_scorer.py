"""Score many models, each on samples of its own, in stacked passes."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.attempt import MakeModule
from vmfl.engine.audit import next_audit
from vmfl.engine.evaluator import Evaluator, measured, mismatch
from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.hooks import over_lanes
from vmfl.engine.losses import Metric
from vmfl.engine.model import Tensors
from vmfl.engine.precision import without_tf32
from vmfl.engine.workers import Workers, WorkItem
from vmfl.utils.errors import brief
from vmfl.utils.ragged import ranges

log = logging.getLogger("vmfl")
_BLOCK_BYTES = 2**24  # of the weights and the activations in one pass, unless the evaluator's batches are larger
Models = Callable[[np.ndarray], Tensors]  # from some clients to their tensors, [clients or 1, ...]


def rows_of(tensors: Tensors) -> Models:
    """For tensors with a row for each client."""

    def models(clients: np.ndarray) -> Tensors:
        index = upload(clients, next(iter(tensors.values())).device)
        return {name: tensor.index_select(0, index) for name, tensor in tensors.items()}

    return models


class OwnScorer:
    """Scores each client's model on that client's samples.

    Clients of similar size are padded to the same size, and scored in one pass through vmap. If that gives other
    outputs than the plain module does, the plain module is used instead.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.trainer = evaluator, evaluator.trainer
        properties = self.trainer.properties
        self._stacks = properties.thread_safe and not (properties.draws_in_eval or properties.caches_in_eval)
        self._audited = 0

    def scores(
        self,
        models: Models,
        module: MakeModule,
        round: int,
        feed: Feed,
        index: ClientIndex,
        metrics: Mapping[str, Metric],
        custom: bool,
        workers: Workers,
    ) -> dict[str, Tensor]:
        """Each metric on each sample of `index`. A `custom` one sees a whole client, and a number stands for each."""
        blocks = [*self._blocks(index.sizes, feed)]
        if self._stacks and self.trainer.path and not custom and round >= next_audit(self._audited):
            self._audited = round
            if problem := self._problem(models, module, feed, index, blocks[0]):
                log.debug(f"{self.trainer.name}: clients are scored one at a time, because {problem}")
                self._stacks = False
        stacked = bool(self._stacks and self.trainer.path and not custom)
        loop = None if stacked else self.trainer.evaluation_loop(module)

        @torch.no_grad()
        def work(clients: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
            places = ranges(index.first[clients], index.sizes[clients])
            y = feed.y[upload(index.samples[places].astype(np.int64), feed.device)]
            if loop is None:
                outputs = self._stacked_outputs(models(clients), feed, index, clients)
            else:
                seed_generators(int(clients[0]), feed.device)
                outputs = self._plain_outputs(loop, models(clients), 0, feed, index.samples[places])
            return places, {name: one.expand(len(y)) for name, one in measured(metrics, outputs, y, custom).items()}

        found = {name: torch.empty(len(index.samples), device=feed.device) for name in metrics}

        def collect(result: tuple[np.ndarray, dict[str, Tensor]]) -> None:
            for name, values in result[1].items():
                found[name].index_copy_(0, upload(result[0], feed.device), values)

        parts = blocks if stacked else [*np.flatnonzero(index.sizes)[:, None]]
        workers.run([WorkItem(partial(work, clients), collect, alone=not stacked) for clients in parts])
        return found

    def _blocks(self, sizes: np.ndarray, feed: Feed) -> Iterator[np.ndarray]:
        """From the largest clients down. None in a block has under half the samples of its first."""
        left = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        each = self.trainer.properties.activation_bytes + feed.sample_bytes
        room = max(_BLOCK_BYTES, self.evaluator.batch_bytes)
        while len(left):
            rows = min(sizes[left[0]], self.evaluator.rows)
            fitting = max(1, room // (self.trainer.model.bytes + rows * each))
            count = np.count_nonzero(2 * sizes[left[:fitting]] >= sizes[left[0]])
            yield left[:count]
            left = left[count:]

    def _stacked_outputs(self, tensors: Tensors, feed: Feed, index: ClientIndex, clients: np.ndarray) -> Tensor:
        """For the clients' samples, end to end."""
        assert self.trainer.path
        stacked, sizes = len(clients) > 1, index.sizes[clients, None]
        forward = replace(self.trainer.path.trainer.step.forward, stacked=stacked)
        forward.model.instance(training=False)  # a thread's first call makes it, which vmap would not allow
        one_client = partial(forward, key=torch.zeros((), dtype=torch.int64, device=feed.device), training=False)
        # The forward pass may write to its buffers, and the accelerations expect each lane to have its own.
        tensors = {name: one.expand(len(clients), *one.shape[1:]) for name, one in tensors.items()}
        tensors |= {name: tensors[name].clone() for name in forward.model.buffers}
        items, outputs = np.arange(sizes.max()), []
        for some in np.array_split(items, -(-len(items) // self.evaluator.rows)):
            rows = index.samples[index.first[clients, None] + np.minimum(some, sizes - 1)].astype(np.int64)
            x = feed.shaped(feed.decode(upload(rows.ravel(), feed.store))).unflatten(0, rows.shape)
            outputs.append(over_lanes(one_client, (tensors, x), len(clients), stacked))
        return torch.cat(outputs, 1).flatten(0, 1)[upload(np.flatnonzero(items < sizes), feed.device)]

    def _plain_outputs(self, loop: Any, tensors: Tensors, lane: int, feed: Feed, samples: np.ndarray) -> Any:
        own = {name: one[lane if len(one) > 1 else 0] for name, one in tensors.items()}
        x = feed.shaped(feed.decode(upload(samples.astype(np.int64), feed.store)))
        return loop.predictor(own, self.trainer.bare.step.forward.bf16)(x)

    @torch.no_grad()
    def _problem(
        self, models: Models, module: MakeModule, feed: Feed, index: ClientIndex, block: np.ndarray
    ) -> str | None:
        """What is wrong with the outputs of the first samples of a block's last client, which gets padding."""
        clients = block[[0, -1]]
        index = replace(index, sizes=index.sizes.copy())
        first = index.first  # it stays as it is
        index.sizes[clients] = np.minimum(index.sizes[clients], [8, 5])
        samples = index.samples[first[clients[1]] :][: index.sizes[clients[1]]]
        with private_generators(feed.device), without_tf32(feed.device):
            expected = self._plain_outputs(self.trainer.reference(module), models(clients), 1, feed, samples)
            try:
                found = self._stacked_outputs(models(clients), feed, index, clients)[-len(samples) :]
                return mismatch(found, expected, self.trainer.bare.step.forward.bf16)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the plain module has just taken the same samples
                return brief(error)
