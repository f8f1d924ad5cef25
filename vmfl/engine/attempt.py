"""One try at training a task's lanes for a round.

An attempt cuts the lanes into pieces of work for the workers, and adds up their updates. If it raises an error or fails
its audit, `trainer.py` makes another attempt on a lower level.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from vmfl.data.feed import upload
from vmfl.engine.acceleration import Unsupported
from vmfl.engine.audit import Audit
from vmfl.engine.hooks import Own
from vmfl.engine.lanes import Lanes
from vmfl.engine.model import Model, Tensors, Weights
from vmfl.engine.updates import Folded, LaneResults, TrainedChunk, fold
from vmfl.engine.workers import WorkItem
from vmfl.utils.errors import brief
from vmfl.utils.ragged import ranges, starts

MakeModule = Callable[[], nn.Module]  # builds one run's module afresh. It also stands for that run


class Around(Protocol):
    """What the clients of a chunk do before and after their steps. Unless `stacked`, `vmap` must not be used."""

    def before(self, starts: Tensors, chunk: Lanes, stacked: bool) -> tuple[Own, Any]:
        """What the lanes have of their own, and whatever `after` will need."""

    def after(self, chunk: Lanes, before: Any, trained: TrainedChunk, stacked: bool) -> TrainedChunk:
        """With the updates as the clients send them."""

    def put_away(self, chunk: Lanes, kept: Any, results: LaneResults) -> Any:
        """What is left of `TrainedChunk.kept` once all that need not wait for the cohort is stored or summed."""


@dataclass(frozen=True)
class Request:
    starts: Weights  # [groups, ...]
    modules: Sequence[MakeModule]  # for each group
    lanes: Lanes
    round: int  # from 1: it decides whether an audit is due
    norms: bool = False
    sample_losses: bool = False
    around: Around | None = None

    def own(self, starts: Tensors, chunk: Lanes) -> Own:
        return self.around.before(starts, chunk, stacked=True)[0] if self.around else Own()


class Problem(NamedTuple):
    """Why an attempt does not count."""

    text: str
    out_of_memory: bool = False
    acceleration: str | None = None  # the one that said it cannot run this model


class Attempt:
    """It changes nothing that it is given, so a failed attempt can be followed by another."""

    def __init__(self, model: Model, request: Request) -> None:
        self.request, self.work = request, list[WorkItem]()
        self.starts = model.tensors(request.starts)
        self.audit: Audit | None = None
        self.failure: Problem | None = None
        self.kept: list[tuple[np.ndarray, Any]] = []  # some lanes, and their `TrainedChunk.kept`
        lanes, device = request.lanes, model.device
        self._sums = Weights(*(part.new_zeros(part.shape) for part in request.starts))
        self._named_sums = model.views(self._sums)
        self._other_layouts: dict[str, Tensor] = {}
        untrained = LaneResults(samples=0, weight=0, loss=np.nan, square_loss=np.nan, norm=0, finite=1)  # type: ignore[arg-type]
        self._lanes = upload(np.repeat(np.array(untrained, float)[:, None], len(lanes), 1), device)
        self._offsets = starts(lanes.sizes)
        self._sample_losses = torch.full((int(lanes.sizes.sum()) * request.sample_losses,), torch.nan, device=device)

    def add_chunk(
        self, train: Callable[..., TrainedChunk], index: np.ndarray, cost: float, alone: bool, stacked: bool = True
    ) -> None:
        chunk, request = self.request.lanes.take(index), self.request

        def work() -> Folded:
            if request.around is None:
                return fold(chunk, train(self.starts, chunk, Own()), request.norms, request.sample_losses)
            own, before = request.around.before(self.starts, chunk, stacked)
            trained = request.around.after(chunk, before, train(self.starts, chunk, own), stacked)
            folded = fold(chunk, trained, request.norms, request.sample_losses)
            return folded._replace(kept=request.around.put_away(chunk, folded.kept, folded.lanes))

        self.work.append(WorkItem(work, partial(self._collect, index), cost, alone))

    def catch_errors(self) -> None:
        """An error in the work so far becomes this attempt's `failure`, and the other tasks' work goes on."""
        self.work = [
            item._replace(work=partial(self.caught, item.work), collect=partial(self.caught, item.collect))
            for item in self.work
        ]

    def take_work(self) -> list[WorkItem]:
        """The work refers to this attempt, so keeping it here too would hold the sums until a garbage collection."""
        work, self.work = self.work, []
        return work

    def caught(self, function: Callable, *arguments: Any) -> Any:
        try:
            return None if self.failure else function(*arguments)
        except torch.OutOfMemoryError:
            self.failure = Problem("the device ran out of memory", out_of_memory=True)
        except Unsupported as error:
            self.failure = Problem(str(error), acceleration=error.acceleration)
        except Exception as error:  # if the fault is the model's own, the plain loop will raise it again
            self.failure = Problem(f"the step raised {brief(error)[:160]}")
        return None

    def results(self) -> tuple[Weights, LaneResults, Tensor | None]:
        """Once the work is done: see `Trained`."""
        for name, total in self._other_layouts.items():
            self._named_sums[name] += total
        return self._sums, LaneResults(*self._lanes), self._sample_losses if self.request.sample_losses else None

    def _collect(self, index: np.ndarray, folded: Folded) -> None:
        device = self._lanes.device
        groups = upload(folded.groups, device)
        for name, total in folded.sums.items():
            target = self._sum_like(name, total)
            if len(total) == 1:  # several times faster
                target[folded.groups[0]] += total[0]
            else:
                target.index_add_(0, groups, total)
        self._lanes.index_copy_(1, upload(index, device), torch.stack(folded.lanes))
        if folded.kept is not None:
            self.kept.append((index, folded.kept))
        if folded.sample_losses is not None:
            places = ranges(self._offsets[index], self.request.lanes.sizes[index])
            self._sample_losses[upload(places, device)] = folded.sample_losses

    def _sum_like(self, name: str, total: Tensor) -> Tensor:
        """A tensor that was trained in another memory layout is summed in that, and turned round only at the end."""
        target = self._named_sums[name]
        if total.is_contiguous():
            return target
        if name not in self._other_layouts:
            strides = total[0].numel(), *total.stride()[1:]
            self._other_layouts[name] = target.new_empty_strided(target.shape, strides).zero_()
        return self._other_layouts[name]
