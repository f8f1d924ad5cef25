"""The Triton kernels against PyTorch in float64: on a GPU if there is one, and else in Triton's interpreter."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from oracle import assert_matches_plain_loop, make_lanes
from same import assert_same_run
from torch import nn
from torch.func import vmap

from vmfl.engine import fast, workers
from vmfl.engine.intercept import Intercept

pytest.importorskip("triton")
from vmfl.engine.fast.cuda import triton_conv, triton_linear, triton_loss, triton_pool, triton_rule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLUG_INS = [module.ACCELERATION for module in (triton_conv, triton_linear, triton_pool, triton_loss)]
LANES = 2
pytestmark = [pytest.mark.accelerations, *[pytest.mark.gpu] * (DEVICE == "cuda")]


@pytest.fixture(autouse=True)
def kernels_can_run(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(workers, "MOST_WORKERS", 1)  # the interpreter cannot serve two threads
        for module in (triton_rule, triton_loss):
            monkeypatch.setattr(module, "triton_works", lambda: True)
    elif not triton_rule.triton_works():
        pytest.skip("Triton does not work here")


def assert_close(found, expected):
    """To a few of fp32's last bits, which TF32 would miss a hundred times over."""
    assert found.shape == expected.shape
    assert (found.cpu() - expected).norm() <= 2e-6 * expected.norm()


def assert_same_layer(plug_in, layer, *tensors):
    """Its outputs and all its gradients, in each lane, with PyTorch's own kernels out of reach."""
    torch.manual_seed(0)
    tensors = [torch.randn(LANES, *one) if isinstance(one, tuple) else one for one in tensors]
    exact = [one.double().requires_grad_() for one in tensors]
    expected = torch.stack([layer(*own) for own in zip(*exact, strict=True)])
    ours = [one.to(DEVICE).requires_grad_() for one in tensors]
    with Intercept(plug_in().rule(True), dict.fromkeys(plug_in.functions, lambda *_, **__: pytest.fail("not ours"))):
        found = vmap(layer)(*ours)
    assert_close(found, expected)

    direction = torch.randn(expected.shape)
    gradients = torch.autograd.grad(found, ours, direction.to(DEVICE))
    for one, other in zip(gradients, torch.autograd.grad(expected, exact, direction.double()), strict=True):
        assert_close(one, other)


@pytest.mark.parametrize(
    ("images", "weight", "options"),
    [
        ((3, 3, 9, 8), (6, 3, 5, 5), {}),
        ((2, 16, 5, 6), (70, 16, 3, 3), {"padding": 1}),
        ((2, 5, 10, 9), (4, 5, 3, 2), {"stride": (2, 3), "padding": (2, 1), "dilation": (1, 2)}),
        ((1, 2, 8, 8), (3, 2, 1, 1), {"stride": 2}),
        ((9, 1, 12, 12), (2, 1, 3, 3), {"dilation": 2}),  # so many pixels that their sum is cut into parts
    ],
)
def test_convolution(images, weight, options):
    assert_same_layer(triton_conv.TritonConv, partial(F.conv2d, **options), images, weight, weight[:1])


@pytest.mark.parametrize(
    "shapes", [[(10, 700), (10, 700), (10,)], [(3, 7, 5), (70, 5)], [(5,), (1, 5), (1,)]], ids=lambda s: str(s[0])
)
def test_linear(shapes):
    assert_same_layer(triton_linear.TritonLinear, F.linear, *shapes)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), ((2, 3), (3, 1))], ids=str)
def test_max_pooling_with_ties(window, relu):
    images = torch.randint(-3, 3, (LANES, 2, 3, 7, 8), generator=torch.Generator().manual_seed(0)).float()
    assert_same_layer(triton_pool.TritonPool, lambda x: F.max_pool2d(x.relu() if relu else x, *window), images)


def test_pooling_keeps_a_nan_and_sees_a_change_after_the_relu():
    x = torch.tensor([[1.0, torch.nan, -1, -2], [3, 0, -3, -4]], device=DEVICE)[None, None]
    with Intercept(triton_pool.TritonPool().rule(False)):
        kept, changed = F.max_pool2d(x.relu(), 2), F.max_pool2d(x.relu().sub_(5), 2)
    assert kept.flatten()[0].isnan() and kept.flatten()[1] == 0 and changed.flatten()[1] == -5


@pytest.mark.parametrize("classes", [2, 10, 600])
def test_cross_entropy(classes):
    torch.manual_seed(0)
    outputs, targets, shares = 30 * torch.randn(70, classes), torch.randint(classes, (70,)), torch.rand(70)
    targets[3] = -100
    exact, ours = outputs.double().requires_grad_(), outputs.to(DEVICE).requires_grad_()
    expected = F.cross_entropy(exact, targets, reduction="none")
    found = triton_loss._cross_entropy(ours, targets.to(DEVICE))
    assert_close(found, expected)
    assert_close(*torch.autograd.grad(found, ours, shares.to(DEVICE)), *torch.autograd.grad(expected, exact, shares))


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.slow(every=2)
def test_a_model_trains_on_the_kernels(monkeypatch, caplog, width):
    """Besides layers that they take, it has a grouped one and a frozen one, which they leave to PyTorch."""

    def model():
        first = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1, groups=2), nn.ReLU(inplace=True)
        last = nn.Linear(36, 5), nn.ReLU(inplace=True), nn.Linear(5, 3).requires_grad_(False)
        return nn.Sequential(*first, nn.Flatten(), *last)

    monkeypatch.setattr(fast, "load", lambda device, without: [one for one in PLUG_INS if one.name not in without])
    lanes = make_lanes([6, 3], 4, momentum=0.5)
    trainer, _ = assert_matches_plain_loop(*zoo.case(model, zoo.IMAGE, 9), lanes, 4, device=DEVICE, width=width)
    assert trainer.path.used == [one.name for one in PLUG_INS] and not caplog.records


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [*({"algorithm": name} for name in ("scaffold", "moon", "fedsam")), {"precision": "bf16"}, {"precision": "tf32"}],
    ids=str,
)
def test_whole_runs_pass_their_audit_on_the_kernels_and_repeat_exactly(train, settings, caplog):
    _, x, y = zoo.case(None, zoo.IMAGE, 200)
    config = {"clients": 6, "per_round": 4, "rounds": 2, "device": "cuda", "local": {"batch_size": 8}}
    config["tasks"] = {"t": {"data": (x, y), "model": "cnn"}}
    first, second = train(settings, config), train(settings, config)
    assert {one.name for one in PLUG_INS} <= {*first.summary["audit"]["t"]["accelerations"]} and not caplog.records
    assert_same_run(first, second)
