"""Whole runs of models that are ordinary PyTorch but awkward for vmap, against FedAvg written out by hand."""

import random
import threading
import warnings
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vmfl

SIZES, BATCH, EPOCHS, ROUNDS, LR = [19, 10, 3, 24], 8, 2, 3, 0.1
VECTOR, IMAGE = (12,), (3, 8, 8)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def clients(shape):
    """Each holds one sample many times, so that the order of its batches cannot matter."""
    generator = torch.Generator().manual_seed(1)
    xs = [torch.randn(1, *shape, generator=generator).expand(size, *shape) for size in SIZES]
    return xs, [torch.full((size,), client % 3) for client, size in enumerate(SIZES)]


def seeded(build):
    def factory():
        torch.manual_seed(0)
        return build()

    return factory


def by_hand(model, xs, ys, loss=F.cross_entropy):
    """The final state_dict, and its mean loss in evaluation."""
    state = {name: value.clone() for name, value in model.train().state_dict().items()}
    for _ in range(ROUNDS):
        mean = dict.fromkeys(state, 0)
        for x, y in zip(xs, ys, strict=True):
            model.load_state_dict(state)
            optimizer = torch.optim.SGD(model.parameters(), LR)
            for inputs, targets in [*zip(x.split(BATCH), y.split(BATCH), strict=True)] * EPOCHS:
                optimizer.zero_grad()
                loss(model(inputs.clone()), targets).backward()
                optimizer.step()
            for name, value in model.state_dict().items():
                mean[name] += (value - state[name]).double() * len(x) / sum(SIZES)
        for name, value in state.items():
            value += (mean[name] if value.is_floating_point() else mean[name].round()).to(value.dtype)
    model.load_state_dict(state)
    return state, loss(model.eval()(torch.cat(xs)), torch.cat(ys)).item()


def configuration(model, xs, ys, **task):
    x, y = torch.cat(xs), torch.cat(ys)
    data = {"x_train": x, "y_train": y, "x_test": x, "y_test": y, "client_train": np.repeat(range(len(xs)), SIZES)}
    local = {"lr": LR, "epochs": EPOCHS, "batch_size": BATCH}
    tasks = {"t": {"data": data, "model": model, "cost": 1, **task}}
    return {
        "rounds": ROUNDS,
        "participation": 1,
        "partition": "natural",
        "device": "cpu",
        "local": local,
        "tasks": tasks,
    }


class Net(nn.Module):
    """`setup` gives it one awkward habit. It may return the function that is to compute the hidden layer."""

    def __init__(self, setup):
        super().__init__()
        self.first, self.head = nn.Linear(12, 16), nn.Linear(16, 3)
        self.hidden = setup(self) or self.first

    def forward(self, x):
        return self.head(self.hidden(x).tanh())


def a_lambda_around_a_layer(net):
    first = net.first
    return lambda x: F.gelu(first(x))


def a_feature_hook(net):
    net.features = {}
    net.first.register_forward_hook(lambda module, inputs, outputs: net.features.update(first=outputs))
    return lambda x: net.first(x) + net.features["first"].sin()


FEATURES = {}


def a_global_feature_hook(net):
    net.first.register_forward_hook(lambda module, inputs, outputs: FEATURES.update(first=outputs))
    return lambda x: net.first(x) + FEATURES["first"].sin()


def a_cache(net):
    net.table = None

    def hidden(x):
        if net.table is None:
            net.table = torch.arange(16, device=x.device).cos()
        return net.first(x) * net.table

    return hidden


def a_huge_integer(net):
    net.register_buffer("multiplier", torch.tensor(0x7FFF_FFFF_FFFF_FFF1))
    return lambda x: net.first(x) * (net.multiplier % 7 + 1)


def a_number_from_the_batch_size(net):
    return lambda x: net.first(x) * (2 if len(x) < 4 else 1)


def a_list_of_parameters(net):
    weights = [net.first.weight, net.first.bias]
    return lambda x: F.linear(x, *weights)


def a_hook_on_a_parameter(net):
    net.first.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))


def a_hook_after_accumulation(net):
    net.first.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(0.5) is None or None)


def a_hook_on_an_activation(net):
    def hidden(x):
        if (h := net.first(x)).requires_grad:
            h.register_hook(torch.neg)
        return h

    return hidden


def a_hook_on_a_module(net):
    net.head.register_full_backward_hook(lambda module, inputs, outputs: (3 * inputs[0],))


def a_branch_on_the_batch_size(net):
    return lambda x: net.first(x).sin() if len(x) == 3 else net.first(x)


def a_counter_in_a_closure(net):
    steps = 0

    def hidden(x):
        nonlocal steps
        steps += net.training
        return net.first(x) * (1 if steps < 20 else 0.5)

    return hidden


def a_counter_in_a_dict(net):
    net.counts = {"steps": [0]}

    def hidden(x):
        net.counts["steps"][0] += net.training
        return net.first(x) * 0.98 ** net.counts["steps"][0]

    return hidden


def a_memory_of_the_last_batch(net):
    net.last = 0

    def hidden(x):
        h = net.first(x) + 0.5 * net.last
        net.last = h.detach().mean(0)
        return h

    return hidden


def a_flag_for_the_first_batch(net):
    net.started = False

    def hidden(x):
        if not net.started:
            net.started = True
            net.first.bias.data.zero_()
        return net.first(x)

    return hidden


def a_counter_in_a_slot(net):
    net.schedule = Schedule()

    def hidden(x):
        net.schedule.step += net.training
        return net.first(x) * (1 if net.schedule.step < 20 else 0.5)

    return hidden


@dataclass(slots=True)
class Schedule:
    step: int = 0


def a_branch_at_one_odd_size(net):
    return lambda x: net.first(x).sin() if len(x) == 6 else net.first(x)


def stale_gradients_and_a_hook(net):
    net.first(torch.ones(1, 12)).sum().backward()
    a_hook_on_a_parameter(net)


def a_weak_reference(net):
    parent = weakref.ref(net)
    return lambda x: parent().first(x) * (1 if parent().training else 2)


def in_evaluation_mode(net):
    net.eval()


def unusual_buffers(net):
    net.register_buffer("expanded", torch.arange(16.0).expand(2, 16), persistent=False)
    return lambda x: net.first(x) + net.expanded[1].cos()


def a_cache_for_evaluation(net):
    """As some attention layers keep their table of biases."""
    net.cached = None

    def hidden(x):
        if net.training or net.cached is None:
            weight = net.first.weight.tanh()
            net.cached = None if net.training else weight
        return F.linear(x, weight if net.training else net.cached, net.first.bias)

    return hidden


class Merging(nn.Linear):
    """It derives a weight when it is put in evaluation mode, as layers with low-rank adapters do."""

    def train(self, mode=True):
        self.merged = None if mode else 2 * self.weight.detach()
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, 2 * self.weight if self.training else self.merged.to(x.device), self.bias)


class Doubles(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(12, 16).double(), nn.Tanh(), nn.Linear(16, 3).double())

    def forward(self, x):
        return super().forward(x.double())


class AddsAfterRelu(nn.Module):
    """A head that starts at zero hides the first step's gradients of all before it."""

    def __init__(self):
        super().__init__()
        self.conv, self.adapter, self.head = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3), nn.Linear(36, 3)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        h = F.relu(self.conv(x).detach())
        h += self.adapter(x)
        return self.head(F.max_pool2d(h, 2).flatten(1))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3)))


def pooled(pool):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), pool, nn.Flatten(), nn.Linear(64, 3))


def nets(*setups):
    return {setup.__name__: (partial(Net, setup), VECTOR) for setup in setups}


STACKED = nets(a_lambda_around_a_layer, a_feature_hook, a_global_feature_hook, a_cache, a_huge_integer)
STACKED |= nets(a_weak_reference, in_evaluation_mode, unusual_buffers, a_cache_for_evaluation)
STACKED |= nets(a_number_from_the_batch_size) | {
    "merging": (lambda: Merging(12, 3), VECTOR),
    "float64": (Doubles, VECTOR),
    "scripted": (scripted, VECTOR),
    "adds_after_relu": (AddsAfterRelu, IMAGE),
    "adaptive_mean": (lambda: pooled(nn.AdaptiveAvgPool2d(4)), IMAGE),
    "adaptive_max": (lambda: pooled(nn.AdaptiveMaxPool2d(4)), IMAGE),
}
PLAIN = nets(a_list_of_parameters, a_hook_on_a_parameter, a_hook_after_accumulation, a_hook_on_an_activation)
PLAIN |= nets(a_hook_on_a_module, a_branch_on_the_batch_size, a_counter_in_a_closure, a_counter_in_a_dict)
PLAIN |= nets(a_memory_of_the_last_batch, a_flag_for_the_first_batch, a_counter_in_a_slot)
PLAIN |= nets(a_branch_at_one_odd_size, stale_gradients_and_a_hook)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("given", ["factory", pytest.param("module", marks=pytest.mark.slow(every=3))])
@pytest.mark.parametrize("name", STACKED | PLAIN)
def test_it_trains_as_by_hand(name, given, device, train, caplog):
    build, shape = (STACKED | PLAIN)[name]
    factory, data = seeded(build), clients(shape)
    model = factory if given == "factory" else factory()
    result = train({"device": device}, configuration(model, *data))
    expected, loss = by_hand(factory(), *data)
    torch.testing.assert_close(result.state_dict("t"), expected, atol=2e-6, rtol=0)
    assert result.final["t/loss"] == pytest.approx(loss, rel=1e-4)
    record = result.summary["audit"]["t"]
    assert (record["level"] == "plain") == (name in PLAIN) and not record["fallbacks"]
    assert len(caplog.messages) == (name in PLAIN)
    if given == "module":  # which stays as it was given
        torch.testing.assert_close(model.state_dict(), factory().state_dict(), atol=0, rtol=0)


def test_a_class_weighted_loss_is_never_padded_however_rare_the_classes(train):
    loss, (xs, ys) = nn.CrossEntropyLoss(weight=torch.tensor([0.2, 1, 5])), clients(VECTOR)
    xs, factory = [1e-4 * x for x in xs], seeded(lambda: nn.Linear(12, 3))
    result = train(None, configuration(factory, xs, ys, loss=loss))
    torch.testing.assert_close(result.state_dict("t"), by_hand(factory(), xs, ys, loss)[0], atol=2e-6, rtol=0)
    assert not result.summary["audit"]["t"]["fallbacks"]


def test_a_model_that_cannot_take_a_lone_sample_trains_on_it_all_the_same(train):
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, :, None].squeeze()

    data, settings = clients(VECTOR), {"local.batch_size": 9}
    found, expected = (
        train(settings, configuration(seeded(partial(kind, 12, 3)), *data)) for kind in (Squeezing, nn.Linear)
    )
    torch.testing.assert_close(found.state_dict("t"), expected.state_dict("t"))
    assert not found.summary["audit"]["t"]["fallbacks"]


@pytest.mark.parametrize("given", ["factory", "module"])
def test_the_seeds_of_a_sweep_share_no_python_state(given, train, tmp_path):
    factory = seeded(partial(Net, a_counter_in_a_closure))
    config = configuration(factory if given == "factory" else factory(), *clients(VECTOR))
    sweep = vmfl.sweep(config, seeds=2, out=tmp_path / "sweep", quiet=True)
    for seed, run in enumerate(sweep.runs):
        torch.testing.assert_close(run.state_dict("t"), train({"seed": seed}, config).state_dict("t"))


def test_a_sweep_scores_each_seed_with_its_own_weights_despite_a_cache(train, tmp_path):
    config = configuration(partial(Net, a_cache_for_evaluation), *clients(VECTOR), loss=F.cross_entropy)
    for seed, run in enumerate(vmfl.sweep(config, seeds=3, out=tmp_path / "sweep", quiet=True).runs):
        assert run.final["t/loss"] == pytest.approx(train({"seed": seed}, config).final["t/loss"], rel=1e-4)


def test_seeds_with_other_hidden_constants_share_no_stack(train, tmp_path):
    def traced():
        gain = torch.rand(16)
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.trace(Net(lambda net: lambda x: net.first(x) * gain), torch.ones(2, 12))

    config = configuration(traced, *clients(VECTOR))
    for seed, run in enumerate(vmfl.sweep(config, seeds=2, out=tmp_path / "sweep", quiet=True).runs):
        torch.testing.assert_close(run.state_dict("t"), train({"seed": seed}, config).state_dict("t"))


@pytest.mark.parametrize("reads", ["parameters", "features", "nothing"])
def test_a_loss_that_reads_the_given_module_is_refused(reads, train):
    model = Net(a_feature_hook)
    penalties = {
        "parameters": lambda: model.first.weight.square().sum(),
        "features": lambda: model.features["first"].square().mean(),
        "nothing": lambda: 0 * model.first.in_features,
    }
    config = configuration(model, *clients(VECTOR), loss=lambda o, y: F.cross_entropy(o, y) + penalties[reads]())
    if reads == "nothing":
        assert train(None, config).status == "finished"
    else:
        with pytest.raises(vmfl.VmflError, match="the loss reads the model that was given"):
            train(None, config)


def test_a_loss_that_counts_its_steps_in_a_buffer(train):
    class Annealed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, outputs, targets):
            self.steps += 1
            return F.cross_entropy(outputs, targets) / (1 + self.steps / 20)

    factory = seeded(lambda: nn.Linear(12, 3))
    result = train(None, configuration(factory, *clients(VECTOR), loss=Annealed()))
    expected, _ = by_hand(factory(), *clients(VECTOR), Annealed())
    torch.testing.assert_close(result.state_dict("t"), expected, atol=2e-6, rtol=0)


def test_a_module_that_reaches_itself_through_a_global_variable_is_refused(train):
    scope = {"model": Net(lambda net: None)}
    del scope["model"].hidden
    scope["model"].hidden = eval("lambda x: model.first(x)", scope)
    with pytest.raises(vmfl.VmflError, match="through a global variable"):
        train(None, configuration(scope["model"], *clients(VECTOR)))


def test_a_module_that_cannot_be_copied_is_built_again(train):
    factory = seeded(partial(Net, lambda net: setattr(net, "lock", threading.Lock())))
    result = train(None, configuration(factory, *clients(VECTOR)))
    torch.testing.assert_close(result.state_dict("t"), by_hand(factory(), *clients(VECTOR))[0], atol=2e-6, rtol=0)


def late_dropout(net):
    net.register_buffer("steps", torch.zeros(()))

    def hidden(x):
        net.steps += net.training
        return F.dropout(net.first(x), 0.5, net.training and bool(net.steps > 4))

    return hidden


@pytest.mark.parametrize(
    "task",
    [
        {"model": partial(Net, late_dropout)},
        {"model": "mlp", "loss": lambda outputs, y: F.cross_entropy(outputs, y, label_smoothing=random.random())},
        {"model": "mlp", "loss": lambda outputs, y: F.cross_entropy(outputs, y) * np.random.rand()},
    ],
)
def test_randomness_repeats_whatever_the_global_generators_held(task, train):
    results = []
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        results.append(train(None, configuration(xs=clients(VECTOR)[0], ys=clients(VECTOR)[1], **task)))
    torch.testing.assert_close(*(result.state_dict("t") for result in results), atol=0, rtol=0)
    assert results[0].final["t/loss"] == results[1].final["t/loss"]


def test_another_threads_draws_are_not_taken_for_the_models(train, caplog):
    def drawing_beside_it(net):
        def hidden(x):
            (thread := threading.Thread(target=random.random)).start()
            thread.join()
            return net.first(x)

        return hidden

    result = train(None, configuration(partial(Net, drawing_beside_it), *clients(VECTOR)))
    assert result.summary["audit"]["t"]["level"] != "plain" and not caplog.records


def test_the_notice_blames_the_loss_when_that_is_what_vmap_cannot_batch(train, caplog):
    def by_label(outputs, targets):
        return F.cross_entropy(outputs, targets) * (1 + targets.max().item())

    train(None, configuration("logreg", *clients(VECTOR), loss=by_label))
    assert "because the loss reads a tensor's value" in caplog.text
