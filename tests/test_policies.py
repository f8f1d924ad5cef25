import math

import pytest
import torch
from pytest import approx

from vmfl import fpc
from vmfl.policies import POLICIES, checks, tools
from vmfl.policies.protocol import Cohort, Feedback, Samples, Updates, View
from vmfl.utils.errors import VmflError
from vmfl.utils.keys import Key

NAN = math.nan


def real(values):
    return torch.as_tensor(values, dtype=torch.float64)


def make_view(sizes, slots, speeds=None, costs=None, round=1, epochs=1, **given):
    sizes = torch.as_tensor(sizes)
    speeds, costs = real(speeds or [1] * len(sizes)), real(costs or [1] * sizes.shape[1])
    view = View(
        *(round, 100, slots, sizes > 0, sizes, speeds, costs, torch.full_like(sizes[0], 2), epochs * sizes),
        durations=epochs * sizes * costs / speeds[:, None],
        counts=0 * sizes,
        reference=fpc.reference_shares(sizes, speeds, costs),
        losses=real(sizes) * NAN,
        errors=costs * NAN,
        label_counts=tuple(column[:, None] for column in sizes.T),
    )
    return view._replace(**given)


def cohort_of(clients, tasks=None):
    return Cohort(torch.tensor(clients), torch.tensor(tasks or [0] * len(clients)))


def feedback(view, cohort, loss, square_loss=None, deadline=math.inf, sample_losses=None):
    loss = real(loss)
    squares = loss**2 if square_loss is None else real(square_loss)
    figures = cohort.of(view.work).double(), loss, squares, cohort.of(view.durations), torch.full_like(loss, deadline)
    return Feedback(cohort, ~loss.isnan(), *figures, sample_losses)


def pairs(cohort):
    return sorted(zip(cohort.clients.tolist(), cohort.tasks.tolist(), strict=True))


@pytest.mark.parametrize("clients", [12, 2000])
@pytest.mark.parametrize("kind", ["zero", "equal", "one NaN", "all NaN"])
def test_top_gives_distinct_eligible_clients_whatever_the_scores(kind, clients):
    scores = torch.full((clients,), {"zero": 0.0, "all NaN": NAN}.get(kind, 3.0))
    scores[4] = NAN if kind == "one NaN" else scores[4]
    allowed = torch.zeros(clients, dtype=torch.bool).index_fill(0, torch.tensor([4, 7, 9]), True)
    assert sorted(tools.top(scores, allowed, 10).tolist()) == [4, 7, 9]
    assert tools.top(scores, allowed, 2).tolist() == ([7, 9] if kind == "one NaN" else [4, 7])


@pytest.mark.parametrize("levels", [50, 10**9])
@pytest.mark.parametrize("count", [1, 30, 1500, 2000])
def test_top_is_a_stable_sort(levels, count):
    scores = torch.randint(levels, (2000,), generator=torch.Generator().manual_seed(0)).tolist()
    expected = sorted((client for client in range(2000) if client % 4), key=lambda client: -scores[client])
    assert tools.top(torch.tensor(scores), torch.arange(2000) % 4 > 0, count).tolist() == expected[:count]


@pytest.mark.parametrize("loss", [0.0, 2.0, NAN])
@pytest.mark.parametrize("name", POLICIES)
def test_ten_wanted_of_three_eligible(name, loss):
    view = make_view([[4, 0], [0, 0], [0, 6], [5, 5]] + [[3, 3]] * 8, 10, losses=torch.full((12, 2), loss).double())
    view = view._replace(eligible=view.eligible & (torch.arange(12) < 4)[:, None])
    policy = POLICIES[name]()
    state = policy.init(view)
    for round in range(1, 5):
        view = view._replace(round=round)
        cohort = checks.cohort(policy.select(state, view, Key(round)), view)
        assert set(cohort.clients.tolist()) == {0, 2, 3} or name in ("pareto-ucb", "fedbalancer-simple")
        member = torch.repeat_interleave(cohort.of(view.sizes))
        samples = Samples(member, real([loss] * len(member)))
        state = policy.observe(state, view, feedback(view, cohort, [loss] * len(cohort.clients), sample_losses=samples))


@pytest.mark.parametrize("name", POLICIES)
def test_nobody_is_available(name, train):
    result = train({"policy": name, "devices.availability": 0, "rounds": 2})
    assert result.status == "finished" and result.selections.empty


def test_multifedavg_splits_evenly_and_passes_the_remainder_round():
    policy, sizes = POLICIES["multifedavg"](), [[5, 5]] * 40
    assert policy.select({}, make_view(sizes, 12), Key(0)).tasks.bincount().tolist() == [6, 6]
    assert [policy.select({}, make_view(sizes, 1, round=t), Key(t)).tasks.item() for t in (1, 2, 3)] == [0, 1, 0]
    chosen = torch.cat([policy.select({}, make_view(sizes, 12), Key(0).split(t)).clients for t in range(500)])
    assert chosen.bincount().tolist() == approx([150] * 40, abs=45)  # four standard deviations


def test_round_robin_holds_its_cohort_for_a_frame():
    policy, view = POLICIES["round-robin"](), make_view([[5, 5, 5]] * 100, 3)
    state, cohorts = policy.init(view), []
    for round in range(1, 5):
        cohorts.append(policy.select(state, view._replace(round=round), Key(0).split(round)))
        state = policy.observe(state, view, feedback(view, cohorts[-1], [1] * 3))
    clients = sorted(cohorts[0].clients.tolist())
    assert pairs(tools.join(*cohorts[:3])) == [(client, task) for client in clients for task in range(3)]
    assert sorted(cohorts[3].clients.tolist()) != clients


def test_fedfairmmfl_odds():
    losses = real([[1, 6], [3, NAN]] * 2000)  # means 2 and 6
    view = make_view([[5, 5]] * 4000, 4000, losses=losses, errors=real([0.1, 0.3]))
    assert POLICIES["fedfairmmfl"]().odds(view).softmax(0).tolist() == approx([0.25, 0.75])
    by_error = POLICIES["fedfairmmfl"](by="error", alpha=3)
    assert by_error.odds(view).softmax(0).tolist() == approx([0.1, 0.9])
    assert by_error.odds(view._replace(errors=real([0, 0]))).softmax(0).tolist() == approx([0.5, 0.5])
    assert by_error.select({}, view, Key(0)).tasks.double().mean() == approx(0.9, abs=0.02)


def test_ucb_scores():
    policy, view = POLICIES["ranklist-ucb"](), make_view([[10], [30], [10]], 1)
    state = policy.observe(policy.init(view), view, feedback(view, cohort_of([0, 1]), [2, 1]))
    state = policy.observe(state, view, feedback(view, cohort_of([0]), [1]))
    bonus = 2 * math.log(1.9)
    expected = [0.2 * (2.8 / 1.9 + math.sqrt(bonus / 1.9)), 0.6 * (1 + math.sqrt(bonus / 0.9))]
    assert policy.scores(state, view)[:2, 0].tolist() == approx(expected)
    assert pairs(policy.select(state, view, Key(0))) == [(2, 0)]  # never tried


def test_ranklist_takes_turns_and_pareto_takes_the_front():
    scores = real([[9, 8], [7, 1], [1, 9], [10, 0.5], [2, 7]])
    state, view = {"loss": scores, "count": scores * 0 + 1, "time": real(1)}, make_view([[5, 5]] * 5, 4, round=2)
    assert pairs(POLICIES["ranklist-ucb"]().select(state, view, Key(0))) == [(0, 0), (2, 1), (3, 0), (4, 1)]
    front = pairs(POLICIES["pareto-ucb"]().select(state, view, Key(0)))
    assert front[0][0] == 0 and front[1:] == [(2, 1), (3, 0)]


def test_entropy_latency_prefers_even_labels_that_fit():
    labels = torch.tensor([[8, 0], [4, 4], [6, 2], [4, 4]])
    view = make_view([[8]] * 4, 2, speeds=[1, 1, 1, 1e-12], label_counts=(labels,))
    policy = POLICIES["entropy-latency"](window=1e6)
    state = policy.init(view)
    assert state["entropy"][:, 0].tolist() == approx([0, 1, 2 - 0.75 * math.log2(3), 1])
    assert pairs(policy.select(state, view, Key(0))) == [(1, 0), (2, 0)]


def test_lvr_chances_and_weights():
    policy, view = POLICIES["lvr"](), make_view([[10, 10]] * 3, 2, losses=real([[1, 0], [1, 2], [6, 4]]))
    assert policy.chances(view).flatten().tolist() == approx([0.25, 0, 0.25, 0.5, 0.6, 0.4], abs=1e-6)
    assert policy.plan({}, view, cohort_of([1, 2], [1, 0]), None, Key(0)).weight.tolist() == approx([2 / 3, 5 / 9])
    drawn = sum(tools.put(0 * view.losses, policy.select({}, view, Key(0).split(t)), real(1)) for t in range(1000))
    torch.testing.assert_close(drawn / 1000, policy.chances(view), atol=0.06, rtol=0)


def test_oort_simple_ranks_by_loss_times_speed():
    policy, view = (
        POLICIES["oort-simple"](exploration=0.5),
        make_view([[10], [40], [20], [5]], 2, speeds=[1, 2, 0.5, 1]),
    )
    state = policy.observe(policy.init(view), view, feedback(view, cohort_of([0, 1, 2]), [3, 2, 4]))
    assert policy.utility(state)[:, 0].tolist() == approx([6, 8, 4, 1])
    assert pairs(policy.select(state, view, Key(0))) == [(1, 0), (3, 0)]
    for round in range(9):
        assert state["preferred"] == 1
        state = policy.observe(state, view, feedback(view, cohort_of([0]), [1 / (round + 1)]))
    assert float(state["preferred"]) == approx(1.4)


def test_oort_scores():
    policy, view = POLICIES["oort"](percentile=50, clip=1), make_view([[4], [4], [4]], 2, speeds=[1, 0.5, 2])
    # The first client's per-sample losses are 3, 3, 1 and 1.
    state = policy.observe(policy.init(view), view, feedback(view, cohort_of([0, 1]), [2, 3], square_loss=[5, 9]))
    assert state["reward"][:, 0].tolist() == approx([4 * math.sqrt(5), 12, 4])
    scores, _ = policy.scores(state, view._replace(round=3), 0, view.eligible[:, 0])
    staleness = math.sqrt(0.1 * math.log(3))
    assert scores[:2].tolist() == approx([(4 * math.sqrt(5) - 3.996) / 8.004 + staleness, (1 + staleness) / 4])


def test_oort_overcommits_explores_less_and_paces():
    policy, view = POLICIES["oort"](pacer_window=2), make_view([[4]] * 100, 10)
    state = policy.init(view)
    for round in range(1, 7):
        state = policy.observe(state, view._replace(round=round), feedback(view, cohort_of(list(range(20))), [1] * 20))
    assert state["percentile"].tolist() == [35]  # utility was flat in rounds 3 to 6
    for round, exploited in ((2, 1), (200, 10)):  # floor(13 x (1 - 0.9 x 0.98^2)), floor(13 x 0.8)
        cohort = policy.select(state, view._replace(round=round), Key(0))
        assert (len(cohort.clients), int((cohort.clients < 20).sum())) == (13, exploited)
    assert policy.plan(state, view, cohort, None, Key(0)).quorum.tolist() == [10]


def test_fedbalancer_keeps_the_hard_samples_that_fit():
    policy, view = POLICIES["fedbalancer"](), make_view([[6], [6], [6]], 3, speeds=[2, 1, 0.25])
    state = policy.init(view)
    assert state["first_deadline"].tolist() == approx([1.5 * (3 + 6 + 24) / 3])
    state |= {"first_deadline": real([4]), "threshold": real([2])}
    samples = Samples(torch.arange(18) // 6, real([0, 0, 0, 0, 0, 0, 3, 0, 2, 0, 0, 0, 0, 1, 0, 0, 0, 0]))
    plan = policy.plan(state, view, cohort_of([0, 1, 2]), samples, Key(0))
    keep = plan.keep.view(3, 6)
    assert keep.sum(1).tolist() == [6, 4, 1] and keep[1, 0] and keep[1, 2] and keep[2, 1] and plan.partial


def test_fedbalancer_deadline_and_threshold_control():
    policy, view = (
        POLICIES["fedbalancer"](window=1, min_finish=0),
        make_view([[6]] * 4, 4, speeds=[3, 2, 1.5, 0.1], epochs=2),
    )
    cohort, state = cohort_of([0, 1, 2, 3]), policy.init(view)
    for scale in (2, 1):  # the loss falls, so the threshold rises and the deadline shrinks
        samples = Samples(torch.arange(24) // 6, scale * real([1, 2, 3, 4, 5, 6] * 4))
        state = policy.observe(state, view, feedback(view, cohort, [1] * 4, deadline=10, sample_losses=samples))
    assert state["threshold"].tolist() == approx([1 + 0.05 * (5 - 1)])
    assert state["reward"][0].tolist() == approx([math.sqrt(6 * 91)])
    assert policy.deadlines(state, view, cohort).tolist() == approx([4 + 0.95 * (8 - 4)])  # of epochs of 2, 3, 4 and 60


def test_fedbalancer_keeps_its_first_deadline_with_a_step_of_zero():
    policy, view = POLICIES["fedbalancer"](deadline_step=0), make_view([[6]] * 2, 2, speeds=[3, 1], epochs=2)
    cohort, samples = cohort_of([0, 1]), Samples(torch.arange(12) // 6, real([1] * 12))
    state = policy.observe(policy.init(view), view, feedback(view, cohort, [1, 1], deadline=20, sample_losses=samples))
    assert policy.deadlines(state, view, cohort).tolist() == approx(
        [2.5 * (2 + 6) / 2]
    )  # two epochs and a forward pass


@pytest.mark.parametrize(("late_reports", "rewards", "threshold"), [(False, [6, 6, 6], 3), (True, [6, 2, 6], 1.5)])
def test_fedbalancer_hears_a_late_client_only_if_asked(late_reports, rewards, threshold):
    """The first client completes, the second is late, and the third drops out before the deadline."""
    policy, view = POLICIES["fedbalancer"](late_reports=late_reports), make_view([[2]] * 3, 3, speeds=[1, 0.1, 1])
    samples = Samples(torch.arange(6) // 2, real([3, 3, 1, 1, 9, 9]))
    heard = feedback(view, cohort_of([0, 1, 2]), [3, NAN, NAN], deadline=10, sample_losses=samples)
    state = policy.observe(policy.init(view) | {"threshold_ratio": real([0.5])}, view, heard)
    assert state["reward"][:, 0].tolist() == approx(rewards) and state["threshold"].tolist() == approx([threshold])


def test_fedbalancer_simple():
    policy = POLICIES["fedbalancer-simple"](keep_easy=0)
    view = make_view([[10, 10], [20, 5], [30, 30], [40, 40], [50, 50]], 5, costs=[1, 4], round=25)
    assert float(policy.candidates(view, Key(0))[1]) == approx(42)
    assert sorted(policy.select({}, view, Key(0)).clients.tolist()) == [0, 1, 2, 3]
    view = view._replace(losses=real([[1, 2], [9, 3], [4, 5], [6, 7], [8, 10]]))
    state = policy.observe({}, view, feedback(view, cohort_of([0]), [1]))
    assert float(state["threshold"]) == approx(1 + 0.5 * (8.2 - 1))
    assert policy.plan(state, view, cohort_of([0, 1]), None, Key(0)).keep.tolist() == [False] * 10 + [True] * 20


def test_fairhetero_simple_weighs_groups_by_their_loss():
    policy, view = POLICIES["fairhetero-simple"](), make_view([[10]] * 3, 3, speeds=[0.3, 0.4, 0.75])
    plan = policy.plan({}, view, cohort_of([0, 1, 2]), None, Key(0))
    assert (plan.group.tolist(), plan.loss_power.tolist()) == ([0, 0, 2], [1, 1, 0.2])
    # Updates of 1, 2 and 8 with losses 1, 3 and 1: the slow group's mean is 1.75, and it counts twice.
    updates = Updates(
        torch.tensor([[10 * 1 + 30 * 2.0], [0], [80]]), plan.group, real([10, 30, 10]), real([1, 3, 1]), None, 1
    )
    assert policy.combine(torch.zeros(1), {}, updates).tolist() == approx([(2 * 1.75 + 8) / 3])


SHAPES = {"a": torch.Size([2, 1]), "bias": torch.Size([2]), "b": torch.Size([1, 2])}


def test_fairhetero_narrows_and_without_q_takes_the_mean_of_group_means():
    policy, params = POLICIES["fairhetero"](q=0, group_q=0, widths=(1, 0.5)), torch.ones(6)
    assert policy.send(params, SHAPES).tolist() == [[1] * 6, [1, 0, 1, 0, 1, 0]]
    assert policy.init(make_view([[1]] * 4, 1, speeds=[1, 4, 2, 3]))["group"].tolist() == [1, 0, 1, 0]
    sums = torch.tensor([[4.0] * 6, [6.0] * 6])  # two clients in the first group, one in the second
    updates = Updates(sums, torch.tensor([0, 0, 1]), real([1] * 3), real([1, 2, 3]), real([1] * 3), 0.1)
    assert policy.combine(params, SHAPES, updates).tolist() == approx([4, 2] * 3)
    alone = Updates(sums * torch.tensor([[0], [1]]), torch.tensor([1]), real([1]), real([3]), real([1]), 0.1)
    assert policy.combine(params, SHAPES, alone).tolist() == approx([6, 0] * 3)
    with pytest.raises(VmflError, match="'c' breaks it"):
        policy.send(torch.ones(11), SHAPES | {"b": torch.Size([2, 2]), "c": torch.Size([1, 3])})


def test_fairhetero_with_q():
    # One client with loss 2 moves a weight of 2 by -0.5 at rate 0.5, so e = 1, S = 4 and V = 2.
    updates = Updates(torch.tensor([[-1.0]]), torch.tensor([0]), real([2]), real([2]), real([0.5]), 0.5)
    found = POLICIES["fairhetero"](q=3, group_q=1, widths=(1,)).combine(
        torch.tensor([2.0]), {"w": torch.Size([1, 1])}, updates
    )
    assert found.tolist() == approx([-4 * 2 / (2 * 4 / 4 + 4 * (1 / 4 + 2 * 2))])


@pytest.mark.parametrize(
    ("total", "expected"), [(-1, [0, 0, 0, 0]), (1, [0.1, 0, 0.3, 0.6]), (2, [0.25, 0, 0.75, 1]), (9, [1, 0, 1, 1])]
)
def test_water_fill(total, expected):
    assert tools.water_fill(real([1, 0, 3, 6]), real([1] * 4), total).tolist() == approx(expected)
