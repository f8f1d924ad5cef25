"""Losses and scores for outputs other than one row of class scores a sample."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

import vmfl
from vmfl.engine import evaluator

RANDOM = np.random.default_rng(0)
TOKENS = torch.tensor(RANDOM.integers(9, size=(70, 5)))
IMAGES = RANDOM.integers(256, size=(40, 6, 6, 3), dtype=np.uint8)
PIXELS = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255
MASKS = (PIXELS[:, 0] > 0.5).long()
TABLE = torch.tensor(RANDOM.normal(size=(200, 4))).float()
SIGNS = (TABLE[:, 0] > 0).long()


@pytest.fixture
def fit(train, monkeypatch):
    """Train and test on the same samples, in several batches. The model is left with the final weights."""
    monkeypatch.setitem(evaluator._BATCH_BYTES, "cpu", 1)

    def fit(model, x, y, precision="fp32", **task):
        task = {"data": (x, y), "test_data": (x, y), "model": model, "normalize": False} | task
        result = train({"tasks.b": None, "tasks.a": task, "partition": "iid", "precision": precision})
        model.load_state_dict(result.state_dict("a"))
        return result.final

    return fit


class Reader(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.rnn, self.head = shape, nn.LSTM(4, 4), nn.Linear(4, 9)
        self.embed = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))

    def forward(self, tokens):
        states, last = self.rnn(self.embed(tokens.T))
        return self.shape(self.head(states), last)


READERS = {
    "time first": (lambda scores, _: scores, lambda out, y: F.cross_entropy(out.permute(1, 2, 0), y)),
    "flat": (lambda scores, _: scores.view(-1, 9), lambda out, y: F.cross_entropy(out, y.T.flatten())),
    "with state": (lambda scores, last: (scores.permute(1, 2, 0), last), lambda out, y: F.cross_entropy(out[0], y)),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_outputs_without_the_batch_first(fit, name, precision, tolerance):
    shape, loss = READERS[name]
    x = TOKENS[:69]  # three batches of one size, so that the mean of their means is exact
    final = fit(model := Reader(shape), x, x, precision, loss=loss)
    assert final["a/loss"] == approx(loss(model(x), x).item(), rel=tolerance)


def test_flat_outputs_with_the_batch_first_are_scored_whole(fit):
    model = Reader(lambda scores, _: scores.transpose(0, 1).flatten(0, 1))
    count = {"count": lambda outputs, targets: len(targets)}
    final = fit(model, TOKENS, TOKENS, loss=lambda out, y: F.cross_entropy(out, y.flatten()), metrics=count)
    assert final["a/count"] == 70


def test_classes_on_the_second_axis(fit):
    final = fit(model := nn.Conv2d(3, 2, 1), IMAGES, MASKS)
    assert final["a/loss"] == approx(F.cross_entropy(model(PIXELS), MASKS).item(), rel=1e-5)
    assert final["a/accuracy"] == approx((model(PIXELS).argmax(1) == MASKS).float().mean().item())


def test_a_loss_may_view_the_outputs(fit, caplog):
    def overlap(outputs, targets):
        return (
            1 - (outputs.softmax(1).view(-1, 2, 36)[:, 1] * targets.view(-1, 36)).mean() + outputs.view(-1).mean() ** 2
        )

    final = fit(model := nn.Conv2d(3, 2, 3, padding=1), IMAGES, MASKS, loss=overlap)
    assert final["a/loss"] == approx(overlap(model(PIXELS.contiguous()), MASKS).item(), rel=1e-5)
    assert not caplog.records


@pytest.mark.parametrize(
    ("last", "loss", "threshold"),
    [
        (nn.Identity(), F.binary_cross_entropy_with_logits, 0),
        (nn.Identity(), lambda out, y: (1 - out * (2 * y - 1)).relu().mean(), 0),
        (nn.Sigmoid(), F.binary_cross_entropy, 0.5),
        (nn.Sigmoid(), lambda out, y: -(y * out.log() + (1 - y) * (1 - out).log()).mean(), 0.5),
        (nn.Identity(), F.mse_loss, 0.5),
    ],
)
def test_one_output_for_two_classes(fit, last, loss, threshold):
    model = nn.Sequential(nn.Linear(4, 1), last)
    final = fit(model, TABLE, SIGNS, loss=lambda outputs, targets: loss(outputs[:, 0], targets.float()))
    assert final["accuracy"] == approx(((model(TABLE)[:, 0] > threshold) == SIGNS).float().mean().item())


def test_layers_that_a_cpu_lacks_in_bf16(fit):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LocalResponseNorm(2), nn.Flatten(), nn.Linear(64, 2))
    final = fit(model, IMAGES, SIGNS[:40], "bf16")
    assert final["a/loss"] == approx(F.cross_entropy(model(PIXELS), SIGNS[:40]).item(), rel=0.02)


class Auxiliary(nn.Linear):
    def forward(self, x):
        return (super().forward(x),) * 2 if self.training else super().forward(x)


@pytest.mark.parametrize(
    ("model", "data", "task", "message"),
    [
        (nn.Conv2d(3, 2, 1), (IMAGES, MASKS), {"augment": {"flip": True}}, "not their targets"),
        (nn.Conv2d(3, 3, 1), (IMAGES, IMAGES / 255), {"loss": "mse"}, r"\(7, 3, 6, 6\).*\(7, 6, 6, 3\)"),
        (Auxiliary(4, 2), (TABLE, SIGNS), {}, "in training the model returns a tuple"),
        (nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), (TABLE, SIGNS), {"local": {"batch_size": 1}}, "batch_size"),
    ],
)
def test_what_would_train_wrongly_is_refused(fit, model, data, task, message):
    with pytest.raises(vmfl.VmflError, match=message):
        fit(model, *data, **task)
