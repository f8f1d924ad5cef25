import collections
import itertools
import os

# Test processes share the cores, so their idle threads must sleep and not spin. OpenMP reads this as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import vmfl

if not torch.cuda.is_available():  # Triton then runs our kernels in NumPy. It must know before it is imported
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case of the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    cases = collections.Counter()
    for item in items:
        slow = item.get_closest_marker("slow")
        if slow and not (config.getoption("thorough") or item.get_closest_marker("gpu")):
            every, number = slow.kwargs.get("every"), cases[item.function]
            cases[item.function] += 1
            if not every or number % every:
                item.add_marker(pytest.mark.skip(reason="slow: runs with --thorough"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("accelerations") and os.environ.get("VMFL_FAST") == "0":
            item.add_marker(pytest.mark.skip(reason="the accelerations are switched off"))


@pytest.fixture(autouse=True)
def no_cached_data(tmp_path, monkeypatch):
    monkeypatch.setenv("VMFL_DATA", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Reports still plot everything. But saving the plots takes most of their time, so only marked tests do that."""

    def save_blank(figure, file, format="png", **options):
        Image.new("RGB", (1, 1)).save(file, format)

    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr(Figure, "savefig", save_blank)


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """An .npz of three classes that are easy to tell apart."""
    random = np.random.default_rng(0)
    y = random.integers(3, size=360)
    x = (random.normal(size=(3, 8))[y] + random.normal(size=(360, 8))).astype(np.float32)
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    return str(path)


@pytest.fixture
def small(blobs):
    """Two tasks and ten uneven clients."""
    return {
        "clients": 10,
        "per_round": 4,
        "rounds": 6,
        "device": "cpu",
        "local": {"batch_size": 8, "lr": 0.1},
        "eval": {"every": 3},
        "tasks": {
            "a": {"data": blobs, "model": "logreg", "cost": 1},
            "b": {"data": blobs, "model": "logreg", "cost": 4},
        },
    }


@pytest.fixture
def train(small, tmp_path):
    """vmfl.train on `small`, into a new folder each time."""
    numbers = itertools.count()
    return lambda overrides=None, config=small: vmfl.train(
        config, overrides, out=tmp_path / f"run{next(numbers)}", quiet=True
    )
