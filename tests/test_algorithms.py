"""Each client algorithm against numbers worked out by hand, and against a plain loop over several rounds."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from methods import (
    SIZES,
    TEST_OWNERS,
    X,
    Y,
    assert_same_weights,
    averaged,
    batches,
    cohorts,
    descend,
    federation,
    flat,
    network,
    set_flat,
    toy,
    weight,
)
from oracle import plain_client
from pytest import approx
from same import assert_same_run
from torch import nn
from torch.nn.utils import parameters_to_vector

import vmfl
from vmfl.algorithms import ALGORITHMS
from vmfl.algorithms.protocol import Batch, Step
from vmfl.engine.hooks import Pass
from vmfl.utils import keys

HALF = {"lr": 0.5, "batch_size": 1}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (toy([0, 4], algorithm="scaffold", local=HALF | {"epochs": 2}), 1.5),
        (toy([0, 4], algorithm="scaffold", local=HALF | {"epochs": 2}, rounds=2), (1.5 + 2.25) / 2),
        (toy([0, 4], algorithm={"name": "feddyn", "alpha": 1}, local=HALF), 2),
        (toy([0, 4], algorithm={"name": "feddyn", "alpha": 1}, local=HALF, rounds=2), 2),
        (toy([0], start=[1.0], algorithm={"name": "fedsam", "rho": 0.1}, local=HALF), 0.45),
        (toy([4], algorithm={"name": "fedprox", "mu": 1}, local=HALF | {"epochs": 2}), 2),
        # The updates are 4 and 3, so the averages are 1 and 0.75 x 1 + 0.25 x 3.
        (toy([4], algorithm={"name": "client-momentum", "beta": 0.75}, rounds=2), 1 + 1.5),
        # The losses are 2 and 8, so the step is (2 x 2 + 8 x 4) / ((4 + 2) + (16 + 8)).
        (toy([2, 4], algorithm="qfedavg"), 1.2),
    ],
)
def test_cases_worked_out_by_hand(train, config, expected):
    assert weight(train(config=config)) == approx(expected)


def test_fednova_by_hand(train):
    config = toy([2, 4], sizes=[1, 4], algorithm="fednova")
    assert weight(train({"tasks.t.weighting": "uniform"}, config)) == approx(3.75)
    one, params = torch.tensor(1.0), vmfl.Params(w=torch.tensor(2.9))
    client = type("Client", (), {"momentum": 0.9 * one, "lr": one, "prox_mu": 0 * one})
    reply = ALGORITHMS["fednova"]().finish(client, type("Trained", (), {"steps": 2 * one, "update": params}))
    assert (reply.message["steps"].item(), reply.update["w"].item()) == approx((2.9, 1))


def test_moons_term_by_hand():
    def term(to_global, to_previous):
        notes = {"global": torch.tensor([to_global]), "previous": torch.tensor([to_previous])}
        batch = Batch(None, None, torch.zeros(1), None, torch.tensor([[2.0, 0]]), None, lambda one: Pass(None, one))
        return ALGORITHMS["moon"]().loss(Step({}, notes, "train"), batch).item()

    assert term([3.0, 0], [0, 1.0]) == approx(0.1269, abs=1e-4)
    assert term([1.0, 1], [1.0, 1]) == approx(math.log(2))


def test_ditto_by_hand(train):
    """Round 1 takes the own model to 2 and the global one to 0. Round 2 adds 0.1 x ((20 - 2) - (2 - 0))."""
    result = train(config=toy([20, -20], algorithm="ditto", rounds=2, local={"lr": 0.1}))
    assert (weight(result), weight(result, 0), weight(result, 1)) == approx((0, 3.6, -3.6), abs=1e-6)


def pull(strength, anchor):
    return lambda module: strength / 2 * (parameters_to_vector(module.parameters()) - anchor).square().sum()


def sharpness_aware(module, x, y):
    F.cross_entropy(module(x), y).backward()
    gradient, nearby = parameters_to_vector(one.grad for one in module.parameters()), copy.deepcopy(module)
    set_flat(nearby, flat(module) + 0.1 * gradient / gradient.norm())
    for own, found in zip(
        module.parameters(), torch.autograd.grad(F.cross_entropy(nearby(x), y), [*nearby.parameters()]), strict=True
    ):
        own.grad = found


def contrastive(server, previous):
    def gradient(module, x, y):
        own = module[:-1](x)
        cosines = torch.stack([F.cosine_similarity(own, one.eval()[:-1](x).detach()) for one in (server, previous)], 1)
        (F.cross_entropy(module[-1](own), y) + F.cross_entropy(cosines / 0.5, 0 * y)).backward()

    return gradient


def plain_federation(name, result, server, momentum):
    """The global model after the rounds of `result`."""
    kept, control = {}, 0 * flat(server)
    for key, cohort in cohorts(result):
        x, clients, steps, losses, changes = flat(server), [], [], [], []
        for k in cohort:
            own, rows = kept.get(k, server if name == "moon" else 0 * x), result.partition("t")[k]
            losses.append(F.cross_entropy(server.eval()(X[rows]), Y[rows]).item())
            options = {
                "fedprox": lambda own=own, x=x: {"extra": pull(0.01, x)},
                "feddyn": lambda own=own, x=x: {"extra": pull(0.01, x - own)},
                "scaffold": lambda own=own, control=control: {"after": -0.1 * (control - own)},
                "fedsam": lambda: {"gradient": sharpness_aware},
                "moon": lambda own=own, server=server: {"gradient": contrastive(server, own)},
            }.get(name, dict)()
            clients.append(client := copy.deepcopy(server))
            steps.append(descend(client, batches(result, k, key, 2), momentum=momentum, **options))
            changes.append(-control - (flat(client) - x) / (steps[-1] * 0.1))
            kept[k] = client if name == "moon" else own + (changes[-1] if name == "scaffold" else flat(client) - x)
        weights = [1 if name in ("scaffold", "feddyn", "qfedavg") else SIZES[k] for k in cohort]
        server, updates = averaged(server, clients, weights), torch.stack([flat(one) - x for one in clients])
        p, loss = torch.tensor(weights) / sum(weights), torch.tensor(losses)
        if name == "scaffold":
            control = control + sum(changes) / 5
        elif name == "feddyn":
            set_flat(server, flat(server) + sum(kept.values()) / 5)
        elif name == "fednova":
            lengths = torch.tensor([float(sum(momentum**j for k in range(n) for j in range(k + 1))) for n in steps])
            set_flat(server, x + (p @ lengths) * (p / lengths) @ updates)
        elif name == "qfedavg":
            set_flat(server, x + 10 * loss @ updates / (100 * updates.square().sum(1) + 10 * loss).sum())
    return server


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["fedprox", "scaffold", "feddyn", "fednova", "fedsam", "moon", "qfedavg"])
@pytest.mark.parametrize(("batch_norm", "momentum"), [(True, 0), (False, 0.5)])
def test_against_a_plain_federation(train, name, batch_norm, momentum, device, caplog):
    model = network() if batch_norm else nn.Sequential(*(layer for i, layer in enumerate(network()) if i != 1))
    result = train({"local.momentum": momentum, "device": device}, federation(model, algorithm=name))
    assert_same_weights(result.state_dict("t"), plain_federation(name, result, model, momentum))
    assert result.summary["audit"]["t"]["level"] != "plain" and not caplog.records


def plain_personal(name, result, server):
    """Each client's own model after the rounds of `result`."""
    private = {"local-only": ("",), "fedper": ("3.",), "fedrep": ("3.",), "fedbn": ("1.",)}.get(name, ())
    own = [copy.deepcopy(server) for _ in SIZES]

    def received(k):
        client = copy.deepcopy(server)
        client.load_state_dict({n: t for n, t in own[k].state_dict().items() if n.startswith(private)}, strict=False)
        return client

    for key, cohort in cohorts(result):
        clients = [received(k) for k in cohort]
        for k, client in zip(cohort, clients, strict=True):
            if name == "fedrep":
                descend(client, batches(result, k, key, 1), only=client[3])
                descend(client, batches(result, k, key, 2, phase=1), only=client[:3])
            else:
                descend(client, batches(result, k, key, 2))
            if name == "ditto":
                descend(own[k], batches(result, k, key, 1), extra=pull(1, flat(server)))
            else:
                own[k] = client
        server = averaged(server, clients, [SIZES[k] for k in cohort], private)
    models = own if name == "ditto" else [received(k) for k in range(5)]
    for k, model in enumerate(models) if name == "finetune" else ():
        descend(model, batches(result, k, keys.derive(0, "tuning", 4), 1))
    return server, models


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["local-only", "finetune", "fedper", "fedrep", "fedbn", "ditto"])
def test_personal_models_and_their_scores(train, name, device, caplog):
    caplog.set_level("DEBUG", "vmfl")
    result = train({"per_round": 2, "device": device}, federation(network(), algorithm=name))
    server, models = plain_personal(name, result, network())
    assert_same_weights(result.state_dict("t"), server)
    losses, accuracies = [], []
    for k, model in enumerate(models):
        assert_same_weights(result.client_model("t", k), model)
        outputs, y = model.eval()(X[-25:][k == TEST_OWNERS]), Y[-25:][k == TEST_OWNERS]
        losses.append(F.cross_entropy(outputs, y).item())
        accuracies.append((outputs.argmax(1) == y).double().mean().item())
    assert result.clients["loss"].tolist() == approx(losses, rel=1e-3)
    assert result.clients["accuracy"].tolist() == approx(accuracies)
    assert (result.final["t/accuracy"], result.final["t/client_worst"]) == approx(
        (np.mean(accuracies), min(accuracies))
    )
    assert result.summary["scored_on"] == {"t": "clients' test data"} and not caplog.records


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"name": "fedper", "head": []}, "fedavg"),
        ("fedbn", "fedavg"),
        ({"name": "finetune", "epochs": 0}, "fedavg"),
        ({"name": "fedper", "head": "1"}, "local-only"),
        ({"name": "ditto", "lambda": 0}, "local-only"),
    ],
)
def test_limits_that_are_another_algorithm(train, one, other):
    found, expected = (train({"algorithm": given, "eval.holdout": 0.25}) for given in (one, other))
    np.testing.assert_allclose(found.clients["loss"], expected.clients["loss"], rtol=1e-4)
    assert found.final["accuracy"] == approx(expected.final["accuracy"])


@pytest.mark.accelerations
@pytest.mark.parametrize("name", ["moon", "fednova", "fedper", "fedrep", "ditto"])
@pytest.mark.parametrize("epochs", [1, 30])
@pytest.mark.slow(every=3)
def test_wide_layers_keep_their_fast_forms(train, name, epochs, caplog):
    """Few samples share a layer's weights, and many epochs go into its span."""
    x = torch.randn(120, 300, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    task = {"data": (x, x[:, :3].argmax(1)), "model": nn.Sequential(nn.Linear(300, 64), nn.Tanh(), nn.Linear(64, 3))}
    config = {
        "clients": 6,
        "per_round": 4,
        "rounds": 2,
        "partition": "iid",
        "eval": {"holdout": 0.2},
        "tasks": {"t": task},
    }
    config |= {"algorithm": name, "device": "cpu", "local": {"batch_size": 5, "epochs": epochs}}
    found = train(config=config)
    assert_same_run(found, train({"engine.fast": False}, config), atol=1e-5)
    assert "shared_weights" in found.summary["audit"]["t"]["accelerations"] or epochs > 1
    assert not caplog.records


def test_bytes_count_what_is_sent_and_take_time(train):
    shared, head = 4 * (24 + 12) + 4 * 12 + 8, 4 * 21  # with BatchNorm's statistics and counter
    params = 4 * (24 + 12) + head
    for name, down, up in [
        ("fedavg", shared + head, shared + head),
        ("feddyn", shared + head, shared + head),
        ("scaffold", shared + head + params, shared + head + params),
        ("fednova", shared + head, shared + head + 4),
        ("fedper", shared, shared),
        ("local-only", 0, 0),
    ]:
        settings = {"rounds": 2, "speeds": "constant", "devices.bandwidth": 10}
        result = train(settings, federation(network(), algorithm=name))
        assert result.metrics[["bytes_down", "bytes_up"]].values.tolist() == [[3 * down, 3 * up], [6 * down, 6 * up]]
        work = [2 * SIZES[client] for client in result.selections["client"]]
        assert (result.selections["duration"] - work).tolist() == approx([(down + up) / 10] * 6)


@pytest.mark.parametrize("engine", [{}, {"fast": False}])
@pytest.mark.parametrize(
    ("local", "options"),
    [
        ({"momentum": 0.5, "nesterov": True, "weight_decay": 0.1}, {}),
        ({"clip": 0.1, "prox_mu": 0.3}, {}),
        ({"weight_decay": 0.5, "prox_mu": 0.1}, {"optimizer": "adamw"}),
    ],
)
def test_local_options_match_pytorchs(train, local, options, engine, caplog):
    model = nn.Sequential(*(layer for i, layer in enumerate(network()) if i != 1))
    result = train({"rounds": 1, "per_round": 1, "local": local | options, "engine": engine}, federation(model))
    ((key, (client,)),) = cohorts(result)
    plain_client(model, X, Y, batches(result, client, key, 2), lr=0.1, adam=bool(options) and "w", **local)
    assert_same_weights(result.state_dict("t"), model)
    assert not caplog.records


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
        ({"name": "cosine", "warmup": 2}, [0.5, 1, 1, 0.5]),
        ({"name": "step", "at": [1, 3], "factor": 0.5}, [1, 0.5, 0.5, 0.25]),
        ({"name": "warmup", "warmup": 4}, [0.25, 0.5, 0.75, 1]),
    ],
)
def test_schedules(train, schedule, shares):
    result = train(config=toy([0], start=[1.0], rounds=4, local={"lr": 0.5, "schedule": schedule}))
    assert weight(result) == approx(np.prod(1 - 0.5 * np.array(shares)), rel=1e-5)


class Hooked(vmfl.Algorithm):
    """Written with `loss` and `correct`, it is FedProx with a mu of 0.3."""

    def start(self, client):
        return {"global": client.received.params}

    def loss(self, step, batch):
        return batch.losses + 0.1 / 2 * (step.params - step.notes["global"]).dot(step.params - step.notes["global"])

    def correct(self, step, gradient):
        return gradient + 0.2 * (step.params - step.notes["global"])


class Branching(Hooked):
    def correct(self, step, gradient):
        return super().correct(step, gradient) if gradient.norm().item() >= 0 else gradient


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", [Hooked, Branching])
def test_own_hooks_stack_unless_they_read_a_value(train, algorithm, device):
    result = train({"algorithm": algorithm, "device": device})
    assert_same_run(result, train({"local.prox_mu": 0.3, "device": device}), atol=1e-5)
    assert (result.summary["audit"]["a"]["level"] == "plain") == (algorithm is Branching)


def test_a_loss_hook_on_a_float64_model_stays_stacked(train):
    class Doubled(nn.Sequential):
        def forward(self, x):
            return super().forward(x.double())

    result = train({"algorithm": "moon", "rounds": 1}, federation(Doubled(*network()).double()))
    assert not result.summary["audit"]["t"]["fallbacks"] and result.state_dict("t")["3.bias"].dtype == torch.float64


def test_a_discarded_update_leaves_the_clients_state_as_it_was(train):
    result = train(config=toy([4, 3e38], algorithm="scaffold", local={"lr": 4}))
    assert result.selections.sort_values("client")["status"].tolist() == ["completed", "diverged"]
    (store,) = torch.load(result.folder / "checkpoint.pt")["state"]["stores"]
    assert store["clients"].tolist() == [0] and store["tables"]["state"][0].tolist() == [[-4]]


def test_only_clients_that_trained_have_state(train):
    settings = {"clients": 100_000, "partition": "replacement", "algorithm": "scaffold", "rounds": 2}
    result = train(settings)
    stores = torch.load(result.folder / "checkpoint.pt")["state"]["stores"]
    assert [store["tables"]["state"][0].untyped_storage().nbytes() for store in stores] == [4 * 24 * 4] * 2
    with pytest.raises(vmfl.VmflError, match="would need about"):
        train(
            settings
            | {"rounds": 10**6, "tasks.a.model": lambda: nn.Sequential(nn.Linear(8, 99999), nn.Linear(99999, 3))}
        )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algorithm": "fedper", "partition": [[client] for client in range(10)]}, "set eval.holdout"),
        ({"algorithm": {"name": "fedper", "head": "fc"}, "eval.holdout": 0.2}, "unknown layer or parameter 'fc'"),
        ({"algorithm": "fednova", "local.optimizer": "adam"}, "plain sgd"),
        ({"algorithm": "scaffold", "local.optimizer": "adamw"}, "local.optimizer sgd"),
        ({"algorithm": "feddyn", "local.prox_mu": 1}, "its own proximal term"),
        ({"algorithm": {"name": "fedprox", "mu": 2}, "local.prox_mu": 1}, "set only one"),
        ({"algorithm": "ditto", "policy": "fairhetero", "eval.holdout": 0.2}, "and so does the policy"),
        ({"algorithm": "scaffold", "asynchrony": "fedasync"}, "whole cohort"),
        ({"local.nesterov": True}, "while local.momentum is 0"),
    ],
)
def test_what_makes_no_sense_is_refused_before_round_1(train, settings, reason, tmp_path):
    with pytest.raises(vmfl.VmflError, match=reason):
        train(settings)
    assert not [*tmp_path.glob("run*/metrics.csv")]
