"""FedSAM (Caldarola et al., 2022)."""

from __future__ import annotations

from pydantic import Field

from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Algorithm, Step


class FedSam(Algorithm):
    """Each step uses the gradient at the worst point nearby, which favours flat minima."""

    name = "fedsam"
    effort = 2
    rho: float = Field(0.1, ge=0)  # how far away that point is

    def second_pass(self, step: Step, gradient: Params) -> Params:
        return gradient * (self.rho / (gradient.norm() + 1e-16)) + step.params
