"""`vmfl doctor`: train a few built-in models on made-up data, audit and time them, and print a short report."""

import platform
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from vmfl import __version__, api
from vmfl.engine.workers import usable_cores
from vmfl.experiment.stacks import pick_device
from vmfl.utils.errors import brief

ROUNDS = 4
SECONDS = 40  # after which no further check is started
# The models of a check train side by side, as tasks. Between them they meet most accelerations and both kinds of batch.
CHECKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "logreg, 10 epochs": (["logreg"], {"local.epochs": 10}),
    "mlp beside lenet": (["mlp", "lenet"], {}),
    "cnn, Adam": (["cnn"], {"local.optimizer": "adam", "local.lr": 0.001}),
    "fedavgm-cnn, momentum": (["fedavgm-cnn"], {"local.momentum": 0.9}),
    "mlp, bf16": (["mlp"], {"precision": "bf16"}),
}


def examine(device_name: str) -> bool:
    """Whether every check trained to the end on the fast path, and agreed with the plain loop."""
    began, device = time.perf_counter(), pick_device(device_name.lower())
    print(f"vmfl {__version__}, torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}")
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[1] / 2**30
        print(f"{device}: {torch.cuda.get_device_name(device)}, {memory:.0f} GiB, CUDA {torch.version.cuda}")
    else:
        print(f"cpu: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {usable_cores()} cores")
    print(f"\n{'Check':<24}{'Samples/s':>10}{'Error':>9}  Accelerations")

    healthy, data = True, _made_up_images()
    for name, (models, settings) in CHECKS.items():
        if time.perf_counter() - began > SECONDS:
            print(f"{name:<24}left out, to finish within a minute")
            continue
        try:
            line, problems = _check(models, settings | {"device": str(device)}, data)
        except Exception as error:  # the report is most needed when something breaks
            line, problems = "failed", [brief(error)]
        print(f"{name:<24}{line}", *(f"  Problem: {problem}" for problem in problems), sep="\n", flush=True)
        healthy &= not problems
    print("\nError is the largest distance of an update from the plain loop's, as a share of that update.")
    print(f"{'No problem found' if healthy else 'Problems found'}, in {time.perf_counter() - began:.0f} s.")
    return healthy


def _check(models: list[str], settings: dict[str, Any], data: Any) -> tuple[str, list[str]]:
    config = {
        "clients": 60,
        "per_round": 24,
        "rounds": ROUNDS,
        "local": {"batch_size": 10},
        "tasks": {model: {"data": data, "model": model, "cost": 1} for model in models},
    }
    with TemporaryDirectory() as scratch:
        result = api.train(config, settings, out=Path(scratch, "run"), quiet=True)
        audits, metrics, status = result.summary["audit"].values(), result.metrics, result.status
    problems = [text for audit in audits for text in (audit["obstacle"], *audit["fallbacks"]) if text]
    if status != "finished":
        return status, [*problems, f"the run ended as {status}"]
    # Without the first round, which sets up and audits, and the last, which evaluates.
    rate = metrics["samples"].iloc[1:-1].sum() / (metrics["seconds"].iloc[-2] - metrics["seconds"].iloc[0])
    error = max(audit["largest_error"] or 0 for audit in audits)
    used = dict.fromkeys(name for audit in audits for name in audit["accelerations"])
    return f"{rate:>10,.0f}{error:>9.0e}  {', '.join(used) or 'none'}", problems


def _made_up_images() -> tuple[np.ndarray, np.ndarray]:
    """A pattern for each of ten classes, under noise."""
    random = np.random.default_rng(0)
    labels = np.arange(2000) % 10
    patterns = random.integers(128, size=(10, 28, 28, 1))
    return (patterns[labels] + random.integers(128, size=(len(labels), 28, 28, 1))).astype(np.uint8), labels
