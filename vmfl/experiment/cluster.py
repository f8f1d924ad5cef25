"""Sends stacks to several GPUs or machines, through Dask, and waits until they have finished or saved."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from vmfl.experiment.local_workers import LocalWorkers
from vmfl.experiment.loop import Watcher
from vmfl.experiment.stacks import Stack
from vmfl.experiment.worker import LOOPBACK, work
from vmfl.output.folder import RunFolder
from vmfl.utils.errors import VmflError, brief

log = logging.getLogger("vmfl")
PATIENCE = "60s"  # without workers, unless Dask's own setting for that gives another time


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
    with _client(scheduler) as client:
        return asked or max(1, len(client.nthreads()))


class _Sent(NamedTuple):
    """A stack that the scheduler has been given."""

    stack: Stack
    future: Any
    started: Any  # a Dask event, set once a worker may have begun to write


def distribute(stacks: Sequence[Stack], watcher: Watcher, scheduler: str | None, workers: int) -> dict[Path, Exception]:
    """Returns the runs' errors. If a worker dies, Dask gives its stack to another, which goes on from checkpoints."""
    from distributed import Event

    topic = f"vmfl-{uuid.uuid4().hex}"
    folders = {os.path.abspath(member.folder): member.folder for stack in stacks for member in stack.members}

    def relay(event: tuple[float, dict[str, Any]]) -> None:
        for folder, row in event[1]["rows"].items():
            watcher.update(folders[folder], row)

    local_count = 0 if scheduler else min(workers, len(stacks))
    with _cluster(scheduler, local_count) as cluster:
        client = cluster.client
        client.subscribe_topic(topic, relay)
        # Or the first local worker to connect would be given every stack.
        cluster.wait(lambda: watcher.stopping() or cluster.size() >= local_count, needed=local_count)
        sent = [] if watcher.stopping() else [_send(client, stack, topic) for stack in stacks]
        try:
            cluster.wait(lambda: watcher.stopping() or all(one.future.done() for one in sent))
            if watcher.stopping():
                cluster.ask(Event(topic, client).set)
                saving = [one.future for one in sent if cluster.ask(one.started.is_set)]
                cluster.wait(lambda: all(future.done() for future in saving) or not cluster.size())
            elif any(one.future.cancelled() for one in sent):
                raise cluster.lost()
        except ConnectionError:
            if not watcher.stopping():  # the signal that stops this command may have ended the scheduler too
                raise
        return _errors(sent, folders, watcher.stopping())


def _send(client: Any, stack: Stack, topic: str) -> _Sent:
    """The stack goes as bytes, so that the scheduler imports neither torch nor the user's code."""
    import cloudpickle
    from distributed import Event

    try:
        pickled = cloudpickle.dumps(replace(stack.under(Path.cwd()), built={}))
    except Exception as error:  # each object raises its own kind
        raise VmflError(
            f"a Python object in the configuration cannot be sent to a worker ({brief(error)}): "
            "give it as file.py:name, or run with workers=0"
        ) from error
    started = f"{topic}-{uuid.uuid4().hex}"
    return _Sent(stack, client.submit(work, pickled, topic, started, pure=False), Event(started, client))


def _errors(sent: Sequence[_Sent], folders: dict[str, Path], stopping: bool) -> dict[Path, Exception]:
    errors: dict[Path, Exception] = {}
    for stack, future, _ in sent:
        if stopping and future.status != "finished":  # cut short by the stop, which is no failure of its runs
            continue
        try:
            errors |= {folders[folder]: VmflError(text) for folder, text in future.result().items()}
        except Exception as error:  # Dask gave up on it, or the worker could not start it
            for member in stack.members:
                if (folder := RunFolder(member.folder)).has_work(member.config.rounds):
                    errors[member.folder] = error
                    folder.note_failure(error)
    return errors


@dataclass(frozen=True)
class _Cluster:
    client: Any
    address: str
    local: LocalWorkers | None  # None for a cluster that the user started

    def lost(self) -> ConnectionError:
        return ConnectionError(f"lost the Dask scheduler at {self.address}")

    def ask(self, request: Callable[[], Any]) -> Any:
        """Make a request to the scheduler."""
        try:
            return request()
        except Exception as error:  # the kind depends on how far the client has got with closing
            raise self.lost() from error

    def size(self) -> int:
        """The number of workers that are connected now."""
        return len(self.ask(self.client.nthreads))

    def wait(self, until: Callable[[], bool], needed: int = 1) -> None:
        """Gives up if there are fewer workers than `needed` for too long."""
        import dask

        setting = dask.config.get("distributed.scheduler.no-workers-timeout", None)
        patience = dask.utils.parse_timedelta(setting or PATIENCE)
        last_enough = time.monotonic()
        while not until():
            if self.local:
                self.local.keep_running()
            if (size := self.size()) >= needed:
                last_enough = time.monotonic()
            elif time.monotonic() > last_enough + patience:
                have = f"only {size} of {needed}" if size else "no"
                raise TimeoutError(f"the Dask scheduler at {self.address} has had {have} workers for {patience:g} s")
            time.sleep(0.1)


@contextmanager
def _cluster(scheduler: str | None, local_count: int) -> Iterator[_Cluster]:
    """The user's cluster, or else one on this machine that lasts as long as the context."""
    from distributed import LocalCluster

    with ExitStack() as held:
        local = None
        if not scheduler:
            addresses = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0", "protocol": "tcp"}
            head = LocalCluster(
                n_workers=0, scheduler_kwargs={"dashboard": False}, silence_logs=logging.CRITICAL, **addresses
            )
            scheduler = str(held.enter_context(head).scheduler_address)
            scratch = held.enter_context(TemporaryDirectory(prefix="vmfl-"))
            local = held.enter_context(closing(LocalWorkers(local_count, scheduler, scratch)))
        yield _Cluster(held.enter_context(_client(scheduler)), scheduler, local)


def _client(scheduler: str) -> Any:
    from distributed import Client

    try:
        return Client(scheduler, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise VmflError(f"cannot reach the Dask scheduler at {scheduler} ({brief(error)})") from error
