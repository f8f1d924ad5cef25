"""One round of a stack of runs, from state to state. A single run is a stack of one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from vmfl import fpc, measure, system
from vmfl.data.feed import upload
from vmfl.engine.workers import Workers
from vmfl.keys import Key
from vmfl.policies import checks, tools
from vmfl.policies.protocol import Feedback, Updates
from vmfl.run import Run
from vmfl.system import Status, Work
from vmfl.training import cohort_samples, train_lanes
from vmfl.turn import Turn, given

PATIENCE = 3  # a task has diverged once every update is not finite in this many rounds in a row


def advance(runs: Sequence[Run], workers: Workers, began: float) -> list[Turn]:
    """Play each run's next round. A run that raises an error keeps its state from before, and the others go on."""
    turns = [Turn(run) for run in runs]

    def each(stage: Callable[..., None], *arguments: Any) -> None:
        for turn in list(turns):
            try:
                stage(turn, *arguments)
            except Exception as error:
                turn.run.error = error
                turn.roll_back()
                turns.remove(turn)

    try:
        each(select, workers)
        each(plan_work, workers)
        train_lanes([turn for turn in turns if turn.run.training], workers)
        each(aggregate)
        each(observe)
        try:
            evaluate(turns, workers)
        except Exception:  # such as a metric that refuses one run's outputs
            each(lambda turn: evaluate([turn], workers))
        score_fairness(turns)
        each(record, began)
    except BaseException:
        for turn in turns:
            turn.roll_back()
        raise
    return turns


def select(turn: Turn, workers: Workers) -> None:
    run = turn.run
    turn.probes = run.policy.probes(run.state.round + 1) if run.training else ()
    checks.probes(turn.probes, run.policy.probes(1))
    measure.probe(run, turn.probes, workers)
    turn.view = view = run.view()
    with checks.unchanged(view):
        turn.cohort = checks.cohort(run.policy.select(run.state.policy, view, Key(run.key("select"), run.device)), view)


def plan_work(turn: Turn, workers: Workers) -> None:
    """Let the policy shape the local work, then run the clock: only clients that will complete are trained."""
    run, config = turn.run, turn.run.config
    clients, tasks = (part.cpu().numpy() for part in turn.cohort)
    sizes = run.sizes[clients, tasks]
    samples = cohort_samples(turn, workers) if "sample_losses" in turn.probes else None
    plan = run.policy.plan(run.state.policy, turn.view, turn.cohort, samples, Key(run.key("select"), run.device))
    turn.plan = checks.plan(plan, len(clients), int(sizes.sum()), len(run.costs))
    turn.kept = None if plan.keep is None else plan.keep.cpu().numpy()
    if turn.kept is not None:
        sizes = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[turn.kept], minlength=len(sizes))
    deadline = np.minimum(given(plan.deadline, np.full(len(clients), np.inf)), config.deadline or np.inf)
    local = run.batch_sizes[tasks], run.epochs[tasks], run.steps[tasks]
    turn.work = Work(
        clients, tasks, sizes, *local, run.costs[tasks] * given(plan.cost, 1), run.model_bytes[tasks], deadline
    )
    quorum = given(plan.quorum, None)
    turn.timeline = system.play(turn.work, run.fleet, config.stragglers, run.key("clock"), plan.partial, quorum)
    turn.samples = system.processed(turn.timeline.steps, sizes, turn.work.batch_size)
    turn.weight, turn.norm = np.zeros((2, len(clients)))
    turn.loss, turn.square_loss = np.full((2, len(clients)), np.nan)
    turn.sent, groups = {}, given(plan.group, 0 * tasks)
    for task in np.unique(tasks[turn.timeline.steps > 0]).tolist() if run.training else ():
        turn.sent[task] = run.policy.send(run.state.params[task], run.workloads[task].model.params)
        checks.groups(groups[(tasks == task) & (turn.timeline.steps > 0)], turn.sent[task])


def aggregate(turn: Turn) -> None:
    """Eq. 1 and the server's step. A task without a finite update keeps its model and its optimiser's state."""
    run, state = turn.run, turn.run.state
    params, buffers, servers, failing = [*state.params], [*state.buffers], [*state.servers], [*state.failing]
    for task, sums in turn.sums.items():
        own = turn.work.tasks == task
        returned = own & (turn.weight > 0)
        if not returned.any():
            failing[task] += bool((turn.timeline.status[own] == Status.diverged).any())
            continue
        group = upload(given(turn.plan.group, 0 * turn.work.tasks)[returned], run.device)
        weight, loss, norm = upload(np.stack([turn.weight, turn.loss, turn.norm])[:, returned], run.device)
        updates = Updates(sums.params, group, weight, loss, norm, run.rate(task))
        update = run.policy.combine(params[task], run.workloads[task].model.params, updates)
        stepped = run.rules[task].server.step(servers[task], params[task], update)
        servers[task], params[task] = checks.server_step(stepped, params[task])
        buffers[task] = buffers[task] + sums.buffers.sum(0) / turn.weight[returned].sum()
        failing[task] = 0
        run.diverged |= not bool(params[task].sum().isfinite())
    run.diverged |= max(failing) >= min(PATIENCE, run.config.rounds)
    updated = [was or bool(turn.weight[turn.work.tasks == task].any()) for task, was in enumerate(state.updated)]
    run.state = replace(state, params=params, buffers=buffers, servers=servers, failing=failing, updated=updated)


def observe(turn: Turn) -> None:
    run, state, cohort, work = turn.run, turn.run.state, turn.cohort, turn.work
    completed = (turn.timeline.status == Status.completed) & (turn.samples > 0)
    figures = np.stack([turn.samples, turn.loss, turn.square_loss, turn.timeline.duration, work.deadline])
    samples = cohort_samples(turn) if "sample_losses" in turn.probes else None
    feedback = Feedback._make((cohort, upload(completed, run.device), *upload(figures, run.device), samples))
    with checks.unchanged(turn.view):
        policy = checks.state(run.policy.observe(state.policy, turn.view, feedback), "policy")
    run.state = replace(
        state,
        policy=policy,
        counts=tools.put(state.counts, cohort, cohort.of(state.counts) + 1),
        losses=tools.put(state.losses, cohort, feedback.loss, ~feedback.loss.isnan()),
        round=state.round + 1,
        sim_time=state.sim_time + turn.timeline.elapsed,
        diverged_updates=state.diverged_updates + int((turn.timeline.status == Status.diverged).sum()),
    )


def evaluate(turns: Sequence[Turn], workers: Workers) -> None:
    def last(run: Run) -> bool:
        return run.state.round == run.config.rounds or run.diverged

    def scheduled(run: Run) -> bool:
        played, config = run.state.round, run.config
        return played % config.eval.every == 0 or played > config.rounds - config.eval.last

    due = [turn for turn in turns if turn.run.training and (last(turn.run) or scheduled(turn.run))]
    tested = [turn for turn in due if last(turn.run) or not turn.run.held_out]
    for turn, scores in zip(tested, measure.on_test_split([turn.run for turn in tested], workers), strict=True):
        prefix = "/test_" if turn.run.held_out else "/"
        turn.row |= {name.replace("/", prefix, 1): value for name, value in scores.items()}
    for turn in due:
        run = turn.run
        if run.held_out:
            turn.row |= measure.on_hold_outs(run, workers)
        if accuracies := [turn.row[f"{w.name}/accuracy"] for w in run.workloads if "accuracy" in w.metrics]:
            turn.row["accuracy"] = sum(accuracies) / len(accuracies)  # Eq. 20
        run.diverged |= not np.isfinite([turn.row[f"{workload.name}/loss"] for workload in run.workloads]).all()


def score_fairness(turns: Sequence[Turn]) -> None:
    """Of all runs at once, from the rows of the clients that were ever selected. Rows of zeros add nothing."""
    if not turns:
        return
    tables = []
    for turn in turns:
        selected = turn.run.state.counts.any(1).nonzero()[:, 0]
        tables.append([table.index_select(0, selected) for table in (turn.run.state.counts, *turn.view.reference)])
    counts, *reference = (pad_sequence(list(column), batch_first=True) for column in zip(*tables, strict=True))
    scores = torch.stack(fpc.from_counts(counts, fpc.Reference(*reference)), 1).tolist()
    for turn, table, (inter, intra, mean) in zip(turns, tables, scores, strict=True):
        coverage = len(table[0]) / len(turn.run.sizes)
        turn.row = {"fpc_inter": inter, "fpc_intra": intra, "fpc_mean": mean, "coverage": coverage} | turn.row


def record(turn: Turn, began: float) -> None:
    run, state, figures = turn.run, turn.run.state, dict[str, float]()
    for task, workload in enumerate(run.workloads):
        own = turn.work.tasks == task
        figures[f"{workload.name}/slots"] = int(own.sum())
        if (own := own & ~np.isnan(turn.loss)).any():
            figures[f"{workload.name}/train_loss"] = float(turn.loss[own] @ turn.samples[own] / turn.samples[own].sum())
    seconds = run.earlier_seconds + time.perf_counter() - began
    clock = {"round": state.round, "seconds": seconds, "samples": int(turn.samples.sum()), "sim_time": state.sim_time}
    turn.row = clock | figures | turn.row
    run.state = replace(state, seconds=seconds, final=turn.row)
