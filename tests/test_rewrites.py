"""The pieces that make a step fast, each against what it stands in for."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from vmfl.engine.fast.cpu import onednn, tiles
from vmfl.engine.fast.cpu.channels_last import channels_last
from vmfl.engine.fast.cpu.fused_linear import Factors
from vmfl.engine.fast.cpu.late_relu import late_relu
from vmfl.engine.fast.cpu.layouts import AlikeLayouts
from vmfl.engine.fast.cpu.patches import patch_product
from vmfl.engine.fast.cpu.shared_weights import FactoredChange
from vmfl.engine.fast.cpu.sparse_embedding import SparseEmbedding, sparse_updates
from vmfl.engine.fast.cpu.straight_line import straight_line
from vmfl.engine.fast.cpu.trace import Untraceable, aten, record
from vmfl.engine.intercept import Intercept
from vmfl.engine.updates import Mixing

pytestmark = pytest.mark.accelerations


def example(lanes, rows, length):
    return [torch.rand(lanes), torch.zeros(lanes, 4)], torch.randn(lanes * rows, 4)


def accumulate(state, x):
    scale, total = state
    total.add_(x.view(len(total), -1, 4).sum(1) * scale.exp()[:, None] / len(x))
    return total.flatten() * 2


@pytest.mark.parametrize(("lanes", "rows"), [(1, 2), (3, 7), (10, 64)])
def test_one_replay_serves_every_size(lanes, rows):
    (scale, total), x = example(lanes, rows, 0)
    replayed = straight_line(accumulate, example)([scale, total.clone()], None, [(0, lanes, rows, 1)], [x])
    torch.testing.assert_close(replayed, accumulate([scale, total], x))


def test_a_replay_takes_many_steps_of_changing_lanes_and_looks_up_their_rows():
    (scale, found), table = example(4, 5, 0)
    calls, picks = [(0, 4, 3, 2), (1, 2, 2, 3), (0, 1, 4, 1)], torch.arange(40) * 7 % 20
    total, batches, expected = found.clone(), iter(table[picks].split([12, 12, 4, 4, 4, 4])), []
    for low, lanes, _, count in calls:
        state = scale[low : low + lanes], total[low : low + lanes]
        expected += [accumulate(state, next(batches)) for _ in range(count)]
    replayed = straight_line(accumulate, example)([scale, found], table, calls, [picks])
    torch.testing.assert_close(replayed, torch.cat(expected))
    torch.testing.assert_close(found, total)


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
        straight_line(lambda state, x: step(x), example)


@pytest.mark.parametrize("inplace", [False, True])
def test_relu_after_pooling_works_on_a_quarter_of_the_numbers(inplace):
    x, layers = torch.randn(2, 3, 8, 8), nn.Sequential(nn.ReLU(inplace), nn.MaxPool2d(2))
    with Intercept(late_relu(overwrite=False)):
        trace = record(lambda: layers(x), [x])
    assert [op.function for op in trace.ops] == [aten.max_pool2d_with_indices.default, aten.relu.default]
    assert torch.equal(trace.tensors[trace.result.number], layers(x))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("size", [8, 128, 256])
def test_products_through_onednn(lanes, size):
    bias, a, b = torch.randn(3, lanes, size, size, generator=torch.Generator().manual_seed(0)) / size**0.5
    for operation, kernel in onednn.PRODUCTS.items():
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

    def images(lanes, rows, length):
        return [], torch.randn(rows, 33, 32, 4, dtype=torch.float64).permute(0, 3, 1, 2)

    _, x = images(1, rows, 0)
    replayed = straight_line(lambda state, x: step(x), images, [tiles.Tiles().rewrite])
    torch.testing.assert_close(replayed([], None, [(0, 1, rows, 1)], [x]), step(x), rtol=1e-5, atol=1e-5)
    trace = record(lambda: step(x), [x])
    tiles.tiled(trace)
    functions = {op.function for op in trace.ops}
    assert (tiles.conv_pool in functions) == fused
    assert tiles.conv_backward in functions and aten.max_pool2d_with_indices_backward.default not in functions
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

    def step(state, tokens):
        rate, tables = state
        table = tables[0].detach().requires_grad_()
        loss = sum(F.embedding(tokens, table, 4).sin().sum() for _ in range(uses))
        tables.addcmul_(torch.autograd.grad(loss, table)[0][None], rate)
        return loss.detach()

    def example(lanes, rows, length):
        return [torch.full((1, 1, 1), 0.5), torch.arange(12.0).view(1, 6, 2)], tokens[[0] * rows]

    (found, _), (expected, _) = example(1, 2, 0), example(1, 2, 0)
    straight_line(step, example, [SparseEmbedding().rewrite])(found, None, [(0, 1, 2, 1)], [tokens])
    trace = record(lambda: step(expected, tokens), [tokens])
    torch.testing.assert_close(found, expected)
    sparse_updates(trace)
    assert (aten.embedding_dense_backward.default not in {op.function for op in trace.ops}) == sparse


def test_factors_stand_for_their_product():
    grads, inputs, weight = torch.randn(3, 5, 4), torch.randn(3, 5, 6), torch.rand(3)
    product = grads.mT @ inputs
    change = FactoredChange(Factors(grads, inputs), torch.matmul)
    torch.testing.assert_close(change.square_norm(), product.square().sum((1, 2)))
    torch.testing.assert_close(
        change.weighted_sum(Mixing(weight, weight[None]))[0], (product * weight[:, None, None]).sum(0)
    )


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"), list(itertools.product((1, 2, 5), (2, 3), (1, 2), (1, 2)))
)
def test_taps_that_meet_only_padding_can_be_dropped(size, kernel, stride, padding):
    x, weight = torch.randn(2, 3, size, 2), torch.randn(4, 3, kernel, 3, requires_grad=True)
    expected = F.conv2d(x, weight, None, stride, (padding, 1))
    with Intercept(channels_last(stacked=False)):
        found = F.conv2d(x, weight, None, stride, (padding, 1))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), weight) for y in (found, expected)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding"),
    [
        ((2, 2), (3, 3), (1, 1), (1, 1)),
        ((4, 3), (3, 2), (2, 1), (1, 0)),
        ((5, 4), (1, 1), (2, 2), (0, 0)),
        ((6, 5), (2, 3), (2, 1), (0, 2)),
        ((7, 6), (3, 2), (3, 2), (1, 1)),
    ],
)
def test_a_convolution_as_a_product_over_patches(image, kernel, stride, padding):
    shapes = (2, 3, 5, *image), (2, 4, 5, *kernel), (2, 4)
    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    found = patch_product(stride, padding, *given)
    expected = torch.stack([F.conv2d(*one_lane, stride, padding) for one_lane in zip(*given, strict=True)])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), given) for y in (found, expected)))
