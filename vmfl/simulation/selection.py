"""The policy's part in a round: who trains which task, how far each gets, and what the policy learns from that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.engine.model import Weights
from vmfl.policies import checks, tools
from vmfl.policies.protocol import Cohort, Feedback, Plan, Policy, Samples, View
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.clock import Status, Work
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import probe
from vmfl.simulation.flight import next_arrivals
from vmfl.simulation.peers import Peers
from vmfl.simulation.records import Assignment, Played, Probed, Selection, end_to_end, given
from vmfl.simulation.run import Run
from vmfl.simulation.terms import Terms
from vmfl.utils.keys import Key
from vmfl.utils.nested import on_host
from vmfl.utils.ragged import owners, slices


def probed(run: Run, engines: Engines) -> Probed:
    probes = run.policy.probes(run.state.round + 1) if run.training else ()
    checks.probes(probes, run.policy.probes(1))
    return Probed(run, probe(run, probes, engines), probes)


class Chosen(NamedTuple):
    """The cohorts of some peers, on the host and end to end."""

    seats: np.ndarray  # [runs, seats] bool: those that are taken
    clients: np.ndarray
    tasks: np.ndarray
    plan: Any  # a `Plan` with NumPy arrays. Those with a value for each task are [runs, tasks]


def assign(together: Sequence[Probed], engines: Engines) -> list[Assignment]:
    """Select the cohorts of some peers, let their policy plan the local work, and run the simulated clock."""
    runs = [one.run for one in together]
    if runs[0].config.asynchrony:
        return [next_arrivals(*together[0])]
    peers, losses = Peers.of(runs, [one.state for one in together], engines.constants), None
    if runs[0].policy.declares("takes_stacks"):
        cohort, chosen = _in_seats(peers)
    else:
        cohort, chosen, losses = _checked(peers, together[0], engines)

    (seats, clients, tasks, plan), known = chosen, engines.constants.clients(runs)
    counts = seats.sum(1)
    run = owners(counts)
    terms, fleet = known.terms.take((run, tasks)), known.fleet.take((run, clients))
    work = _as_planned(terms, clients, tasks, known.sizes[run, clients, tasks], plan)
    keys = [one.key("clock") for one in runs]
    timelines = clock.play(work, fleet, counts, runs[0].config.stragglers, keys, plan.partial, plan.quorum)

    completing = np.concatenate([one.steps for one in timelines]) > 0
    trained = np.zeros((len(runs), len(runs[0].tasks)), bool)
    trained[run[completing], tasks[completing]] = runs[0].training
    weight, group = terms.weights(work.sizes, plan.weight), given(plan.group, 0 * tasks)
    started = np.full_like(tasks, together[0].state.round + 1)
    has_groups = plan.group is not None or runs[0].policy.overrides(Policy, "send")
    planned = [name for name, value in plan._asdict().items() if isinstance(value, np.ndarray)]

    assignments = []
    for number, (one, own, wanted) in enumerate(zip(together, slices(counts), trained.tolist(), strict=True)):
        selection, own_plan = Selection(*one, peers, cohort, seats[number]), _plan_of(plan, planned, number, own)
        own_work, timeline = Work(*[column[own] for column in work]), timelines[number]
        sent = {task: one.state.weights(task) for task, is_trained in enumerate(wanted) if is_trained}
        assignment = Assignment(
            one.run, selection, own_plan, own_work, timeline, weight[own], group[own], losses, sent, started[own]
        )
        assignments.append(_with_group_models(assignment) if has_groups else assignment)
    return assignments


def _in_seats(peers: Peers) -> tuple[Cohort, Chosen]:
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
    clients, tasks = np.atleast_2d(clients, tasks)
    seats = clients >= 0
    arrays = {name: np.atleast_2d(one) for name, one in plan._asdict().items() if isinstance(one, np.ndarray)}
    plan = plan._replace(**{name: one if name in checks.BY_TASK else one[seats] for name, one in arrays.items()})
    return cohort, Chosen(seats, clients[seats], tasks[seats], plan)


def _checked(peers: Peers, one: Probed, engines: Engines) -> tuple[Cohort, Chosen, Samples | None]:
    """Select and plan for one run, with any other policy. It may be the user's, so all that it returns is checked."""
    run, state, view = one.run, peers.policy_state, peers.view
    key = Key(peers.keys[0], run.device)
    with checks.unchanged(view):
        cohort = checks.cohort(run.policy.select(state, view, key), view)
    clients, tasks = on_host(cohort)
    losses = sample_losses.of_cohort(run, clients, tasks, engines) if "sample_losses" in one.probes else None
    plan = run.policy.plan(state, view, cohort, sample_losses.copied(losses), key)
    plan = on_host(checks.plan(plan, len(clients), int(run.sizes[clients, tasks].sum()), len(run.costs)))
    by_task = {name: value[None] for name in checks.BY_TASK if (value := getattr(plan, name)) is not None}
    return cohort, Chosen(np.ones((1, len(clients)), bool), clients, tasks, plan._replace(**by_task)), losses


def _as_planned(terms: Terms, clients: np.ndarray, tasks: np.ndarray, sizes: np.ndarray, plan: Any) -> Work:
    if plan.keep is not None:
        sizes = np.bincount(owners(sizes)[plan.keep], minlength=len(sizes))
    work = terms.work(clients, tasks, sizes)
    deadline = np.minimum(given(plan.deadline, np.inf), work.deadline)
    return work._replace(cost=work.cost * given(plan.cost, 1), deadline=deadline)


def _plan_of(plan: Any, names: Sequence[str], run: int, own: slice) -> Any:
    """One run's part of these entries of its peers' plan. Only a run without peers can have `keep`."""
    parts = {name: getattr(plan, name)[run if name in checks.BY_TASK else own] for name in names if name != "keep"}
    return plan._replace(**parts) if parts else plan


def _with_group_models(assignment: Assignment) -> Assignment:
    """Let the policy make the models that its groups start from."""
    run, completing, sent = assignment.run, assignment.timeline.steps > 0, {}
    for task, weights in assignment.sent.items():
        params = run.policy.send(weights.params, run.tasks[task].model.params)
        checks.groups(assignment.group[completing & (assignment.work.tasks == task)], params)
        sent[task] = Weights(params, weights.buffers.expand(len(params), -1))
    return assignment._replace(sent=sent)


def observe(together: Sequence[Played]) -> list[Played]:
    """Tell the policy how the round went for some peers, and count the round."""
    first = together[0].returned.assignment.selection
    peers, cohort, policy = first.peers, first.cohort, first.run.policy
    row_of = {run: row for row, run in enumerate(peers.runs)}
    returned, rows = [one.returned for one in together], [row_of[one.run] for one in together]
    fields = "status", "samples", "loss", "square_loss", "assignment.timeline.duration", "assignment.work.deadline"
    status, samples, *others = end_to_end(returned, *fields)
    runs, seats = np.nonzero([one.assignment.selection.seats for one in returned])
    table = np.full((len(peers.runs), 6, len(first.seats)), np.nan)
    completed = (status == Status.completed) & (samples > 0)
    table[np.array(rows)[runs], :, seats] = np.column_stack([completed, samples, *others])
    losses = sample_losses.copied(together[0].returned.sample_losses)

    def after(state: Any, view: View, key: Key, cohort: Cohort, figures: Tensor) -> tuple[Any, Tensor, Tensor]:
        completed, samples, loss, square_loss, duration, deadline = figures.unbind()
        feedback = Feedback(cohort, completed == 1, samples, loss, square_loss, duration, deadline, losses)
        with checks.unchanged(view):
            state = checks.state(policy.observe(state, view, feedback), "policy")
        counts = tools.put(view.counts, cohort, cohort.of(view.counts) + 1)
        return state, counts, tools.put(view.losses, cohort, loss, ~loss.isnan())

    results = peers.each(peers.call(after, cohort, upload(table if peers.runs[1:] else table[0], first.run.device)))
    return [_counted(one, *results[row]) for one, row in zip(together, rows, strict=True)]


def _counted(played: Played, policy: Any, counts: Tensor, losses: Tensor) -> Played:
    run, returned, state = played.run, played.returned, played.state
    (down, up), diverged = state.bytes or (0, 0), state.diverged_updates
    for tally, method in zip(returned.tallies, run.methods, strict=True):
        diverged += int(tally.diverged)
        if state.bytes:
            down, up = down + int(tally.slots) * method.bytes_down, up + int(tally.uploads) * method.bytes_up
    state = state.but(
        policy=policy,
        counts=counts,
        losses=losses,
        round=state.round + 1,
        sim_time=run.availability().start + returned.assignment.timeline.elapsed,
        bytes=state.bytes and (down, up),
        diverged_updates=diverged,
    )
    return Played(run, returned, state, played.diverged, played.row)
