"""SCAFFOLD, MOON and Ditto as a careful user would write them, in one process or in one for each core.

A client's state stays in one process, and each process trains an equal part of every cohort from its own clients.
"""

import copy
import os
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..common import Simulation
from ..job import Job, Outcome


class Loop:
    """FedAvg with equal weights, which the workloads of equal clients have."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation, self.workload = simulation, simulation.workload
        self.live = [parameter.detach() for parameter in simulation.parameters]
        self.current = self.copy()
        self.sums = self.zeros()  # that the processes add up
        self.kept: dict[int, list[Tensor]] = {}

    def copy(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.live]

    def zeros(self) -> list[Tensor]:
        return [torch.zeros_like(tensor) for tensor in self.live]

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.simulation.model(x), y)

    def steps(self, client: int, start: list[Tensor], before=None, after=None) -> int:
        torch._foreach_copy_(self.live, start)
        count = 0
        for _ in range(self.workload.epochs):
            for x, y in zip(
                *(part.split(self.workload.batch_size) for part in self.simulation.shuffled(client)), strict=True
            ):
                gradients = torch.autograd.grad(self.loss(x, y), self.simulation.parameters)
                if before:
                    before()
                torch._foreach_add_(self.live, gradients, alpha=-self.workload.lr)
                if after:
                    after()
                count += 1
        return count

    def train(self, client: int) -> None:
        self.steps(client, self.current)

    def end_round(self, cohort: int) -> None:
        torch._foreach_copy_(self.current, self.sums[: len(self.current)])
        torch._foreach_div_(self.current, cohort)

    def scored(self) -> Outcome:
        torch._foreach_copy_(self.live, self.current)
        return self.simulation.outcome()


class Scaffold(Loop):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation)
        self.control, self.changes = self.zeros(), self.zeros()
        self.sums += self.changes

    def train(self, client: int) -> None:
        own, lr = self.kept.get(client) or self.zeros(), self.workload.lr
        gap = torch._foreach_sub(own, self.control)
        steps = self.steps(client, self.current, after=lambda: torch._foreach_add_(self.live, gap, alpha=lr))
        torch._foreach_add_(gap, torch._foreach_sub(self.current, self.live), alpha=1 / (steps * lr))
        torch._foreach_add_(self.changes, gap)
        torch._foreach_sub_(self.changes, own)
        self.kept[client] = [*gap]

    def end_round(self, cohort: int) -> None:
        super().end_round(cohort)
        torch._foreach_add_(self.control, self.changes, alpha=1 / self.workload.clients)


class Moon(Loop):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation)
        self.body, self.head = simulation.model[:-1], simulation.model[-1]
        self.frozen = [copy.deepcopy(self.body).requires_grad_(False) for _ in range(2)]

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        own = self.body(x)
        near, far = (F.cosine_similarity(own, body(x)) for body in self.frozen)
        return F.cross_entropy(self.head(own), y) + F.softplus((far - near) / 0.5).mean()

    def train(self, client: int) -> None:
        for body, weights in zip(self.frozen, (self.current, self.kept.get(client, self.current)), strict=True):
            for parameter, tensor in zip(body.parameters(), weights, strict=False):
                parameter.data = tensor
        self.steps(client, self.current)
        self.kept[client] = self.copy()


class Ditto(Loop):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation)
        self.first = self.copy()

    def train(self, client: int) -> None:
        start, lr = self.kept.get(client, self.first), self.workload.lr
        self.steps(client, start, before=lambda: torch._foreach_lerp_(self.live, self.current, lr))
        self.kept[client] = self.copy()
        self.steps(client, self.current)

    @torch.no_grad()
    def scored(self) -> Outcome:
        """By the own models of this process's clients. Every sample is trained on twice."""
        outcome, (x, y), clients = super().scored(), self.simulation.split("test"), self.workload.clients
        correct = []
        for client in range(0, clients, self.simulation.job.processes):
            torch._foreach_copy_(self.live, self.kept.get(client, self.first))
            correct.append(self.simulation.model(x[client::clients]).argmax(1) == y[client::clients])
        accuracy = torch.cat(correct).float().mean().item()
        return replace(outcome, samples=[2 * count for count in outcome.samples], accuracy=accuracy)


def run(job: Job) -> Outcome | None:
    rank, workload = int(os.environ["RANK"]), job.workload
    if job.processes > 1:
        dist.init_process_group("gloo", (job.scratch / "group").as_uri(), rank=rank, world_size=job.processes)
    simulation = Simulation(job)
    loop = {"scaffold": Scaffold, "moon": Moon, "ditto": Ditto}[workload.method](simulation)
    random, each = np.random.default_rng(rank), workload.per_round // job.processes
    for _ in range(workload.rounds):
        torch._foreach_zero_(loop.sums)
        for client in random.choice(np.arange(rank, workload.clients, job.processes), each, replace=False).tolist():
            loop.train(client)
            torch._foreach_add_(loop.sums[: len(loop.live)], loop.live)
        if job.processes > 1:
            dist.all_reduce(flat := torch.nn.utils.parameters_to_vector(loop.sums))
            torch.nn.utils.vector_to_parameters(flat, loop.sums)
        loop.end_round(each * job.processes)
        simulation.end_round()
    if job.processes > 1:
        dist.destroy_process_group()
    return None if rank else loop.scored()
