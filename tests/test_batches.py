"""Shuffles and batches, from NumPy and from the tensor operations that a GPU uses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import zoo
from oracle import assert_matches_plain_loop, make_lanes, make_trainer, run
from torch import nn

from vmfl.engine import fast
from vmfl.engine.batches import lay_out, plan_batches
from vmfl.engine.fast.cuda import device_batches
from vmfl.engine.fast.cuda.device_batches import DeviceBatches, OnDevice
from vmfl.engine.indexing import IN_NUMPY

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def linear():
    return nn.Linear(64, 3)


def test_a_layout_worked_out_by_hand():
    lanes = make_lanes([5, 2], batch_size=3)
    lanes = replace(lanes, samples=lanes.samples + 10)
    layout = lay_out(lanes, plan_batches(lanes, 3, pad=True, fewest_rows=1), augmented=False)
    assert layout.calls.tolist() == [[0, 0, 2, 3], [1, 0, 1, 2]]
    assert layout.lane.tolist() == [0, 0, 0, 1, 1, 1, 0, 0] and layout.real.tolist() == [0, 1, 2, 3, 4, 6, 7]
    assert layout.share.tolist() == pytest.approx([1 / 3] * 3 + [1 / 2, 1 / 2, 0] + [1 / 2] * 2)
    assert sorted(layout.data_row[[0, 1, 2, 6, 7]]) == [10, 11, 12, 13, 14] and sorted(layout.data_row[3:5]) == [15, 16]
    assert layout.data_row[5] == layout.data_row[3] and layout.trained.tolist() == [5, 2]


@pytest.mark.parametrize("largest_key", [7, 2**62])
def test_sorting_keeps_the_order_of_equal_keys_whether_or_not_key_and_value_fit_in_one_number(largest_key):
    keys = np.array([largest_key, 3, largest_key, 0, 3])
    assert IN_NUMPY.sorted_by(np.arange(5), keys).tolist() == [3, 1, 4, 0, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pad", "few_shapes"), [(True, True), (True, False), (False, False)])
def test_a_device_lays_out_the_same_batches_as_the_host(device, pad, few_shapes):
    random, indexing = np.random.default_rng(0), OnDevice(torch.device(device))
    for count in (1, 1, 2, 7, 300):
        batch_size = int(random.integers(1, 12))
        lanes = make_lanes(random.integers(1, 40, count), batch_size)
        steps = np.sort(random.integers(1, 20, count))[::-1]
        lanes = replace(lanes, steps=steps, samples=random.permutation(lanes.samples).astype(np.int32))
        batches = plan_batches(lanes, batch_size, pad=pad, fewest_rows=2, few_shapes=few_shapes)
        for found, expected in zip(lay_out(lanes, batches, True, indexing), lay_out(lanes, batches, True), strict=True):
            assert torch.equal(torch.as_tensor(found).cpu(), torch.from_numpy(expected))


def test_laying_out_never_waits_for_the_device():
    """The meta device refuses to give up a value."""
    lanes = make_lanes([13, 7], 4, epochs=2)
    layout = lay_out(lanes, plan_batches(lanes, 4, pad=True, fewest_rows=1), True, OnDevice(torch.device("meta")))
    assert layout.data_row.is_meta and layout.real.shape == (40,)


@pytest.mark.accelerations
@pytest.mark.parametrize("device", DEVICES)
def test_large_chunks_are_laid_out_on_the_device_and_train_like_a_plain_loop(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(fast, "load", lambda *_: [DeviceBatches])
    monkeypatch.setattr(device_batches, "FEWEST_SAMPLES", 50)  # the first chunk has more, and the second fewer
    lanes = make_lanes([30, 22, 9, 3], 4, epochs=2)
    case = zoo.case(linear, zoo.VECTOR, 64)
    trainer, trained = assert_matches_plain_loop(*case, lanes, 4, width=2, device=device)
    assert "device_batches" in trainer.path.used and trained.fallback is None

    lanes = replace(lanes, flipped=np.array([2, 0, 0, 2]))
    found = run(trainer, lanes, sample_losses=True)
    expected = run(make_trainer(*case, lanes, 4, plain=True), lanes, sample_losses=True)
    torch.testing.assert_close(found.sample_losses.cpu(), expected.sample_losses)
