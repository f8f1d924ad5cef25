"""A round of an asynchronous server: the simulated clock runs until some task has enough updates for a step.

How long a client takes does not depend on what it learns. So vmfl can put off a client's training until the round that
uses its update. All clients of that round then train at once, each from the version of the model that it downloaded.

Until then a client is *in flight*, and `State.flight` holds only its job and that version of the model. A client whose
update has arrived is idle again once the server has used it.
"""

import heapq
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from vmfl.data.feed import upload
from vmfl.engine.model import Weights
from vmfl.policies import checks, tools
from vmfl.policies.protocol import Cohort
from vmfl.simulation import clock
from vmfl.simulation.clock import Status, Timeline
from vmfl.simulation.peers import Peers
from vmfl.simulation.records import Assignment, Selection
from vmfl.simulation.run import Run, State
from vmfl.utils.keys import Key
from vmfl.utils.nested import stacked

_MOST_LOST = 10  # times the concurrency: a round gives up after so many clients have dropped out or come late


class Job(NamedTuple):
    """Jobs sort by the time of their arrival, and then by client."""

    end: float
    client: int
    task: int
    version: int  # how many steps the task's model had taken
    round: int
    steps: int
    duration: float
    status: int


def next_arrivals(run: Run, state: State, probes: Any) -> Assignment:
    """The round's cohort is the updates that it uses, and the clients that were lost meanwhile."""
    assert run.config.asynchrony
    tasks, buffer = range(len(run.tasks)), run.config.asynchrony.arrivals
    flight = state.flight or {"working": [], "waiting": [], "versions": [0] * len(tasks), "models": [{} for _ in tasks]}
    working, waiting = ([Job(*job) for job in flight[name]] for name in ("working", "waiting"))
    versions, lost, now = [*flight["versions"]], list[Job](), state.sim_time
    idle, concurrency = _IdleClients(run, state, working + waiting), run.config.concurrency(len(run.sizes))
    buffered = np.bincount([job.task for job in waiting], minlength=len(tasks))

    first = True
    while buffered.max() < buffer and len(lost) < _MOST_LOST * concurrency:
        if first or not working or working[0].end > now:  # arrivals at one instant all come before any new start
            while len(working) < concurrency:
                job = idle.next(wanted=concurrency - len(working) + buffer - 1 - int(buffered.max()))
                if job is None:
                    break
                heapq.heappush(working, job._replace(end=now + job.end, version=versions[job.task]))
        if not working:
            break
        job, first = heapq.heappop(working), False
        now = job.end
        (waiting if job.status == Status.completed else lost).append(job)
        buffered[job.task] += job.status == Status.completed

    # With nobody left to wait for, the fullest buffer is used as it is.
    task = int(buffered.argmax())
    used = [job for job in waiting if job.task == task] if buffered[task] >= buffer or not working else []
    waiting = [job for job in waiting if job.task != task] if used else waiting
    models = [dict(own) for own in flight["models"]]
    for number in tasks if run.training else ():
        models[number][versions[number]] = [*state.weights(number)]
    assignment = _assignment(run, state, probes, sorted(used + lost), versions, models, now)

    versions[task] += bool(used)
    in_use = {(job.task, job.version) for job in working + waiting}
    flight = {
        "working": [*map(tuple, working)],
        "waiting": [*map(tuple, waiting)],
        "versions": versions,
        "models": [
            {key: one for key, one in own.items() if (number, key) in in_use} for number, own in enumerate(models)
        ],
    }
    return assignment._replace(states=[state.but(flight=flight)])


class _IdleClients:
    """The policy is asked for as many clients as the round is expected to start, and again if they run out."""

    def __init__(self, run: Run, state: State, busy: list[Job]) -> None:
        self._run, self._state, self._view = run, state, run.view(state)
        self._queue, self._asked, self._nobody_left = deque[Job](), 0, False
        self._take(Cohort(*upload(np.array([[j.client for j in busy], [j.task for j in busy]], np.int64), run.device)))

    def next(self, wanted: int) -> Job | None:
        """With its duration for its `end`."""
        if not (self._queue or self._nobody_left):
            self._ask(min(wanted, len(self._run.sizes)))
            self._nobody_left = not self._queue
        return self._queue.popleft() if self._queue else None

    def _take(self, cohort: Cohort) -> None:
        """The policy sees these clients as selected, and as not eligible."""
        view = self._view
        counts = tools.put(view.counts, cohort, cohort.of(view.counts) + 1)
        self._view = view._replace(eligible=view.eligible.index_fill(0, cohort.clients, False), counts=counts)

    def _ask(self, count: int) -> None:
        run, self._asked = self._run, self._asked + 1
        free = int(self._view.eligible.any(1).sum())
        if not free:
            return
        view = self._view._replace(slots=count, participation=min(1, count / free))
        key = Key(run.key("select"), run.device)
        with checks.unchanged(view):
            cohort = run.policy.select(self._state.policy, view, key if self._asked == 1 else key.split(self._asked))
        self._take(cohort := checks.cohort(cohort, view))
        clients, tasks = (part.cpu().numpy() for part in cohort)
        work = run.work(clients, tasks)
        steps, durations, status, _ = clock.play(
            work, run.fleet.take(clients), np.array([len(clients)]), run.config.stragglers, [run.key("clock")]
        )
        zeros = np.zeros_like(clients)
        columns = (
            np.minimum(durations, work.deadline),
            clients,
            tasks,
            zeros,
            zeros + view.round,
            steps,
            durations,
            status,
        )
        self._queue.extend(map(Job, *(column.tolist() for column in columns)))


def _assignment(
    run: Run, state: State, probes: Any, jobs: list[Job], versions: list[int], models: list[dict], now: float
) -> Assignment:
    """A group is a version of the model."""
    assert run.config.asynchrony
    clients, tasks, version, started, steps, status = (
        np.array([getattr(job, name) for job in jobs], np.int64)
        for name in ("client", "task", "version", "round", "steps", "status")
    )
    group, sent = np.zeros_like(clients), {}
    for task in np.unique(tasks[steps > 0]).tolist() if run.training else ():
        own = (tasks == task) & (steps > 0)
        needed, group[own] = np.unique(version[own], return_inverse=True)
        sent[task] = Weights(*stacked([models[task][one] for one in needed.tolist()]))
    peers, cohort = Peers.alone(run, state), Cohort(*upload(np.array([clients, tasks]), run.device))
    staleness, arrived = np.array(versions)[tasks] - version, steps > 0
    return Assignment(
        selections=[Selection(peers, probes, cohort, np.ones((1, len(clients)), bool))],
        runs=[run],
        states=[state],
        counts=np.array([len(clients)]),
        scale=np.ones((1, len(run.tasks))),
        terms=run.terms.take(tasks),
        work=run.work(clients, tasks),
        timeline=Timeline(steps, np.array([job.duration for job in jobs]), status, np.array([now - state.sim_time])),
        weight=run.config.asynchrony.weights(staleness),
        loss_power=np.zeros(len(clients)),
        group=group,
        started=started,
        sent={run: sent},
        staleness={run: float(staleness[arrived].mean())} if arrived.any() else {},
    )
