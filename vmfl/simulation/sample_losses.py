"""The last loss of every training sample, for the policies that ask for the probe `sample_losses`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.policies.protocol import Samples
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import losses_on
from vmfl.simulation.records import Returned
from vmfl.simulation.run import Run
from vmfl.utils.ragged import owners, ranges


def of_cohort(run: Run, clients: np.ndarray, tasks: np.ndarray, engines: Engines) -> Samples:
    """Clients that are selected for the first time are scored by the global model."""
    member = owners(run.sizes[clients, tasks])
    losses = torch.empty(len(member), dtype=torch.float64, device=run.device)
    for task, in_table, in_cohort in _places(run, clients, tasks):
        known = run.state.sample_losses[task][upload(in_table, run.device)]
        if len(new := np.flatnonzero(known.isnan().cpu().numpy())):
            scored = losses_on(run, task, run.population.training[task].samples[in_table[new]], engines)
            known[upload(new, run.device)] = torch.where(scored.isfinite(), scored, torch.nan)
        losses[upload(in_cohort, run.device)] = known.double()
    return Samples(upload(member, run.device), losses)


def updated(before: Samples, places: np.ndarray, losses: Tensor) -> Samples:
    """With the `losses` that training found at these places among the cohort's samples, where those are finite."""
    index = upload(places, losses.device)
    newer = torch.where(losses.isfinite(), losses.double(), before.losses[index])
    return before._replace(losses=before.losses.index_put((index,), newer))


def copied(samples: Samples | None) -> Samples | None:
    """For a policy, which must not be able to change what is remembered."""
    return samples and samples._replace(losses=samples.losses.clone())


def remember(returned: Returned, place: int) -> None:
    """For the run at this place. Its table is changed in place, since it has every sample of every client."""
    assignment = returned.assignment
    run, work = assignment.runs[place], assignment.work
    if run in returned.sample_losses:
        own = assignment.members_of(place)
        for task, in_table, in_cohort in _places(run, work.clients[own], work.tasks[own]):
            losses = returned.sample_losses[run].losses[upload(in_cohort, run.device)]
            run.state.sample_losses[task][upload(in_table, run.device)] = losses.float()


def _places(run: Run, clients: np.ndarray, tasks: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each task, where its samples in the cohort lie: in the run's table, and among the cohort's samples."""
    task_of_sample = np.repeat(tasks, run.sizes[clients, tasks])
    for task, index in enumerate(run.population.training):
        own = clients[tasks == task]
        yield task, ranges(index.first[own], index.sizes[own]), np.flatnonzero(task_of_sample == task)
