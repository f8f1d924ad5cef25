"""The policy's part in a round: who trains which task, how far each gets, and what the policy learns from that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.model import Weights
from vmfl.policies import checks, tools
from vmfl.policies.protocol import Cohort, Feedback, Plan, Policy, Samples, View
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.clock import Status, Timeline, Work
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import probe
from vmfl.simulation.flight import next_arrivals
from vmfl.simulation.peers import Constants, Peers
from vmfl.simulation.records import Assignment, Played, Probed, Selection, given
from vmfl.simulation.run import Run
from vmfl.utils.keys import Key
from vmfl.utils.nested import on_host


def probed(run: Run, engines: Engines) -> Probed:
    probes = run.policy.probes(run.state.round + 1) if run.training else ()
    checks.probes(probes, run.policy.probes(1))
    return Probed(run, probe(run, probes, engines), probes)


def assign(together: Sequence[Probed], constants: Constants, engines: Engines) -> list[Assignment]:
    """Select the cohorts of some peers, let their policy plan the local work, and run the simulated clock."""
    runs = [one.run for one in together]
    if runs[0].config.asynchrony:
        return [next_arrivals(*together[0])]
    peers, losses = Peers.of(runs, [one.state for one in together], constants), None
    if runs[0].policy.declares("takes_stacks"):
        cohort, members = _in_seats(peers)
    else:
        cohort, members, losses = _checked(peers, together[0], engines)

    selections, works = [], []
    for one, (seats, clients, tasks, plan) in zip(together, members, strict=True):
        selections.append(Selection(*one, peers, cohort, seats))
        works.append(_work(one.run, clients, tasks, plan))
    plans = [plan for *_, plan in members]
    fleets, keys, quorums = [run.fleet for run in runs], [run.key("clock") for run in runs], [p.quorum for p in plans]
    timelines = clock.play(works, fleets, runs[0].config.stragglers, keys, plans[0].partial, quorums)
    return [_assignment(*parts, losses) for parts in zip(selections, plans, works, timelines, strict=True)]


Members = tuple[np.ndarray, np.ndarray, np.ndarray, Any]  # on the host: the seats taken, clients, tasks and the plan


def _in_seats(peers: Peers) -> tuple[Cohort, list[Members]]:
    """Select and plan for all peers at once, with a `PaddedPolicy` that sets `takes_stacks`.

    Its cohort has a fixed number of seats, of which the empty ones are dropped here. This is the one place where such a
    policy waits for the device.
    """
    policy: Any = peers.runs[0].policy

    def decide(state: Any, view: View, key: Key) -> tuple[Cohort, Plan]:
        cohort = policy.select_padded(state, view, key)
        return cohort, policy.plan(state, view, cohort, None, key)

    cohort, plan = peers.call(decide)
    (clients, tasks), plan = on_host((cohort, plan))
    arrays = {name: np.atleast_2d(one) for name, one in plan._asdict().items() if isinstance(one, np.ndarray)}
    members = []
    for run, (own_clients, own_tasks) in enumerate(zip(np.atleast_2d(clients), np.atleast_2d(tasks), strict=True)):
        seats = own_clients >= 0
        own = {name: one[run] if name in checks.BY_TASK else one[run][seats] for name, one in arrays.items()}
        members.append((seats, own_clients[seats], own_tasks[seats], plan._replace(**own) if own else plan))
    return cohort, members


def _checked(peers: Peers, one: Probed, engines: Engines) -> tuple[Cohort, list[Members], Samples | None]:
    """Select and plan for one run, with any other policy. It may be the user's, so all that it returns is checked."""
    run, state, view = one.run, peers.policy_state, peers.view
    key = Key(run.key("select"), run.device)
    with checks.unchanged(view):
        cohort = checks.cohort(run.policy.select(state, view, key), view)
    clients, tasks = on_host(cohort)
    losses = sample_losses.of_cohort(run, clients, tasks, engines) if "sample_losses" in one.probes else None
    plan = run.policy.plan(state, view, cohort, sample_losses.copied(losses), key)
    plan = checks.plan(plan, len(clients), int(run.sizes[clients, tasks].sum()), len(run.costs))
    return cohort, [(np.ones(len(clients), bool), clients, tasks, on_host(plan))], losses


def _work(run: Run, clients: np.ndarray, tasks: np.ndarray, plan: Any) -> Work:
    sizes = run.sizes[clients, tasks]
    if plan.keep is not None:
        sizes = np.bincount(np.repeat(np.arange(len(sizes)), sizes)[plan.keep], minlength=len(sizes))
    work = run.work(clients, tasks, sizes)
    if plan.cost is None and plan.deadline is None:
        return work
    deadline = np.minimum(given(plan.deadline, np.inf), work.deadline)
    return work._replace(cost=work.cost * given(plan.cost, 1), deadline=deadline)


def _assignment(selection: Selection, plan: Any, work: Work, timeline: Timeline, losses: Samples | None) -> Assignment:
    """Work out the models that the clients start from. Only the clients that will complete are trained."""
    run, state, tasks = selection.run, selection.state, work.tasks
    sent, group = {}, given(plan.group, 0 * tasks)
    has_groups = plan.group is not None or run.policy.overrides(Policy, "send")
    for task in sorted({*tasks[timeline.steps > 0].tolist()}) if run.training else ():
        sent[task] = state.weights(task)
        if has_groups:
            params = run.policy.send(state.params[task], run.tasks[task].model.params)
            checks.groups(group[(tasks == task) & (timeline.steps > 0)], params)
            sent[task] = Weights(params, state.buffers[task].expand(len(params), -1))
    return Assignment(run, selection, plan, work, timeline, group, losses, sent, 0 * tasks + (state.round + 1))


def observe(together: Sequence[Played]) -> list[Played]:
    """Tell the policy how the round went for some peers, and count the round."""
    first = together[0].returned.assignment.selection
    peers, cohort, policy = first.peers, first.cohort, first.run.policy
    row_of = {id(run): row for row, run in enumerate(peers.runs)}
    table = np.full((len(peers.runs), 6, len(first.seats)), np.nan)
    for one in together:
        returned, assignment = one.returned, one.returned.assignment
        completed = (returned.status == Status.completed) & (returned.samples > 0)
        times = assignment.timeline.duration, assignment.work.deadline
        figures = completed, returned.samples, returned.loss, returned.square_loss, *times
        table[row_of[id(one.run)]][:, assignment.selection.seats] = figures
    losses = sample_losses.copied(together[0].returned.sample_losses)

    def after(state: Any, view: View, key: Key, cohort: Cohort, figures: Tensor) -> tuple[Any, Tensor, Tensor]:
        completed, samples, loss, square_loss, duration, deadline = figures.unbind()
        feedback = Feedback(cohort, completed == 1, samples, loss, square_loss, duration, deadline, losses)
        with checks.unchanged(view):
            state = checks.state(policy.observe(state, view, feedback), "policy")
        counts = tools.put(view.counts, cohort, cohort.of(view.counts) + 1)
        return state, counts, tools.put(view.losses, cohort, loss, ~loss.isnan())

    results = peers.each(peers.call(after, cohort, upload(table if peers.runs[1:] else table[0], first.run.device)))
    return [_counted(one, *results[row_of[id(one.run)]]) for one in together]


def _counted(played: Played, policy: Any, counts: Tensor, losses: Tensor) -> Played:
    run, returned, state = played.run, played.returned, played.state
    timeline, (down, up) = returned.assignment.timeline, run.transfers[returned.assignment.work.tasks].T
    state = state.but(
        policy=policy,
        counts=counts,
        losses=losses,
        round=state.round + 1,
        sim_time=run.availability().start + timeline.elapsed,
        bytes=state.bytes and (state.bytes[0] + int(down.sum()), state.bytes[1] + int(up @ (timeline.steps > 0))),
        diverged_updates=state.diverged_updates + int(np.count_nonzero(returned.status == Status.diverged)),
    )
    return played._replace(state=state)
