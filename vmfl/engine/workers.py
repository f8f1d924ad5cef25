"""Share the device among independent pieces of work: a core each on a CPU, and one after another on a GPU."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from vmfl.engine.batching import NO_BATCHING_RULE
from vmfl.engine.generators import private_generators
from vmfl.engine.precision import tensor_float32
from vmfl.utils.errors import VmflError

MOST_WORKERS = 8  # the threads share one interpreter; further cores work inside each operation


class WorkItem(NamedTuple):
    work: Callable[[], Any]
    collect: Callable[[Any], None]  # gets the result on the calling thread, in an order that does not depend on timing
    cost: float = 0  # the costliest start first
    alone: bool = False  # it uses something global, such as the random generators, so nothing may run beside it
    occasional: bool = False  # the others keep their number of threads, and so their rounding, with or without it


class Workers:
    def __init__(self, device: torch.device, cores: int, tf32: bool = False) -> None:
        self.device, self.cores, self.tf32 = device, cores, tf32
        self.count = min(cores, MOST_WORKERS) if device.type == "cpu" else 1
        self._pool = ThreadPoolExecutor(self.count, thread_name_prefix="vmfl")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set what the whole process shares, and put all of it back afterwards."""
        with ExitStack() as stack:
            stack.enter_context(tensor_float32(self.tf32))
            stack.enter_context(warnings.catch_warnings())
            for message in (NO_BATCHING_RULE, "RNN module weights are not part of single contiguous chunk"):
                warnings.filterwarnings("ignore", message)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(self._pool.shutdown, cancel_futures=True)
            if self.device.type == "cuda":  # cuDNN would otherwise choose its kernels by a stopwatch
                cudnn = torch.backends.cudnn
                for name, value in (("deterministic", True), ("benchmark", False)):
                    stack.callback(setattr, cudnn, name, getattr(cudnn, name))
                    setattr(cudnn, name, value)
                stack.enter_context(torch.cuda.device(self.device))
            _use_threads(1)  # the idle helpers of this thread would spin on the workers' cores
            yield

    def run(self, items: Sequence[WorkItem]) -> None:
        items = sorted(items, key=lambda item: -item.cost)
        if alone := [item for item in items if item.alone]:
            with private_generators(self.device):
                _use_threads(self.cores)
                for item in alone:
                    item.collect(item.work())
                _use_threads(1)
        shared = [item for item in items if not item.alone]
        if self.device.type == "cuda":  # on one stream, so that no two kernels can ever meet in the same memory
            for item in shared:
                item.collect(item.work())
        elif shared:
            self._on_cores(shared)

    def _on_cores(self, items: Sequence[WorkItem]) -> None:
        regular = sum(not item.occasional for item in items)
        threads = self.cores // min(max(regular, 1), self.count)

        def work(item: WorkItem) -> Any:
            _use_threads(threads)
            return item.work()

        pending: deque[tuple[WorkItem, Future]] = deque()
        try:
            for position, item in enumerate(items, 1):
                pending.append((item, self._pool.submit(work, item)))
                while len(pending) > (8 * self.count if position < len(items) else 0):  # results wait in memory
                    oldest, future = pending.popleft()
                    oldest.collect(future.result())
        finally:
            for _, future in pending:
                future.cancel()


def usable_cores() -> int:
    cores = os.environ.get("VMFL_CORES") or str(torch.get_num_threads())
    if not cores.isdecimal() or not int(cores):
        raise VmflError(f"VMFL_CORES must be a number from 1, not '{cores}'")
    return int(cores)


def _use_threads(count: int) -> None:
    """For the calling thread's operations."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
