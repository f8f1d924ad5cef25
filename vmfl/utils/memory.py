"""How much memory is free, and the refusal of what would need more."""

from contextlib import suppress
from pathlib import Path

import psutil

from vmfl.utils.errors import VmflError

_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available() -> int:
    """What the machine has free, or less under a container's or a batch job's limit (cgroup v2)."""
    free = [psutil.virtual_memory().available]
    own = Path(_OWN_CGROUP.read_text().partition("0::/")[2].strip() if _OWN_CGROUP.exists() else "")
    for group in (_CGROUPS / level for level in (own, *own.parents)):
        with suppress(OSError, KeyError, ValueError):  # no limit at this level, where the file says "max" or is missing
            limit = int((group / "memory.max").read_text())
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free.append(max(0, limit - int(used["anon"]) - int(used["shmem"])))  # cached files give way
    return min(free)


def require(needed: int, what: str) -> None:
    if needed > available():
        raise VmflError(f"{what} would need about {gibibytes(needed)} of memory, and {gibibytes(available())} is free")


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
