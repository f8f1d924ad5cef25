import numpy as np
import pytest
import torch
from methods import federation, network, toy, weight
from pytest import approx
from torch import nn

import vmfl
from vmfl.policies import MultiFedAvg
from vmfl.transforms.accounting import epsilon, noise_for
from vmfl.transforms.privacy import Privacy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDE = [[0] * 20_000] * 4  # every update is zero at first, so the weights show the noise alone


def test_the_accountants_values():
    assert epsilon("public", 1, 1, 1, 1e-5) == approx(4.377, abs=1e-3)
    assert epsilon("public", 2, 1, 4, 1e-5) == approx(4.377, abs=1e-3)
    assert 1.828 <= epsilon("poisson", 1, 0.01, 1000, 1e-5) < 1.84
    assert epsilon("poisson", 1, 0.01, 1000, 1e-5, tight=False) == approx(2.10, abs=0.01)
    assert epsilon("uniform", 1, 0.01, 1000, 1e-5) == approx(21.0, abs=0.05)
    assert noise_for(4.377, "public", 1, 1, 1e-5) == approx(1, abs=2e-3)


def test_a_tiny_delta_gets_the_renyi_bound():
    assert epsilon("poisson", 1, 0.3, 10, 1e-15) == epsilon("poisson", 1, 0.3, 10, 1e-15, tight=False)


def test_clipping_by_hand(train):
    """Two of the four clients are too slow, and the sum is divided by four all the same."""
    config = toy([[3, 4], [0, 0.5], [9, 9], [9, 9]], sizes=[1, 2, 9, 9], privacy={"clip": 1, "noise": 0})
    result = train({"deadline": 5, "speeds": "constant", "local.batch_size": 9}, config)
    assert weight(result) == approx([0.15, 0.325]) and "epsilon" not in result.metrics


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "deviation"),
    [
        ({}, 2 * 0.5 / 4),
        ({"policy": "poisson", "participation": 0.3}, 2 * 0.5 / 1.2),
        ({"devices.dropout": 1}, 2 * 0.5 / 4),  # an empty round
        ({"rounds": 4, "local.lr": 0}, 2 * 2 * 0.5 / 4),  # independent from round to round
        ({"privacy.noise_cohort": 100, "privacy.population": 10_000}, 2 * 0.5 / 100),
        ({"privacy.adaptive": True, "privacy.count_noise": 1.25}, 2 / 0.6 * 0.5 / 4),
    ],
)
def test_the_noise_as_measured_in_the_weights(train, settings, deviation, device):
    result = train(settings, toy(WIDE, privacy={"clip": 0.5, "noise": 2}, device=device))
    noise = np.array(weight(result)) / deviation
    assert (noise.mean(), noise.std()) == approx((0, 1), abs=0.025)  # 3.5 and 5 standard errors
    assert ("imagined_epsilon" in result.final) == ("privacy.population" in settings) == ("epsilon" not in result.final)


def test_adaptive_clipping_by_hand(train):
    assert Privacy(noise=1, adaptive=True).noises(1, 100) == approx((1.00504, 5), abs=1e-5)
    result = train(config=toy([0.01, 0.02], privacy={"noise": 0, "adaptive": True}))
    assert result.summary["privacy"]["clips"] == approx([0.09048], abs=1e-5)


def test_epsilon_follows_the_sampling_and_covers_all_tasks(train):
    private = {"privacy": {"clip": 1, "noise": 2}}
    spent = {name: train(private | {"policy": name}) for name in ("poisson", "multifedavg", "round-robin")}
    assert spent["poisson"].final["epsilon"] == epsilon("poisson", 2, 0.4, 6, 1e-5)
    assert spent["multifedavg"].final["epsilon"] == epsilon("uniform", 2, 0.4, 6, 1e-5)
    for result in (spent["round-robin"], train(private | {"devices.availability": 0.5})):
        visits = result.selections.groupby("client").size().max()
        assert result.final["epsilon"] == epsilon("public", 2, 1, visits, 1e-5)
    column = spent["poisson"].metrics["epsilon"]
    assert column.is_monotonic_increasing and column[0] >= epsilon("poisson", 2, 0.4, 1, 1e-5)


@pytest.mark.parametrize("stateful", [{"algorithm": "client-momentum"}, {"tasks.b.compression": "topk"}])
def test_a_fixed_cohort_hides_nothing_if_clients_remember_their_rounds(train, stateful):
    result = train({"privacy": {"clip": 1, "noise": 2}} | stateful)
    visits = result.selections.groupby("client").size().max()
    assert result.final["epsilon"] == epsilon("public", 2, 1, visits, 1e-5)


def test_a_target_epsilon_is_met_and_a_longer_run_spends_more(train):
    result = train({"privacy": {"clip": 1, "epsilon": 3}, "policy": "poisson"})
    noise = result.summary["privacy"]["noise"]
    assert 2.98 < result.final["epsilon"] <= 3
    longer = vmfl.resume(result.folder, {"rounds": 9}, quiet=True)
    assert longer.final["epsilon"] == epsilon("poisson", noise, 0.4, 9, 1e-5) > 3


def test_the_terminal_shows_epsilon_rounded_up(tmp_path, capsys):
    # The Gaussian mechanism with noise 1 has epsilon 4.377, and each of two clients sends and gets one float.
    private = toy([1, 2], policy="poisson", privacy={"clip": 1, "noise": 1})
    vmfl.train(private, out=tmp_path / "run")
    shown = capsys.readouterr().out
    assert "  epsilon 4.38 at delta 1e-05" in shown and "sent 8 bytes and received 8 bytes" in shown
    vmfl.sweep(private | {"sweep": {"seeds": 2}}, out=tmp_path / "sweep")
    assert capsys.readouterr().out.count("4.38") == 2


def test_poisson_sampling_has_its_mean_and_spread(small, tmp_path):
    settings = {"policy": "poisson", "participation": 0.25, "rounds": 400}
    sizes = vmfl.schedule(small, settings, out=tmp_path / "run", quiet=True).metrics[["a/slots", "b/slots"]]
    assert sizes.mean().tolist() == approx([1.25, 1.25], abs=0.2)
    assert sizes.sum(axis=1).var() == approx(10 * 0.25 * 0.75, rel=0.25)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        self.seen.add_(x.detach().mean(0) * self.training)
        return super().forward(x)


def test_nothing_leaves_a_client_unclipped(train):
    private = {"privacy": {"clip": 1e-9, "noise": 1}, "eval.batchnorm": "fresh"}
    assert not train(private, federation(Remembering())).state_dict("t")["seen"].any()
    found = train(private, federation(network(), algorithm="fedbn")).state_dict("t")
    torch.testing.assert_close(found, dict(network().state_dict()), atol=1e-7, rtol=0)


class Centring(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.centre = 0

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        return super().forward(x - self.centre)


class Misspelt(MultiFedAvg):
    sampling = "Uniform"


class ReadsLosses(MultiFedAvg):
    sampling = "public"
    needs_training = True


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tasks.a.model": Centring}, "from client to client, and `model.centre` changes"),
        ({"policy": Misspelt}, "one of poisson, uniform, public"),
        ({"policy": ReadsLosses}, "may select by losses"),
        ({"policy": "oort"}, "may select by losses"),
        ({"policy": "proportional"}, "use the policy poisson"),
        ({"policy": "fairhetero"}, "no guarantee under fairhetero"),
        ({"algorithm": "scaffold"}, "more than its clipped update"),
        ({"algorithm": "fednova"}, "more than its clipped update"),
        ({"aggregator": "median"}, "not a sum"),
        ({"faulty": "alie"}, "read the honest updates"),
        ({"asynchrony": "fedasync"}, "order of arrivals"),
        ({"tasks.a.model": lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))}, "use GroupNorm"),
        ({"tasks.a.normalize": True}, "clients' own mean"),
        ({"privacy.adaptive": True}, "count_noise"),
        ({"privacy.epsilon": 1}, "either noise or epsilon"),
    ],
)
def test_where_no_guarantee_holds_it_is_refused(train, settings, reason):
    with pytest.raises(vmfl.VmflError, match=reason):
        train({"privacy": {"clip": 1, "noise": 1}, "per_round": 8} | settings)


@pytest.mark.filterwarnings("ignore")
def test_the_numerical_bound_is_that_of_opacuss_own_class():
    accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    accountant.history = [(1.1, 0.1, 100)]
    assert epsilon("poisson", 1.1, 0.1, 100, 1e-5) == approx(accountant.get_epsilon(1e-5), abs=0.01)
