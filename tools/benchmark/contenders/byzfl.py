"""ByzFL's trimmed mean, on updates from the plain loop. Its own clients would add a DataLoader and a module each."""

import torch
from byzfl import TrMean
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..common import Simulation
from ..job import Job, Outcome
from ..workloads import FAULTY


def run(job: Job) -> Outcome:
    simulation = Simulation(job)
    live = [parameter.detach() for parameter in simulation.parameters]
    current = [tensor.clone() for tensor in live]
    models = torch.empty(job.workload.per_round, sum(tensor.numel() for tensor in live), device=job.device)
    for cohort in simulation.cohorts:
        for row, client in enumerate(cohort):
            torch._foreach_copy_(live, current)
            simulation.train(client)
            models[row] = parameters_to_vector(live)
        vector_to_parameters(TrMean(FAULTY)(models), current)
        simulation.end_round()
    torch._foreach_copy_(live, current)
    return simulation.outcome()
