"""The reference for the engine: one client at a time, with an ordinary module and torch.optim."""

import copy
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from vmfl.data.feed import Feed
from vmfl.engine import fast
from vmfl.engine.attempt import Request
from vmfl.engine.chunk import Extent
from vmfl.engine.factory import ModuleFactory
from vmfl.engine.lanes import Lanes, shuffles
from vmfl.engine.losses import LOSSES
from vmfl.engine.model import Model, Weights
from vmfl.engine.optimizers import Optimizer
from vmfl.engine.trainer import Execution, Trainer, train
from vmfl.engine.workers import Workers
from vmfl.utils.ragged import starts

NO_ACCELERATIONS = tuple(fast.ACCELERATIONS)
HYPER = {"lr": 0.1, "momentum": 0.0, "weight_decay": 0.0, "prox_mu": 0.0, "eps": 1e-8, "clip": np.inf}


def plain_client(
    module, x, y, batches, *, lr, momentum=0, weight_decay=0, prox_mu=0, eps=1e-8, adam=False, loss=None, **local
):
    """Train `module` in place. Returns it, and the mean loss that it met."""
    module.train()
    params = [p for p in module.parameters() if p.requires_grad]
    anchors = [p.detach().clone() for p in params]
    if adam:
        optimizer = (torch.optim.AdamW if adam == "w" else torch.optim.Adam)(
            params, lr, eps=eps, weight_decay=weight_decay
        )
    else:
        optimizer = torch.optim.SGD(
            params, lr, momentum=momentum, weight_decay=weight_decay, nesterov="nesterov" in local
        )
    total, count = 0.0, 0
    for batch in batches:
        optimizer.zero_grad()
        before = copy.deepcopy(module.state_dict()) if len(batch) == 1 else None
        try:
            value = (loss or F.cross_entropy)(module(x[batch]), y[batch])
        except ValueError:  # BatchNorm on one sample
            module.load_state_dict(before)
            continue
        total, count = total + value.item() * len(batch), count + len(batch)
        value.backward()
        if local.get("clip", np.inf) < np.inf:
            torch.nn.utils.clip_grad_norm_(params, local["clip"])
        for parameter, anchor in zip(params, anchors, strict=True):
            if prox_mu and parameter.grad is not None:
                parameter.grad = parameter.grad + prox_mu * (parameter.detach() - anchor)
        optimizer.step()
    return module, total / count if count else float("nan")


def batches_of(lanes, i, batch_size):
    """Lane i's batches. Only the shuffled orders come from the engine."""
    size, steps = int(lanes.sizes[i]), int(lanes.steps[i])
    if not steps:
        return []
    orders = shuffles(lanes.take(np.array([i])), np.array([steps]))[0].reshape(steps, size)
    assert (np.sort(orders) == np.arange(size)).all()
    own = lanes.samples[lanes.first[i] : lanes.first[i] + size]
    return [own[order[j : j + batch_size]] for order in orders for j in range(0, size, batch_size)][:steps]


def make_lanes(sizes, batch_size, epochs=1, group=None, **hyper):
    sizes = np.array(sizes)
    return Lanes(
        client=np.arange(len(sizes)),
        group=np.zeros(len(sizes), int) if group is None else np.array(group),
        sizes=sizes,
        first=starts(sizes),
        samples=np.arange(sizes.sum()),
        steps=epochs * -(-sizes // batch_size),
        key=np.arange(len(sizes)) * 0x1234567890ABCDE + 1,
        weight=sizes.astype(float),
        loss_power=np.zeros(len(sizes)),
        hyper={name: np.broadcast_to(value, len(sizes)).astype(float) for name, value in (HYPER | hyper).items()},
    )


def make_trainer(build, x, y, lanes, batch_size, *, adam=False, device="cpu", loss=None, bf16=False, **execution):
    """`build` is a function that makes the module."""
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    model = Model(ModuleFactory(build, 0, x[:2], lambda module: None), device)
    optimizer = Optimizer(
        adam=adam,
        momentum=bool(lanes.hyper["momentum"].any()),
        decayed=frozenset(model.params if lanes.hyper["weight_decay"].any() else ()),
        proximal=bool(lanes.hyper["prox_mu"].any()),
    )
    feed = Feed(x.numpy(), y.numpy(), device)
    extent = Extent(batch_size, int(lanes.sizes.max()), len(lanes), execution.get("width"))
    return Trainer(
        "task", model, loss or LOSSES["cross_entropy"], optimizer, feed, extent, Execution(**execution), bf16
    )


def request_for(trainer, lanes, round=1, **probes):
    """Every group starts from the module's own weights."""
    model, groups = trainer.model, int(lanes.group.max()) + 1
    start = Weights(*(part.expand(groups, -1) for part in model.weights_of(model.factory.original)))
    return Request(start, [model.factory.fresh] * groups, lanes, round, **probes)


def run(trainer, lanes, cores=2, **options):
    workers = Workers(trainer.model.device, cores)
    with workers.running():
        return train([(trainer, request_for(trainer, lanes, **options))], workers)[0]


def each_clients_update(trainer, lanes):
    """[lanes, ...]. A round returns only sums, so it is played once for each lane, with all the weight on that lane."""
    rounds = [run(trainer, replace(lanes, weight=weight)).sums for weight in np.eye(len(lanes))]
    return Weights(*(torch.stack([one.sum(0) for one in part]).cpu() for part in zip(*rounds, strict=True)))


def plain_updates(build, x, y, lanes, batch_size, **options):
    """Each lane's change in parameters and in buffers, as `Weights`, and its mean loss."""

    def flat(module):
        params = [p for p in module.parameters() if p.requires_grad]
        buffers = [b for b in module.buffers() if b.dtype != torch.bool]
        return [
            torch.cat([torch.empty(0), *(t.detach().flatten().double() for t in part)]) for part in (params, buffers)
        ]

    changes, losses = [], []
    for i in range(len(lanes)):
        hyper = {name: float(values[i]) for name, values in lanes.hyper.items()}
        client, loss = plain_client(build(), x, y, batches_of(lanes, i, batch_size), **hyper, **options)
        changes.append([after - before for after, before in zip(flat(client), flat(build()), strict=True)])
        losses.append(loss)
    return Weights(*map(torch.stack, zip(*changes, strict=True))), losses


def assert_matches_plain_loop(build, x, y, lanes, batch_size, *, adam=False, plain_loss=None, atol=1e-5, **options):
    """Each client's weights, buffers and loss, and the weighted mean of each group's clients."""
    trainer = make_trainer(build, x, y, lanes, batch_size, adam=adam, **options)
    trained = run(trainer, lanes, norms=True)
    expected, losses = plain_updates(build, x, y, lanes, batch_size, adam=adam, loss=plain_loss)
    np.testing.assert_allclose(trained.lanes.loss.cpu(), losses, rtol=10 * atol, atol=atol)
    np.testing.assert_allclose(trained.lanes.norm.cpu(), expected.params.norm(dim=1), rtol=10 * atol, atol=atol)
    mixing = torch.tensor((np.arange(lanes.group.max() + 1)[:, None] == lanes.group) * lanes.weight)
    weight = max(1, mixing.sum(1).max())
    for sums, clients, changes in zip(trained.sums, each_clients_update(trainer, lanes), expected, strict=True):
        torch.testing.assert_close(clients.double(), changes.double(), atol=atol, rtol=0)
        torch.testing.assert_close(sums.cpu().double() / weight, mixing @ changes.double() / weight, atol=atol, rtol=0)
    return trainer, trained
