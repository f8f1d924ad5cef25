"""Robust aggregators, faulty clients, compression and asynchrony, against numbers worked out by hand."""

import numpy as np
import pytest
import torch
from methods import X, federation, network, toy, weight
from pytest import approx

import vmfl
from vmfl.aggregation.rows import mixed_with_neighbours
from vmfl.transforms.compression import Qsgd, TopK
from vmfl.transforms.faults import Gaussian, SignFlip

UPDATES = [0, 1, 3, 7, 100]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("aggregator", "expected"),
    [
        ("median", 3),
        ("trimmed-mean", 11 / 3),
        ("krum", 1),
        ("multi-krum", 2.75),
        ("geometric-median", 3),
        ({"name": "centered-clipping", "radius": 2}, 1.4),
        ({"name": "mean", "clip": 2}, (0 + 1 + 2 + 2 + 2) / 5),
        ({"name": "median", "mixing": True}, 2.75),
        ({"name": "mean", "mixing": True}, (4 * 2.75 + 27.75) / 5),
    ],
)
def test_robust_rules_by_hand(train, aggregator, expected, device):
    config = toy(UPDATES, sizes=[3, 1, 1, 2, 1], aggregator=aggregator, device=device)
    assert weight(train({"local.batch_size": 4}, config)) == approx(expected, rel=1e-5)


def test_more_robust_cases_by_hand(train):
    assert mixed_with_neighbours(torch.tensor(UPDATES).float()[:, None], 1)[:, 0].tolist() == [2.75] * 4 + [27.75]
    assert weight(train(config=toy([0, 1, 3, 7], aggregator="median"))) == 2
    # The geometric median of a triangle's corners sees each side at 120 degrees.
    triangle = toy([[-1, 0], [1, 0], [0, 5]], aggregator={"name": "geometric-median", "passes": 100})
    assert weight(train(config=triangle)) == approx([0, 3**-0.5], abs=1e-4)
    # The centre stays at 1.4, and round 2's updates lie -2.8, -1.8, 0.2, 4.2 and 97.2 from it.
    clipping = toy(UPDATES, aggregator={"name": "centered-clipping", "radius": 2}, rounds=2)
    assert weight(train(config=clipping)) == approx(1.4 + 1.4 + (-2 - 1.8 + 0.2 + 2 + 2) / 5)


@pytest.mark.parametrize(
    ("name", "expected"), [("median", 3), ("trimmed-mean", 11 / 3), ("krum", 1), ("multi-krum", 2.75)]
)
def test_an_update_that_is_not_finite_is_infinitely_far(train, name, expected):
    config = toy([0, 1, 3, 7, -3e38], aggregator=name)
    config["tasks"]["t"]["data"]["y_test"] = np.zeros((5, 1), np.float32)
    assert weight(train(config=config)) == approx(expected)


def test_a_users_own_aggregator(train):
    class Midrange(vmfl.Aggregator):
        def aggregate(self, state, updates, f):
            return state, (updates.amin(0) + updates.amax(0)) / 2

    assert weight(train(config=toy(UPDATES, aggregator=Midrange))) == 50


def test_a_cohort_too_small_for_f_leaves_the_model_as_it_was(train):
    result = train({"deadline": 2, "speeds": "constant"}, toy(UPDATES, sizes=[1, 1, 1, 1, 3], aggregator="krum"))
    assert (weight(result), result.summary["skipped_steps"]) == (0, 1)
    with pytest.raises(vmfl.VmflError, match="needs 7 updates to stand 2 faulty"):
        train(config=toy(UPDATES, aggregator={"name": "krum", "f": 2}))


def test_buffers_are_protected_too(train):
    config = federation(network(), per_round=5, rounds=1)
    config["tasks"]["t"]["data"]["x_train"] = torch.cat([1e4 * X[:9], X[9:-25]])
    assert train(config=config).state_dict("t")["1.running_var"].min() > 1e4
    assert train({"aggregator": "krum"}, config).state_dict("t")["1.running_var"].max() < 2


def with_faulty_third(honest, target, fault, **settings):
    """Three clients, of which the faulty one has `target`."""
    targets = [*honest]
    targets.insert(int(SignFlip(share=1 / 3).chosen(3, 0).argmax()), target)
    return toy(targets, faulty=fault | {"share": 1 / 3}, **settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("fault", "sent"),
    [
        ({"name": "sign-flip"}, -50),
        ({"name": "gaussian", "mean": 7, "std": 0}, 7),
        ({"name": "ipm"}, -4),
        ({"name": "alie"}, 4.121),
    ],
)
def test_faults_by_hand(train, fault, sent, device):
    config = with_faulty_third([1, 3], 50, fault, device=device)
    result = train(config=config)
    assert 3 * weight(result) - 4 == approx(sent, abs=1e-3)
    assert result.clients["faulty"].tolist() == (config["tasks"]["t"]["data"]["y_train"][:, 0] == 50).tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_label_flip_is_training_on_flipped_labels(train, device):
    config = federation(network(), device=device)
    found, data = train({"faulty": {"name": "label-flip", "share": 0.4}}, config), config["tasks"]["t"]["data"]
    faulty = torch.tensor(found.clients["faulty"].to_numpy()[data["client_train"]] > 0)
    data["y_train"] = torch.where(faulty, 2 - data["y_train"], data["y_train"])
    assert found.clients["faulty"].sum() == 2
    torch.testing.assert_close(found.state_dict("t"), train(config=config).state_dict("t"))


def test_the_last_clients_can_be_the_faulty_ones(train):
    assert weight(train(config=toy([1, 2, 4, 8], faulty={"name": "sign-flip", "last": 2}))) == (1 + 2 - 4 - 8) / 4
    with pytest.raises(vmfl.VmflError, match="only 2 clients"):
        train(config=toy([1, 2], faulty={"name": "sign-flip", "last": 3}))


def test_faulty_clients_follow_the_seed_and_gaussian_noise_has_its_moments():
    few, many = (SignFlip(share=share).chosen(100, 3) for share in (0.1, 0.3))
    assert (few.sum(), many.sum(), (few & many).sum()) == (10, 30, 10)
    assert (few != SignFlip(share=0.1).chosen(100, 4)).any()
    noise = Gaussian(mean=1, std=2).instead_of(torch.zeros(2, 50_000), torch.tensor([5, 6]))
    assert (noise.mean().item(), noise.std().item()) == approx((1, 2), abs=0.03)
    assert abs(torch.corrcoef(noise)[0, 1]) < 0.02


@pytest.mark.parametrize("device", DEVICES)
def test_top_k_with_error_feedback(train, device):
    """The update is (3, 2) in both rounds. It sends (3, 0) and then (0, 4), and keeps (3, 0)."""
    config = toy([[3, 2]], rounds=2, compression={"name": "topk", "ratio": 0.5}, device=device)
    result = train({"tasks.t.loss": lambda outputs, y: -(outputs * y).sum(1)}, config)
    assert weight(result) == [3, 4] and result.metrics["bytes_up"].tolist() == [5, 10]  # 33 bits
    assert torch.load(result.folder / "checkpoint.pt")["state"]["stores"][0]["tables"]["left out"][0].tolist() == [
        [3, 0]
    ]
    ties = torch.tensor([[1.0, -2, 2, 2, 3]], device=device)
    assert TopK(ratio=0.6).decoded(ties, None).tolist() == [[0, -2, 2, 0, 3]]


def test_top_k_of_everything_is_fedavg(train):
    found = train({"compression": {"name": "topk", "ratio": 1}})
    torch.testing.assert_close(found.state_dict("a"), train().state_dict("a"))


def test_qsgd():
    updates, keys = torch.tensor([[3.0, -4]]).repeat(20_000, 1), torch.arange(20_000) * 7919
    torch.testing.assert_close(Qsgd(levels=5).decoded(updates, keys), updates)
    coarse = Qsgd(levels=1).decoded(updates, keys)
    assert coarse.abs().unique().tolist() == [0, 5] and (coarse / 5).mean(0).tolist() == approx([0.6, -0.8], abs=0.015)
    assert Qsgd().decoded(torch.zeros(1, 200), keys[:1]).abs().sum() == 0
    assert Qsgd().bits(200) == 8 * 200 + 2 * 32


def asynchronous(targets, sizes, asynchrony, rounds, **settings):
    """A client takes as long as it has samples."""
    config = toy(targets, sizes, asynchrony=asynchrony, rounds=rounds, speeds="constant", **settings)
    return config | {"local": {"lr": 1, "batch_size": 100}}


@pytest.mark.parametrize("device", DEVICES)
def test_fedbuff_by_hand(train, device):
    """Clients 0 and 1 make three steps, at 2, 4 and 6. At 7, client 2 arrives three steps late, and client 0 at 8."""
    config = asynchronous([8, 8, 4], [2, 2, 7], {"name": "fedbuff", "buffer": 2}, 4, device=device)
    result = train(config=config)
    assert result.metrics[["sim_time", "staleness"]].values.tolist() == [[2, 0], [4, 0], [6, 0], [8, 1.5]]
    assert weight(result) == approx(8 + (4 / 2 + 0) / 2)
    flight = torch.load(result.folder / "checkpoint.pt")["state"]["flight"]
    assert [[*own] for own in flight["models"]] == [[3]]  # client 1 is still out with that version
    assert result.final["coverage"] == 1 and 0 < result.final["fpc_mean"] < 1


def test_fedasync_by_hand(train):
    """Client 0 takes the model half of the way to 4. Client 1 then arrives one step late, with a model at 4."""
    result = train(config=asynchronous([4, 4], [2, 3], {"name": "fedasync", "alpha": 0.5, "exponent": 1}, 2))
    assert weight(result) == approx(2.5)
    hinge = vmfl.aggregation.asynchrony.FedAsync(alpha=1, discount="hinge")
    assert hinge.weights(np.array([4, 5])).tolist() == approx([1, 1 / 11])


def test_fedbuff_with_equal_durations_is_fedavg(train):
    config = federation(network(), per_round=5, speeds="constant")
    config["tasks"]["t"] |= {"weighting": "uniform"}
    settings = {"partition": "iid", "clients": 4, "per_round": 4}
    found = train(settings | {"asynchrony": {"name": "fedbuff", "buffer": 4}}, config)
    torch.testing.assert_close(found.state_dict("t"), train(settings, config).state_dict("t"))


def test_an_asynchronous_run_ends_even_if_nobody_arrives(train):
    result = train({"asynchrony": {"name": "fedbuff", "buffer": 2}, "devices.dropout": 1})
    assert result.summary["untrained"] == ["a", "b"] and result.final["bytes_up"] == 0
