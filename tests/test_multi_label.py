"""Samples that may each have several labels, and the scores that go label by label."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vmfl.engine.losses import multi_label
from vmfl.simulation.label_scores import mean_auc, mean_f1
from vmfl.utils.errors import VmflError

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, :3] > 0.3).to(torch.uint8)


def fit(train, y, **task):
    task = {"data": (X, y), "test_data": (X, y), "model": "logreg"} | task
    return train(config={"clients": 4, "rounds": 2, "device": "cpu", "local": {"lr": 2}, "tasks": {"t": task}})


def test_scores_worked_out_by_hand():
    outputs = torch.tensor([[2.0, 1, -1], [-1, 1, -1], [1, -3, -1], [-2, 9, -1]])
    targets = torch.tensor([[1, 1, 0], [1, 0, 0], [0, 0, 0], [0, -1, 0]])
    assert mean_auc(outputs, targets) == pytest.approx((3 / 4 + 1.5 / 2) / 2)  # nobody has the last label
    assert mean_f1(outputs, targets) == pytest.approx((2 / 4 + 2 / 3) / 2)
    known = F.binary_cross_entropy_with_logits(outputs[3, ::2], torch.zeros(2))
    assert multi_label(outputs, targets)[3] == pytest.approx(known.item())


def test_with_a_class_a_sample_the_scores_go_by_the_softmax():
    outputs, targets = torch.tensor([[1.0, 0], [8, 9], [5, 3]]), torch.tensor([0, 1, 1])
    assert mean_auc(outputs, targets) == pytest.approx(0.5) and mean_f1(outputs, targets) == pytest.approx(2 / 3)


def test_rows_of_0_and_1_train_as_under_pytorchs_loss(train):
    result, expected = fit(train, Y), fit(train, Y, loss="BCEWithLogitsLoss", metrics={"area": "auc"})
    torch.testing.assert_close(result.state_dict("t"), expected.state_dict("t"))
    logits = F.linear(X, *result.state_dict("t").values())
    pairs = [(own[y == 1, None] > own[y == 0]).double().mean() for own, y in zip(logits.T, Y.T, strict=True)]
    assert result.final["t/auc"] == pytest.approx(np.mean(pairs)) == expected.final["t/area"]
    assert result.final["t/accuracy"] == pytest.approx(((logits > 0) == Y).double().mean().item())
    assert result.metrics["t/f1"].iloc[-1] > 0


def test_rows_that_happen_to_have_one_label_each(train):
    y = F.one_hot(X.argmax(1))
    result = fit(train, y, loss="multi_label")
    loss = F.binary_cross_entropy_with_logits(F.linear(X, *result.state_dict("t").values()), y.float())
    assert result.final["t/loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        (Y, {"model": nn.Linear(4, 3)}, "`loss: multi_label`, if a sample may have several labels"),
        (Y, {"model": nn.Linear(4, 2), "loss": "multi_label"}, r"the labels need \(7, 3\)"),
        (2 * Y, {"loss": "multi_label"}, "needs a row of 0 and 1"),
        (X[:, 0], {"loss": "mse", "metrics": {"auc": "auc"}}, "auc needs a logit for each class"),
        (Y, {"metrics": {"auc": "auk"}}, "did you mean 'auc'"),
    ],
)
def test_what_does_not_fit(train, y, task, message):
    with pytest.raises(VmflError, match=message):
        fit(train, y, **task)
