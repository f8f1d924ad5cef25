"""What the contenders share: data, cohorts, the model, local SGD and measurement."""

import time
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from . import models, text
from .job import Job, Outcome
from .workloads import SOURCES


def gpu_bytes(job: Job) -> int:
    return torch.cuda.max_memory_reserved() if job.device == "cuda" else 0


def averaged(model: nn.Module) -> dict[str, Tensor]:
    """What FedAvg averages: trained parameters, and running statistics."""
    tensors = {name: one for name, one in model.named_parameters() if one.requires_grad} | dict(model.named_buffers())
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


class Simulation:
    """A peer's view of a job. Every peer gets the same cohorts, and normalised data resident on the device."""

    def __init__(self, job: Job) -> None:
        torch.set_num_threads(job.threads)
        torch.backends.cudnn.allow_tf32 = False  # as in vmfl's fp32
        torch.manual_seed(0)
        self.job, self.workload = job, job.workload
        self.layout = torch.channels_last if job.channels_last else torch.contiguous_format
        self.model: nn.Module = getattr(models, self.workload.name)()
        self.model.load_state_dict(torch.load(job.init), strict=False)  # it has no frozen parameters
        if self.workload.data == text.TEXT:
            text.take_tokens(self.model)
        self.model.to(job.device, memory_format=self.layout)
        self.parameters = [one for one in self.model.parameters() if one.requires_grad]
        self.arrays = np.load(job.data)
        self.sizes: list[int] = np.bincount(self.arrays["client_train"]).tolist()
        rng = np.random.default_rng(0)
        self.cohorts: list[list[int]] = [
            rng.choice(self.workload.clients, self.workload.per_round, replace=False).tolist()
            for _ in range(self.workload.rounds)
        ]
        self.seconds: list[float] = []

    def split(self, name: str) -> tuple[Tensor, Tensor]:
        """The normalised images or the tokens, and the labels, of "train" or "test"."""
        source, device = SOURCES.get(self.workload.data), self.job.device
        x, y = (torch.from_numpy(self.arrays[f"{key}_{name}"]).to(device) for key in "xy")
        if source is None:
            return x, y
        mean, std = (255 * torch.tensor(values, device=device).view(-1, 1, 1) for values in (source.mean, source.std))
        return x.permute(0, 3, 1, 2).to(torch.float32, memory_format=self.layout).sub_(mean).div_(std), y.long()

    @cached_property
    def _clients(self) -> list[tuple[Tensor, Tensor]]:
        x, y = self.split("train")
        return list(zip(x.split(self.sizes), y.split(self.sizes), strict=True))

    def shuffled(self, client: int) -> tuple[Tensor, Tensor]:
        x, y = self._clients[client]
        order = torch.randperm(len(y), device=y.device)
        return x[order], y[order]

    def train(self, client: int) -> None:
        """Local SGD on the model, in place."""
        for _ in range(self.workload.epochs):
            self.epoch(*self.shuffled(client), self.workload.batch_size)

    def epoch(self, x: Tensor, y: Tensor, batch_size: int) -> None:
        for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
            gradients = torch.autograd.grad(cross_entropy(self.model(inputs), labels), self.parameters)
            with torch.no_grad():
                torch._foreach_add_(self.parameters, gradients, alpha=-self.workload.lr)

    def end_round(self) -> None:
        if self.job.device == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter())

    @torch.no_grad()
    def outcome(self, other_gpu_bytes: int = 0) -> Outcome:
        x, y = self.split("test")
        self.model.eval()
        predictions = torch.cat([self.model(inputs).argmax(1) for inputs in x.split(250 if x.dim() == 4 else 32)])
        samples = [self.workload.epochs * sum(self.sizes[client] for client in cohort) for cohort in self.cohorts]
        accuracy = (predictions == y).float().mean().item()
        return Outcome(self.seconds, samples, accuracy, gpu_bytes(self.job) + other_gpu_bytes)
