"""Train any number of lanes of one model, a chunk at a time, so that memory follows the chunk and not the cohort."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import Feed, upload
from vmfl.engine import tuning
from vmfl.engine.chunk import Outcome, Program, new_like
from vmfl.engine.graphs import Graphs
from vmfl.engine.losses import Loss
from vmfl.engine.model import Model, Weights
from vmfl.engine.optimizers import Optimizer
from vmfl.engine.schedule import Lanes, Load, chunks
from vmfl.engine.span import choose_spans
from vmfl.engine.step import Form, Step
from vmfl.engine.survey import survey
from vmfl.engine.tuning import Execution
from vmfl.engine.workers import Job, Workers
from vmfl.errors import VmflError, brief
from vmfl.ragged import ranges, starts

log = logging.getLogger("vmfl")


@dataclass(frozen=True)
class Request:
    starts: Weights  # [groups, ...]
    lanes: Lanes
    norms: bool = False
    sample_losses: bool = False


@dataclass(frozen=True)
class Trained:
    sums: Weights  # [groups, ...]: the sum of weight x (trained - start)
    # A row a lane: samples trained, weight in the sum (0 if it is left out), mean loss, mean squared loss,
    # norm of the update (if asked for), and 1 if all of it is finite.
    lanes: Tensor
    sample_losses: Tensor | None  # the lanes' samples end to end: each one's last loss, NaN if it was not reached


class Trainer:
    def __init__(
        self,
        name: str,
        model: Model,
        loss: Loss,
        optimizer: Optimizer,
        feed: Feed,
        *,
        batch_size: int,
        largest_client: int,
        most_lanes: int,
        bf16: bool = False,
        fast: bool = True,
        width: int | None = None,
        unfold: bool | None = None,
        span_width: int | None = None,
    ) -> None:
        self.name, self.model, self.largest_client = name, model, largest_client
        self.traits = traits = survey(model, loss, feed)
        if batch_size < traits.fewest_rows:
            raise VmflError("the model cannot train on a batch of one sample: raise local.batch_size")
        eager = Form(stacked=False, noisy=traits.noisy, bf16=bf16)
        tuned = replace(traits.for_images(eager), dense=tuple(traits.dense))
        self._program = lambda form: Program(Step(model, loss, optimizer, form), traits, feed, batch_size)
        if traits.obstacle:
            log.warning(f"{name}: training a lane at a time, because {traits.obstacle}")
            width, fast = 1, False
        if not width:
            width = tuning.fitting_width(self._program(tuned), largest_client, most_lanes)
            span_width = tuning.SPAN_WIDTHS * width
        self._plain = self._reference = self._program(eager)
        if width > 1:
            vmapped = self._checked(lambda: self._program(replace(eager, stacked=True)), "a lane at a time")
            self._reference, width = (vmapped, width) if vmapped else (self._plain, 1)
        self._tuned = replace(tuned, stacked=width > 1)
        self._programs: dict[Form, Program] = {}
        self.execution = Execution(width, fast, bool(unfold), (span_width or width) if width > 1 else 1)
        if fast and unfold is None and traits.conv_work and model.device.type == "cuda":
            self.execution = replace(self.execution, unfold=self._seconds(True) < self._seconds(False))

    def jobs(self, request: Request, workers: int) -> tuple[list[Job], Callable[[], Trained]]:
        """The jobs, and what gives the result once they are done."""
        model, lanes, device = self.model, request.lanes, self.model.device
        table = torch.tensor([0, 0, torch.nan, torch.nan, 0, 1], dtype=torch.float64).repeat(len(lanes), 1)
        trained = Trained(
            sums=Weights(*(part.new_zeros(part.shape) for part in request.starts)),
            lanes=upload(table.numpy(), device),
            sample_losses=torch.full((int(lanes.sizes.sum()),), torch.nan, device=device)
            if request.sample_losses
            else None,
        )
        weights, sums, offsets = model.tensors(request.starts), model.views(trained.sums), starts(lanes.sizes)
        # Kernels are summed in the layout that they are trained in, and turned round only once.
        kernels = {name: total for name, total in sums.items() if total.dim() == 5 and self._tuned.images}
        sums |= {name: new_like(total, True, len(total)).zero_() for name, total in kernels.items()}

        def finish() -> Trained:
            for name, total in kernels.items():
                total.copy_(sums[name])
            return trained

        def collect(index: np.ndarray, outcome: Outcome) -> None:
            groups = upload(outcome.groups, device)
            for name, total in outcome.sums.items():
                if len(total) == 1:  # several times faster
                    sums[name][outcome.groups[0]] += total[0]
                else:
                    sums[name].index_add_(0, groups, total)
            trained.lanes[upload(index, device)] = outcome.lanes
            if trained.sample_losses is not None and outcome.sample_losses is not None:
                trained.sample_losses[upload(ranges(offsets[index], lanes.sizes[index]), device)] = (
                    outcome.sample_losses
                )

        load, jobs = self._load(lanes, len(request.starts.params)), []
        for index in chunks(lanes, load, workers):
            chunk = lanes.take(index)
            samples = int(chunk.steps[0] * min(chunk.sizes.max(), self._plain.batch_size))
            inlet = self.traits.inlet if load.kind[index[0]] < 0 else None
            shared = self._shared(samples) if not inlet and (chunk.group == chunk.group[0]).all() else ()
            program = self.program(replace(self._tuned, shared=shared, inlet=inlet, unfold=self.execution.unfold))
            work = partial(program, weights, chunk, request.norms, request.sample_losses)
            cost = load.cost(index) * (self.traits.activation_bytes + program.feed.sample_bytes)
            jobs.append(Job(cost, work, partial(collect, index), self, self.traits.seeded))
        return jobs, finish

    def program(self, form: Form) -> Program:
        """The fastest way to run `form` whose first step is right."""
        if not self.execution.fast:
            return self._reference
        if form not in self._programs:
            program = self._checked(
                lambda: tuning.traced(self._program(form)), "steps without a span" if form.inlet else "eager steps"
            ) or (self.program(replace(form, inlet=None)) if form.inlet else self._reference)
            if self.model.device.type == "cuda" and (replay := program.replay):
                graphed = replace(program, replay=Graphs(replay, max(2, self.execution.width)))
                program = self._checked(lambda: graphed, "steps without CUDA graphs", repeats=3) or program
            self._programs[form] = program
        return self._programs[form]

    def _checked(self, make: Callable[[], Program], fallback: str, repeats: int = 1) -> Program | None:
        try:
            program = make()
            tuning.check(program, self._plain, self.largest_client, repeats)
            return program
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a faster way trips over, the module itself still trains
            log.warning(f"{self.name}: falling back to {fallback} ({brief(error)})")
            return None

    def narrow(self) -> bool:
        """Halve the chunks, if they can be."""
        width = self.execution.width
        self.execution = replace(self.execution, width=max(1, width // 2))
        self._programs.clear()
        return width > 1

    def _shared(self, samples: int) -> tuple[str, ...]:
        return tuning.shareable(self._program(self._tuned), samples) if self.execution.fast else ()

    def _load(self, lanes: Lanes, groups: int) -> Load:
        """A negative kind is a class of span. Otherwise it is the group, if weights are to be shared."""
        inlet, feed, adam = self.traits.inlet, self._plain.feed, self._plain.step.optimizer.adam
        seen = lanes.steps * np.minimum(lanes.sizes, self._plain.batch_size)
        # Lanes can share weights only within a group, which is worth it if groups are large enough to fill chunks.
        shared = self._shared(int(np.median(seen))) if len(lanes) >= 4 * groups or groups == 1 else ()
        load = Load(seen, seen, lanes.group * bool(shared), np.full(len(lanes), self.execution.width))
        if not (inlet and self.execution.fast and feed.device.type == "cpu") or feed.augment or adam:
            return load
        out, features = self.model.params[inlet.name]
        sharing = (inlet.name in shared) & (seen * (out + features) < out * features)  # which is cheaper still
        spans = choose_spans(lanes, seen * ~sharing, self.model.params, inlet.name)
        width = np.clip(tuning.CACHE_BYTES // spans.bytes.astype(int), 1, self.execution.span_width)
        return Load(*np.where(spans.classes > 0, [seen, spans.work.astype(int), -spans.classes, width], load))

    def _seconds(self, unfold: bool) -> float:
        try:
            program = self.program(replace(self._tuned, unfold=unfold))
            return tuning.seconds(program, self.largest_client, self.execution.width)
        except torch.OutOfMemoryError:
            return float("inf")
        finally:
            self._programs.clear()


def train(requests: Sequence[tuple[Trainer, Request]], workers: Workers) -> list[Trained]:
    """Train the lanes of several models side by side. Nothing given is changed, so a failed try can be repeated."""
    while True:
        try:
            prepared = [trainer.jobs(request, workers.count) for trainer, request in requests]
            workers.run([job for jobs, _ in prepared for job in jobs])
            return [finish() for _, finish in prepared]
        except torch.OutOfMemoryError:
            prepared = []
        if not any([trainer.narrow() for trainer, _ in requests]):  # noqa: C419 (all of them narrow)
            raise VmflError("one lane does not fit in the device's memory: lower local.batch_size")
        log.warning("out of memory: halving the chunks")
        torch.cuda.empty_cache()
