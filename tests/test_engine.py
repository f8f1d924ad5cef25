"""Every level of the engine against `oracle.py`."""

import gc
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import (
    NO_ACCELERATIONS,
    assert_matches_plain_loop,
    each_clients_update,
    make_lanes,
    make_trainer,
    plain_updates,
    request_for,
    run,
)
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from zoo import Odd

from vmfl.engine.intercept import Intercept
from vmfl.engine.losses import Loss
from vmfl.engine.noise import keyed_noise
from vmfl.engine.work import Observer
from vmfl.engine.workers import Workers

pytestmark = pytest.mark.filterwarnings("error")
PATHS = {
    "accelerated": {"width": 3},
    "one lane": {"width": 1},
    "stacked": {"width": 3, "without": NO_ACCELERATIONS},
    "plain": {"plain": True},
}


@pytest.mark.parametrize(
    "path",
    ["accelerated", "one lane", *(pytest.param(one, marks=pytest.mark.slow(every=3)) for one in ("stacked", "plain"))],
)
@pytest.mark.parametrize("name", zoo.BATCHABLE)
def test_every_path_gives_the_plain_loops_result(name, path, caplog):
    caplog.set_level("DEBUG", "vmfl")
    lanes = make_lanes([5, 8, 1, 19, 11], 8, epochs=2, lr=0.05)
    module, x, y = zoo.case(*zoo.BATCHABLE[name], 44)
    assert_matches_plain_loop(module, x, y, lanes, 8, **PATHS[path])
    assert not caplog.records  # nothing fell back


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_ragged_lanes_with_their_own_hyper_parameters(data):
    sizes = data.draw(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any))

    def each(*values):
        return data.draw(st.lists(st.sampled_from(values), min_size=len(sizes), max_size=len(sizes)))

    terms = data.draw(st.sets(st.sampled_from(["momentum", "weight_decay", "prox_mu"])))
    adam = data.draw(st.sampled_from([False, False, True]))
    batch_size = data.draw(st.sampled_from([1, 4, 7, 32]))
    hyper = {term: each(0, 0.1, 0.5) for term in sorted(terms)}
    lanes = make_lanes(
        sizes, batch_size, data.draw(st.integers(1, 2)), each(0, 1), lr=each(0.003, 0.01), eps=1e-2, **hyper
    )
    name = data.draw(st.sampled_from(["mlp", "conv_batch_norm", "view_after_conv", "lookups"]))
    module, x, y = zoo.case(*zoo.BATCHABLE[name], sum(sizes))
    assert_matches_plain_loop(module, x, y, lanes, batch_size, adam=adam, width=data.draw(st.integers(1, 4)))


def test_sizes_0_1_7_33_take_0_1_1_2_steps():
    lanes = make_lanes([0, 1, 7, 33], 32, momentum=0.9, weight_decay=0.01)
    _, trained = assert_matches_plain_loop(*zoo.case(zoo.mlp, zoo.VECTOR, 41), lanes, 32)
    assert lanes.steps.tolist() == [0, 1, 1, 2]
    assert trained.lanes.samples.tolist() == [0, 1, 7, 33]


def test_a_lone_sample_that_batch_norm_cannot_take_is_skipped():
    lanes = make_lanes([65, 1], 64)
    _, trained = assert_matches_plain_loop(*zoo.case(zoo.batch_norm_1d, zoo.VECTOR, 66), lanes, 64)
    assert trained.lanes.samples.tolist() == [64, 0] and trained.lanes.weight.tolist() == [65, 0]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_batch_of_one_image_is_normalised_rightly(norm, path):
    def model():
        layers = nn.Conv2d(3, 4, 3), norm(4, affine=True, track_running_stats=True), nn.Conv2d(4, 4, 3), nn.Tanh()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))

    assert_matches_plain_loop(*zoo.case(model, zoo.IMAGE, 6), make_lanes([5, 1], 4), 4, **PATHS[path])


def test_a_weight_that_overflows_leaves_out_only_its_own_lane():
    lanes = make_lanes([6, 6], 4, group=[0, 1])
    trainer = make_trainer(*zoo.case(zoo.mlp, zoo.VECTOR, 12), lanes, 4)
    expected = run(trainer, lanes, cores=1)
    lanes.weight[1] = np.inf
    found = run(trainer, lanes, cores=1)
    assert found.lanes.finite.tolist() == [1, 0] and not found.sums.params[1].any()
    torch.testing.assert_close(found.sums.params[0], expected.sums.params[0])


def test_a_loss_never_sees_the_trial_without_in_place_relus(caplog):
    class Root(nn.Conv2d):
        def forward(self, x):
            F.relu(x := super().forward(x), inplace=True)
            return (x + 1e-3).sqrt().mean((2, 3)).sigmoid()

    def bce(outputs, targets):
        return F.binary_cross_entropy(outputs, F.one_hot(targets, 3).float())

    module, x, y = zoo.case(lambda: Root(3, 3, 3), zoo.IMAGE, 12)
    assert_matches_plain_loop(module, x, y, make_lanes([8, 4], 4), 4, loss=Loss(bce, False), plain_loss=bce)
    assert not caplog.records


@pytest.mark.parametrize("sparse", [False, True])
def test_the_padding_row_takes_no_gradient_even_if_that_is_nan(sparse, caplog):
    class Lengths(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens).square().sum(-1).sqrt()

    module, x, y = zoo.case(lambda: nn.Sequential(Lengths(11, 4, 0, sparse=sparse), nn.Linear(6, 3)), zoo.TOKENS, 12)
    assert_matches_plain_loop(module, x, y, make_lanes([8, 4], 4), 4, width=1)
    assert not caplog.records


@pytest.mark.slow
def test_an_audited_step_may_differ_as_much_as_rounding_makes_it(caplog):
    from torchvision.models import shufflenet_v2_x0_5

    lanes = make_lanes([32], 32)
    run(make_trainer(*zoo.case(lambda: shufflenet_v2_x0_5(num_classes=3), (3, 32, 32), 64), lanes, 32), lanes)
    assert not caplog.records


@pytest.mark.slow
def test_resnet18(caplog):
    from torchvision.models import resnet18

    module, x, y = zoo.case(lambda: resnet18(num_classes=3), (3, 40, 40), 22)
    assert_matches_plain_loop(module, x, y, make_lanes([12, 10], 12, lr=1e-4), 12, width=2, atol=1e-4)
    assert not caplog.records


def test_a_model_that_reads_values_trains_a_lane_at_a_time(caplog):
    assert_matches_plain_loop(*zoo.case(zoo.Branching, zoo.VECTOR, 30), make_lanes([9, 21], 4), 4)
    (line,) = caplog.messages
    assert "a lane at a time" in line and ".item()" in line


def test_a_loss_over_the_whole_batch_is_not_padded(caplog):
    def balanced(outputs, targets):
        return F.cross_entropy(outputs, targets, weight=torch.tensor([1.0, 5.0, 0.2]))

    module, x, y = zoo.case(zoo.mlp, zoo.VECTOR, 30)
    assert_matches_plain_loop(module, x, y, make_lanes([9, 21], 4), 4, loss=Loss(balanced, False), plain_loss=balanced)
    assert not caplog.records


def test_python_randomness_still_varies_and_repeats():
    choices = []

    class Skipping(nn.Linear):
        def forward(self, x):
            choices.append(random.random() < 0.5)
            return super().forward(x if choices[-1] else x.tanh())

    lanes = make_lanes([40, 40], 2)
    trainer = make_trainer(*zoo.case(lambda: Skipping(64, 3), zoo.VECTOR, 80), lanes, 2)
    state = random.getstate()
    choices.clear()
    first = run(trainer, lanes)
    assert 5 < sum(choices) < 35 and choices[:20] != choices[20:]
    assert torch.equal(run(trainer, lanes).sums.params, first.sums.params)
    assert random.getstate() == state


def dropout_mlp():
    return nn.Sequential(nn.Linear(64, 30), nn.Dropout(0.5), nn.Linear(30, 3))


def dropout_cnn():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.Dropout2d(0.5), nn.Dropout(0.2), nn.Flatten(), nn.Linear(216, 3))


@pytest.mark.parametrize(
    "case",
    [
        (dropout_mlp, zoo.VECTOR),
        (dropout_cnn, zoo.IMAGE),
        (lambda: zoo.Transformer(0.3), zoo.TOKENS),
        (lambda: zoo.Recurrent(nn.LSTM, num_layers=2, dropout=0.5, bidirectional=True), 3),
    ],
)
def test_dropout_differs_between_lanes_but_not_between_paths(case, caplog):
    module, x, y = zoo.case(*case, 9)
    x[:6], y[:6] = x[0], y[0]  # the first two lanes hold the same data, in whatever order
    lanes = make_lanes([3, 3, 3], 2, group=[0, 1, 2])
    stacked, *others = (run(make_trainer(module, x, y, lanes, 2, **path), lanes).sums.params for path in PATHS.values())
    assert (stacked[0] - stacked[1]).abs().max() > 1e-3
    for other in others:
        torch.testing.assert_close(other, stacked, atol=1e-5, rtol=0)
    assert not caplog.records


def test_a_narrow_layer_keeps_the_small_updates_of_a_large_batch():
    module, x, y = zoo.case(lambda: nn.Linear(6, 3), (6,), 2000)
    assert_matches_plain_loop(module, x.abs(), 0 * y, make_lanes([2000], 2000, lr=1e-5), 2000, atol=1e-7)


def test_a_lane_that_blows_up_is_left_out():
    module, x, y = zoo.case(zoo.mlp, zoo.VECTOR, 24)
    for hyper in ({}, {"momentum": 0.5}):  # with shared weights, and without
        lanes = make_lanes([8, 8, 8], 4, lr=[0.1, np.inf, 0.1], **hyper)
        trainer = make_trainer(module, x, y, lanes, 4, width=3)
        trained, healthy = run(trainer, lanes), run(trainer, lanes.take(np.array([0, 2])))
        assert trained.lanes.weight.tolist() == [8, 0, 8] and trained.lanes.finite.tolist() == [1, 0, 1]
        torch.testing.assert_close(trained.sums.params, healthy.sums.params)


@pytest.mark.parametrize("path", PATHS)
def test_bf16_activations_really_are_bf16(path, caplog):
    class Telling(nn.Sequential):
        """Its scores tell in how many layers the activations were bf16."""

        def forward(self, x):
            lowered = 0
            for layer in self:
                x = layer(x)
                lowered += x.dtype == torch.bfloat16
            return 0 * x + lowered * torch.eye(3)[0]

    module, x, y = zoo.case(lambda: Telling(nn.Linear(64, 16), nn.LayerNorm(16), nn.Linear(16, 3)), zoo.VECTOR, 40)
    lanes = make_lanes([16, 24], 8)
    trained = run(make_trainer(module, x, 0 * y, lanes, 8, bf16=True, **PATHS[path]), lanes)
    assert trained.lanes.loss.tolist() == pytest.approx([np.log(1 + 2 * np.exp(-3))] * 2) and not caplog.records


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["shared", "conv_batch_norm", "group_norm", "lstm", "lookups"])
@pytest.mark.slow(every=3)
def test_each_clients_weights_in_bf16(name, path, caplog):
    """These models are smooth, so a client's update is within a few of bf16's roundings (2^-8) of the fp32 loop's."""
    case, lanes = zoo.case(*zoo.BATCHABLE[name], 43), make_lanes([5, 8, 19, 11], 8, lr=0.02)
    found = each_clients_update(make_trainer(*case, lanes, 8, bf16=True, **PATHS[path]), lanes).params
    expected = plain_updates(*case, lanes, 8)[0].params
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() > 1e-5 and errors.max() < 8 * 2**-8 and not caplog.records


def test_per_sample_losses_are_each_samples_own():
    module, x, y = zoo.case(zoo.mlp, zoo.VECTOR, 12)
    lanes = make_lanes([5, 7], 2, lr=0)
    trained = run(make_trainer(module, x, y, lanes, 2), lanes, sample_losses=True)
    expected = F.cross_entropy(module()(x), y, reduction="none").detach()
    torch.testing.assert_close(trained.sample_losses, expected)
    torch.testing.assert_close(trained.lanes.square_loss[0].float(), expected[:5].square().mean())


def test_memory_follows_the_chunk():
    class Largest(Observer):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.new_empty.default:
                self.size = max(self.size, result.numel())
            return result

    module, x, y = zoo.case(zoo.mlp, zoo.VECTOR, 84)
    lanes = make_lanes([4] * 21, 4, momentum=0.5)
    for width in (1, 3, 7):
        trainer = make_trainer(module, x, y, lanes, 4, width=width)
        run(trainer, lanes)
        attempt = trainer.attempt(request_for(trainer, lanes, round=2), Workers(torch.device("cpu"), 1))
        with Largest() as largest:
            attempt.work[0].work()
        assert largest.size == width * 96 * 80


def max_norm(self, x):
    self.a.weight.data = self.a.weight.data.renorm(2, 0, 0.5)
    return self.a(x)


def partly_without_gradient(self, x):
    with torch.no_grad():
        offset = self.b(x)
    return self.a(x) + offset


ODD = {
    "checkpointed": lambda: Odd(
        lambda s, x: checkpoint(lambda h: s.c(s.a(h).tanh()), x, use_reentrant=False), c=nn.Linear(8, 8)
    ),
    "reentrant": lambda: Odd(lambda s, x: checkpoint(s.c, s.a(x), use_reentrant=True), c=nn.Linear(8, 8)),
    "assigns its data": lambda: Odd(max_norm),
    "uses layers in turn": lambda: Odd(lambda s, x: s.a(x) if x[0, 0] > 0 else s.b(x)),
    "no_grad": lambda: Odd(partly_without_gradient),
    "its own vmap": lambda: Odd(lambda s, x: torch.vmap(s.a)(x)),
    "a parameter as inputs": lambda: Odd(
        lambda s, x: s.a(x) + s.b(s.query.expand(len(x), -1)), query=nn.Parameter(torch.ones(64))
    ),
    "lstm cell": lambda: Odd(lambda s, x: s.c(x)[0], c=nn.LSTMCell(64, 8)),
    "gru cell": lambda: Odd(lambda s, x: s.c(x, s.c(-x)), c=nn.GRUCell(64, 8)),
    "rnn cell": lambda: Odd(lambda s, x: s.c(x, s.c(-x)), c=nn.RNNCell(64, 8, bias=False, nonlinearity="relu")),
    "mean of a bag": lambda: Odd(lambda s, x: s.c((x > 0).long()), c=nn.EmbeddingBag(2, 8)),
    "sum of a bag": lambda: Odd(lambda s, x: s.c((x[:, :3] > 0).long()), c=nn.EmbeddingBag(2, 8, mode="sum")),
    "padded bag": lambda: Odd(lambda s, x: s.c((x > 0).long()), c=nn.EmbeddingBag(2, 8, padding_idx=0)),
    "weight norm": lambda: Odd(lambda s, x: s.c(x), c=weight_norm(nn.Linear(64, 8))),
    "one norm for a weight": lambda: Odd(lambda s, x: s.c(x), c=weight_norm(nn.Linear(64, 8), dim=None)),
    "norms of columns and of a bias": lambda: Odd(
        lambda s, x: s.c(x), c=weight_norm(weight_norm(nn.Linear(64, 8), dim=1), "bias")
    ),
    "by frequency": lambda: Odd(
        lambda s, x: s.c((x > 0).long()).mean(1), c=nn.Embedding(2, 8, scale_grad_by_freq=True)
    ),
}


@pytest.mark.parametrize("adam", [False, True])
@pytest.mark.parametrize("name", ODD)
def test_unusual_forward_passes(name, adam, caplog):
    lanes = make_lanes([9, 21], 4, lr=0.05, eps=0.01)
    assert_matches_plain_loop(*zoo.case(ODD[name], zoo.VECTOR, 30), lanes, 4, adam=adam)
    assert "from round" not in caplog.text


@pytest.mark.parametrize("bundle", [dict, types.SimpleNamespace])
def test_a_loss_may_read_weights_that_the_model_returns(bundle):
    class Exposing(nn.Linear):
        def forward(self, x):
            return bundle(scores=super().forward(x), weight=self.weight)

    def penalised(outputs, targets):
        outputs = outputs if isinstance(outputs, dict) else vars(outputs)
        return F.cross_entropy(outputs["scores"], targets) + 1e-3 * outputs["weight"].square().sum()

    module, x, y = zoo.case(lambda: Exposing(64, 3), zoo.VECTOR, 30)
    loss = {"loss": Loss(penalised, False), "plain_loss": penalised}
    assert_matches_plain_loop(module, x, y, make_lanes([9, 21], 4), 4, atol=1e-6, **loss)


def test_a_loss_that_couples_samples_is_not_padded():
    def by_class(outputs, targets):
        return F.cross_entropy(outputs, targets, reduction="none") / (targets[:, None] == targets).sum(1)

    module, x, y = zoo.case(zoo.mlp, zoo.VECTOR, 30)
    y[:] = 0
    y[[4, 17, 25]] = torch.tensor([1, 2, 1])  # rare labels, which few batches show
    loss = {"loss": Loss(by_class, False), "plain_loss": lambda *pair: by_class(*pair).mean()}
    assert_matches_plain_loop(module, x, y, make_lanes([11, 19], 8), 8, **loss)


def test_a_changing_tensor_that_cannot_be_averaged_is_refused():
    def observe(self, x):
        self.least.copy_(self.least.minimum(x.min()))
        return self.a(x)

    module, x, y = zoo.case(lambda: Odd(observe, least=nn.Buffer(torch.tensor(torch.inf))), zoo.VECTOR, 8)
    with pytest.raises(ValueError, match="'least' changes in training"):
        make_trainer(module, x, y, make_lanes([8], 4), 4)


def test_keyed_dropout_has_the_right_rate_and_ignores_padding():
    def masks(rows, key):
        with Intercept(keyed_noise(torch.tensor(key))):
            return [F.dropout(torch.ones(rows, 1001), 0.25) for _ in range(2)]

    first, second = masks(100, 1)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    for other in (second, masks(100, 2)[0], first.roll(1, 0), first.roll(1, 1)):  # independent of each
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.004)
    assert torch.equal(masks(7, 1)[0], first[:7])


@pytest.mark.parametrize("path", PATHS)
def test_a_rounds_memory_is_freed_without_a_garbage_collection(path, request):
    lanes = make_lanes([9, 21], 4)
    trainer = make_trainer(*zoo.case(zoo.ViewAfterConv, zoo.IMAGE, 30), lanes, 4, **PATHS[path])
    request.addfinalizer(gc.enable)
    gc.disable()
    for round in (1, 2):  # with an audit, and without
        sums = weakref.ref(run(trainer, lanes, round=round).sums.params)
        assert sums() is None
