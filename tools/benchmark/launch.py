"""Run a job in fresh processes, and measure them from outside."""

import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from .job import Job, Outcome

ROOT = Path(__file__).resolve().parents[2]
MEMORY_INTERVAL = 0.2  # seconds; looking more often would take processor time from the contender

# Ray calls cloud metadata addresses unasked, so Flower runs in a network namespace that has only loopback.
BY_RANK = ("pfl", "loop")  # the contenders whose processes are started here
OFFLINE = ["unshare", "-rn" if os.geteuid() else "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
NO_TELEMETRY = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


class Failed(Exception):
    """A contender did not finish. Holds the end of its output."""


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    wall_seconds: float
    peak_bytes: int


def output_of(*command: str) -> str | None:
    """What a command prints, or None if it fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def version(python: str, package: str) -> str | None:
    return output_of(python, "-c", f"from importlib.metadata import version; print(version({package!r}))")


def resident_bytes(processes: set[psutil.Process]) -> int:
    """Private memory summed, and shared memory (mostly torch's libraries) counted once."""
    private = shared = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            mapped = getattr(memory, "shared", 0)
            private, shared = private + memory.rss - mapped, max(shared, mapped)
    return private + shared


def environment(job: Job, rank: int) -> dict[str, str]:
    variables = os.environ | NO_TELEMETRY | {"FLWR_HOME": str(job.scratch), "OMP_NUM_THREADS": str(job.threads)}
    if job.contender in BY_RANK:
        variables |= {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    if job.contender == "jax":  # it would otherwise take most of the GPU's memory, and look for other devices
        variables |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": job.device}
    if job.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def launch(job: Job, python: str) -> Run:
    (job.scratch / "job").write_bytes(pickle.dumps(job))
    prefix = OFFLINE if job.contender == "flower" else []
    command = [*prefix, python, "-m", f"{__package__}.worker", str(job.scratch)]
    log, peak, start = job.scratch / "log", 0, time.perf_counter()
    with log.open("w") as file:
        ranks = [
            psutil.Popen(command, cwd=ROOT, env=environment(job, rank), stdout=file, stderr=file)
            for rank in range(job.processes if job.contender in BY_RANK else 1)
        ]
    tree: set[psutil.Process] = set(ranks)
    looked = start
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.02)
            if time.perf_counter() - looked >= MEMORY_INTERVAL:
                with suppress(psutil.Error):
                    tree.update(child for rank in ranks for child in rank.children(recursive=True))
                peak, looked = max(peak, resident_bytes(tree)), time.perf_counter()
        wall_seconds = time.perf_counter() - start
    finally:
        for process in tree:
            with suppress(psutil.Error):
                process.kill()
    if any(codes):
        raise Failed("\n".join(log.read_text(errors="replace").splitlines()[-25:]))
    return Run(pickle.loads((job.scratch / "outcome").read_bytes()), wall_seconds, peak)
