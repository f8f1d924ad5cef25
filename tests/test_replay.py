"""The pieces that make a step fast, each against what it stands in for."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vmfl.engine import kernels, tiles
from vmfl.engine.dense import Factors
from vmfl.engine.images import channels_last, relu_after_pooling
from vmfl.engine.intercept import Intercept
from vmfl.engine.layouts import AlikeLayouts
from vmfl.engine.lookups import sparse_updates
from vmfl.engine.noise import keyed_noise
from vmfl.engine.replay import replay
from vmfl.engine.trace import Untraceable, aten, record


def example(lanes, rows, past):
    return {"scale": torch.rand(lanes)}, {"total": torch.zeros(lanes, 4)}, [torch.randn(lanes * rows, 4)]


def accumulate(fixed, state):
    def step(x):
        lanes = len(state["total"])
        state["total"].add_(x.view(lanes, -1, 4).sum(1) * fixed["scale"].exp()[:, None] / len(x))
        return state["total"].flatten() * 2

    return step


@pytest.mark.parametrize(("lanes", "rows"), [(1, 2), (3, 7), (10, 64)])
def test_one_replay_serves_every_size(lanes, rows):
    fixed, state, (x,) = example(lanes, rows, 0)
    eager = accumulate(fixed, {"total": state["total"].clone()})
    replayed = replay(accumulate, example)(fixed, state)
    torch.testing.assert_close(replayed([(0, lanes, rows, 1)], 0, x), eager(x))


def test_a_replay_takes_many_steps_of_changing_lanes_and_looks_up_their_rows():
    fixed, state, (table,) = example(4, 5, 0)
    calls, picks = [(0, 4, 3, 2), (1, 2, 2, 3), (0, 1, 4, 1)], torch.arange(40) * 7 % 20
    total, batches, expected = state["total"].clone(), iter(table[picks].split([12, 12, 4, 4, 4, 4])), []
    for low, lanes, _, count in calls:
        eager = accumulate({"scale": fixed["scale"][low : low + lanes]}, {"total": total[low : low + lanes]})
        expected += [eager(next(batches)) for _ in range(count)]
    torch.testing.assert_close(replay(accumulate, example)(fixed, state, table)(calls, 0, picks), torch.cat(expected))
    torch.testing.assert_close(state["total"], total)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's value"),
        (lambda x: x * torch.zeros(4).copy_(x[0])[:2].sum().item(), "reads a tensor's value"),
        (lambda x: x[: len(x) - 1], "from the batch size"),
        (lambda x: torch.stack(list(x)), "operations change"),
        (lambda x: x * torch.tensor(x.tolist()[0]), "keeps a tensor"),
    ],
)
def test_what_a_trace_would_freeze_is_refused(step, reason):
    with pytest.raises(Untraceable, match=reason):
        replay(lambda fixed, state: step, example)


@pytest.mark.parametrize("inplace", [False, True])
def test_relu_after_pooling_works_on_a_quarter_of_the_numbers(inplace):
    x, layers = torch.randn(2, 3, 8, 8), nn.Sequential(nn.ReLU(inplace), nn.MaxPool2d(2))
    with Intercept(relu_after_pooling(in_place=False)):
        trace = record(lambda: layers(x), [x])
    assert [op.function for op in trace.ops] == [aten.max_pool2d_with_indices.default, aten.relu.default]
    assert torch.equal(trace.tensors[trace.result.number], layers(x))


@pytest.mark.skipif(not kernels.has_onednn(torch.ones(1)), reason="needs oneDNN")
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("size", [8, 128, 256])
def test_products_through_onednn(lanes, size):
    bias, a, b = torch.randn(3, lanes, size, size, generator=torch.Generator().manual_seed(0)) / size**0.5
    for operation, kernel in kernels.PRODUCTS.items():
        batched, adds = kernel.__name__.startswith("b"), "add" in kernel.__name__
        arguments = [tensor if batched else tensor[0] for tensor in (bias, a.mT, b)[not adds :]]
        torch.testing.assert_close(kernel(*map(torch.clone, arguments)), operation(*map(torch.clone, arguments)))


def gradients_of(layers):
    def step(x):
        y = layers(x := x.detach().requires_grad_())
        grads = torch.autograd.grad(y.square().sum(), [x, *layers.parameters()])
        return torch.cat([tensor.detach().flatten() for tensor in (y, *grads)])

    return step


@pytest.mark.parametrize(
    ("conv", "pool", "fused"),
    [
        ({"padding": 1}, nn.MaxPool2d(2), True),
        ({"groups": 2, "dilation": 2, "bias": False}, nn.MaxPool2d(3, 2, 1, ceil_mode=True), True),
        ({"stride": (1, 2)}, nn.AvgPool2d(2), False),
    ],
)
@pytest.mark.parametrize("rows", [2, 23])  # one tile, and several of unequal size
def test_convolution_and_pooling_a_tile_at_a_time(conv, pool, fused, rows, caplog):
    caplog.set_level("DEBUG", "vmfl")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(4, 32, 3, **conv), pool).double()
    step = gradients_of(layers)

    def images(lanes, rows, past):
        return {}, {}, [torch.randn(rows, 33, 32, 4, dtype=torch.float64).permute(0, 3, 1, 2)]

    x = images(1, rows, 0)[2][0]
    torch.testing.assert_close(
        replay(lambda *_: step, images)({}, {})([(0, 1, rows, 1)], 0, x), step(x), rtol=1e-5, atol=1e-5
    )
    trace = record(lambda: step(x), [x])
    tiles.tiled(trace)
    functions = {op.function for op in trace.ops}
    assert (tiles.conv_pool in functions) == fused
    assert tiles.conv_backward in functions and aten.max_pool2d_with_indices_backward.default not in functions
    assert not caplog.records


@pytest.mark.parametrize(
    ("conv", "size", "minimal"),
    [
        ({"kernel_size": 3, "padding": 1}, (16, 16), True),
        ({"kernel_size": 3, "groups": 2, "bias": False}, (21, 13), True),  # the last tile of rows is cut short
        ({"kernel_size": (5, 2), "padding": (3, 1)}, (9, 20), True),
        ({"kernel_size": 5, "padding": "same"}, (100, 90), True),  # a sample at a time
        ({"kernel_size": 3, "stride": (1, 2)}, (16, 16), False),
        ({"kernel_size": 3, "dilation": 2}, (16, 16), False),
        ({"kernel_size": 3, "groups": 48}, (16, 16), False),
    ],
)
@pytest.mark.parametrize("pool", [nn.Identity(), nn.MaxPool2d(2)])
def test_gradients_by_minimal_filtering(conv, size, minimal, pool, caplog):
    caplog.set_level("DEBUG", "vmfl")
    torch.manual_seed(0)
    layers = nn.Sequential(layer := nn.Conv2d(48, 48, **conv), pool).to(memory_format=torch.channels_last)

    def images(lanes, rows, past):
        return {}, {}, [torch.randn(rows, *size, 48).permute(0, 3, 1, 2)]

    step, x = gradients_of(layers), images(1, 10000 // (size[0] * size[1]) + 2, 0)[2][0]
    found, expected = replay(lambda *_: step, images)({}, {})([(0, 1, len(x), 1)], 0, x), step(x)
    parts = [layers(x).numel(), x.numel(), *(parameter.numel() for parameter in layer.parameters())]
    for one, other in zip(found.split(parts), expected.split(parts), strict=True):
        assert (one - other).norm() < 1e-5 * other.norm()
    trace = record(lambda: step(x), [x])
    tiles.tiled(trace)
    assert [op.args[-2] is not None for op in trace.ops if op.function is tiles.conv_backward] == [minimal]
    assert not caplog.records


@pytest.mark.parametrize(
    "head",
    [lambda y: y.mean((2, 3)), lambda y: y.flatten(1), lambda y: y[..., ::2], lambda y: F.avg_pool2d(y, 2).flatten(1)],
)
def test_gradients_come_back_channels_last(head):
    x = torch.randn(2, 6, 8, 4).permute(0, 3, 1, 2).requires_grad_()
    loss = head((x + x.sin()).relu()).square().sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    with AlikeLayouts():
        (found,) = torch.autograd.grad(loss, x)
    assert torch.equal(found, expected) and found.stride() == x.stride()


@pytest.mark.parametrize(("uses", "sparse"), [(1, True), (2, False)])
def test_an_embedding_is_updated_by_rows(uses, sparse):
    tokens = torch.tensor([[1, 2, 2], [0, 4, 1]])

    def bind(fixed, state):
        def step(tokens):
            table = state["table"][0].detach().requires_grad_()
            loss = sum(F.embedding(tokens, table, 4).sin().sum() for _ in range(uses))
            state["table"].addcmul_(torch.autograd.grad(loss, table)[0][None], fixed["rate"])
            return loss.detach()

        return step

    def example(lanes, rows, past):
        return {"rate": torch.full((1, 1, 1), 0.5)}, {"table": torch.arange(12.0).view(1, 6, 2)}, [tokens[[0] * rows]]

    (fixed, found, _), (_, expected, _) = example(1, 2, 0), example(1, 2, 0)
    replay(bind, example)(fixed, found)([(0, 1, 2, 1)], 0, tokens)
    trace = record(lambda: bind(fixed, expected)(tokens), [tokens])
    torch.testing.assert_close(found, expected)
    sparse_updates(trace)
    assert (aten.embedding_dense_backward.default not in {op.function for op in trace.ops}) == sparse


def test_factors_stand_for_their_product():
    grads, inputs, weight = torch.randn(3, 5, 4), torch.randn(3, 5, 6), torch.rand(3)
    product = grads.mT @ inputs
    torch.testing.assert_close(Factors(grads, inputs).square_norm(), product.square().sum((1, 2)))
    torch.testing.assert_close(Factors(grads, inputs).weighted_sum(weight), (product * weight[:, None, None]).sum(0))


def test_keyed_dropout_has_the_right_rate_and_ignores_padding():
    def masks(rows, key):
        with Intercept(keyed_noise(torch.tensor(key))):
            return [F.dropout(torch.ones(rows, 1001), 0.25) for _ in range(2)]

    first, second = masks(100, 1)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    for other in (second, masks(100, 2)[0], first.roll(1, 0), first.roll(1, 1)):  # independent of each
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.004)
    assert torch.equal(masks(7, 1)[0], first[:7])


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"), list(itertools.product((1, 2, 5), (2, 3), (1, 2), (1, 2)))
)
def test_taps_that_meet_only_padding_can_be_dropped(size, kernel, stride, padding):
    x, weight = torch.randn(2, 3, size, 2), torch.randn(4, 3, kernel, 3, requires_grad=True)
    expected = F.conv2d(x, weight, None, stride, (padding, 1))
    with Intercept(channels_last(stacked=False, unfold=False)):
        found = F.conv2d(x, weight, None, stride, (padding, 1))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), weight) for y in (found, expected)), atol=1e-4, rtol=1e-4
    )
