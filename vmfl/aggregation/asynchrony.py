"""Asynchronous servers, which step as updates arrive. An update's staleness is the steps since its download."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from vmfl.utils.choices import Choice, named


class Asynchrony(Choice):
    """The server adds the sum of weight x update, over the `arrivals` of a step."""

    mixes_models: ClassVar[bool] = False  # an update counts from the current model, not from the downloaded one
    concurrency: int | None = Field(None, ge=1)  # clients at work; None is the size of a cohort
    discount: Literal["polynomial", "hinge", "none"] = "polynomial"
    exponent: float = Field(0.5, ge=0)  # of the polynomial
    grace: int = Field(4, ge=0)  # the staleness up to which the hinge is 1
    slope: float = Field(10, ge=0)  # of the hinge

    @property
    def arrivals(self) -> int:
        return 1

    def weights(self, staleness: np.ndarray) -> np.ndarray:
        if self.discount == "hinge":
            return 1 / (self.slope * np.maximum(staleness - self.grace, 0) + 1)
        return (1.0 + staleness) ** -(self.exponent if self.discount == "polynomial" else 0)


class FedBuff(Asynchrony):
    """The server steps whenever a buffer of updates is full (Nguyen et al., 2022)."""

    name = "fedbuff"
    buffer: int = Field(10, ge=1)

    @property
    def arrivals(self) -> int:
        return self.buffer

    def weights(self, staleness: np.ndarray) -> np.ndarray:
        return super().weights(staleness) / self.buffer


class FedAsync(Asynchrony):
    """The server mixes each arriving model into its own (Xie et al., 2019)."""

    name = "fedasync"
    mixes_models = True
    alpha: float = Field(0.9, gt=0, le=1)

    def weights(self, staleness: np.ndarray) -> np.ndarray:
        return self.alpha * super().weights(staleness)


ASYNCHRONY = named(FedBuff, FedAsync)
