import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import plain_client
from pytest import approx
from same import assert_same_run
from torch import nn

import vmfl
from vmfl import fpc
from vmfl.config.loading import configure
from vmfl.experiment import loop
from vmfl.policies import POLICIES


def own_clients(x, y, owners, model, **task):
    """Every client trains in every round, on all its data as one batch."""
    data = {"x_train": x, "y_train": y, "client_train": owners, "x_test": x, "y_test": y}
    settings = {"participation": 1, "rounds": 1, "partition": "natural", "device": "cpu"}
    return settings | {"local": {"batch_size": 100, "lr": 0.1}, "tasks": {"t": {"data": data, "model": model, **task}}}


def random_clients(sizes):
    torch.manual_seed(0)
    owners = torch.repeat_interleave(torch.tensor(sizes))
    return torch.randn(len(owners), 4), torch.arange(len(owners)) % 3, owners


@pytest.mark.parametrize("local", [{}, {"momentum": 0.5, "weight_decay": 0.1, "prox_mu": 0.3}, {"optimizer": "adam"}])
def test_whole_rounds_match_a_plain_loop(train, local):
    x, y, owners = random_clients([5, 20, 11])
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    result = train({"rounds": 3, "local": {"epochs": 2, "lr_decay": 0.5, **local}}, own_clients(x, y, owners, model))
    options = {"adam": True} if "optimizer" in local else local
    expected = copy.deepcopy(model)
    for round in range(3):
        trained = [
            plain_client(copy.deepcopy(expected), x, y, [owners == k] * 2, lr=0.1 * 0.5**round, **options)[0]
            for k in range(3)
        ]
        states = [client.state_dict() for client in trained]
        expected.load_state_dict(
            {name: (5 * a + 20 * states[1][name] + 11 * states[2][name]) / 36 for name, a in states[0].items()}
        )
    torch.testing.assert_close(result.state_dict("t"), dict(expected.state_dict()), atol=1e-5, rtol=0)
    assert result.final["t/loss"] == approx(F.cross_entropy(expected(x), y).item(), rel=1e-4)
    assert result.final["accuracy"] == approx((expected(x).argmax(1) == y).double().mean().item())
    assert result.metrics["samples"].tolist() == [72] * 3


@pytest.mark.parametrize("server", ["fedavg", "fedadam", "fedavgm"])
def test_buffers_are_averaged_whatever_the_server_rule(train, server):
    x = torch.cat([torch.tensor([-1.0, 1]).repeat(5), torch.tensor([3.0, 5]).repeat(15)])[:, None]
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 2))
    config = own_clients(x, torch.arange(40) % 2, (torch.arange(40) >= 10).long(), model)
    state = train({"server": server, "rounds": 3, "eval.batchnorm": "averaged"}, config).state_dict("t")
    assert state["0.running_mean"].item() == approx(3)
    assert state["0.running_var"].item() == approx((10 * 10 / 9 + 30 * 30 / 29) / 40)
    assert state["0.num_batches_tracked"].dtype == torch.int64 and state["0.num_batches_tracked"] == 3


def test_without_updates_a_model_and_its_optimiser_stay_as_they_are(train):
    class OnlyFirst(vmfl.Policy):
        def select(self, state, view, key):
            return vmfl.Cohort(torch.tensor([0]), torch.tensor([int(view.round == 1)]))

    early, late = (train({"policy": OnlyFirst, "server": "fedadam", "partition": "iid", "rounds": r}) for r in (1, 4))
    torch.testing.assert_close(late.state_dict("b"), early.state_dict("b"), atol=0, rtol=0)
    servers = [torch.load(run.folder / "checkpoint.pt")["state"]["servers"][1] for run in (early, late)]
    torch.testing.assert_close(*servers, atol=0, rtol=0)

    dropped = train({"devices.dropout": 1, "server": "fedavgm", "eval.every": 1})
    assert dropped.metrics["a/loss"].nunique() == 1 and set(dropped.selections["status"]) == {"dropped"}
    assert dropped.clients["selections"].sum() == 24  # FPC counts them all the same


def test_an_update_that_is_not_finite_is_left_out_and_reported(train):
    x, y, owners = random_clients([6, 6, 6])
    x[owners == 1] *= 1e30
    model = nn.Linear(4, 3)
    config = own_clients(x, y, owners, model)
    config["tasks"]["t"]["data"] |= {"x_test": x[:6], "y_test": y[:6]}
    result = train({"local.epochs": 3}, config)
    assert result.selections.sort_values("client")["status"].tolist() == ["completed", "diverged", "completed"]
    assert (result.status, result.summary["diverged_updates"]) == ("finished", 1)
    healthy = [plain_client(copy.deepcopy(model), x, y, [owners == k] * 3, lr=0.1)[0].weight.detach() for k in (0, 2)]
    torch.testing.assert_close(result.state_dict("t")["weight"], sum(healthy) / 2)


def test_a_run_that_diverges_says_so(train, caplog):
    result = train({"local.lr": 1e30, "tasks.a.model": "mlp", "rounds": 50})
    assert result.status == "diverged" and len(result.metrics) < 10 and "diverged" in caplog.text


def test_evaluation_does_not_change_training(train):
    often, seldom = (train({"eval.every": every, "policy": {"name": "fedfairmmfl", "by": "error"}}) for every in (1, 5))
    torch.testing.assert_close(often.state_dict("a"), seldom.state_dict("a"), atol=0, rtol=0)
    assert seldom.metrics.dropna(subset="accuracy")["round"].tolist() == [5, 6]


@pytest.mark.parametrize(("share", "clients", "slots"), [(1.0, 10, 10), (0.29, 100, 29), (0.001, 40, 1)])
def test_participation(small, share, clients, slots):
    assert configure(small, {"participation": share}).slots(clients) == slots


def test_the_same_seed_gives_the_same_bits_and_another_shares_nothing(train):
    def model():
        return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 3))

    torch.manual_seed(5)
    generator = torch.get_rng_state()
    first, again, other = (train({"tasks.a.model": model, "seed": seed}) for seed in (0, 0, 1))
    assert_same_run(again, first)
    assert torch.equal(torch.get_rng_state(), generator)
    cohorts = [{tuple(own) for _, own in run.selections.groupby("round")["client"]} for run in (first, other)]
    assert not cohorts[0] & cohorts[1] and not set(first.clients["speed"]) & set(other.clients["speed"]) - {0.2, 2.0}


def test_no_dropout_at_evaluation(train):
    x, y, owners = random_clients([30])
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 3))
    result = train({"local.lr": 0}, own_clients(x, y, owners, model))
    assert result.final["t/loss"] == approx(F.cross_entropy(model.eval()(x), y).item())


def test_hold_out_scores_are_weighted_by_data_size(train):
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0])})  # always says class 0
    owners = (torch.arange(40) >= 30).long()
    final = train({"local.lr": 0, "eval.holdout": 0.2}, own_clients(torch.ones(40, 1), owners, owners, model)).final
    names = "accuracy", "client_mean", "client_std", "client_worst", "test_accuracy"
    assert [final[f"t/{name}"] for name in names] == approx([0.75, 0.5, 0.5, 0, 0.75])
    assert final["samples"] == 32


def test_the_files_agree_with_each_other(train):
    result = train({"local.epochs": 2})
    clients, selections = result.clients, result.selections
    joined = selections.merge(clients, on=["client", "task"], suffixes=("", "_held"))
    assert (joined["samples"] == 2 * joined["samples_held"]).all()
    np.testing.assert_allclose(joined["duration"], joined["cost"] * joined["samples"] / joined["speed"])
    np.testing.assert_allclose(result.metrics["sim_time"], selections.groupby("round")["duration"].max().cumsum())
    selected = torch.zeros(6, 10, 2)
    selected[
        selections["round"].to_numpy() - 1,
        selections["client"].tolist(),
        (selections["task"] == "b").astype(int).tolist(),
    ] = 1
    sizes, speeds = (
        torch.tensor(clients["samples"].to_numpy()).view(10, 2),
        torch.tensor(clients["speed"].to_numpy())[::2],
    )
    np.testing.assert_allclose(
        result.metrics["fpc_mean"], fpc.from_selections(selected, sizes, speeds, torch.tensor([1, 4])).mean
    )
    scored = vmfl.score(result.folder / "selections.csv", result.folder / "clients.csv")
    assert scored.fpc_mean == approx(result.final["fpc_mean"])
    assert_same_run(train(None, result.folder / "config.yaml"), result)


def test_cost_defaults_to_measured_flops(train):
    assert train({"tasks.a.cost": None, "tasks.b.cost": None, "rounds": 1}).clients["cost"][0] == 2 * 8 * 3


def test_schedule_selects_as_training_does(train, small, tmp_path):
    scheduled, trained = vmfl.schedule(small, out=tmp_path / "s", quiet=True), train()
    columns = ["samples", "sim_time", "fpc_inter", "fpc_intra"]
    assert scheduled.metrics[columns].equals(trained.metrics[columns]) and scheduled.metrics["accuracy"].isna().all()
    with pytest.raises(vmfl.VmflError, match="needs `vmfl train`"):
        vmfl.schedule(small, {"policy": "oort"}, out=tmp_path / "t")


def test_multifedavg_has_the_fairness_of_the_papers_setting(tmp_path):
    """On labels with CIFAR-10's class sizes and made-up uneven ones for 43 classes, against an independent replay."""
    uneven = np.repeat(np.arange(43), np.geomspace(210, 2400, 43).astype(int))[:39_209]
    labels = {"cifar10": np.arange(50_000) % 10, "gtsrb": uneven}
    changes = {}
    for name, y in labels.items():
        x = np.zeros((len(y), 1, 1, 3), np.uint8)
        changes[f"tasks.{name}.data"] = {"x_train": x, "y_train": y, "x_test": x[:1], "y_test": y[:1]}
    results = vmfl.sweep(
        "fpc", changes, grid={"partition.alpha": [0.1, 1]}, seeds=8, training=False, out=tmp_path / "s", quiet=True
    ).results
    means = results.groupby("partition.alpha")[["fpc_inter", "fpc_intra"]].mean()
    assert means["fpc_inter"].tolist() == approx([0.545, 0.645], abs=0.045)  # three standard errors
    assert means["fpc_intra"].tolist() == approx([0.563, 0.541], abs=0.02)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.slow(every=2)
def test_every_policy_learns_on_one_task_with_unreliable_devices(train, name):
    devices = {"availability": 0.8, "dropout": 0.1, "bandwidth": 100}
    policy = {"name": name, "q": 1} if name == "fairhetero" else name
    result = train(
        {"policy": policy, "tasks.b": None, "devices": devices, "deadline": 120, "rounds": 15, "partition": "iid"}
    )
    assert result.final["accuracy"] > 0.7
    assert result.metrics["sim_time"].diff().max() <= 120 + 1e-9
    assert (result.selections.query("status == 'completed'")["duration"] <= 120 + 1e-6).all()


def test_a_rounds_updates_are_freed_before_the_next_round(train, monkeypatch):
    advance, earlier, alive = loop.advance, [], []

    def watched(*arguments):
        alive.extend(rows() is not None for rows in earlier)
        played, returned = advance(*arguments)
        (pieces,) = returned.sums[0].pieces.values()
        earlier[:] = [weakref.ref(pieces[0].tensors["rows"][0])]
        return played, returned

    monkeypatch.setattr(loop, "advance", watched)
    train({"aggregator": "median", "rounds": 3, "tasks.b": None})
    assert alive == [False, False]


def test_memory_is_flat_in_rounds_and_in_runs(train):
    def tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    counts = []

    class Counting(POLICIES["multifedavg"]):
        def observe(self, state, view, feedback):
            if view.round in (20, 80):
                counts.append(tensors())
            return state

    train({"policy": Counting, "rounds": 80, "eval.every": 10, "tasks.b": None})
    assert abs(counts[1] - counts[0]) <= 5
    before = tensors()
    for seed in range(8):
        train({"rounds": 1, "seed": seed, "tasks.b": None})
    assert tensors() <= before + 5
