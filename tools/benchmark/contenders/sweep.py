"""vmfl with many seeds of the workload as one sweep, which fills a GPU where one run does not."""

from statistics import mean

import vmfl

from ..common import gpu_bytes
from ..job import Job, Outcome
from .vmfl import settings

SEEDS = 32


def run(job: Job) -> Outcome:
    sweep = vmfl.sweep(settings(job), seeds=SEEDS, out=job.scratch / "sweep")
    tables = [one.metrics for one in sweep.runs]
    samples = [int(sum(of_round)) for of_round in zip(*(table["samples"] for table in tables), strict=True)]
    accuracy = mean(float(table["accuracy"].iloc[-1]) for table in tables)
    return Outcome(tables[-1]["seconds"].tolist(), samples, accuracy, gpu_bytes(job))
