"""The audit: a few of a round's own lanes are trained twice, by the fast path and by the plain loop, and compared.

Both round differently, and training can magnify that: a ReLU whose input is next to zero may open in one and stay shut
in the other. So a difference beyond the least tolerance is set against measured rounding, which is how far the plain
loop moves away from itself when it starts from weights that differ in their last bits.

bf16 rounds so much that it would hide a small fault. So a bf16 run is audited twice: strictly in fp32, and as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from vmfl.engine.hooks import Own
from vmfl.engine.lanes import Lanes
from vmfl.engine.model import Tensors, some_noise
from vmfl.engine.path import ChunkTask
from vmfl.engine.plain import PlainLoop
from vmfl.engine.precision import without_tf32
from vmfl.engine.workers import WorkItem

STEPS = 3  # the most that an audited lane takes: a full batch, its short last one, and one of the next epoch
ROUNDING_MARGIN = 4  # times the measured rounding
LOSSES = " losses"  # compared like a tensor of the model, under a name that none has
_LEAST_EPS = 1e-2  # with its usual eps, Adam turns a gradient of pure rounding into a step of full length


class Tolerance(NamedTuple):
    each: float  # of each tensor's update
    length: float  # of the whole update, along its own direction
    # To measure rounding, the weights are moved by these shares of themselves. Each goes both ways, so that one of the
    # two crosses any threshold that is close.
    shakes: tuple[float, ...]


FP32 = Tolerance(each=1e-3, length=3e-3, shakes=(2**-20, 2**-18, 2**-16))
BF16 = Tolerance(each=0.25, length=0.25, shakes=(2**-8, 2**-6))


def next_audit(after: int) -> int:
    """The first round after this one in which the fast path is audited: 1, 16, 64, 256 and so on.

    An audit can cost as much as a small round, so the second waits until that is a few percent of the time so far.
    """
    due = 1 if after < 1 else 16
    while due <= after:
        due *= 4
    return due


class Verdict(NamedTuple):
    error: float  # the largest distance of a lane's update from the plain loop's, as a share of that update
    problem: str | None


class Audit:
    def __init__(
        self,
        tasks: Sequence[ChunkTask],
        lanes: Lanes,
        starts: Tensors,
        own: Callable[[Lanes], Own],
        reference: Callable[[int], PlainLoop],
    ) -> None:
        """Audit each trainer of `tasks` on some of its `lanes`. `reference` gives the plain loop for a group."""
        self._starts, self._own = starts, own
        self._chunks = [
            (one, chunk)
            for trainer in dict.fromkeys(task.trainer for task in tasks)
            for chunk in _audited_chunks([task for task in tasks if task.trainer is trainer], lanes)
            for one in ((trainer.in_fp32, trainer) if trainer.step.forward.bf16 else (trainer,))
        ]
        self._lanes = [(one, chunk.take(np.array([i]))) for one, chunk in self._chunks for i in range(len(chunk))]
        self._references = [reference(int(lane.group[0])) for _, lane in self._lanes]
        self._found: list[Tensors] = []
        self._expected: list[Tensors] = []

    def work(self) -> list[WorkItem]:
        """To run among the round's real chunks."""
        alone = not self._chunks[0][0].properties.thread_safe
        return [
            WorkItem(work, results.extend, np.inf, alone, occasional=True)
            for work, results in ((self._train_fast, self._found), (self._train_plain, self._expected))
        ]

    def verdict(self) -> Verdict:
        """Once the work is done."""
        verdicts = [self._judge(i) for i in range(len(self._lanes))]
        return max(verdicts, key=lambda verdict: (verdict.problem is not None, verdict.error))

    def _train_fast(self) -> list[Tensors]:
        results: list[Tensors] = []
        for trainer, chunk in self._chunks:
            device = trainer.feed.device
            with without_tf32(device):
                trained = trainer(self._starts, chunk, self._own(chunk))
                updates = trained.updates
                finite = updates.clear_non_finite().cpu()
                changes = [updates.dense(lane, device) for lane in range(len(chunk))]
            owner = torch.as_tensor(trained.lane).cpu()
            losses = torch.where(finite[owner], trained.losses.cpu(), torch.nan)
            results += [change | {LOSSES: losses[owner == lane]} for lane, change in enumerate(changes)]
        return results

    def _train_plain(self) -> list[Tensors]:
        return [self._plain(i, shake=0) for i in range(len(self._lanes))]

    def _start(self, i: int) -> Tensors:
        lane = self._lanes[i][1]
        start = {name: tensor[int(lane.group[0])] for name, tensor in self._starts.items()}
        return {**start, **self._own(lane).of_lane(0).weights}

    def _plain(self, i: int, shake: float) -> Tensors:
        (trainer, lane), start = self._lanes[i], dict(self._start(i))
        step, own = trainer.step, self._own(lane).of_lane(0)._replace(weights={})
        for name in step.forward.model.params if shake else ():
            start[name] = start[name] * (1 + shake * some_noise(start[name]))
        with without_tf32(trainer.feed.device):
            trained = self._references[i].train(
                start, lane, own, step.optimizer, trainer.extent.batch_size, step.forward.bf16
            )
        return trained.change | {LOSSES: trained.losses.cpu()}

    def _judge(self, i: int) -> Verdict:
        (trainer, lane), found, expected = self._lanes[i], self._found[i], self._expected[i]
        names, params = [*expected], trainer.step.forward.model.params
        is_param = np.array([name in params for name in names])
        sizes = _norms(expected, names)
        if not np.isfinite(sizes).all():  # the lane diverges, which the round itself will find
            return Verdict(0, None)
        whole = max(float(np.linalg.norm(sizes[is_param])), 1e-30)

        def differences(other: Tensors) -> np.ndarray:
            """The distance of each tensor from the plain loop's, and then the error in the whole update's length."""
            gaps = {name: other[name] - expected[name] for name in names}
            along = torch.stack([(gaps[name] * expected[name]).sum().double() for name in params]).sum()
            return np.nan_to_num(np.append(_norms(gaps, names), abs(float(along)) / whole), nan=np.inf, posinf=np.inf)

        # Each step also rounds the weights themselves, which counts where the update is tiny beside them.
        start = {**self._start(i), LOSSES: torch.ones_like(expected[LOSSES])}
        last_bit = [torch.finfo(start[name].dtype).eps if start[name].is_floating_point() else 0 for name in names]
        last_bits = lane.steps[0] * _norms(start, names) * last_bit
        all_last_bits = float(np.linalg.norm(last_bits[is_param]))
        tolerance = BF16 if trainer.step.forward.bf16 or trainer.step.forward.model.base_in_halves else FP32
        allowed = tolerance.each * (sizes + whole / 100) + last_bits  # a gradient of zero is all rounding
        allowed = np.append(allowed, tolerance.length * whole + all_last_bits)

        errors, rounding = differences(found), np.zeros_like(allowed)
        for shake in (sign * shake for shake in tolerance.shakes for sign in (1, -1)):
            if (errors > allowed + ROUNDING_MARGIN * rounding).any():
                shaken = self._plain(i, shake)
                # Rounding cannot yet show in the first loss. If that has moved, the model has state of its own.
                if torch.allclose(shaken[LOSSES][:1], expected[LOSSES][:1], tolerance.each, tolerance.each):
                    rounding = np.maximum(rounding, differences(shaken))
        error = float(np.linalg.norm(errors[:-1][is_param])) / max(whole, all_last_bits / FP32.each)
        excess = errors > allowed + ROUNDING_MARGIN * rounding
        if not excess.any():
            return Verdict(error, None)
        shares = errors / np.maximum(np.append(sizes, whole), 1e-30)
        worst = int(np.argmax(np.where(excess, shares, 0)))
        what = [*("losses" if name == LOSSES else f"update of `{name}`" for name in names), "update"][worst]
        gap = f"by {shares[worst]:.1%}" if shares[worst] < 10 else "altogether"
        return Verdict(error, f"client {lane.client[0]}'s {what} differed from the plain loop's {gap}")


def _audited_chunks(tasks: Sequence[ChunkTask], lanes: Lanes) -> Iterator[Lanes]:
    """Pick the lanes to audit, and cut them down to a few steps, in chunks that the tasks' trainer can take.

    Lanes with uneven batches are preferred, since padding is where a fault is most likely to show.
    """
    trainer, batch_size = tasks[0].trainer, tasks[0].trainer.extent.batch_size
    index = np.concatenate([task.lanes for task in tasks])
    kind = np.concatenate([np.full(len(task.lanes), task.kind) for task in tasks])
    sizes = lanes.sizes[index]
    last_batch = (sizes - 1) % batch_size + 1
    shortest = np.argmin(np.where(last_batch > 1, last_batch, batch_size + 1))
    largest, group = np.argmax(sizes), lanes.group[index]
    of_other_runs = group != group[largest]
    by_size = np.argsort(sizes)
    by_size = by_size[of_other_runs[by_size]] if of_other_runs.any() else by_size
    # After one step, rounding has had no time to grow, so that lane shows the smallest errors.
    picks = [(largest, STEPS), (by_size[len(by_size) // 2], 1)]
    if last_batch[shortest] < last_batch[largest] or last_batch[largest] == 1:
        picks.append((shortest, 2))
    if (last_batch == 1).any():  # a lone sample takes other code in many layers
        picks.append((np.argmin(last_batch), 2))
    picked, steps = np.array(sorted(picks, key=lambda pick: -pick[1])).T

    chosen = lanes.take(index[picked])
    chosen = replace(
        chosen,
        sizes=np.minimum(chosen.sizes, batch_size + last_batch[picked]),
        steps=steps,
        hyper=chosen.hyper | {"eps": np.maximum(chosen.hyper["eps"], _LEAST_EPS)},
    )
    width = trainer.width or 1
    for one_kind in (np.flatnonzero(kind[picked] == value) for value in np.unique(kind[picked])):
        yield from (chosen.take(one_kind[first : first + width]) for first in range(0, len(one_kind), width))


def _norms(tensors: Tensors, names: Sequence[str]) -> np.ndarray:
    device = tensors[names[0]].device
    values = (tensors[name] if tensors[name].is_floating_point() else tensors[name].double() for name in names)
    return torch.stack([one.norm().double().to(device) for one in values]).cpu().numpy()
