"""pfl-research, in one process or several, with its per-user evaluation and its metric output off."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDatasetBase
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from torch.nn.functional import cross_entropy

from ..common import Simulation, averaged, gpu_bytes
from ..job import Job, Outcome
from ..workloads import CLIP, NOISE


class Cohorts(FederatedDatasetBase):
    """This process's share of each cohort, balanced by size as pfl does it when given its users' weights."""

    def __init__(self, simulation: Simulation, rank: int) -> None:
        super().__init__()
        self.simulation, self.rank, self.cohorts = simulation, rank, iter(simulation.cohorts)

    def __next__(self) -> tuple[Dataset, int]:
        raise NotImplementedError("users come by the cohort")

    def get_cohort(self, cohort_size: int) -> Iterator[tuple[Dataset, int]]:
        sizes, loads = self.simulation.sizes, [0] * self.simulation.job.processes
        for client in sorted(next(self.cohorts), key=lambda client: -sizes[client]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[client]
            if rank == self.rank:
                yield Dataset(self.simulation.shuffled(client)), client


class Unevaluated(FederatedAveraging):
    """pfl otherwise evaluates every user twice in round 1, whatever the frequency."""

    def get_next_central_contexts(self, *args: Any, **kwargs: Any) -> Any:
        contexts, *rest = super().get_next_central_contexts(*args, **kwargs)
        return contexts and tuple(replace(context, do_evaluation=False) for context in contexts), *rest


class Clock(TrainingProcessCallback):
    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation

    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        self.simulation.end_round()
        return False, Metrics()


def run(job: Job) -> Outcome | None:
    rank = int(os.environ["RANK"])
    os.environ["PFL_PYTORCH_DEVICE"] = job.device
    if job.processes > 1:
        os.environ.update(TORCHELASTIC_RUN_ID="benchmark", LOCAL_RANK="0", WORLD_SIZE=str(job.processes))
        dist.init_process_group("gloo", (job.scratch / "group").as_uri(), rank=rank, world_size=job.processes)
    # On import pfl would make its own group, with NCCL if there is a GPU, and NCCL refuses two processes on one card.
    with mock.patch.object(dist, "init_process_group"):
        from pfl.model.pytorch import PyTorchModel

    simulation, workload = Simulation(job), job.workload
    module = simulation.model
    module.loss = lambda x, y: cross_entropy(module(x), y)
    module.metrics = lambda x, y: {}
    tensors = averaged(module)
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(tensors.values(), lr=1.0))
    model.variable_map.update(tensors)  # pfl alone would not average BatchNorm's running statistics
    private = CentrallyAppliedPrivacyMechanism(GaussianMechanism(CLIP, NOISE))
    Unevaluated().run(
        NNAlgorithmParams(workload.rounds, workload.rounds, workload.per_round, val_cohort_size=None),
        SimulatedBackend(
            Cohorts(simulation, rank),
            None,
            postprocessors=[private if workload.method == "private" else WeightByDatapoints()],
        ),
        model,
        NNTrainHyperParams(
            local_num_epochs=workload.epochs, local_learning_rate=workload.lr, local_batch_size=workload.batch_size
        ),
        callbacks=[Clock(simulation)],
        send_metrics_to_platform=False,
    )
    others = torch.tensor(gpu_bytes(job) if rank else 0)
    if job.processes > 1:
        dist.all_reduce(others)
        dist.destroy_process_group()
    return None if rank else simulation.outcome(int(others))
