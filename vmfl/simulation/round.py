"""One round of a stack of runs, from state to state. A single run is a stack of one."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from vmfl.data.feed import upload
from vmfl.engine.model import Weights
from vmfl.policies import checks, tools
from vmfl.policies.protocol import Feedback, Probe
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.aggregate import aggregate
from vmfl.simulation.clock import Status
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import probe, score_fairness
from vmfl.simulation.flight import next_arrivals
from vmfl.simulation.records import Assignment, Played, Selection, given
from vmfl.simulation.run import Run, State
from vmfl.simulation.scores import evaluate
from vmfl.simulation.training import train_lanes
from vmfl.utils.keys import Key

T = TypeVar("T")


def advance(runs: Sequence[Run], engines: Engines, began: float) -> list[Played]:
    """Play each run's next round. A run that raises an error keeps its state from before, and the others go on."""
    assignments = each_run(assign, runs, engines)
    returned = train_lanes(assignments, engines)
    played = each_run(observe, each_run(aggregate, returned))
    try:
        played = evaluate(played, engines)
    except Exception:  # such as a metric that refuses one run's outputs
        played = each_run(lambda one: evaluate([one], engines)[0], played)
    played = each_run(record, score_fairness(played), began)
    for one in played:
        sample_losses.remember(one.returned)
        for store in one.run.stores:
            store.commit()
        one.run.state, one.run.diverged = one.state, one.diverged
    return played


def each_run(stage: Callable[..., T], records: Sequence[Any], *arguments: Any) -> list[T]:
    """Apply a stage to each run, or to each run's record. A run for which it raises an error ends there."""
    results = []
    for one in records:
        try:
            results.append(stage(one, *arguments))
        except Exception as error:
            (one if isinstance(one, Run) else one.run).error = error
    return results


def assign(run: Run, engines: Engines) -> Assignment:
    """Who trains in this round, and how far each gets."""
    probes = run.policy.probes(run.state.round + 1) if run.training else ()
    checks.probes(probes, run.policy.probes(1))
    state = probe(run, probes, engines)
    if run.config.asynchrony:
        return next_arrivals(run, state, probes)
    return plan_work(select(run, state, probes), engines)


def select(run: Run, state: State, probes: Collection[Probe]) -> Selection:
    view = run.view(state)
    with checks.unchanged(view):
        cohort = checks.cohort(run.policy.select(state.policy, view, Key(run.key("select"), run.device)), view)
    return Selection(run, state, probes, view, cohort)


def plan_work(selection: Selection, engines: Engines) -> Assignment:
    """Let the policy shape the local work, then run the clock: only clients that will complete are trained."""
    run, state, probes, view, cohort = selection
    clients, tasks = (part.cpu().numpy() for part in cohort)
    sizes = run.sizes[clients, tasks]
    losses = sample_losses.of_cohort(run, clients, tasks, engines) if "sample_losses" in probes else None
    plan = run.policy.plan(state.policy, view, cohort, sample_losses.copied(losses), Key(run.key("select"), run.device))
    plan = checks.plan(plan, len(clients), int(sizes.sum()), len(run.costs))
    kept = given(plan.keep, None)
    if kept is not None:
        sizes = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[kept], minlength=len(sizes))
    work = run.work(clients, tasks, sizes)
    deadline = np.minimum(given(plan.deadline, np.inf), work.deadline)
    work = work._replace(cost=work.cost * given(plan.cost, 1), deadline=deadline)
    quorum = given(plan.quorum, None)
    timeline = clock.play(work, run.fleet, run.config.stragglers, run.key("clock"), plan.partial, quorum)
    sent, group = {}, given(plan.group, np.zeros_like(tasks))
    for task in np.unique(tasks[timeline.steps > 0]).tolist() if run.training else ():
        params = run.policy.send(state.params[task], run.tasks[task].model.params)
        checks.groups(group[(tasks == task) & (timeline.steps > 0)], params)
        sent[task] = Weights(params, state.buffers[task].expand(len(params), -1))
    return Assignment(run, selection, plan, work, timeline, group, kept, losses, sent, np.full_like(tasks, view.round))


def observe(played: Played) -> Played:
    """Tell the policy how the round went, and count the round."""
    run, returned, state = played.run, played.returned, played.state
    work, timeline, selection = returned.assignment.work, returned.assignment.timeline, returned.assignment.selection
    cohort, view = selection.cohort, selection.view
    completed = upload((returned.status == Status.completed) & (returned.samples > 0), run.device)
    figures = np.stack([returned.samples, returned.loss, returned.square_loss, timeline.duration, work.deadline])
    samples, loss, square_loss, duration, deadline = upload(figures, run.device)
    losses = sample_losses.copied(returned.sample_losses)
    feedback = Feedback(cohort, completed, samples, loss, square_loss, duration, deadline, losses)
    with checks.unchanged(view):
        policy = checks.state(run.policy.observe(state.policy, view, feedback), "policy")
    down, up = run.transfers[work.tasks].T
    state = replace(
        state,
        policy=policy,
        bytes=state.bytes and (state.bytes[0] + int(down.sum()), state.bytes[1] + int(up[timeline.steps > 0].sum())),
        counts=tools.put(state.counts, cohort, cohort.of(state.counts) + 1),
        losses=tools.put(state.losses, cohort, loss, ~loss.isnan()),
        round=state.round + 1,
        sim_time=run.availability().start + timeline.elapsed,
        diverged_updates=state.diverged_updates + int((returned.status == Status.diverged).sum()),
    )
    return played._replace(state=state)


def record(played: Played, began: float) -> Played:
    """Complete the round's row of metrics."""
    run, returned, state, figures = played.run, played.returned, played.state, dict[str, float]()
    for number, task in enumerate(run.tasks):
        own = returned.assignment.work.tasks == number
        figures[f"{task.name}/slots"] = int(own.sum())
        if (own := own & ~np.isnan(returned.loss)).any():
            samples = returned.samples[own]
            figures[f"{task.name}/train_loss"] = float(returned.loss[own] @ samples / samples.sum())
    seconds = run.earlier_seconds + time.perf_counter() - began
    row = {"round": state.round, "seconds": seconds, "samples": int(returned.samples.sum()), "sim_time": state.sim_time}
    if state.bytes:
        row["bytes_down"], row["bytes_up"] = state.bytes
    staleness, arrived = returned.assignment.staleness, returned.assignment.timeline.steps > 0
    if staleness is not None and arrived.any():
        row["staleness"] = float(staleness[arrived].mean())
    row |= run.privacy.spent(state) if run.privacy else {}
    row |= figures | played.row
    return played._replace(state=replace(state, seconds=seconds, final=row), row=row)
