"""Small federations, and a plain PyTorch federation to compare vmfl's methods with. It shares only the shuffles."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from oracle import batches_of, make_lanes
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from vmfl.utils import keys


class Scalars(nn.Module):
    """Whatever the input, it outputs its weights. Under `half_square`, a client's optimum is its target."""

    def __init__(self, *start):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(start or [0.0]))

    def forward(self, x):
        return self.w.expand(len(x), -1) + 0 * x


def half_square(outputs, targets):
    return (outputs - targets.reshape(outputs.shape)).square().sum(1) / 2


def toy(targets, sizes=None, start=None, **settings):
    """Every client trains in every round. One step at the rate 1 gives the update (target - weights)."""
    y = np.array(targets, np.float32).reshape(len(targets), -1)
    owners = np.repeat(np.arange(len(y)), sizes or 1)
    x = np.zeros((len(owners), 1), np.float32)
    data = {"x_train": x, "y_train": y[owners], "client_train": owners, "x_test": x, "y_test": y[owners]}
    model = Scalars(*(start or [0.0] * y.shape[1]))
    task = {"data": data | {"client_test": owners}, "model": model, "loss": half_square, "targets": "values", "cost": 1}
    config = {"participation": 1, "rounds": 1, "partition": "natural", "device": "cpu", "tasks": {"t": task}}
    return config | {"local": {"lr": 1, "batch_size": 1}} | settings


def weight(result, client=None):
    state = result.state_dict("t") if client is None else result.client_model("t", client)
    return state["w"].squeeze().tolist()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


SIZES = [9, 20, 12, 17, 6]  # 9 and 17 end on a lone sample, which BatchNorm cannot take
X = torch.randn(sum(SIZES) + 25, 4, generator=torch.Generator().manual_seed(1))
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0.5)
TEST_OWNERS = np.arange(25) % 5


def federation(model, **settings):
    owners = np.repeat(np.arange(5), SIZES)
    data = {"x_train": X[:-25], "y_train": Y[:-25], "client_train": owners}
    data |= {"x_test": X[-25:], "y_test": Y[-25:], "client_test": TEST_OWNERS}
    config = {"per_round": 3, "rounds": 4, "partition": "natural", "device": "cpu", "eval": {"batchnorm": "averaged"}}
    task = {"data": data, "model": model, "cost": 1}
    return config | {"local": {"batch_size": 8, "lr": 0.1, "epochs": 2}, "tasks": {"t": task}} | settings


def batches(result, client, key, epochs, phase=None):
    rows = result.partition("t")[client]
    lanes = make_lanes([len(rows)], 8, epochs)
    lanes.key[:] = keys.bits(keys.derive(key, "t"), np.array([client]))
    if phase:
        lanes.key[:] = keys.bits(keys.derive("phase", phase), lanes.key)
    return [rows[batch] for batch in batches_of(lanes, 0, 8)]


def cohorts(result):
    """Each round's key, and the clients that completed it."""
    done = result.selections.query("status == 'completed'")
    return [(keys.derive(0, "lanes", int(round)), own["client"].tolist()) for round, own in done.groupby("round")]


def flat(module):
    return parameters_to_vector(module.parameters()).detach().clone()


def set_flat(module, vector):
    vector_to_parameters(vector.clone(), module.parameters())


def descend(module, own_batches, *, extra=None, gradient=None, after=None, only=None, momentum=0):
    """SGD at the rate 0.1, in place. Returns how many steps it took."""
    params = [*(only or module).parameters()]
    optimizer, steps = torch.optim.SGD(params, 0.1, momentum=momentum), 0
    for batch in own_batches:
        if len(batch) == 1 and any(isinstance(one, nn.BatchNorm1d) for one in module.modules()):
            continue
        module.train().zero_grad()
        if gradient:
            gradient(module, X[batch], Y[batch])
        else:
            (F.cross_entropy(module(X[batch]), Y[batch]) + (extra(module) if extra else 0)).backward()
        optimizer.step()
        if after is not None:
            with torch.no_grad():
                for parameter, piece in zip(params, after.split([one.numel() for one in params]), strict=True):
                    parameter += piece.view_as(parameter)
        steps += 1
    return steps


def averaged(server, clients, weights, private=()):
    """A copy of `server` with the weighted mean of the clients' parameters and buffers."""
    shares, states = np.array(weights) / sum(weights), [client.state_dict() for client in clients]
    mean = {
        name: sum(share * state[name].double() for share, state in zip(shares, states, strict=True))
        for name in states[0]
    }
    result = copy.deepcopy(server)
    result.load_state_dict({name: one for name, one in mean.items() if not name.startswith(private)}, strict=False)
    return result


def assert_same_weights(state, module):
    expected = {name: one for name, one in module.state_dict().items() if one.is_floating_point()}
    torch.testing.assert_close({name: state[name] for name in expected}, expected, atol=2e-5, rtol=1e-4)
