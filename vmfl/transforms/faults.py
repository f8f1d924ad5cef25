"""Simulated faulty clients, by which robust aggregators are compared."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from vmfl.utils import keys
from vmfl.utils.choices import Choice, named
from vmfl.utils.errors import VmflError
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


class Fault(Choice):
    # It changes the `labels` that a client trains on, a client's `update`, or all faulty updates of a `cohort` at once.
    changes: ClassVar[Literal["labels", "update", "cohort"]]
    share: float = Field(0.2, ge=0, le=1)  # of all clients
    last: int | None = Field(None, ge=0)  # instead of a random share: the last so many clients

    def chosen(self, clients: int, seed: int) -> np.ndarray:
        """[clients] bool. With the same seed, a larger share adds to the clients of a smaller one."""
        if self.last is not None:
            if self.last > clients:
                raise VmflError(f"faulty.last is {self.last:,}, but there are only {clients:,} clients")
            return np.arange(clients) >= clients - self.last
        order = keys.bits(keys.derive(seed, "faulty"), np.arange(clients)).argsort()
        return np.bincount(order[: int(self.share * clients + 0.5)], minlength=clients) > 0

    def instead_of(self, updates: Tensor, key: Tensor) -> Tensor:
        """What is sent for `updates` [faulty clients, parameters]. `key` has an entry for each of those clients."""
        raise NotImplementedError

    def given_honest(self, mean: Tensor, deviation: Tensor) -> Tensor:
        """What every faulty client sends, from each coordinate's mean and deviation among the honest updates."""
        raise NotImplementedError


class LabelFlip(Fault):
    """Trains on the label (classes - 1 - label)."""

    name = "label-flip"
    changes = "labels"


class SignFlip(Fault):
    """Sends the opposite of its update."""

    name = "sign-flip"
    changes = "update"
    scale: float = Field(1, ge=0)

    def instead_of(self, updates: Tensor, key: Tensor) -> Tensor:
        return -self.scale * updates


class Gaussian(Fault):
    """Sends normal noise."""

    name = "gaussian"
    changes = "update"
    mean: float = 0
    std: float = Field(1, ge=0)

    def instead_of(self, updates: Tensor, key: Tensor) -> Tensor:
        draws = keys.coarse_uniform(key, updates.shape[1])
        return (torch.erfinv(2 * draws - 1) * (2**0.5 * self.std) + self.mean).to(updates.dtype)


class Ipm(Fault):
    """Inner product manipulation: sends a negative multiple of the honest mean (Xie et al., 2019)."""

    name = "ipm"
    changes = "cohort"
    epsilon: float = Field(2, ge=0)

    def given_honest(self, mean: Tensor, deviation: Tensor) -> Tensor:
        return -self.epsilon * mean


class Alie(Fault):
    """A little is enough: sends the honest mean plus z deviations (Baruch et al., 2019)."""

    name = "alie"
    changes = "cohort"
    z: float = 1.5

    def given_honest(self, mean: Tensor, deviation: Tensor) -> Tensor:
        return mean + self.z * deviation


FAULTS = named(LabelFlip, SignFlip, Gaussian, Ipm, Alie)
