"""When each client is online, over simulated time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vmfl.config.devices import rows_for
from vmfl.utils.errors import VmflError


class Trace(NamedTuple):
    """Every array is [intervals]. A client is online from a start until just before its end, again in each period."""

    client: np.ndarray
    start: np.ndarray
    end: np.ndarray
    period: np.ndarray

    @classmethod
    def read(cls, path: str, names: Sequence[str] | None, has_data: np.ndarray) -> "Trace":
        """`has_data` is [clients]. Only those with data are worth waiting for."""
        import pandas as pd

        from vmfl.data.devices import read_intervals

        table = read_intervals(path)
        device, device_names = pd.factorize(table.client)
        client_of_device = np.full(len(device_names), -1)
        client_of_device[rows_for(path, list(device_names), names, len(has_data))] = np.arange(len(has_data))
        client = client_of_device[device]
        kept = (client >= 0) & has_data[client] & (table.start < table.end)
        if not kept.any():
            raise VmflError(f"{path}: no client that has data is ever online")
        return cls(client[kept], table.start[kept], table.end[kept], table.period[kept])

    def first_online(self, now: float) -> tuple[float, np.ndarray]:
        """The first time from `now` on at which any client is online, and the clients that then are."""
        phase = now % self.period
        is_open = (self.start <= phase) & (phase < self.end)
        waits = np.where(is_open, 0, (self.start - phase) % self.period)
        wait = float(waits.min())
        return now + wait, self.client[waits <= wait + 1e-12 * (now + wait)]  # equal starts must not part by rounding
