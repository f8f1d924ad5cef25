"""What is trained: FedAvg with plain SGD, uniform cohorts, and samples dealt to clients at random."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import text

CLASSES = 10
TEST_SAMPLES = 2000
MIN_CLIENT_SAMPLES = 5


@dataclass(frozen=True)
class Source:
    samples: int
    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


SOURCES = {
    "mnist": Source(60_000, 28, (0.1307,), (0.3081,)),
    "fashion_mnist": Source(60_000, 28, (0.2860,), (0.3530,)),
    "cifar10": Source(50_000, 32, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
}


@dataclass(frozen=True)
class Workload:
    name: str  # also its factory in models.py
    data: str
    clients: int
    per_round: int
    epochs: int
    batch_size: int
    skew: float  # the sigma of log-normal client sizes
    lr: float
    rounds: int
    cpu_target: float = 2  # vmfl's samples a second over the fastest peer's
    cuda_target: float = 10
    samples: int | None = None  # of the training set; None for all
    test_samples: int = TEST_SAMPLES
    method: str = "fedavg"  # of METHODS

    @property
    def title(self) -> str:
        return self.name if self.method == "fedavg" else f"{self.name}, {self.method}"


class Method(NamedTuple):
    settings: dict[str, Any]  # vmfl's
    peers: tuple[str, ...]  # the contenders that run it


CLIP, NOISE, FAULTY = 1.0, 0.1, 10
METHODS = {
    "fedavg": Method({}, ("plain", "pfl", "flower", "jax", "central", "sweep")),
    "scaffold": Method({"algorithm": "scaffold"}, ("loop",)),
    "moon": Method({"algorithm": "moon"}, ("loop",)),
    "ditto": Method({"algorithm": "ditto"}, ("loop",)),
    "private": Method({"privacy": {"clip": CLIP, "noise": NOISE}}, ("pfl",)),
    "trimmed-mean": Method({"aggregator": {"name": "trimmed-mean", "f": FAULTY}}, ("byzfl",)),
}


WORKLOADS = {
    workload.name: workload
    for workload in (
        # name, data, clients, per round, epochs, batch size, skew, learning rate, rounds
        Workload("logreg", "mnist", 1000, 100, 10, 10, 1.2, 0.01, 10, cpu_target=10, cuda_target=30),
        Workload("mlp", "mnist", 1000, 100, 1, 10, 0, 0.1, 14, cpu_target=4, cuda_target=30),
        Workload("lenet", "cifar10", 1000, 100, 1, 10, 0, 0.15, 10, cpu_target=2.5, cuda_target=30),
        Workload("cnn", "cifar10", 40, 6, 1, 64, 0.6, 0.03, 4),
        Workload("pfl_cnn", "cifar10", 1000, 50, 1, 10, 0, 0.01, 5),
        Workload("resnet18", "cifar10", 50, 4, 1, 16, 0, 0.02, 6, cpu_target=1, cuda_target=1, samples=3200),
        Workload("batchnorm_cnn", "fashion_mnist", 400, 20, 1, 16, 0.5, 0.02, 5),
        Workload("separable_cnn", "cifar10", 500, 20, 1, 20, 0.3, 0.05, 5),
        Workload("deep_mlp", "fashion_mnist", 1000, 30, 2, 8, 0.9, 0.02, 12),
        Workload("transformer", "fashion_mnist", 16, 16, 1, 32, 0.8, 0.05, 7, samples=3200),
        Workload("gru", "mnist", 400, 12, 1, 12, 0.4, 0.2, 7),
        Workload("lstm", "fashion_mnist", 300, 10, 1, 10, 0.7, 0.1, 7),
        Workload("resnet8", "cifar10", 400, 12, 1, 24, 0.5, 0.01, 8),
        Workload("embedding", "mnist", 600, 30, 1, 10, 0.5, 0.02, 12),
        Workload("distilbert_lora", text.TEXT, 100, 32, 1, 4, 0, 0.1, 4, cpu_target=1.5, samples=800, test_samples=200),
    )
}
HEADLINE = ("logreg", "mlp", "lenet", "cnn", "pfl_cnn")  # plain chains of layers, which are written in JAX too


def made_up(source: Source, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A blocky pattern a class, under noise. Three labels in ten are redrawn, so accuracy levels off near 0.73."""
    shape = (source.side // 4, source.side // 4, len(source.mean))
    labels = rng.integers(CLASSES, size=count)
    coarse = 0.7 * (rng.standard_normal((CLASSES, *shape))[labels] + rng.standard_normal((count, *shape)))
    pixels = (255 * (coarse * source.std + source.mean)).clip(0, 255).astype(np.uint8)
    redrawn = np.where(rng.random(count) < 0.3, rng.integers(CLASSES, size=count), labels)
    return pixels.repeat(4, axis=1).repeat(4, axis=2), redrawn


def client_sizes(workload: Workload, total: int, rng: np.random.Generator) -> np.ndarray:
    shares = rng.lognormal(sigma=workload.skew, size=workload.clients).cumsum()
    spare = total - MIN_CLIENT_SAMPLES * workload.clients
    return MIN_CLIENT_SAMPLES + np.diff(np.rint(spare * shares / shares[-1]).astype(int), prepend=0)


def write_data(workload: Workload, path: Path, synthetic: bool) -> None:
    """Write the file that every contender reads: NHWC uint8 images or tokens, sorted by owner in `client_train`."""
    rng = np.random.default_rng(0)
    total = workload.samples or SOURCES[workload.data].samples
    if synthetic or workload.data == text.TEXT:
        count = total + workload.test_samples
        x, y = (
            made_up(SOURCES[workload.data], count, rng)
            if workload.data in SOURCES
            else text.made_up(count, CLASSES, rng)
        )
        x_test, y_test = x[total:], y[total:]
    else:
        from vmfl.data import sources  # the peers' interpreter imports this module, and may have no vmfl

        arrays = sources.load(workload.data)
        x, y, x_test, y_test = arrays.x_train, arrays.y_train, arrays.x_test, arrays.y_test
    train, test = rng.permutation(total), rng.permutation(len(y_test))[: workload.test_samples]
    owners = np.repeat(np.arange(workload.clients), client_sizes(workload, total, rng))
    owned = {"client_train": owners}
    if workload.method == "ditto":  # which scores each client's own model
        owned["client_test"] = np.arange(len(test)) % workload.clients
    np.savez(path, x_train=x[train], y_train=y[train], x_test=x_test[test], y_test=y_test[test], **owned)
