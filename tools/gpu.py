"""Run every GPU test and GPU benchmark on made-up data, with no download.

Run as `python -m tools.gpu [--peer-python PATH]` from the checkout; vmfl need not be installed. Each part has its own
time limit, and one that fails or runs out of time does not stop the others. The most important parts come first.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np

import vmfl

from .benchmark import models
from .benchmark.workloads import HEADLINE, SOURCES, made_up

PAPERS_METHODS = ["multifedavg", "fedfairmmfl", "oort-simple", "fedbalancer-simple", "fairhetero-simple"]


@cache
def stand_in(train: int, test: int, classes: int) -> dict[str, np.ndarray]:
    """Colour images of 32x32 in the numbers of a real data set."""
    random = np.random.default_rng(0)
    x, y = made_up(SOURCES["cifar10"], train + test, random)
    y = (y + 10 * random.integers(-(-classes // 10), size=len(y))) % classes
    return {"x_train": x[:train], "y_train": y[:train], "x_test": x[train:], "y_test": y[train:]}


def job(name: str, device: str, rounds: int | None, scratch: str) -> None:
    cifar = stand_in(50_000, 10_000, 10)
    shared: dict[str, Any] = {"device": device} | ({"rounds": rounds} if rounds else {})
    options: dict[str, Any] = {"out": mkdtemp(dir=scratch), "quiet": True}
    if name in ("fpc", "study"):
        shared |= {"tasks.cifar10.data": cifar, "tasks.gtsrb.data": stand_in(39_209, 12_630, 43)}
    start, runs = time.perf_counter(), []
    if name == "fpc":
        result, target = vmfl.train("fpc", shared, **options), "100 rounds in 5 s"
    elif name == "study":
        study = vmfl.sweep("fpc-study", shared, grid={"policy": PAPERS_METHODS}, **options)
        result, runs, target = study.runs[-1], study.runs, "50 runs in 120 s"
    else:
        small_clients = {"local": {"batch_size": 10}, "eval": {"every": 10}}
        if name == "pfl_cnn":
            config, target = (
                {"clients": 1000, "per_round": 50, "rounds": 1500, "partition": "iid"},
                "1,500 rounds in 45 s",
            )
        else:
            config, target = (
                {"clients": 10**6, "per_round": 10**4, "rounds": 5, "partition": "replacement"},
                "1 s a round",
            )
        model = models.pfl_cnn if name == "pfl_cnn" else "lenet"
        result = vmfl.train(
            config | small_clients | {"tasks": {"t": {"data": cifar, "model": model}}}, shared, **options
        )
    elapsed = time.perf_counter() - start
    seconds, summary = result.metrics["seconds"], result.summary
    samples = sum(run.metrics["samples"].sum() for run in runs or [result])
    print(
        f"{name} on {summary['device']}: {seconds.iloc[-1]:.1f} s in rounds (median {seconds.diff().median():.3f} s), "
        f"{elapsed:.1f} s in all, {samples / seconds.iloc[-1]:,.0f} samples/s; target: {target}; {summary['status']}; "
        f"audit {summary['audit']}",
        flush=True,
    )


def part(arguments: list[str], limit: float) -> bool:
    print(f"\n$ python {' '.join(arguments)}", flush=True)
    if limit <= 0:
        print("Not run: it needs more --minutes", flush=True)
        return False
    process = subprocess.Popen([sys.executable, *arguments], cwd=Path(__file__).parent.parent, start_new_session=True)
    try:
        return process.wait(limit) == 0
    except subprocess.TimeoutExpired:
        print(f"Not finished within {limit:.0f} s", flush=True)
        return False
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu", description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has pfl and JAX")
    parser.add_argument("--job", nargs="+", choices=("fpc", "study", "pfl_cnn", "million"), help="run only these jobs")
    parser.add_argument("--device", default="cuda", help="cpu tries out a job without a GPU")
    parser.add_argument("--rounds", type=int, help="instead of the job's own")
    parser.add_argument("--minutes", type=float, default=8, help="for all parts together")
    args = parser.parse_args()
    if args.job:
        with TemporaryDirectory() as scratch:
            for name in args.job:
                job(name, args.device, args.rounds, scratch)
        return 0
    benchmark = ["-m", "tools.benchmark", "--device", "cuda", "--synthetic", "--peer-python", args.peer_python]
    headline = [*benchmark, "--workloads", *HEADLINE]
    parts = [
        (["-m", "pytest", "-q", "-n", "8", "-m", "gpu", "--tb=short", "--continue-on-collection-errors"], 120),
        ([*headline, "--contenders", "vmfl", "jax", "central", "--rounds", "100"], 300),
        ([*headline, "--contenders", "pfl", "--processes", "1", "4", "8", "--rounds", "4"], 300),
        (["-m", "tools.gpu", "--job", "fpc", "million", "pfl_cnn", "study"], 300),
        ([*headline, "--contenders", "sweep", "central", "--rounds", "12"], 200),
        ([*benchmark, "--accelerations", "--workloads", "logreg", "lenet", "pfl_cnn", "--rounds", "15"], 90),
        (["-m", "vmfl", "doctor", "--device", "cuda"], 90),
    ]
    end = time.monotonic() + 60 * args.minutes
    passed = [part(arguments, min(limit, end - time.monotonic())) for arguments, limit in parts]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
