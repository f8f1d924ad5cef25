"""The CUDA path. What needs no card runs everywhere; the rest is marked `gpu`."""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import zoo
from oracle import NO_ACCELERATIONS, assert_matches_plain_loop, make_lanes, make_trainer, run
from same import assert_same_run
from torch import nn

import vmfl
from vmfl.data.augment import Augment
from vmfl.data.feed import Feed
from vmfl.engine import chunk, fast
from vmfl.engine.fast.cuda import cuda_graphs
from vmfl.engine.model import Model
from vmfl.engine.updates import fold
from vmfl.engine.work import Observer
from vmfl.policies import POLICIES
from vmfl.utils.nested import tensors_in

SIZES = [30, 9, 14, 3, 22, 17, 5]


def dropout_mlp():
    return nn.Sequential(nn.Linear(64, 12), nn.Dropout(0.5), nn.Linear(12, 3))


def assert_graphs_follow_their_inputs(trainer, eager):
    """Steps replayed from graphs, with dropout and a rate that decays from round to round."""
    losses = []
    for round in range(3):
        lanes = make_lanes(SIZES, 4, lr=0.1 * 0.5**round, momentum=0.9, weight_decay=0.01)
        lanes = replace(lanes, key=lanes.key + round)
        found, expected = run(trainer, lanes, cores=1, sample_losses=True), run(eager, lanes, sample_losses=True)
        torch.testing.assert_close(found.sums.params.cpu(), expected.sums.params, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(
            found.sample_losses.cpu(), expected.sample_losses, atol=1e-4, rtol=1e-4, equal_nan=True
        )
        losses.append(float(found.lanes.loss[0]))
    assert len(set(losses)) == 3
    assert "cuda_graphs" in trainer.path.used and cuda_graphs.STORE.steps[trainer.path.trainer.step].captured


@pytest.fixture(autouse=True)
def no_graphs_left_over():
    yield
    cuda_graphs.STORE.clear()


@pytest.fixture
def graphs_on_the_cpu(monkeypatch):
    """The stand-in for a graph runs again on the very tensors that it was captured with, as a graph does."""
    monkeypatch.setattr(fast, "load", lambda device, without: [cuda_graphs.CudaGraphs] * ("cuda_graphs" not in without))
    monkeypatch.setattr(cuda_graphs.Store, "capture", lambda self, work: work)
    monkeypatch.setattr(cuda_graphs, "_refusing_to_wait", nullcontext)


@pytest.mark.accelerations
@pytest.mark.parametrize("factory", [dropout_mlp, zoo.batch_norm_1d])
def test_graphs_keep_to_fixed_memory_and_fixed_widths(graphs_on_the_cpu, factory):
    case, lanes = zoo.case(factory, zoo.VECTOR, sum(SIZES)), make_lanes(SIZES, 4, momentum=0.9, weight_decay=0.01)
    trainer, eager = (make_trainer(*case, lanes, 4, width=8, without=off) for off in ((), NO_ACCELERATIONS))
    assert_graphs_follow_their_inputs(trainer, eager)


@pytest.mark.accelerations
def test_graphs_of_several_steps_give_the_same_bits_as_graphs_of_one(graphs_on_the_cpu, monkeypatch):
    """Lanes finish in the middle of a stretch of like calls, and momentum would move them on."""
    lanes = make_lanes([45, 30, 29, 9, 7], 4, epochs=3, momentum=0.9)
    case, results, counts = zoo.case(dropout_mlp, zoo.VECTOR, 120), [], []
    for most in (1, 16):
        monkeypatch.setattr(cuda_graphs, "_MOST_STEPS", most)
        trainer = make_trainer(*case, lanes, 4, width=8)
        results.append([run(trainer, lanes, cores=1, sample_losses=True) for _ in range(2)][-1])
        shapes = cuda_graphs.STORE.steps[trainer.path.trainer.step].captured.values()
        counts.append(max(count for by_count in shapes for count in by_count))
    assert counts[0] == 1 < counts[1]
    assert torch.equal(*(one.sums.params for one in results)) and torch.equal(*(one.sample_losses for one in results))


@pytest.mark.accelerations
def test_a_failed_capture_keeps_its_graph_and_no_garbage_is_collected_during_one(monkeypatch):
    collecting = []

    @contextmanager
    def capturing(graph, **options):
        collecting.append(gc.isenabled())
        yield

    stand_ins = {"graph": capturing, "stream": nullcontext, "synchronize": lambda: None}
    for name in ("CUDAGraph", "Stream", "current_stream", "graph_pool_handle", *stand_ins):
        monkeypatch.setattr(torch.cuda, name, stand_ins.get(name, object))
    store = cuda_graphs.Store()
    store.capture(lambda: None)
    with pytest.raises(ZeroDivisionError):
        store.capture(lambda: 1 / 0)
    assert len(store.graphs) == 2 and collecting == [False, False] and gc.isenabled()


def test_a_chunk_never_reads_the_device_or_mixes_in_host_tensors():
    """The meta device refuses to give up a value, as a GPU should never be asked to in the middle of a chunk."""

    class OneDevice(Observer):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            devices = {leaf.device.type for leaf in tensors_in((args, kwargs)) if leaf.dim()}
            assert len(devices) <= 1, function
            return function(*args, **(kwargs or {}))

    def model():
        return nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(36, 3)
        )

    module, x, y = zoo.case(model, zoo.IMAGE, 20)
    lanes = make_lanes([13, 7], 4, group=[0, 1], momentum=0.9, prox_mu=0.1)
    trainer, meta = make_trainer(module, x, y, lanes, 4, width=2), torch.device("meta")
    on_meta = Model(trainer.model.factory, meta)
    feed = Feed(np.zeros((20, 8, 8, 3), np.uint8), y.numpy(), meta, augment=Augment(flip=True, rotate=5, jitter=0.1))
    step = replace(trainer.bare.step, forward=replace(trainer.bare.step.forward, model=on_meta))
    weights = on_meta.tensors(on_meta.weights_of(module()))
    starts = {name: tensor.expand(2, *tensor.shape) for name, tensor in weights.items()}
    on_meta.instance(training=True)
    with OneDevice():
        folded = fold(lanes, replace(trainer.bare, step=step, feed=feed)(starts, lanes), norms=True, sample_losses=True)
    assert folded.lanes.norm.shape == (2,) and folded.lanes.norm.is_meta


def test_chunks_halve_when_memory_runs_out(monkeypatch, caplog):
    begin = chunk.Chunk.__init__

    def limited(self, trainer, starts, lanes, *rest):
        if len(lanes) > 3:
            raise torch.OutOfMemoryError
        begin(self, trainer, starts, lanes, *rest)

    monkeypatch.setattr(chunk.Chunk, "__init__", limited)
    trainer, _ = assert_matches_plain_loop(*zoo.case(zoo.mlp, zoo.VECTOR, 96), make_lanes([6] * 16, 4), 4, width=8)
    assert trainer.execution.width == 2 and "halving" in caplog.text and not trainer.execution.without


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"width": 1}, {"without": NO_ACCELERATIONS}, {"plain": True}], ids=lambda o: str([*o])
)
@pytest.mark.parametrize("name", zoo.BATCHABLE)
def test_the_gpu_gives_the_plain_loops_result(name, options, caplog):
    lanes = make_lanes(SIZES[:4], 8, epochs=2, lr=0.02, momentum=0.5, weight_decay=0.01, prox_mu=0.1)
    assert_matches_plain_loop(*zoo.case(*zoo.BATCHABLE[name], sum(SIZES)), lanes, 8, device="cuda", **options)
    # The causal encoder reads its mask at each step, which no graph can do.
    assert all(name == "causal" and "without cuda_graphs" in line for line in caplog.messages)


@pytest.mark.gpu
@pytest.mark.accelerations
def test_real_graphs():
    case, lanes = zoo.case(dropout_mlp, zoo.VECTOR, sum(SIZES)), make_lanes(SIZES, 4, momentum=0.9, weight_decay=0.01)
    assert_graphs_follow_their_inputs(
        make_trainer(*case, lanes, 4, device="cuda"), make_trainer(*case, lanes, 4, without=NO_ACCELERATIONS)
    )


@pytest.mark.gpu
@pytest.mark.accelerations
def test_a_model_that_vmap_loops_over_keeps_its_graphs(caplog):
    def model():
        return zoo.Odd(lambda s, x: s.c(x, x), c=nn.Bilinear(64, 64, 8))

    trainer, _ = assert_matches_plain_loop(*zoo.case(model, zoo.VECTOR, 39), make_lanes([30, 9], 4), 4, device="cuda")
    assert "cuda_graphs" in trainer.path.used and not caplog.records


@pytest.mark.gpu
@pytest.mark.accelerations
def test_a_step_that_waits_for_the_device_trains_without_graphs(caplog):
    class Uploading(nn.Linear):
        def forward(self, x):
            return super().forward(x * torch.full((64,), 0.5).to(x.device))

    case = zoo.case(lambda: Uploading(64, 3), zoo.VECTOR, 39)
    assert_matches_plain_loop(*case, make_lanes([30, 9], 4), 4, device="cuda")
    assert "without cuda_graphs" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_metrics_may_use_numpy(train, precision, caplog):
    metrics = {"right": lambda outputs, targets: outputs.numpy().argmax(1) == targets.numpy()}
    result = train({"device": "cuda", "precision": precision, "tasks.a.metrics": metrics, "eval.holdout": 0.2})
    assert result.final["a/right"] == pytest.approx(result.final["a/accuracy"]) and not caplog.records


@pytest.mark.gpu
def test_data_can_be_streamed_from_the_host():
    x, y = np.random.default_rng(0).integers(256, size=(9, 4, 4, 3), dtype=np.uint8), np.arange(9)
    streamed, resident = (Feed(x, y, torch.device("cuda", 0), resident=resident) for resident in (False, True))
    assert streamed.x.is_cpu and torch.equal(streamed.example(5)[0], resident.example(5)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", POLICIES)
def test_whole_runs_match_the_cpu_and_resume_exactly(train, name):
    settings = {"policy": name, "server": "fedavgm", "eval.holdout": 0.2, "device": "cuda"}
    unbroken = train(settings)
    assert_same_run(unbroken, train(settings | {"device": "cpu"}), atol=1e-4)
    resumed = vmfl.resume(train(settings | {"rounds": 3}).folder, rounds=6, quiet=True)
    torch.testing.assert_close(resumed.state_dict("a"), unbroken.state_dict("a"), atol=0, rtol=0)
