"""One split of a data set, resident on the device in its stored type, from which batches are gathered."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vmfl.data.augment import Augment
from vmfl.data.mapped import is_mapped

_SENT_AT_ONCE = 2**16  # bytes that CUDA copies from ordinary memory without waiting, which is quicker than pinning them


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued on it. A tensor must be there already."""
    if isinstance(array, Tensor):
        return array
    tensor = torch.from_numpy(array if array.flags.carray else array.copy())
    if device.type == "cuda" and array.nbytes > _SENT_AT_ONCE:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def picker(rows: np.ndarray, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Takes these rows of a tensor, as a broadcast where they are all the same."""
    if (rows == rows[0]).all():
        return lambda tensor: tensor[rows[0] : rows[0] + 1]
    return partial(torch.index_select, dim=0, index=upload(rows, device))


def channels_first(x: Tensor) -> Tensor:
    """In the memory layout that a module expects. `contiguous` alone leaves images of one channel channels-last."""
    return x.contiguous().flatten(1).view(x.shape) if x.dim() == 4 else x.contiguous()


def _on_host(x: np.ndarray) -> Tensor:
    """A mapped array stays in its file. PyTorch warns that it is read-only, but batches are only copied out of it."""
    if not is_mapped(x):
        return torch.from_numpy(np.require(x, requirements=["C", "W"]))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(x)


class Feed:
    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        device: torch.device,
        *,
        normalize: tuple[Sequence[float], Sequence[float]] | None = None,
        augment: Augment | None = None,
        resident: bool = True,
    ) -> None:
        """`normalize` is a mean and a deviation for the last axis. Unless `resident`, `x` is streamed from the host."""
        self.device = device
        self.store = device if resident else torch.device("cpu")
        self.x = _on_host(x).to(self.store)
        self.y = upload(y, device)
        self.is_image = x.dtype == np.uint8 and x.ndim == 4
        self.augment = augment
        self.sample_bytes = 4 * math.prod(x.shape[1:])
        self.affine = None
        if normalize or self.is_image:
            mean, std = (torch.tensor(values, device=device).float() for values in normalize or ([0], [1]))
            scale = 1 / std / (255 if self.is_image else 1)
            # Spread over a whole sample: broadcasting along three channels would not vectorise.
            self.affine = tuple(values.expand(x.shape[1:]).contiguous() for values in (scale, -mean / std))

    def __len__(self) -> int:
        return len(self.y)

    def decode(self, rows: Tensor, keys: Tensor | None = None) -> Tensor:
        """The samples at `rows` (on `self.store`), normalised; augmented too if each has a key. Images stay NHWC."""
        x = self.x.index_select(0, rows).to(self.device, non_blocking=True)
        if self.affine:
            x = self.augment(x, keys) if self.augment and keys is not None else x.float()
            torch.addcmul(self.affine[1], x, self.affine[0], out=x)
        return x

    def shaped(self, decoded: Tensor) -> Tensor:
        """As the model takes it: images have their channels first, though not in memory."""
        return decoded.permute(0, 3, 1, 2) if self.is_image else decoded

    def example(self, count: int, skip: int = 0) -> tuple[Tensor, Tensor]:
        """Some inputs and targets from all over the data."""
        rows = (torch.arange(skip, skip + count) * 7919) % len(self)
        return self.shaped(self.decode(rows.to(self.store))), self.y[rows.to(self.device)]
