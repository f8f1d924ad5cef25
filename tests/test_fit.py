"""How labels, features, losses and metrics fit a model."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import yaml
from pytest import approx
from same import assert_same_run
from torch import nn

import vmfl
from vmfl import models

X = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
SIGNS = (X[:, 0] > 0).long()


@pytest.fixture
def fit(train):
    """One step of gradient descent on all the data, which is also the test split."""

    def fit(x, y, lr=0.5, **task):
        task = {"data": (x, y), "test_data": (x, y)} | task
        config = {"clients": 2, "per_round": 2, "rounds": 1, "partition": "iid", "device": "cpu", "tasks": {"t": task}}
        return train({"local": {"lr": lr, "batch_size": len(x)}}, config)

    return fit


def identity_model(size):
    model = models.logreg((size,), size)
    model.load_state_dict({"1.weight": 10 * torch.eye(size), "1.bias": torch.zeros(size)})
    return model


@pytest.mark.parametrize("ids", [[1, 2, 3, 4], [0, 2], [3], [0, 1, 2]])
@pytest.mark.parametrize("given_as", ["module", "init", "init for a fixed head"])
def test_ids_that_fit_the_outputs_are_kept(fit, ids, given_as):
    y, trained = torch.tensor(ids * 8), identity_model(5)
    task = {
        "module": {"model": trained},
        "init": {"model": "logreg", "init": trained.state_dict()},
        "init for a fixed head": {"model": lambda: models.logreg((5,), 5), "init": trained.state_dict()},
    }[given_as]
    result = fit(x := F.one_hot(y, 5).float(), y, lr=0, **task)
    assert result.final["t/accuracy"] == 1
    assert result.final["t/loss"] == approx(F.cross_entropy(trained(x), y).item(), rel=1e-2)
    assert [result.summary["tasks"]["t"]["classes"][label] for label in ids] == list(map(str, ids))


@pytest.mark.parametrize(
    ("ids", "task"),
    [
        ([1, 2, 3], {"model": identity_model(3)}),
        ([-1, 0, 1], {"model": identity_model(3)}),
        ([1, 2, 3], {"model": "logreg", "init": identity_model(3).state_dict()}),
        ([1, 2], {"model": identity_model(3), "keep_ids": False}),
    ],
)
def test_other_labels_are_numbered_from_zero(fit, ids, task):
    result = fit(torch.eye(3)[: len(ids)].repeat(8, 1), ids * 8, lr=0, **task)
    assert result.final["t/accuracy"] == 1 and result.summary["tasks"]["t"]["classes"] == list(map(str, ids))


def test_a_run_stored_with_renumbered_labels_goes_on_with_them(train):
    objects = {"tasks.a.data": (X, SIGNS + 1), "tasks.a.model": nn.Linear(4, 3)}
    whole, part = (train(objects | {"tasks.a.keep_ids": False, "rounds": rounds}) for rounds in (6, 3))
    config = yaml.safe_load((part.folder / "config.yaml").read_text())
    del config["tasks"]["a"]["keep_ids"]
    (part.folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert_same_run(vmfl.resume(part.folder, objects, rounds=6, quiet=True), whole)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64, bool, np.float16])
def test_a_built_in_model_takes_features_of_any_type(fit, dtype):
    x = (3 * X.abs()).numpy().astype(dtype)
    results = [fit(values, SIGNS, model="logreg") for values in (x, x.astype(np.float32))]
    torch.testing.assert_close(*(result.state_dict("t") for result in results))


@pytest.mark.parametrize("y", [SIGNS, SIGNS.float(), SIGNS.float()[:, None], SIGNS.bool(), np.array(["n", "y"])[SIGNS]])
@pytest.mark.parametrize(
    ("last", "loss", "cut"),
    [(nn.Identity(), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0])), 0), (nn.Sigmoid(), nn.BCELoss(), 0.5)],
)
def test_stock_binary_losses(fit, y, last, loss, cut):
    torch.manual_seed(0)
    model, targets = nn.Sequential(nn.Linear(4, 1), last), SIGNS.float()[:, None]
    result = fit(X, y, model=model, loss=loss)
    loss(model(X), targets).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    torch.testing.assert_close(result.state_dict("t"), dict(model.state_dict()))
    assert result.final["t/loss"] == approx(loss(model(X), targets).item(), rel=1e-5)
    assert result.final["t/accuracy"] == approx(((model(X) > cut) == targets).float().mean().item())


@pytest.mark.parametrize(
    "loss",
    ["BCEWithLogitsLoss", "torch.nn:BCEWithLogitsLoss", nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits],
)
def test_a_loss_by_its_class_on_a_table_with_a_built_in_model(fit, loss):
    table = pd.DataFrame(X.numpy(), columns=list("abcd")).assign(label=SIGNS.numpy())
    result = fit(X, SIGNS, data=table, test_data=table, model="logreg", loss=loss, normalize=False)
    logits = F.linear(X, *result.state_dict("t").values())
    assert result.final["t/loss"] == approx(nn.BCEWithLogitsLoss()(logits, SIGNS.float()[:, None]).item(), rel=1e-5)


def test_a_binary_loss_with_an_output_for_each_class(fit):
    result = fit(X, y := X.argmax(1), model="logreg", loss=nn.BCEWithLogitsLoss)
    logits = F.linear(X, *result.state_dict("t").values())
    assert result.final["t/loss"] == approx(nn.BCEWithLogitsLoss()(logits, F.one_hot(y).float()).item(), rel=1e-5)
    assert result.final["t/accuracy"] == approx((logits.argmax(1) == y).float().mean().item())


def test_a_stock_distance_does_not_compare_every_output_with_every_target(fit):
    own, built_in = (fit(X, X.sum(1), model="logreg", loss=loss) for loss in (nn.MSELoss(), "mse"))
    torch.testing.assert_close(own.state_dict("t"), built_in.state_dict("t"))


def auc(outputs, targets):
    if len(targets.unique()) < 2:
        raise ValueError("only one class is present")
    scores, positive = outputs.numpy()[:, 1], targets.numpy() == 1
    return (scores[positive][:, None] > scores[~positive]).mean()


def test_a_metric_that_needs_every_class(fit):
    def targets_first(y_true, y_score):
        return auc(y_score, y_true)

    y = (torch.arange(80) >= 60).long()
    result = fit(X, y, model="logreg", metrics={"auc": auc, "other": targets_first})
    expected = auc(F.linear(X, *result.state_dict("t").values()), y)
    assert result.final["t/auc"] == result.final["t/other"] == approx(expected)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"loss": nn.BCELoss()}, "use BCEWithLogitsLoss"),
        ({"loss": nn.MSELoss()}, "targets: values"),
        ({"loss": nn.AdaptiveLogSoftmaxWithLoss}, "is a class .* give an instance"),
        ({"metrics": {"broken": lambda outputs, targets: 1 / 0}}, "broken fails on .*ZeroDivisionError"),
    ],
)
def test_what_cannot_fit_is_refused(fit, task, message):
    with pytest.raises(vmfl.VmflError, match=message):
        fit(X, SIGNS, **task)


def scaled(factor):
    return lambda outputs, targets: factor * F.cross_entropy(outputs, targets)


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, outputs, targets):
        return self.factor * F.cross_entropy(outputs, targets)


PAIRS = {
    "attribute": [nn.CrossEntropyLoss(label_smoothing=share) for share in (0, 0.5)],
    "buffer": [nn.CrossEntropyLoss(weight=torch.tensor([1.0, 1, last])) for last in (1, 2)],
    "closure": [scaled(1), scaled(2)],
    "code": [lambda out, y: F.cross_entropy(out, y) + 1, lambda out, y: F.cross_entropy(out, y) * 1],
    "partial": [partial(F.cross_entropy, label_smoothing=share) for share in (0, 0.5)],
    "object": [Scaled(1), Scaled(2)],
    "class attribute": [type("Own", (), {"factor": factor, "__call__": Scaled.__call__}) for factor in (1, 2)],
}


@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.parametrize("key", ["loss", "metrics.own"])
@pytest.mark.slow(every=2)
def test_a_resume_refuses_another_object(train, kind, key):
    first, other = ({f"tasks.a.{key}": function} for function in PAIRS[kind])
    folder = train(first | {"rounds": 1}).folder
    with pytest.raises(vmfl.VmflError, match=r"a/(loss|own) has changed"):
        vmfl.resume(folder, other, rounds=2, quiet=True)
    assert vmfl.resume(folder, first, rounds=2, quiet=True).status == "finished"


def test_a_metric_that_keeps_a_log_is_still_the_same(train):
    seen = []
    objects = {"tasks.a.metrics.own": lambda outputs, targets: seen.append(outputs.numpy().sum()) or 0}
    assert vmfl.resume(train(objects).folder, objects, rounds=7, quiet=True).status == "finished"


def test_a_report_tells_losses_apart(small, tmp_path):
    vmfl.sweep(small, {"rounds": 1}, grid={"tasks.a.loss": PAIRS["attribute"]}, seeds=2, out=tmp_path / "s", quiet=True)
    assert len(vmfl.report(tmp_path / "s").table[["setting", "method"]].drop_duplicates()) == 2


@pytest.mark.slow
def test_a_hash_is_the_same_in_every_process():
    code = """
import torch
from vmfl.simulation.own_functions import function_hash
stock, names = torch.nn.CrossEntropyLoss(torch.ones(3)), {"a": 1, object(): 2}
def loss(outputs, targets, kinds={"x", "y", "z"}):
    return [stock(outputs, targets) for name in names if name in {"a", "b", "c"}]
print(function_hash(loss, id))
"""
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", code], env=env) for env in environments}) == 1
