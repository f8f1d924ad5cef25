"""The host's work in a round must not grow with the number of runs. These are exact counts, not timings."""

import pytest
import torch
from same import assert_same_run

import vmfl
from tools.host_work import count_a_round
from vmfl.utils.nested import tensors_in


@pytest.mark.parametrize(("policy", "most"), [("multifedavg", 600), ("oort", 2000), ("proportional", 2000)])
def test_operations_and_blocking_reads_do_not_grow_with_the_runs(small, policy, most):
    small["tasks"]["b"]["cost"] = 1  # so that both tasks have lanes in every run
    few, many = (count_a_round(small | {"policy": policy, "server": "fedadam"}, runs) for runs in (4, 12))
    assert few == many
    assert many.operations <= most and many.reads == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("policy", ["multifedavg", "poisson", "fedfairmmfl", "oort", "proportional"])
@pytest.mark.slow(every=3)
def test_peers_get_what_each_gets_alone(small, train, tmp_path, policy, device):
    settings = {"policy": policy, "devices.availability": 0.6, "devices.dropout": 0.1, "eval.holdout": 0.2}
    settings |= {"device": device, "server": "fedavgm"}
    sweep = vmfl.sweep(small, settings, seeds=3, out=tmp_path / "sweep", quiet=True)
    alone = train(settings | {"seed": 2})
    assert_same_run(sweep.runs[2], alone, atol=1e-5)
    longer = vmfl.resume(sweep.folder, {"rounds": 24}, quiet=True).runs[2]
    assert_same_run(longer, vmfl.resume(alone.folder, {"rounds": 24}, quiet=True), atol=1e-5)
    saved = [tensors_in(torch.load(one.folder / "checkpoint.pt")) for one in (sweep.runs[2], alone)]
    sizes = [[tensor.untyped_storage().nbytes() for tensor in tensors] for tensors in saved]
    assert sizes[0] == sizes[1]  # it holds nothing of the other runs
