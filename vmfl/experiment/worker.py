"""What runs on a Dask worker: one stack at a time, written straight into the sweep's folder.

Run as a module, this file is a local worker's whole program. The scheduler imports it too, so it imports torch only
when a stack arrives.
"""

import asyncio
import logging
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from vmfl.utils.errors import VmflError, brief

LOOPBACK = "127.0.0.1"
_ONE_AT_A_TIME = threading.Lock()  # a stack takes its worker's whole device, however many threads the worker has


def work(pickled_stack: bytes, topic: str, started: str) -> dict[str, str]:
    """Run a stack, and return its runs' errors by folder.

    Progress is logged under `topic`, and the Dask event of that name asks for a stop. The event `started` is set
    before the first look at it. So a command that asks for a stop, and then finds `started` unset, need not wait.
    """
    from distributed import Event

    from vmfl.experiment.loop import execute
    from vmfl.simulation.cache import Cache

    stack = pickle.loads(pickled_stack)
    if not stack.members[0].folder.is_dir():
        raise VmflError(f"a worker cannot see {stack.members[0].folder}: the sweep's folder must be on shared storage")
    with _ONE_AT_A_TIME:
        Event(started).set()
        remote = _Remote(topic)
        errors = {} if remote.stopping() else execute(stack, Cache(), remote)
        if remote.lost:
            raise VmflError(f"a worker lost its scheduler ({brief(remote.lost)})")
        remote.send()
    return {os.path.abspath(folder): brief(error) for folder, error in errors.items()}


class _Remote:
    """A worker's line to the command that started the sweep, used once a second."""

    def __init__(self, topic: str) -> None:
        from distributed import Event, get_worker

        self._topic, self._worker, self._stop = topic, get_worker(), Event(topic)
        self._rows: dict[str, dict[str, float]] = {}
        self._sent = 0.0
        self.lost: Exception | None = None  # why the line broke

    def update(self, folder: Path, row: dict[str, float]) -> None:
        self._rows.setdefault(os.path.abspath(folder), {}).update(row)

    def send(self) -> None:
        self._worker.log_event(self._topic, {"rows": self._rows})
        self._rows, self._sent = {}, time.monotonic()

    def stopping(self) -> bool:
        if time.monotonic() < self._sent + 1:
            return False
        try:
            self.send()
            return self._stop.is_set()
        except Exception as error:  # Dask raises many kinds. None is the runs' fault, so they stop and are saved
            self.lost = error
            return True


async def _serve(scheduler: str, scratch: str) -> None:
    from distributed import Worker

    logging.getLogger("distributed").setLevel(logging.ERROR)
    addresses: dict[str, Any] = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"}
    async with Worker(scheduler, nthreads=1, memory_limit=0, local_directory=scratch, **addresses) as worker:
        await worker.finished()


def _end_with_the_command() -> None:
    """The command holds the other end of standard input, which the system closes however the command ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    # A terminal's Ctrl-C and a job manager's SIGTERM reach every process. Only the command acts on them: it asks the
    # workers to save, and ends them when they have.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    asyncio.run(_serve(*sys.argv[1:]))
