"""Client-level central differential privacy (McMahan et al., 2018), with adaptive clipping (Andrew et al., 2021)."""

import math
from typing import Self

from pydantic import Field, model_validator

from vmfl.utils.choices import Settings
from vmfl.utils.errors import VmflError


class Privacy(Settings):
    clip: float | None = Field(None, gt=0)  # the longest update; with `adaptive` only the first, and then 0.1 if None
    noise: float | None = Field(None, ge=0)  # its deviation on the sum, in clips
    epsilon: float | None = Field(None, gt=0)  # in place of `noise`: what the whole run may spend
    delta: float = Field(1e-5, gt=0, lt=1)
    adaptive: bool = False
    quantile: float = Field(0.5, gt=0, lt=1)  # the share of updates that adaptive clipping aims to leave whole
    clip_lr: float = Field(0.2, gt=0)
    count_noise: float | None = Field(None, gt=0)  # on the count of whole updates; None is a 20th of the cohort
    noise_cohort: int | None = Field(None, ge=1)  # imitate the noise of a cohort of this size,
    population: int | None = Field(None, ge=1)  # drawn from so many clients

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.noise is None) == (self.epsilon is None):
            raise VmflError("give either noise or epsilon, and set the other to null")
        if self.clip is None and not self.adaptive:
            raise VmflError("give clip, the longest update that is left whole, or set adaptive to true")
        if self.population and not self.noise_cohort:
            raise VmflError("population does nothing without noise_cohort")
        return self

    @property
    def first_clip(self) -> float:
        return self.clip or 0.1

    def noises(self, noise: float, cohort: float) -> tuple[float, float]:
        """`noise` shared out: the multiplier for the sum of the updates, and the deviation for the count."""
        if not (self.adaptive and noise):
            return noise, 0
        on_count = self.count_noise or cohort / 20
        if noise >= 2 * on_count:
            raise VmflError(
                f"adaptive clipping needs privacy.count_noise above half the noise of {noise:.3g}, and it is "
                f"{on_count:.3g}: raise it, or select more clients"
            )
        return (noise**-2 - (2 * on_count) ** -2) ** -0.5, on_count

    def next_clip(self, clip: float, share_whole: float) -> float:
        """From the noisy share of updates that were not clipped."""
        return clip * math.exp(-self.clip_lr * (share_whole - self.quantile)) if self.adaptive else clip
