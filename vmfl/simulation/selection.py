"""The start of a round: who trains which task, and how far each gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vmfl.engine.model import Weights
from vmfl.policies import checks
from vmfl.policies.protocol import Cohort, Plan, Policy, Samples, View
from vmfl.simulation import clock, sample_losses
from vmfl.simulation.clock import Work
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import probe
from vmfl.simulation.flight import next_arrivals
from vmfl.simulation.peers import Peers
from vmfl.simulation.records import Assignment, Probed, Selection, given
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


def assign(together: Sequence[Probed], engines: Engines) -> Assignment:
    """Select the cohorts of some peers, let their policy plan the local work, and run the simulated clock."""
    runs, states, first = [one.run for one in together], [one.state for one in together], together[0]
    if first.run.config.asynchrony:
        return next_arrivals(*first)
    peers, losses = Peers.of(runs, states, engines.constants), None
    if first.run.policy.declares("takes_stacks"):
        cohort, chosen = _in_seats(peers)
    else:
        cohort, chosen, losses = _checked(peers, first, engines)

    (seats, clients, tasks, plan), known = chosen, engines.constants.clients(runs)
    counts = seats.sum(1)
    run = owners(counts)
    terms, fleet = known.terms.take((run, tasks)), known.fleet.take((run, clients))
    work = _as_planned(terms, clients, tasks, known.sizes[run, clients, tasks], plan)
    keys = [one.key("clock") for one in runs]
    assignment = Assignment(
        selections=[Selection(peers, first.probes, cohort, seats)],
        runs=runs,
        states=states,
        counts=counts,
        scale=given(plan.scale, np.ones((len(runs), len(first.run.tasks)))),
        terms=terms,
        work=work,
        timeline=clock.play(work, fleet, counts, first.run.config.stragglers, keys, plan.partial, plan.quorum),
        weight=terms.weights(work.sizes, plan.weight),
        loss_power=given(plan.loss_power, np.zeros(len(tasks))),
        group=given(plan.group, np.zeros_like(tasks)),
        started=np.full_like(tasks, first.state.round + 1),
        keep={} if plan.keep is None else {first.run: plan.keep},  # only a run without peers can have these two
        sample_losses={} if losses is None else {first.run: losses},
    )
    if first.run.training and (plan.group is not None or first.run.policy.overrides(Policy, "send")):
        each = zip(together, slices(counts), strict=True)
        assignment = assignment._replace(sent={one.run: _group_models(one, assignment, own) for one, own in each})
    return assignment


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


def _group_models(one: Probed, assignment: Assignment, own: slice) -> dict[int, Weights]:
    """For each task that is trained, let one run's policy make the models that its groups start from."""
    completing, sent = assignment.timeline.steps[own] > 0, {}
    tasks, groups = assignment.work.tasks[own][completing], assignment.group[own][completing]
    for task in np.unique(tasks).tolist():
        own_params, buffers = one.state.weights(task)
        params = one.run.policy.send(own_params, one.run.tasks[task].model.params)
        checks.groups(groups[tasks == task], params)
        sent[task] = Weights(params.to(own_params.dtype), buffers.expand(len(params), -1))
    return sent
