import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from same import assert_same_run
from torch import nn

import vmfl
from vmfl.data.feed import Feed
from vmfl.engine import evaluator
from vmfl.policies import POLICIES


def policy_that_returns(make):
    class Own(vmfl.Policy):
        def select(self, state, view, key):
            return make(view)

    return Own


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda view: ([1, 1], [0, 1]), "client 1 is selected twice"),
        (lambda view: ([-1], [0]), "no client -1"),
        (lambda view: ([1], [2]), "no task 2"),
        (lambda view: ([1.0], [0]), "integer ids"),
        (lambda view: ([1, 2], [0]), "one length"),
        (lambda view: torch.tensor([1, 0]), "must return Cohort"),
        (lambda view: ((~view.eligible[:, 0]).nonzero()[0], [0]), "is not available"),
        (lambda view: (view.counts.add_(1)[0, :1], [0]), "changed the view's `counts`"),
        (lambda view: 1 / 0, r"ZeroDivisionError.*test_own_code\.py, line"),
    ],
)
def test_an_invalid_assignment_is_refused_with_the_reason(train, make, reason):
    unreliable = {"devices.availability": 0.3} if "available" in reason else {}
    with pytest.raises(vmfl.VmflError, match=reason):
        train({"policy": policy_that_returns(make)} | unreliable)


def test_a_policy_without_observe_cannot_put_just_anything_in_its_state(train):
    class Careless(POLICIES["multifedavg"]):
        def select(self, state, view, key):
            state["last"] = np.float64(view.round)
            return super().select(state, view, key)

    with pytest.raises(vmfl.VmflError, match="state must be a dict of tensors or numbers"):
        train({"policy": Careless})


def test_a_policy_may_send_its_models_in_float64(train):
    class Precise(POLICIES["multifedavg"]):
        def send(self, params, shapes):
            return params.double()[None]

    found, expected = train({"policy": Precise}).metrics, train().metrics
    assert found["a/train_loss"].tolist() == approx(expected["a/train_loss"].tolist(), rel=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_a_model_may_view_what_it_makes_of_grey_images(tmp_path, fast):
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x).view(-1, 72))

    images = np.random.default_rng(0).integers(256, size=(60, 8, 8, 1), dtype=np.uint8)
    layers, results = (nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 3)), []
    for model in (Viewing(*layers), nn.Sequential(*layers)):
        task = {"data": (images, np.arange(60) % 3), "model": model}
        config = {"clients": 4, "rounds": 2, "engine": {"fast": fast}, "tasks": {"grey": task}}
        results.append(vmfl.train(config, out=tmp_path / type(model).__name__, quiet=True))
    assert results[0].final["grey/loss"] == approx(results[1].final["grey/loss"])


@pytest.mark.parametrize("attribute", ["calls", "size", "_hidden"])
def test_a_policy_is_immutable(train, attribute):
    class Counting(vmfl.Policy):
        size: int = 1

        def select(self, state, view, key):
            setattr(self, attribute, 2)

    with pytest.raises(vmfl.VmflError, match=f"Counting cannot set self.{attribute}: .* are immutable"):
        train({"policy": Counting})


def test_a_server_rule_of_ones_own(train):
    class Half(vmfl.ServerRule):
        def step(self, state, params, update):
            return state, params + update / 2

    assert_same_run(train({"server": Half()}), train({"server.lr": 0.5}))


@pytest.mark.parametrize(
    ("model", "shapes"),
    [(lambda: nn.Linear(5, 3), r"\(8,\).*\(3, 5\)"), (lambda: nn.Linear(8, 2), r"\(7, 2\).*\(7, 3\)")],
)
def test_a_model_that_does_not_fit_is_refused_with_both_shapes(train, model, shapes):
    with pytest.raises(vmfl.VmflError, match=f"task a: the model does not fit the data.*{shapes}"):
        train({"tasks.a.model": model})


def test_a_loss_and_metrics_of_ones_own(train, blobs):
    def worst(outputs, targets):
        return F.cross_entropy(outputs, targets, reduction="none").max()

    own, builtin = train({"tasks.a.loss": F.cross_entropy, "tasks.a.metrics": {"worst": worst}}), train()
    torch.testing.assert_close(own.state_dict("a"), builtin.state_dict("a"))
    data, weights = np.load(blobs), own.state_dict("a")
    outputs = F.linear(torch.tensor(data["x_test"]), weights["1.weight"], weights["1.bias"])
    assert own.final["a/worst"] == approx(worst(outputs, torch.tensor(data["y_test"])).item(), rel=1e-5)
    assert own.final["a/loss"] == approx(builtin.final["a/loss"], rel=1e-5)


def test_regression_finds_the_line(train):
    x = torch.linspace(-1, 1, 200)[:, None]
    result = train({"tasks.b": None, "tasks.a": {"data": (x, 3 * x[:, 0] + 1), "loss": "mse"}, "rounds": 30})
    assert [tensor.item() for tensor in result.state_dict("a").values()] == approx([3, 1], abs=0.02)
    assert result.metrics["accuracy"].isna().all()


def test_starting_from_saved_weights_and_a_fixed_number_of_steps(train):
    first = train()
    second = train(
        {
            "tasks.a.init": first.folder / "models/a.pt",
            "local": {"lr": 0, "steps": 2, "batch_size": 10},
            "partition": "iid",
        }
    )
    torch.testing.assert_close(second.state_dict("a"), first.state_dict("a"))
    assert set(second.selections["samples"]) == {20}
    with pytest.raises(vmfl.VmflError, match="init does not fit"):
        train({"tasks.a.init": first.folder / "models/a.pt", "tasks.a.model": "mlp"})


def test_lazy_modules_and_models_that_branch(train, caplog):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.LazyLinear(3)

        def forward(self, x):
            return self.head(x / x.abs().max() if x.abs().max() > 100 else x)

    assert train({"tasks.a.model": Branching, "rounds": 12}).final["a/accuracy"] > 0.7
    assert "a: training a lane at a time" in caplog.text


def test_natural_clients_are_matched_across_tables_by_name(train, tmp_path):
    rows = {"a": ["007", "7", "=x"], "b": ["7", "new"]}
    for task, names in rows.items():
        lines = [f"{name},{i},{'yes' if i % 2 else 'no'}" for name in names for i in range(10)]
        (tmp_path / f"{task}.csv").write_text("\n".join(["client,x,label", *lines]))
    (tmp_path / "devices.csv").write_text("client;speed\nnew;4\n7;2,5\n007;1\n=x;3\n")
    changes = {f"tasks.{task}.data": tmp_path / f"{task}.csv" for task in rows}
    result = train(
        changes
        | {"clients": None, "partition": "natural", "speeds": {"name": "table", "path": tmp_path / "devices.csv"}}
    )
    held = result.clients.query("samples > 0")
    expected = [["007", "a", 1], ["7", "a", 2.5], ["7", "b", 2.5], ["=x", "a", 3], ["new", "b", 4]]
    assert sorted(held[["name", "task", "speed"]].values.tolist()) == expected
    assert len(result.selections.merge(held, on=["client", "task"])) == 24


def test_outputs_with_a_number_for_the_batch(train):
    class Penalised(nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x), "penalty": self.weight.square().sum(), "unused": None}

    def loss(outputs, targets):
        return F.cross_entropy(outputs["logits"], targets, reduction="none") + 0.01 * outputs["penalty"]

    metrics = {"accuracy": lambda outputs, targets: outputs["logits"].argmax(1) == targets}
    result = train({"tasks.a": {"model": lambda: Penalised(8, 3), "loss": loss, "metrics": metrics}, "rounds": 12})
    assert result.final["a/accuracy"] > 0.7


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"metrics": {"recall": lambda outputs, targets: outputs.mean(0)}}, "one for each sample"),
        ({"loss": lambda outputs, targets: F.cross_entropy(outputs, targets).detach()}, "no gradient"),
    ],
)
def test_a_loss_or_metric_that_cannot_work_is_refused(train, setting, message):
    with pytest.raises(vmfl.VmflError, match=message):
        train({"tasks.a": setting})


def test_batch_statistics_are_not_taken_over_one_class(train, blobs, monkeypatch):
    monkeypatch.setitem(evaluator._BATCH_BYTES, "cpu", 1)
    data = dict(np.load(blobs))
    order = data["y_train"].argsort()
    data |= {"x_test": data["x_train"][order], "y_test": data["y_train"][order]}
    model = nn.Sequential(nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 3))
    assert train({"tasks.a": {"data": data, "model": model}, "partition": "iid"}).final["a/accuracy"] > 0.8


@pytest.mark.parametrize(("samples", "rows"), [(320, 32), (1024, 64), (4096, 128)])
def test_a_large_split_is_scored_in_larger_batches(train, blobs, monkeypatch, samples, rows):
    monkeypatch.setitem(evaluator._BATCH_BYTES, "cpu", 1)
    data, batches = dict(np.load(blobs)), set()
    x, y = (data[name][np.arange(samples) % 60] for name in ("x_test", "y_test"))
    decode = Feed.decode

    def watched(feed, chosen, *keys):
        batches.add(len(chosen) if len(feed) == samples else 0)
        return decode(feed, chosen, *keys)

    monkeypatch.setattr(Feed, "decode", watched)
    task = {"data": data | {"x_test": x, "y_test": y}, "model": lambda: nn.Linear(8, 3)}
    result = train({"tasks.a": task, "tasks.b": None, "rounds": 1, "local.steps": 1})
    weights = torch.load(result.folder / "models/a.pt")
    expected = F.cross_entropy(F.linear(torch.from_numpy(x), **weights), torch.from_numpy(y))
    assert max(batches) == rows and result.final["a/loss"] == approx(expected.item(), rel=1e-5)


def test_a_task_that_never_trains_is_pointed_out(train, caplog):
    assert train({"deadline": 1e-3}).summary["untrained"] == ["a", "b"] and "no update ever arrived" in caplog.text


def test_a_policy_that_compares_losses_refuses_a_loss_for_the_whole_batch(train):
    with pytest.raises(ValueError, match="must give one for each sample"):
        train({"policy": "lvr", "tasks.a.loss": torch.nn.CrossEntropyLoss()})
    assert train({"policy": "lvr", "tasks.a.loss": torch.nn.CrossEntropyLoss(reduction="none")}).status == "finished"


def test_a_probe_that_needs_setting_up_must_be_asked_for_at_once(train):
    class Late(vmfl.Policy):
        def probes(self, round):
            return ["sample_losses"] * (round > 1)

        def select(self, state, view, key):
            return vmfl.tools.fill(view, vmfl.Cohort(*view.counts.new_zeros(2, 0)), key)

    with pytest.raises(ValueError, match="in round 1 too"):
        train({"policy": Late})
