"""What a round asks of the host outside the lanes' steps. No GPU finishes a round before the host has issued it."""

import argparse
import tempfile
import time
import timeit
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import vmfl
from vmfl.engine.batches import BatchPlan, lay_out, plan_batches
from vmfl.engine.lanes import Lanes
from vmfl.engine.path import MOST_LANES
from vmfl.engine.work import Observer
from vmfl.experiment import loop
from vmfl.simulation import training

READS = {"numpy", "tolist", "item", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
LOGISTIC = {"extends": "demo", "tasks.digits.model": "logreg", "tasks.fashion.model": "logreg"}


@dataclass
class Counts:
    operations: int = 0  # on tensors, views included
    reads: int = 0  # that would make the host wait for a GPU


class _Counter:
    """Counts while it is `on`."""

    def __init__(self) -> None:
        self.counts, self.on = Counts(), True

    @contextmanager
    def watching(self) -> Iterator[None]:
        counter = self

        class Operations(Observer):
            def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                counter.counts.operations += counter.on
                return function(*args, **(kwargs or {}))

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                counter.counts.reads += counter.on and getattr(function, "__name__", "") in READS
                return function(*args, **(kwargs or {}))

        with Operations(), Reads():
            yield


def _sweep(config: Mapping[str, Any], runs: int, rounds: int, advance: Any, train: Any) -> None:
    with ExitStack() as held:
        held.enter_context(patch.object(loop, "advance", advance))
        held.enter_context(patch.object(training, "train", train))
        out = Path(held.enter_context(tempfile.TemporaryDirectory())) / "sweep"
        vmfl.sweep(config, {"rounds": rounds, "eval.every": rounds}, seeds=runs, out=out, quiet=True)


def count_a_round(config: Mapping[str, Any], runs: int) -> Counts:
    """The third round of a sweep over so many seeds, which is not evaluated."""
    counter, advance, train = _Counter(), loop.advance, training.train

    def counted(stack: Any, *arguments: Any) -> Any:
        if stack[0].state.round != 2:
            return advance(stack, *arguments)
        with counter.watching():
            return advance(stack, *arguments)

    def not_counted(*arguments: Any) -> Any:
        counter.on = False
        trained = train(*arguments)
        counter.on = True
        return trained

    _sweep(config, runs, 4, counted, not_counted)
    return counter.counts


def time_a_round(config: Mapping[str, Any], runs: int, rounds: int = 30) -> float:
    """The main thread's median seconds from one round's start to the next, logging included, without the engine."""
    starts, in_engine, advance, train = [], [0.0], loop.advance, training.train

    def timed(*arguments: Any) -> Any:
        starts.append(time.thread_time() - in_engine[0])
        return advance(*arguments)

    def not_timed(*arguments: Any) -> Any:
        began = time.thread_time()
        trained = train(*arguments)
        in_engine[0] += time.thread_time() - began
        return trained

    _sweep(config, runs, rounds, timed, not_timed)
    return float(torch.tensor(starts, dtype=torch.float64).diff().median())


def time_the_batches(count: int, size: int = 50, batch_size: int = 10) -> tuple[float, float]:
    """The median seconds for one epoch of so many lanes, in a GPU's chunks: to plan it, and to lay it out.

    The plan is always made on the host. Beside a GPU, shuffling and laying out so many samples is not.
    """
    each, numbers = np.ones(count, np.int64), np.arange(count)
    lanes = Lanes(
        client=numbers,
        group=0 * each,
        sizes=size * each,
        first=size * numbers,
        samples=np.arange(size * count),
        steps=-(-size // batch_size) * each,
        key=numbers,
        weight=each,
        loss_power=0 * each,
        hyper={},
    )

    def plan_all() -> list[tuple[Lanes, BatchPlan]]:
        chunks = map(lanes.take, np.split(numbers, range(MOST_LANES["cuda"], count, MOST_LANES["cuda"])))
        return [(chunk, plan_batches(chunk, batch_size, pad=True, fewest_rows=1, few_shapes=True)) for chunk in chunks]

    def lay_out_all() -> None:
        for chunk, batches in planned:
            lay_out(chunk, batches, augmented=False)

    planned = plan_all()
    first, second = (float(np.median(timeit.repeat(work, number=1, repeat=15))) for work in (plan_all, lay_out_all))
    return first, second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--policies", nargs="+", default=["multifedavg", "proportional", "oort"])
    options = parser.parse_args()
    print("| Policy | Runs | Tensor operations | Blocking reads | Host time a run |\n|---|---|---|---|---|")
    for policy in options.policies:
        for runs in options.runs:
            config = LOGISTIC | {"policy": policy, "device": "cpu"}
            counts, seconds = count_a_round(config, runs), time_a_round(config, runs)
            print(f"| `{policy}` | {runs} | {counts.operations:,} | {counts.reads} | {1e3 * seconds / runs:.2f} ms |")
    planning, laying_out = (f"{1e3 * seconds:.1f} ms" for seconds in time_the_batches(10_000))
    print(f"\n10,000 lanes of 50 samples: {planning} to plan, and {laying_out} to shuffle and lay out in NumPy")


if __name__ == "__main__":
    main()
