import itertools

import pytest
import torch
from pytest import approx
from test_policies import cohort_of, feedback, make_view, pairs, real

import vmfl
from vmfl import fpc
from vmfl.policies import POLICIES, checks, fair_targets, label_balance, tools
from vmfl.utils.keys import Key

Proportional = POLICIES["proportional"]


def play(policy, view, rounds, availability=1):
    """The counts of selections after so many rounds, and each round's cohort."""
    state, history, has_data = policy.init(view), [], view.eligible
    for round in range(1, rounds + 1):
        there = Key(round).uniform(len(has_data), 1) < availability
        view = view._replace(round=round, eligible=has_data & there)
        cohort = checks.cohort(policy.select(state, view, Key(round)), view)
        state = policy.observe(state, view, feedback(view, cohort, [1] * len(cohort.clients)))
        view = view._replace(counts=tools.put(view.counts, cohort, cohort.of(view.counts) + 1))
        history.append(cohort)
    return view.counts, history


def uneven(clients, slots, costs, rounds, seed=0):
    sizes = (5 + 50 * Key(seed).uniform(clients, len(costs))).long()
    speeds = 0.2 + 1.8 * Key(seed).split("speeds").uniform(clients)
    return make_view(sizes, slots, speeds.tolist(), costs, rounds=rounds)


def test_without_a_floor_it_gives_the_reference_shares_and_reads_no_labels():
    view = make_view([[10, 10]] * 3, 1, speeds=[1, 1, 2], costs=[1, 4], label_counts=())
    policy = Proportional(floor=0)
    assert play(policy, view, 100)[0].tolist() == [[20, 5], [20, 5], [40, 10]]
    assert not policy.probes(1) and policy.plan({}, view, cohort_of([0]), None, Key(0)) == vmfl.Plan()


def test_a_costly_task_is_lifted_to_its_floor_and_finishes_with_full_cohorts():
    view = make_view([[10, 10]] * 20, 8, speeds=[1] * 10 + [2] * 10, costs=[1, 9])
    # A tenth of 8/30 and 16/30 a round, and 1.2 extra slots shared 1 to 8: rate x speed squared.
    assert fair_targets.rates(view, 0.5)[[0, 10], 1].tolist() == approx([8 / 300 + 0.12 / 9, 16 / 300 + 0.96 / 9])
    counts, history = play(Proportional(), view, 100)
    assert counts.sum(0).tolist() == approx([600, 200], abs=10)
    assert [int(cohort.tasks.sum()) for cohort in history[85:]] == [4] * 15


def test_the_floor_holds_with_far_more_clients_than_selections():
    counts, _ = play(Proportional(), uneven(3000, 8, [1, 9], 20), 20)
    assert counts.sum(0).tolist() == [120, 40]


def test_clients_whose_labels_complement_each_other_work_together():
    labels = torch.tensor([[10, 0]] * 4 + [[0, 10]] * 4)
    view = make_view([[10]] * 8, 2, label_counts=(labels,))
    assert all(labels[cohort.clients].sum(0).tolist() == [10, 10] for cohort in play(Proportional(), view, 8)[1])


@pytest.mark.parametrize("seed", range(3))
def test_the_targets_score_about_as_high_as_any_table_with_their_sum(seed):
    view = uneven(3, 1, [1, 2], 9, seed)
    targets = fair_targets.whole_selections(fair_targets.rates(view, 0), view, 9)
    total = int(targets.sum())
    cuts = torch.tensor(list(itertools.combinations_with_replacement(range(total + 1), 5)))
    ends = torch.tensor([[0, total]]).expand(len(cuts), 2)
    every_table = cuts.diff(prepend=ends[:, :1], append=ends[:, 1:]).reshape(-1, 3, 2)
    best = fpc.from_counts(every_table, view.reference).mean.max().item()
    assert 9 <= total <= 11 and fpc.from_counts(targets, view.reference).mean.item() == approx(best, abs=0.01)


def test_a_run_fills_every_slot_and_scores_as_its_targets_do():
    view = uneven(60, 8, [2, 3, 4], 40)  # no task is near its floor, which would overrule the targets
    counts, history = play(Proportional(), view, 40)
    planned = fpc.from_counts(Proportional().init(view)["targets"], view.reference)
    assert {len(cohort.clients) for cohort in history} == {8}
    assert fpc.from_counts(counts, view.reference).mean.item() == approx(planned.mean.item(), abs=0.005)


def test_slots_that_a_task_cannot_use_go_to_the_others():
    view = make_view([[10, 1000]] + [[10, 0]] * 9, 6)
    assert {len(cohort.clients) for cohort in play(Proportional(), view, 10)[1]} == {6}


def test_while_some_are_away_a_client_past_its_share_rests_unless_half_the_slots_need_it():
    policy, view = Proportional(), make_view([[10]] * 8, 4, round=5, counts=torch.tensor([[0] * 4 + [4] * 4]).T)

    def selected(there):
        eligible = torch.isin(torch.arange(8), torch.tensor(there))[:, None]
        return sorted(policy.select(policy.init(view), view._replace(eligible=eligible), Key(0)).clients.tolist())

    assert selected([0, 1, 2, 4, 5]) == [0, 1, 2]
    assert selected([0, 5, 6, 7]) == [0, 5]


def test_resting_raises_fpc_above_what_full_rounds_could_reach():
    view = uneven(30, 9, [1], 100)
    counts, _ = play(Proportional(), view, 100, availability=0.4)
    full_rounds = tools.water_fill(view.reference.inter, real([0.4] * 30), 9)
    assert fpc.from_counts(counts, view.reference).inter > fpc.alignment(full_rounds / 9, view.reference.inter)


def test_weights_by_hand():
    """Two clients hold class 0 and one holds class 1, of two equally common classes."""
    labels = torch.tensor([[10, 0], [10, 0], [0, 10], [0, 10]])
    policy, view = Proportional(), make_view([[10]] * 4, 3, label_counts=(labels,))
    state, cohort = policy.init(view), cohort_of([0, 1, 2])
    assert policy.plan(state, view, cohort, None, Key(0)).weight.tolist() == approx([7.5, 7.5, 15])
    assert Proportional(reweight=False).plan(state, view, cohort, None, Key(0)) == vmfl.Plan()

    # The client with class 1 drops out, so the next round makes up for it.
    state = policy.observe(state, view, feedback(view, cohort, [1, 1, torch.nan]))
    assert state["recent"][0].tolist() == approx([7.5, 0])
    weights = policy.plan(state, view, cohort, None, Key(0)).weight
    assert weights.tolist() == approx([5.625, 5.625, 18.75], abs=0.05)  # 7.5 + 2 x 5.625 = 18.75


def test_with_equal_labels_a_weight_is_samples_times_bounded_squared_work():
    policy, view = Proportional(), make_view([[2, 5], [12, 5], [16, 5], [9, 7]], 4)
    weights = policy.plan(policy.init(view), view, cohort_of([0, 1, 2, 3], [0, 0, 0, 1]), None, Key(0)).weight
    unscaled = real([2 * 0.5, 12 * 1.2**2, 16 * 2])
    assert weights.tolist() == approx([*(30 * unscaled / unscaled.sum()).tolist(), 7])


def test_tasks_may_have_different_numbers_of_classes():
    stacked = label_balance.side_by_side([torch.tensor([[1, 2]]), torch.tensor([[3, 4, 5]])])
    assert stacked.tolist() == [[[1, 2, 0]], [[3, 4, 5]]]


def test_only_in_the_finish_does_a_small_cohort_take_a_shorter_step():
    policy, view = Proportional(), make_view([[10, 10]] * 12, 8)
    state, cohort = policy.init(view), cohort_of([0, 1, 2, 3, 4, 5], [0, 1, 1, 1, 1, 1])
    assert policy.plan(state, view._replace(round=85), cohort, None, Key(0)).scale is None
    assert policy.plan(state, view._replace(round=86), cohort, None, Key(0)).scale.tolist() == [0.25, 1]


def test_a_plans_scale_is_a_factor_on_each_tasks_update(train):
    class Halving(POLICIES["multifedavg"]):
        def plan(self, state, view, cohort, samples, key):
            return vmfl.Plan(scale=real([0.5, 1]))

    scaled = train({"policy": Halving(), "rounds": 2})
    slower_server = train({"tasks.a.server": {"name": "fedavg", "lr": 0.5}, "rounds": 2})
    for task in "ab":
        torch.testing.assert_close(scaled.state_dict(task), slower_server.state_dict(task))


def test_a_state_from_an_earlier_version_or_a_shorter_run_is_planned_afresh():
    policy, view = Proportional(), uneven(12, 4, [1, 9], 60)
    earlier = {"minor": torch.tensor([False, True]), "rates": view.reference.intra, "recent1": real([3])}
    expected = policy.select(policy.init(view), view, Key(0))
    for state in (earlier, policy.init(view._replace(rounds=30))):
        assert pairs(policy.select(state, view, Key(0))) == pairs(expected)
        observed = policy.observe(state, view, feedback(view, expected, [1] * 4))
        assert torch.equal(observed["targets"], policy.init(view)["targets"])


def test_the_choice_can_be_vmapped_over_runs():
    policy, view = Proportional(), uneven(20, 6, [1, 3, 8], 40)._replace(round=9)
    state = policy.init(view)
    counts = torch.stack([play(policy, view, 8, availability)[0] for availability in (1, 0.4)])
    eligible = torch.stack([view.eligible, view.eligible & (torch.arange(20) % 2 == 0)[:, None]])

    def choose(counts, eligible):
        return policy.choose(state, view._replace(counts=counts, eligible=eligible))

    for run, (candidates, chosen) in enumerate(zip(*torch.vmap(choose)(counts, eligible), strict=True)):
        alone = choose(counts[run], eligible[run])
        assert chosen.any() and torch.equal(chosen, alone[1]) and torch.equal(candidates, alone[0])
