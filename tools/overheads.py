"""Time what surrounds training: start-up, logging, audits, methods, policies, many clients and sweeps.

Run as `python -m tools.overheads [PART]...`. Only `audit`, `methods`, `sweep` and `policies` need downloaded data.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from unittest.mock import patch

import numpy as np

import vmfl
from vmfl.aggregation import AGGREGATORS
from vmfl.algorithms import ALGORITHMS
from vmfl.engine.audit import Audit
from vmfl.engine.evaluator import Evaluator
from vmfl.engine.fast.cpu import replay
from vmfl.experiment import loop
from vmfl.output.recorder import Recorder
from vmfl.output.results import Result
from vmfl.policies import POLICIES
from vmfl.simulation import round as stages

READ_ALL_DATA = ("lvr", "fedbalancer-simple")
# Linux only. getrusage would count the memory of the process that started this one.
PEAK = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr))"


def command(line: str) -> tuple[float, float]:
    """Seconds and peak GiB of a vmfl command."""
    start = time.perf_counter()
    code = f"{PEAK}; import vmfl.cli; vmfl.cli.main()"
    process = subprocess.run([sys.executable, "-c", code, *line.split()], capture_output=True, text=True)
    return time.perf_counter() - start, int(process.stderr.partition("VmHWM:")[2].split()[0]) / 2**20


def timed(stack: ExitStack, owner: Any, *names: str) -> list[float]:
    """Collects the seconds of every call to these methods."""
    seconds: list[float] = []

    def wrap(function: Callable) -> Callable:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return wrapper

    for name in names:
        stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
    return seconds


def start_up(scratch: str) -> Iterator[tuple]:
    yield "Command", "Seconds (median of 3)"
    for line in ("--help", "train --set rouns=1", "train --rounds 1", "train --clients 40 --rounds 100"):
        out = " --out {}" * (line != "--help")
        yield (
            f"`vmfl {line}`",
            f"{statistics.median(command(line + out.format(mkdtemp(dir=scratch)))[0] for _ in range(3)):.2f}",
        )


def logging(scratch: str) -> Iterator[tuple]:
    yield "Run", "Seconds", "Logging, TensorBoard and checkpoints"
    for preset, rounds in (("demo", 100), ("demo", 1000), ("large", 50)):
        with ExitStack() as stack:
            spent = timed(stack, Recorder, "open")
            rounds_spent = timed(stack, loop, "advance")
            whole = timed(stack, loop, "_play")
            vmfl.train(preset, {"rounds": rounds}, out=mkdtemp(dir=scratch), quiet=True)
        total = whole[0] + spent[0]
        yield f"`{preset}`, {rounds} rounds", f"{total:.1f}", f"{1 - sum(rounds_spent) / total:.1%}"


def audit(scratch: str) -> Iterator[tuple]:
    """The audit's seconds on all threads, over the run's. Recording a step is left out: training needs that too."""
    yield "Run", "Seconds", "Audits", "Their share"
    resnet = {"tasks.gtsrb": None, "tasks.cifar10.model": "resnet18", "tasks.cifar10.fraction": 0.1, "rounds": 60}
    for label, preset, settings in (
        ("`fpc`, 45 rounds", "fpc", {"rounds": 45}),
        ("ResNet-18 on a tenth of CIFAR-10, 60 rounds", "fpc", resnet | {"local.batch_size": 16, "per_round": 6}),
    ):
        with ExitStack() as stack:
            training = timed(stack, Audit, "__init__", "_train_fast", "_train_plain", "verdict")
            evaluation = timed(stack, Evaluator, "_problem")
            recording = timed(stack, replay, "straight_line")
            result = vmfl.train(preset, settings, out=mkdtemp(dir=scratch), quiet=True)
        seconds, rounds = result.final["seconds"], next(iter(result.summary["audit"].values()))["rounds"]
        yield (
            label,
            f"{seconds:.0f}",
            f"{len(rounds)}",
            f"{(sum(training + evaluation) - sum(recording)) / seconds:.1%}",
        )


def methods(scratch: str) -> Iterator[tuple]:
    """A round of 50 clients out of 500, against FedAvg's, and the round that also scores every client's hold-out."""
    private = {"clip": 1, "noise": 1}
    variants: dict[str, dict[str, Any]] = {name: {"algorithm": name} for name in ALGORITHMS}
    variants |= {name: {"aggregator": name} for name in AGGREGATORS if name != "mean"}
    variants |= {
        "mixing": {"aggregator": {"name": "median", "mixing": True}},
        "privacy": {"privacy": private},
        "privacy, adaptive": {"privacy": private | {"adaptive": True}},
        "topk": {"compression": "topk"},
        "qsgd": {"compression": "qsgd"},
        "gaussian": {"faulty": {"name": "gaussian", "std": 0.01}},
        "alie": {"faulty": "alie"},
        "fedbuff": {"asynchrony": {"name": "fedbuff", "buffer": 50}},
        "local.clip": {"local.clip": 10},
    }
    config = {"clients": 500, "per_round": 50, "rounds": 5, "partition": "iid", "local": {"batch_size": 10}}
    config |= {"eval": {"holdout": 0.2}}

    def seconds(model: str, settings: dict[str, Any]) -> np.ndarray:
        tasks = {"t": {"data": "mnist", "model": model, "fraction": 0.5}}
        result = vmfl.train(config | {"tasks": tasks}, settings, out=mkdtemp(dir=scratch), quiet=True)
        each = result.metrics["seconds"].diff()
        return np.array([each[1:-1].median(), each.iloc[-1]])

    yield "Method", "mlp: a round", "mlp: with scoring", "lenet: a round", "lenet: with scoring"
    for name, settings in variants.items():
        # FedAvg is timed again beside each method, since a machine's speed drifts.
        ratios = [seconds(model, settings) / seconds(model, {}) for model in ("mlp", "lenet")]
        yield f"`{name}`", *(f"{ratio:.1f}" for ratio in np.concatenate(ratios))


def policies(scratch: str) -> Iterator[tuple]:
    yield "Policy", "Seconds a round", "Of which selection and feedback"
    for name in POLICIES:
        with ExitStack() as stack:
            spent = timed(stack, stages, "assign", "observe")
            result = vmfl.train(
                "fpc", {"policy": name, "rounds": 3, "eval.holdout": 0}, out=mkdtemp(dir=scratch), quiet=True
            )
        seconds = result.metrics["seconds"].diff()[1]
        yield f"`{name}`", f"{seconds:.2f}", f"{sum(spent[2:4]) / seconds:.2%}"


def clients(scratch: str) -> Iterator[tuple]:
    """100 clients a round train one small model each, so that the time is nearly all selection and FPC."""
    yield "Clients", "Policy", "Set-up and close, s", "Seconds a round", "Peak GiB"
    others = [name for name in POLICIES if name not in (*READ_ALL_DATA, "multifedavg")]
    for count, name in [(10**power, "multifedavg") for power in (3, 4, 5, 6)] + [(10**6, name) for name in others]:
        out = mkdtemp(dir=scratch)
        models = "--set tasks.digits.model=logreg --set tasks.fashion.model=logreg"
        seconds, peak = command(
            f"train large --clients {count} --per-round 100 --rounds 20 --policy {name} {models} --out {out}"
        )
        played = Result(Path(out)).metrics["seconds"]
        yield (
            f"{count:,}",
            f"`{name}`",
            f"{seconds - played.iloc[-1]:.1f}",
            f"{played.diff()[1:-1].mean():.3f}",
            f"{peak:.1f}",
        )


def sweep(scratch: str) -> Iterator[tuple]:
    yield "`fedprox-mnist`, 32 seeds", "Seconds in rounds", "Whole call, seconds"
    vmfl.train("fedprox-mnist", {"rounds": 1}, out=mkdtemp(dir=scratch), quiet=True)
    start = time.perf_counter()
    alone = [vmfl.train("fedprox-mnist", {"seed": seed}, out=mkdtemp(dir=scratch), quiet=True) for seed in range(32)]
    yield "In turn", f"{sum(run.final['seconds'] for run in alone):.1f}", f"{time.perf_counter() - start:.1f}"
    for label, workers, settings in (
        ("As one sweep", None, {}),
        ("Without `stacked_scoring`", None, {"engine.without": ["stacked_scoring"]}),
        ("With `--workers 2`", 2, {}),
    ):
        start = time.perf_counter()
        runs = vmfl.sweep(
            "fedprox-mnist", settings, seeds=32, workers=workers, out=mkdtemp(dir=scratch), quiet=True
        ).runs
        yield label, f"{max(run.final['seconds'] for run in runs):.1f}", f"{time.perf_counter() - start:.1f}"


PARTS = {part.__name__: part for part in (start_up, logging, audit, methods, policies, clients, sweep)}


def print_table(rows: Iterator[tuple]) -> None:
    header = next(rows)
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.overheads", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    with TemporaryDirectory() as scratch:
        for name in parser.parse_args().parts or PARTS:
            print_table(PARTS[name](scratch))


if __name__ == "__main__":
    main()
