"""One round of a stack of runs, from state to state. A single run is a stack of one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from vmfl.data.feed import upload
from vmfl.policies import checks, tools
from vmfl.policies.protocol import Feedback, Updates
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.clock import Status, Work
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import evaluate, probe, score_fairness
from vmfl.simulation.records import Assignment, Played, Returned, Selection, given
from vmfl.simulation.run import Run
from vmfl.simulation.training import train_lanes
from vmfl.utils.keys import Key

T = TypeVar("T")
PATIENCE = 3  # a task has diverged once every update is not finite in this many rounds in a row


def advance(runs: Sequence[Run], engines: Engines, began: float) -> list[Played]:
    """Play each run's next round. A run that raises an error keeps its state from before, and the others go on."""
    selections = each_run(select, runs, engines)
    assignments = each_run(plan_work, selections, engines)
    returned = train_lanes(assignments, engines)
    played = each_run(observe, each_run(aggregate, returned))
    try:
        played = evaluate(played, engines)
    except Exception:  # such as a metric that refuses one run's outputs
        played = each_run(lambda one: evaluate([one], engines)[0], played)
    played = each_run(record, score_fairness(played), began)
    for one in played:
        sample_losses.remember(one.returned)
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


def select(run: Run, engines: Engines) -> Selection:
    probes = run.policy.probes(run.state.round + 1) if run.training else ()
    checks.probes(probes, run.policy.probes(1))
    state = probe(run, probes, engines)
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
    work = Work(
        clients=clients,
        tasks=tasks,
        sizes=sizes,
        batch_size=run.batch_sizes[tasks],
        epochs=run.epochs[tasks],
        steps=run.steps[tasks],
        cost=run.costs[tasks] * given(plan.cost, 1),
        model_bytes=run.model_bytes[tasks],
        deadline=np.minimum(given(plan.deadline, np.full(len(clients), np.inf)), run.config.deadline or np.inf),
    )
    quorum = given(plan.quorum, None)
    timeline = clock.play(work, run.fleet, run.config.stragglers, run.key("clock"), plan.partial, quorum)
    sent, group = {}, given(plan.group, np.zeros_like(tasks))
    for task in np.unique(tasks[timeline.steps > 0]).tolist() if run.training else ():
        sent[task] = run.policy.send(state.params[task], run.tasks[task].model.params)
        checks.groups(group[(tasks == task) & (timeline.steps > 0)], sent[task])
    return Assignment(run, selection, plan, work, timeline, group, kept, losses, sent)


def aggregate(returned: Returned) -> Played:
    """Eq. 1 and the server's step. A task without a finite update keeps its model and its optimiser's state."""
    run, assignment = returned.run, returned.assignment
    state, diverged = assignment.selection.state, False
    params, buffers, servers = [*state.params], [*state.buffers], [*state.servers]
    failing, updated = [*state.failing], [*state.updated]
    for task, sums in returned.sums.items():
        own = assignment.work.tasks == task
        counted = own & (returned.weight > 0)
        if not counted.any():
            failing[task] += bool((returned.status[own] == Status.diverged).any())
            continue
        weight, loss, norm = upload(np.stack([returned.weight, returned.loss, returned.norm])[:, counted], run.device)
        updates = Updates(
            sums.params, upload(assignment.group[counted], run.device), weight, loss, norm, run.rate(task)
        )
        update = run.policy.combine(params[task], run.tasks[task].model.params, updates)
        stepped = run.rules[task].server.step(servers[task], params[task], update)
        servers[task], params[task] = checks.server_step(stepped, params[task])
        buffers[task] = buffers[task] + sums.buffers.sum(0) / returned.weight[counted].sum()
        failing[task], updated[task] = 0, True
        diverged |= not bool(params[task].sum().isfinite())
    diverged |= max(failing) >= min(PATIENCE, run.config.rounds)
    state = replace(state, params=params, buffers=buffers, servers=servers, failing=failing, updated=updated)
    return Played(run, returned, state, diverged, row={})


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
    state = replace(
        state,
        policy=policy,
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
    row |= figures | played.row
    return played._replace(state=replace(state, seconds=seconds, final=row), row=row)
