"""Stacks on several GPUs or machines, through Dask. Workers write straight into the sweep's folder."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from vmfl.engine.workers import usable_cores
from vmfl.experiment.loop import Watcher, execute
from vmfl.experiment.stacks import Stack
from vmfl.output.folder import RunFolder
from vmfl.simulation.cache import Cache
from vmfl.utils.errors import VmflError, brief

log = logging.getLogger("vmfl")
_ONE_AT_A_TIME = threading.Lock()  # a stack takes its worker's whole device, however many threads the worker has
_LOOPBACK = "127.0.0.1"


def worker_count(scheduler: str | None, asked: int | None, device: str) -> int:
    """The scheduler's workers, or the local ones to start: by default one for each GPU if there are several."""
    if asked and not scheduler and ":" in device:
        raise VmflError(
            f"local workers share out all visible GPUs: set CUDA_VISIBLE_DEVICES instead of device {device}"
        )
    gpus = torch.cuda.device_count() if asked is None and device in ("auto", "cuda") else 0
    if not (scheduler or asked or gpus > 1):
        return 0
    if not find_spec("distributed"):
        if scheduler or asked:
            raise VmflError("workers need Dask: install vmfl's extra `dask`, as in pip install '.[dask]'")
        log.warning(f"using one of {gpus} GPUs: install vmfl's extra `dask` to use them all")
        return 0
    if not scheduler:
        return asked or gpus
    with _connected(scheduler, 0) as client:
        return asked or max(1, len(client.nthreads()))


def distribute(stacks: Sequence[Stack], watcher: Watcher, scheduler: str | None, workers: int) -> dict[Path, Exception]:
    """If a worker dies, Dask gives its stack to another, which goes on from the checkpoints."""
    from distributed import Event

    topic, errors = f"vmfl-{uuid.uuid4().hex}", dict[Path, Exception]()
    folders = {os.path.abspath(member.folder): member.folder for stack in stacks for member in stack.members}

    def relay(event: tuple[float, dict[str, Any]]) -> None:
        for folder, row in event[1]["rows"].items():
            watcher.update(folders[folder], row)

    with _connected(scheduler, workers) as client:
        client.subscribe_topic(topic, relay)
        stop = Event(topic, client)
        pending = [(stack, client.submit(_work, [stack.under(Path.cwd())], topic, pure=False)) for stack in stacks]
        while not all(future.done() for _, future in pending):
            if watcher.stopping():
                stop.set()
            time.sleep(0.1)
        for stack, future in pending:
            try:
                errors |= {folders[folder]: VmflError(text) for folder, text in future.result().items()}
            except Exception as error:  # Dask gave up on it, or the worker could not start it
                for member in stack.members:
                    if (folder := RunFolder(member.folder)).has_work(member.config.rounds):
                        errors[member.folder] = error
                        folder.note_failure(error)
    return errors


@contextmanager
def _connected(scheduler: str | None, workers: int) -> Iterator[Any]:
    from distributed import Client, Nanny, Scheduler, SpecCluster

    with ExitStack() as held:
        address: Any = scheduler
        if not scheduler:
            options = {"host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0"}
            specs = {
                worker: {
                    "cls": Nanny,
                    "options": options
                    | {"silence_logs": logging.ERROR, "nthreads": 1, "memory_limit": 0, "env": _share(worker, workers)},
                }
                for worker in range(workers)
            }
            head = {"cls": Scheduler, "options": options | {"dashboard": False, "port": 0}}
            address = held.enter_context(SpecCluster(specs, head, silence_logs=logging.ERROR))
        try:
            client = held.enter_context(Client(address, set_as_default=False, timeout=10))
        except (OSError, ValueError) as error:
            raise VmflError(f"cannot reach the Dask scheduler at {scheduler} ({brief(error)})") from error
        yield client


def _share(worker: int, workers: int) -> dict[str, str]:
    """A local worker's environment: one of the GPUs, and its part of the cores."""
    environment = {"VMFL_CORES": str(max(1, usable_cores() // workers))}
    if gpus := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[worker % gpus] if visible else str(worker % gpus)
    return environment


class _Remote:
    """A worker's line to the command that started the sweep, used once a second."""

    def __init__(self, topic: str) -> None:
        from distributed import Event, get_worker

        self._topic, self._worker, self._stop = topic, get_worker(), Event(topic)
        self._rows: dict[str, dict[str, float]] = {}
        self._sent = 0.0

    def update(self, folder: Path, row: dict[str, float]) -> None:
        self._rows.setdefault(os.path.abspath(folder), {}).update(row)

    def send(self) -> None:
        self._worker.log_event(self._topic, {"rows": self._rows})
        self._rows, self._sent = {}, time.monotonic()

    def stopping(self) -> bool:
        if time.monotonic() < self._sent + 1:
            return False
        self.send()
        return self._stop.is_set()


def _work(stacks: list[Stack], topic: str) -> dict[str, str]:
    (stack,) = stacks
    if not stack.members[0].folder.is_dir():
        raise VmflError(f"a worker cannot see {stack.members[0].folder}: the sweep's folder must be on shared storage")
    with _ONE_AT_A_TIME:
        remote = _Remote(topic)
        errors = {} if remote.stopping() else execute(stack, Cache(), remote)
        remote.send()
    return {os.path.abspath(folder): brief(error) for folder, error in errors.items()}
