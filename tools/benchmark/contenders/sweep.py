"""vmfl with many seeds of the workload as one sweep, which fills a GPU where one run does not."""

import vmfl

from ..job import Job, Outcome
from .vmfl import outcome, settings

SEEDS = 32


def run(job: Job) -> Outcome:
    sweep = vmfl.sweep(settings(job), seeds=SEEDS, out=job.scratch / "sweep")
    return outcome(job, sweep.runs)
