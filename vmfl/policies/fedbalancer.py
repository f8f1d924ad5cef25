"""FedBalancer (Shin et al., 2022), with a threshold and a deadline for each task.

docs/methods.md lists the departures from its authors' code.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.policies import padded, tools
from vmfl.policies.oort import Explorer, task_means
from vmfl.policies.protocol import Cohort, Feedback, Plan, Probe, Samples, State, View
from vmfl.utils.keys import Key
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class FedBalancer(Explorer):
    """Clients train on their hardest samples, under a loss threshold and a deadline that both adapt."""

    name = "fedbalancer"
    penalty: float = Field(8, ge=0)
    window: int = Field(20, ge=1, le=10_000)
    threshold_step: float = Field(0.05, ge=0, le=1)
    deadline_step: float = Field(0.05, ge=0, le=1)
    hard_share: float = Field(1, ge=0, le=1)
    min_finish: float = Field(0.5, ge=0, le=1)  # the share of a task's cohort that its deadline must leave time for
    late_reports: bool = False  # a client that misses the deadline still reports its losses

    def probes(self, round: int) -> Collection[Probe]:
        return ["sample_losses"]

    def init(self, view: View) -> State:
        zeros = torch.zeros_like(view.costs)
        forward_pass = view.sizes * view.costs / view.speeds[:, None] / 2
        return super().init(view) | {
            "first_deadline": ((view.durations + forward_pass) * (view.sizes > 0)).sum(0) / (view.sizes > 0).sum(0),
            "enough_timed": (view.sizes.count_nonzero(0) / 2).clamp_max(200),
            "threshold": zeros,
            "threshold_ratio": zeros,
            "deadline_ratio": zeros + 1,
            "history": zeros.new_zeros(2 * self.window, len(zeros)),
            "recorded": zeros,
            "trained": torch.full((*view.sizes.shape, 5), torch.nan, device=zeros.device),  # the last sizes trained
        }

    def preferred_duration(self, state: State, view: View, task: int) -> Tensor:
        return state["first_deadline"][task]

    def explore(self, reward: Tensor, duration: Tensor, allowed: Tensor, seats: int, count: Tensor, key: Key) -> Tensor:
        return padded.top(-duration, allowed, seats, count)

    def deadlines(self, state: State, view: View, cohort: Cohort) -> Tensor:
        """[tasks]: between the times at which clients finish most densely with one epoch, and with all."""
        if self.deadline_step == 0:  # this switches the deadline's control off altogether
            return state["first_deadline"]
        sample_time, transfer, epochs = _timing(view, cohort)
        sizes = cohort.of(state["trained"]).nanmean(1)
        epoch = sample_time * torch.where(sizes.isnan(), cohort.of(view.sizes), sizes)
        adapts = (state["last"].count_nonzero(0) > state["enough_timed"]).tolist()
        deadlines = state["first_deadline"].clone()
        for task in cohort.tasks.unique().tolist():
            if adapts[task]:
                own = cohort.tasks == task
                one, every = (self._peak((transfer + count * epoch)[own]) for count in (epochs.clamp_max(1), epochs))
                deadlines[task] = one.lerp(every, state["deadline_ratio"][task])
        return deadlines

    def _peak(self, times: Tensor) -> Tensor:
        times = times.sort().values
        skipped = max(math.ceil(self.min_finish * len(times)) - 1, 0)
        finished = torch.arange(1, len(times) + 1, device=times.device)
        return times[skipped:][(finished / times)[skipped:].argmax()]

    def plan(self, state: State, view: View, cohort: Cohort, samples: Samples | None, key: Key) -> Plan:
        assert samples is not None
        member, sizes = samples.member, cohort.of(view.sizes)
        deadline = self.deadlines(state, view, cohort)[cohort.tasks]
        sample_time, transfer, epochs = _timing(view, cohort)
        hard = samples.losses >= state["threshold"][cohort.tasks][member]
        hard |= _places(member, -samples.losses) == 0  # the single worst, if there is no other
        hard_count = tools.sums_by(member, hard, len(sizes))
        fitting = ((deadline - transfer) / (epochs * sample_time) + 1e-9).floor()
        target = torch.maximum(hard_count, fitting.minimum(sizes))
        easy_count = ((1 - self.hard_share) * target + 1e-9).floor().clamp(target - hard_count, sizes - hard_count)
        wanted = torch.where(hard, (target - easy_count)[member], easy_count[member])
        keep = _places(2 * member + hard, key.uniform(len(member))) < wanted
        return Plan(keep=keep, deadline=deadline, partial=True)

    def observe(self, state: State, view: View, feedback: Feedback) -> State:
        assert feedback.sample_losses is not None
        cohort, done, (member, losses) = feedback.cohort, feedback.completed, feedback.sample_losses
        sizes = cohort.of(view.sizes)

        def per_client(values: Tensor) -> Tensor:
            return tools.sums_by(member, values, len(sizes))

        reported = done | (feedback.duration > feedback.deadline) if self.late_reports else done
        hard = losses >= state["threshold"][cohort.tasks][member]
        reward = (per_client(hard) * per_client(hard * losses.square())).sqrt()
        state = self.rewarded(state, view, feedback, reward, reported)
        size = (feedback.samples / _timing(view, cohort)[2]).float()
        trained = torch.cat([cohort.of(state["trained"])[:, 1:], size[:, None]], 1)

        score = task_means(view, cohort.tasks[member], losses / feedback.deadline[member], done[member])
        heard = ~score.isnan()
        history = torch.where(heard, torch.cat([state["history"][1:], score[None]]), state["history"])
        recorded = state["recorded"] + heard
        older, newer = (half.mean(0) for half in history.chunk(2))
        due = heard & (recorded >= 2 * self.window) & (recorded % self.window == 0)
        direction = torch.where(older > newer, 1, -1).double() * due
        ratio = (state["threshold_ratio"] + direction * self.threshold_step).clamp(0, 1)

        places = _places(member, losses)
        lowest = torch.where(reported, per_client(losses * (places == 0)), torch.inf)
        low = torch.full_like(score, torch.inf).scatter_reduce(0, cohort.tasks, lowest, "amin")
        nearness = (1 - (places - 0.8 * (sizes[member] - 1).double()).abs()).clamp_min(0)  # the 80th percentile
        high = task_means(view, cohort.tasks, per_client(losses * nearness), reported)
        return state | {
            "trained": tools.put(state["trained"], cohort, trained, done[:, None]),
            "history": history,
            "recorded": recorded,
            "threshold_ratio": ratio,
            "deadline_ratio": (state["deadline_ratio"] - direction * self.deadline_step).clamp(0, 1),
            "threshold": torch.where(low.isfinite(), low.lerp(high, ratio) * (ratio > 0), state["threshold"]),
        }


def _timing(view: View, cohort: Cohort) -> tuple[Tensor, Tensor, Tensor]:
    """For each member: the time of one sample, the time of the transfer, and its epochs."""
    sample_time, work = view.costs[cohort.tasks] / view.speeds[cohort.clients], cohort.of(view.work).double()
    return sample_time, cohort.of(view.durations) - work * sample_time, work / cohort.of(view.sizes)


def _places(owner: Tensor, values: Tensor) -> Tensor:
    """Each value's place among those of its owner, from 0 for the lowest."""
    order = values.argsort(stable=True)
    owners, regrouped = owner[order].sort(stable=True)
    places = torch.arange(len(owner), device=owner.device) - torch.searchsorted(owners, owners)
    return torch.empty_like(places).index_copy_(0, order[regrouped], places)
