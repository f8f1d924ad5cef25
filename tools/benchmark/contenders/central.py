"""Ordinary centralised training: one model, and batches that fill the device. It shows what the model costs anyway.

It is no simulation, so its accuracy is not compared. Each "round" is one epoch over all the clients' samples.
"""

from dataclasses import replace

import torch

from ..common import Simulation
from ..job import Job, Outcome

BATCH_SIZE = {"cpu": 256, "cuda": 8192}
EPOCHS = {"cpu": 3, "cuda": 8}


def run(job: Job) -> Outcome:
    torch.backends.cudnn.benchmark = True
    simulation = Simulation(job)
    x, y = simulation.split("train")
    for _ in range(EPOCHS[job.device]):
        order = torch.randperm(len(y), device=y.device)
        simulation.epoch(x[order], y[order], BATCH_SIZE[job.device])
        simulation.end_round()
    return replace(simulation.outcome(), samples=[len(y)] * EPOCHS[job.device])
