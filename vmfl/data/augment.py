"""Random changes to a whole batch of images at once, each drawn from that sample's key."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from vmfl.utils import keys
from vmfl.utils.choices import Settings
from vmfl.utils.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

_GREY = (0.299, 0.587, 0.114)


class Augment(Settings):
    """Each setting is the largest change either way. The geometric ones are one resampling, nearest pixel."""

    flip: bool = False
    shift: int = Field(0, ge=0)  # pixels
    rotate: float = Field(0, ge=0, le=180)  # degrees
    shear: float = Field(0, ge=0, lt=90)  # degrees
    scale: float = Field(0, ge=0, lt=1)
    jitter: float = Field(0, ge=0, le=1)  # brightness, then contrast, then saturation

    @property
    def moves(self) -> bool:
        return bool(self.flip or self.shift or self.rotate or self.shear or self.scale)

    def __call__(self, images: Tensor, sample_keys: Tensor) -> Tensor:
        """`images` is [batch, height, width, channels], from 0 to 255. The result is float32."""
        draws = keys.uniform(sample_keys, torch.arange(9, device=images.device)[:, None]).float() * 2 - 1
        if self.moves:
            images = self._warp(images, *draws[:6])  # while a pixel is one byte, and not four
        images = images.float()
        return self._recolour(images, *(1 + self.jitter * draws[6:, :, None, None])) if self.jitter else images

    def _warp(
        self, images: Tensor, flip: Tensor, turn: Tensor, slant: Tensor, zoom: Tensor, right: Tensor, down: Tensor
    ) -> Tensor:
        batch, height, width, channels = images.shape
        mirror = torch.where(flip < 0, -1.0, 1.0) if self.flip else torch.ones_like(flip)
        turn, slant, zoom = turn * math.radians(self.rotate), slant * math.radians(self.shear), 1 + zoom * self.scale
        cos, sin, tan = turn.cos() / zoom, turn.sin() / zoom, slant.tan()
        columns = torch.arange(width, device=images.device) - (width - 1) / 2
        lines = torch.arange(height, device=images.device)[:, None] - (height - 1) / 2

        def source(per_column: Tensor, per_line: Tensor, offset: Tensor, size: int) -> Tensor:
            """Where each pixel comes from along one axis, in the image with a black border around it."""
            centre = (offset * (self.shift + 0.5)).round().clamp(-self.shift, self.shift) + (size + 1) / 2
            along = per_line[:, None, None] * lines + centre[:, None, None]
            return (per_column[:, None, None] * columns + along).round_().clamp_(0, size + 1)

        x = source(mirror * cos, mirror * (cos * tan + sin), right, width)
        y = source(-sin, cos - sin * tan, down, height)
        bordered = torch.nn.functional.pad(images, (0, 0, 1, 1, 1, 1)).view(batch, -1, channels)
        pixels = x.add_(y, alpha=width + 2).long().view(batch, -1, 1)
        return bordered.gather(1, pixels.expand(-1, -1, channels)).view_as(images)

    def _recolour(self, images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
        channels = images.shape[-1]
        pixels = images.flatten(1, 2).mT.contiguous()  # [batch, channels, pixels], which vectorises

        def grey() -> Tensor:
            if channels != 3:
                return pixels.mean(1, keepdim=True)
            red, green, blue = pixels.split(1, 1)
            return (red * _GREY[0]).add_(green, alpha=_GREY[1]).add_(blue, alpha=_GREY[2])

        def blend(other: Tensor, factor: Tensor) -> None:
            pixels.mul_(factor).add_(other.mul_(1 - factor)).clamp_(0, 255)

        pixels.mul_(brightness).clamp_(0, 255)
        blend(grey().mean(2, keepdim=True), contrast)
        blend(grey(), saturation)
        return torch.stack(pixels.unbind(1), -1).view_as(images)
