"""The accelerations. Each is a module of its own name, whose `ACCELERATION` follows `acceleration.Acceleration`.

They may use private parts of PyTorch. One that no longer imports is left out, which costs speed alone.
"""

import logging
import os
from collections.abc import Collection
from importlib import import_module
from typing import Any, NamedTuple

log = logging.getLogger("vmfl")


class Entry(NamedTuple):
    device: str
    summary: str


# In the order that they are applied: some build on an earlier one, and do nothing without it.
ACCELERATIONS = {
    "channels_last": Entry("cpu", "Runs convolutions on all clients' images at once, with the channels stored last."),
    "fused_linear": Entry("cpu", "Adds a linear layer's gradient straight into its weights, and never stores it."),
    "shared_weights": Entry("cpu", "Lets clients with few samples use a linear layer without a copy of their own."),
    "span": Entry("cpu", "Trains a first linear layer with one number for each sample, instead of each feature."),
    "one_lane": Entry("cpu", "Trains large convolutions and LSTMs without vmap, one client on each core."),
    "frozen_base": Entry("cpu", "Takes many clients through an adapter's frozen base as one batch."),
    "stacked_scoring": Entry("cpu", "Evaluates the runs of a sweep in one pass over the samples."),
    "replay": Entry("cpu", "Records a step's tensor operations once, and repeats them without Python."),
    "late_relu": Entry("cpu", "Swaps a ReLU and the max-pooling after it, which gives the same result for less work."),
    "sparse_embedding": Entry("cpu", "Updates only the rows of an embedding that were looked up."),
    "cropped_kernels": Entry("cpu", "Updates only the part of a kernel that meets a very small image."),
    "tiles": Entry("cpu", "Runs convolution and max-pooling a few samples at a time, within the cache."),
    "onednn": Entry("cpu", "Sends large matrix products to oneDNN, where that library is faster than the default."),
    "keep_memory": Entry("cpu", "Lets the C allocator reuse freed memory instead of returning it to the system."),
    "triton_conv": Entry("cuda", "Runs the convolutions of all lanes in one kernel, channels-last."),
    "triton_linear": Entry("cuda", "Runs a linear layer of all lanes in one kernel that is made for small batches."),
    "triton_pool": Entry("cuda", "Runs max-pooling and the ReLU before it in one kernel."),
    "triton_loss": Entry("cuda", "Computes cross-entropy in one kernel, and its gradient in another."),
    "cuda_graphs": Entry("cuda", "Launches one or more whole steps as one CUDA graph."),
    "device_batches": Entry("cuda", "Shuffles many samples and lays out their batches on the GPU."),
}


def load(device_type: str, without: Collection[str]) -> list[Any]:
    """The classes of the accelerations for this kind of device. VMFL_FAST=0 in the environment leaves out all."""
    found = []
    for name, entry in ACCELERATIONS.items():
        if entry.device == device_type and name not in without and os.environ.get("VMFL_FAST") != "0":
            try:
                found.append(import_module(f"{__name__}.{entry.device}.{name}").ACCELERATION)
            except (ImportError, AttributeError) as error:
                log.debug(f"the acceleration {name} does not work with this PyTorch", exc_info=error)
    return found
