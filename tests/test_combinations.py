"""Any combination of methods is refused with a reason, or is the same alone, in a sweep and after a resume."""

import random

import pytest
from same import assert_same_run
from torch import nn

import vmfl
from vmfl.aggregation import AGGREGATORS
from vmfl.aggregation.server import SERVER_RULES
from vmfl.algorithms import ALGORITHMS
from vmfl.policies import POLICIES
from vmfl.transforms.faults import FAULTS


def two_layers():
    return nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))


def drawn(number):
    """Every algorithm has its turns. Each other choice is often the default, so that most draws can run."""
    draw = random.Random(number)

    def maybe(chance, options, default=None):
        return draw.choice(options) if draw.random() < chance else default

    private = draw.random() < 0.3
    return {
        "algorithm": [*ALGORITHMS][number % len(ALGORITHMS)],
        "policy": maybe(0.1 if private else 0.5, [*POLICIES], draw.choice(["multifedavg", "poisson", "round-robin"])),
        "privacy": {"clip": 0.3, "noise": 0.3, "adaptive": draw.random() < 0.5, "count_noise": 1} if private else None,
        "aggregator": maybe(0.1 if private else 0.5, [*AGGREGATORS], "mean"),
        "faulty": maybe(0.5, [*FAULTS]),
        "compression": maybe(0.4, [{"name": "topk", "ratio": 0.3}, "qsgd"]),
        "server": maybe(0.4, [*SERVER_RULES], "fedavg"),
        "asynchrony": maybe(0.25, [{"name": "fedbuff", "buffer": 5}, "fedasync"]),
        "devices.dropout": maybe(0.3, [0.1], 0),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("number", range(28))
@pytest.mark.slow(every=6)
def test_a_drawn_combination(train, small, tmp_path, number, device):
    models = {"tasks.a.model": f"{__file__}:two_layers", "tasks.b.model": f"{__file__}:two_layers"}
    settings = {"clients": 16, "per_round": 12, "rounds": 4, "eval": {"every": 2, "holdout": 0.2}, "device": device}
    settings |= models | drawn(number) | {"engine.fast": number % 3 == 0 or device == "cuda"}
    try:
        alone = train(settings)
    except vmfl.VmflError as error:
        assert any(words in str(error) for words in (":", "so does", "sends no", "start from", ", since"))
        assert not [*tmp_path.glob("run*/metrics.csv")]
        return
    assert alone.status == "finished" and not any(own["fallbacks"] for own in alone.summary["audit"].values())
    resumed = vmfl.resume(train(settings | {"rounds": 2}).folder, {"rounds": 4}, quiet=True)
    assert_same_run(resumed, alone)
    assert resumed.clients.equals(alone.clients)
    sweep = vmfl.sweep(small, settings, seeds=[1, 0], out=tmp_path / "sweep", quiet=True)
    assert_same_run(sweep.runs[1], alone, atol=1e-4)
