"""Tables about devices: how fast and reliable each is, and when it is online."""

from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from vmfl.data.tables import Table, TableSource, read_table
from vmfl.utils.errors import VmflError, unknown

PASSES = 3  # FedScale counts training on a sample as three forward passes
KILOBIT = 1024 / 8  # in bytes, as FedScale measures a model


class Intervals(NamedTuple):
    """When devices are online. Each array has an entry for each interval, which repeats after its period."""

    client: np.ndarray
    start: np.ndarray
    end: np.ndarray
    period: np.ndarray


def read_devices(path: TableSource) -> dict[str, np.ndarray]:
    """A row a client: `speed`, and whichever of `client`, `bandwidth`, `availability` and `dropout` are there."""
    return _columns(read_table(path, ["speed"], "the devices"))


def read_capacities(path: TableSource) -> dict[str, np.ndarray]:
    """As `read_devices`, from FedScale's `computation` (milliseconds a sample) and `communication` (kbit/s)."""
    table = read_table(path, ["computation", "communication"], "the devices")
    if doubled := {"speed", "bandwidth"} & set(table.frame):
        raise VmflError(f"{table.source}: has FedScale's columns and also '{min(doubled)}'; keep one kind")
    computation, communication = _positive(table, "computation"), _positive(table, "communication")
    return _columns(table) | {"speed": 1000 / (PASSES * computation), "bandwidth": KILOBIT * communication}


def read_intervals(path: TableSource) -> Intervals:
    """A row an interval: `client`, `start`, `end` and perhaps `period`, or FedScale's names for the last three."""
    table = read_table(path, ["client"], "the trace")
    is_fedscale = "active" in table.frame or "inactive" in table.frame
    first, last, repeat = ("active", "inactive", "finish_time") if is_fedscale else ("start", "end", "period")
    if lacking := [name for name in (first, last) if name not in table.frame]:
        raise VmflError(f"{table.source}: needs a column named '{lacking[0]}', but has {', '.join(table.frame)}")
    _refuse_misspelt(table, {repeat})
    start = table.numbers(first, lambda values: values >= 0, "0 or more")
    end = table.numbers(last, lambda values: values >= start, f"at least its {first}")
    period = _positive(table, repeat) if repeat in table.frame else np.full(len(end), end.max())
    return Intervals(_names(table), start, np.minimum(end, period), period)


def _columns(table: Table) -> dict[str, np.ndarray]:
    columns = {}
    for name in table.frame:
        if name == "client":
            columns[name] = _names(table)
            table.refuse_repeats({name: columns[name]})
        elif name in ("speed", "bandwidth"):
            columns[name] = _positive(table, name)
        elif name in ("availability", "dropout"):
            columns[name] = table.numbers(name, lambda values: (values >= 0) & (values <= 1), "from 0 to 1")
    _refuse_misspelt(table, {"bandwidth", "availability", "dropout"})
    return columns


def _refuse_misspelt(table: Table, optional: set[str]) -> None:
    """Other columns are skipped, so a misspelt one would go unnoticed."""
    for name in table.frame:
        if near := get_close_matches(name, optional - set(table.frame), 1, 0.8):
            raise VmflError(f"{table.source}: {unknown('column', name, near)}")


def _names(table: Table) -> np.ndarray:
    return table.text("client").to_numpy(object).astype(str)


def _positive(table: Table, name: str) -> np.ndarray:
    return table.numbers(name, lambda values: values > 0, "above 0")
