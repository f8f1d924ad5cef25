import pytest
import torch
from pytest import approx

from vmfl.aggregation.server import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi


@pytest.mark.parametrize(
    ("rule", "updates", "steps"),
    [
        (FedAvg(lr=0.5), [1, 3], [0.5, 1.5]),
        (FedAvgM(), [1, 1], [1, 1.9]),
        (FedAvgM(nesterov=True), [1, 1], [1.9, 2.71]),
        (FedAvgM(dampened=True), [1, 1], [0.1, 0.19]),
        (FedAdagrad(lr=1, tau=1), [3, 4], [3 / 4, 4 / 6]),
        (FedAdam(lr=1, beta1=0.5, beta2=0.75, tau=1), [4, 2], [2 / 3, 2 / 3]),  # second moments 4, 4
        (FedYogi(lr=1, beta1=0.5, beta2=0.75, tau=1), [4, 1], [2 / 3, 1.5 / (3.75**0.5 + 1)]),  # 4, 4 - 1/4
    ],
)
def test_steps_worked_out_by_hand(rule, updates, steps):
    params = torch.zeros(1)
    state = rule.init(params)
    for update, step in zip(updates, steps, strict=True):
        state, moved = rule.step(state, params, torch.tensor([float(update)]))
        assert float(moved - params) == approx(step, rel=1e-5)
        params = moved
