"""When each acceleration applies, and that it then gives the plain loop's result."""

import pytest
import torch
import zoo
from oracle import assert_matches_plain_loop, make_lanes, make_trainer, run
from torch import nn
from zoo import Odd

import vmfl
from vmfl.engine.fast import ACCELERATIONS
from vmfl.engine.fast.cpu.span import estimate_spans

pytestmark = [pytest.mark.accelerations, pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize("width", [1, 3, 7])
@pytest.mark.parametrize("prox_mu", [0, [0, 1, 2, 0.5, 1, 0, 3]])
def test_small_clients_share_their_dense_weights(width, prox_mu):
    lanes = make_lanes([3, 9, 12, 5, 7, 8, 2], 4, epochs=2, lr=[0.1, 0.2, 0.1, 0.05, 0.1, 0.1, 0.3], prox_mu=prox_mu)
    trainer, _ = assert_matches_plain_loop(*zoo.case(zoo.mlp, zoo.VECTOR, 46), lanes, 4, width=width)
    assert {"shared_weights", "replay"} <= {*trainer.path.used}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("intel", [False, True])
def test_large_products_stay_with_mkl_on_an_intel_processor(intel, monkeypatch, caplog):
    def model():
        return nn.Sequential(nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, 3))

    monkeypatch.setattr("vmfl.engine.fast.cpu.onednn._MKL_ON_INTEL", intel)
    trainer, _ = assert_matches_plain_loop(*zoo.case(model, zoo.VECTOR, 560), make_lanes([300, 260], 256), 256)
    assert ("onednn" in trainer.path.used) != intel and not caplog.records


def wide_images():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 20), nn.Tanh(), nn.Linear(20, 3))


def wide_with_batch_norm():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 20, bias=False), nn.BatchNorm1d(20), nn.Linear(20, 3))


@pytest.mark.parametrize(
    "hyper", [{}, {"weight_decay": 0.1, "prox_mu": [0, 1, 2, 0, 1]}, {"momentum": 0.5, "prox_mu": 1}]
)
@pytest.mark.parametrize(("model", "width"), [(wide_images, 1), (wide_images, 3), (wide_with_batch_norm, 3)])
def test_many_epochs_train_the_first_layer_in_the_span_of_the_samples(model, width, hyper, caplog, monkeypatch):
    monkeypatch.setattr("vmfl.engine.fast.cpu.span._CHUNK", -1e9)  # it pays even for so few lanes
    lanes = make_lanes([5, 13, 1, 37, 14], 8, epochs=4, group=[0, 1, 0, 1, 2], lr=0.01, **hyper)
    trainer, _ = assert_matches_plain_loop(*zoo.case(model, (3, 16, 16), 70), lanes, 8, width=width)
    assert {"span", "replay"} <= {*trainer.path.used} and not caplog.records


def test_a_span_is_for_small_clients_with_several_epochs():
    def classes(sizes, epochs):
        lanes = make_lanes(sizes, 10, epochs)
        return estimate_spans(lanes, 10 * lanes.steps, {"weight": torch.Size([10, 784])}, "weight").classes.tolist()

    assert classes([20] * 40 + [60] * 20 + [2000], 10) == [1] * 40 + [2] * 20 + [0]
    assert classes([20] * 40, 1) == [0] * 40


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_a_large_lstm_keeps_its_fused_kernel(grad_mode, caplog):
    module, x, y = zoo.case(lambda: zoo.Recurrent(nn.LSTM, hidden=160, num_layers=2), 12, 20)
    lanes = make_lanes([7, 13], 4)
    trainer, expected = assert_matches_plain_loop(module, x, y, lanes, 4)
    with grad_mode():
        torch.testing.assert_close(run(make_trainer(module, x, y, lanes, 4), lanes).sums.params, expected.sums.params)
    assert trainer.execution.width == 1 and not caplog.records


@pytest.mark.parametrize(
    ("body", "first"),
    [
        (lambda s, x: s.a(x.view(len(x), 8, 8).flatten(1)), True),
        (lambda s, x: s.a(x.clamp_max(100)), False),  # changes nothing in the samples tried
        (lambda s, x: s.a(x.clamp_max_(100)), False),
        (lambda s, x: s.a(x) + (x[:, :8] > 100), False),
        (lambda s, x: s.a(x) + s.b(x), False),
    ],
)
def test_only_the_sole_reader_of_the_samples_can_be_trained_in_a_span(body, first):
    trainer = make_trainer(*zoo.case(lambda: Odd(body), zoo.VECTOR, 8), make_lanes([8], 4), 4)
    assert trainer.path.trainer.step.found.first == ("a.weight" if first else None)


def test_accelerations_are_switched_off_by_name(train):
    def used(settings):
        return train({"tasks.a.model": "mlp", "rounds": 1, **settings}).summary["audit"]["a"]["accelerations"]

    assert {"replay", "fused_linear"} <= {*used({})}
    assert {"replay", "fused_linear"} & {*used({"engine.without": ["Replay"]})} == {"fused_linear"}
    assert used({"engine.fast": False}) == []
    with pytest.raises(vmfl.VmflError, match="unknown acceleration 'channel_last': did you mean 'channels_last'"):
        used({"engine.without": "channel_last"})


@pytest.mark.parametrize("name", [name for name, entry in ACCELERATIONS.items() if entry.device == "cpu"])
def test_the_others_work_without_any_one(name, caplog):
    def model():
        layers = nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(36, 90), nn.Linear(90, 3))

    trainer, _ = assert_matches_plain_loop(*zoo.case(model, zoo.IMAGE, 14), make_lanes([9, 5], 4), 4, without=[name])
    assert trainer.path.used and name not in trainer.path.used and not caplog.records


def test_a_model_that_cannot_be_recorded_loses_only_the_replay(caplog):
    case = zoo.case(lambda: Odd(lambda s, x: s.a(x).repeat(2, 1)[1:].cumsum(0)[::2]), zoo.VECTOR, 14)
    lanes = make_lanes([9, 5], 4)
    trainer = make_trainer(*case, lanes, 4)
    assert "without replay, because its step cannot be recorded" in run(trainer, lanes).fallback
    assert "fused_linear" in trainer.path.used


@pytest.mark.parametrize("width", [1, 2])
def test_batch_norm_stays_exact_over_a_plain_background(width, caplog):
    def model():
        layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Softplus(), nn.AvgPool2d(2)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 15 * 15, 3))

    build, x, y = zoo.case(model, (1, 32, 32), 128)
    x = torch.where(x > 1.5, x, -0.42)
    trainer, trained = assert_matches_plain_loop(build, x, y, make_lanes([64, 64], 64, lr=0.01), 64, width=width)
    assert "channels_last" in trainer.path.used and trained.audit_error < 1e-4 and not caplog.records


def deep_on_small_images():
    """Its images shrink from 3x4 to 2x2 and then 1x1, so the last two kernels are cropped, each in its own way."""
    convs = nn.Conv2d(2, 64, 1), *(nn.Conv2d(64, 64, 3, stride, 1) for stride in (2, 2, 1))
    return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.Tanh())), nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize(("width", "hyper"), [(1, {}), (3, {}), (2, {"momentum": 0.9, "weight_decay": 0.1})])
def test_many_channels_on_small_images(width, hyper, caplog):
    caplog.set_level("DEBUG", "vmfl")
    lanes = make_lanes([5, 9, 1, 12], 4, epochs=2, lr=0.1, **hyper)
    trainer, _ = assert_matches_plain_loop(*zoo.case(deep_on_small_images, (2, 3, 4), 27), lanes, 4, width=width)
    assert "cropped_kernels" in trainer.path.used and not caplog.records
