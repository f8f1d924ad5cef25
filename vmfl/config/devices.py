"""The settings of the simulated devices: how fast and how reliable each client is."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from vmfl.utils.choices import Choice, Settings, named
from vmfl.utils.errors import VmflError


class Speeds(Choice):
    def draw(self, names: Sequence[str] | None, clients: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Each client's `speed`, and any of `bandwidth`, `availability` and `dropout` that differ by client."""
        raise NotImplementedError


class LogNormal(Speeds):
    """exp(Normal(mu, sigma)), clipped to [min, max]."""

    name = "lognormal"
    mu: float = -0.3
    sigma: float = Field(0.6, ge=0)
    min: float = Field(0.2, gt=0)
    max: float = Field(2.0, gt=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise VmflError("min is above max")
        return self

    def draw(self, names: Sequence[str] | None, clients: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {"speed": random.lognormal(self.mu, self.sigma, clients).clip(self.min, self.max)}


class Constant(Speeds):
    """The same speed for all."""

    name = "constant"
    value: float = Field(1, gt=0)

    def draw(self, names: Sequence[str] | None, clients: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {"speed": np.full(clients, float(self.value))}


class SpeedTable(Speeds):
    """A table with a row a client: speed, and optionally client, bandwidth, availability and dropout."""

    name = "table"
    path: str

    def read(self) -> dict[str, np.ndarray]:
        from vmfl.data.devices import read_devices

        return read_devices(self.path)

    def draw(self, names: Sequence[str] | None, clients: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Rows go by the `client` column where it names the run's clients, and otherwise in order."""
        columns = self.read()
        ids = {str(name): row for row, name in enumerate(columns.pop("client", ()))}
        wanted = names or [str(client) for client in range(clients if ids else 0)]
        missing = [name for name in wanted if name not in ids]
        if ids and not missing:
            return {name: column[[ids[client] for client in wanted]] for name, column in columns.items()}
        if ids and names:
            raise VmflError(f"{self.path}: no row for the data's client '{missing[0]}'")
        if len(columns["speed"]) != clients:
            raise VmflError(f"{self.path}: has {len(columns['speed'])} rows for {clients} clients")
        return columns


class FedScale(SpeedTable):
    """A table of FedScale's device capacities: computation and communication. Time is then in seconds."""

    name = "fedscale"

    def read(self) -> dict[str, np.ndarray]:
        from vmfl.data.devices import read_capacities

        return read_capacities(self.path)

    def draw(self, names: Sequence[str] | None, clients: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        columns = self.read()
        devices = columns.pop("client", [""] * len(columns["speed"]))
        rows = rows_for(self.path, list(devices), names, clients)
        return {name: column[rows] for name, column in columns.items()}


def rows_for(path: str, devices: Sequence[str], names: Sequence[str] | None, clients: int) -> list[int]:
    """Each client's position among a table's devices: by name if they are all there, and else the first so many."""
    rows = {name: row for row, name in enumerate(devices)}
    wanted = names or [str(client) for client in range(clients)]
    missing = [name for name in wanted if name not in rows]
    if not missing:
        return [rows[name] for name in wanted]
    if any(name in rows and not name.isdecimal() for name in wanted):  # numbers may agree by chance
        raise VmflError(f"{path}: no row for the data's client '{missing[0]}'")
    if len(devices) < clients:
        raise VmflError(f"{path}: has {len(devices):,} devices for {clients:,} clients")
    return list(range(clients))


SPEEDS = named(LogNormal, Constant, SpeedTable, FedScale)


class Devices(Settings):
    """For every client, unless the speeds' table has a column of that name."""

    bandwidth: float | None = Field(None, gt=0)  # bytes in a unit of simulated time; None makes transfers free
    availability: float = Field(1, ge=0, le=1)  # the chance that it can be selected in a round
    dropout: float = Field(0, ge=0, le=1)  # the chance that it leaves after being selected
    trace: str | None = None  # a table of the times at which each client is online


class Stragglers(Settings):
    share: float = Field(0, ge=0, le=1)
    drop: bool = False
