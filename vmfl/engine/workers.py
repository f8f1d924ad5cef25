"""Share the device among independent jobs: a core each on a CPU, a stream for each task on a GPU."""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from vmfl.engine.survey import private_generators
from vmfl.errors import VmflError

MOST_WORKERS = 8  # the threads share one interpreter; further cores work inside each operation


class Job(NamedTuple):
    cost: float
    work: Callable[[], Any]
    collect: Callable[[Any], None]  # runs on the calling thread, in an order that does not depend on timing
    owner: object
    alone: bool = False  # it uses the global random generators


class Workers:
    def __init__(self, device: torch.device, cores: int) -> None:
        self.device, self.cores = device, cores
        self.count = min(cores, MOST_WORKERS) if device.type == "cpu" else 1
        self._pool = ThreadPoolExecutor(self.count, thread_name_prefix="vmfl")
        self._streams: dict[object, Any] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the calling thread to one core, since its idle helpers would spin on the workers' cores."""
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(self._pool.shutdown, cancel_futures=True)
            if self.device.type == "cuda":
                cudnn = torch.backends.cudnn
                for name, value in (("deterministic", True), ("benchmark", False)):
                    stack.callback(setattr, cudnn, name, getattr(cudnn, name))
                    setattr(cudnn, name, value)
                stack.enter_context(torch.cuda.device(self.device))
            stack.enter_context(_keeping_freed_memory())
            _use_threads(1)
            yield

    def run(self, jobs: Sequence[Job]) -> None:
        jobs = sorted(jobs, key=lambda job: -job.cost)
        if alone := [job for job in jobs if job.alone]:
            with private_generators(self.device):
                _use_threads(self.cores)
                for job in alone:
                    job.collect(job.work())
                _use_threads(1)
        shared = [job for job in jobs if not job.alone]
        if self.device.type == "cuda":
            self._on_streams(shared)
        elif shared:
            self._on_cores(shared)

    def _on_cores(self, jobs: Sequence[Job]) -> None:
        threads = self.cores // min(len(jobs), self.count)

        def work(job: Job) -> Any:
            _use_threads(threads)
            return job.work()

        pending: deque[tuple[Job, Future]] = deque()
        try:
            for position, job in enumerate(jobs, 1):
                pending.append((job, self._pool.submit(work, job)))
                while len(pending) > (8 * self.count if position < len(jobs) else 0):  # results wait in memory
                    oldest, future = pending.popleft()
                    oldest.collect(future.result())
        finally:
            for _, future in pending:
                future.cancel()

    def _on_streams(self, jobs: Sequence[Job]) -> None:
        main = torch.cuda.current_stream()
        for job in jobs:
            if job.owner not in self._streams:
                self._streams[job.owner] = torch.cuda.Stream()
        for stream in self._streams.values():
            stream.wait_stream(main)
        try:
            for job in jobs:
                with torch.cuda.stream(self._streams[job.owner]):
                    job.collect(job.work())
        finally:
            for stream in self._streams.values():
                main.wait_stream(stream)


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc hands large blocks back to the system when they are freed, and the next step then faults them in again."""
    set_option = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda option, value: None
    trim_threshold, top_pad, mmap_threshold, mmap_max = -1, -2, -3, -4
    for option, value in ((trim_threshold, 2**30), (top_pad, 2**27), (mmap_threshold, 2**25), (mmap_max, 0)):
        set_option(option, value)
    try:
        yield
    finally:
        set_option(mmap_max, 2**16)  # its default


def usable_cores() -> int:
    cores = os.environ.get("VMFL_CORES") or str(torch.get_num_threads())
    if not cores.isdecimal() or not int(cores):
        raise VmflError(f"VMFL_CORES must be a number from 1, not '{cores}'")
    return int(cores)


def _use_threads(count: int) -> None:
    """For the calling thread's operations."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
