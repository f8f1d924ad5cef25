"""vmfl through its public interface, with default settings."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

import numpy as np

import vmfl
from vmfl.output.results import Result

from .. import models, text
from ..common import gpu_bytes
from ..job import Job, Outcome
from ..workloads import METHODS, SOURCES


def settings(job: Job) -> dict[str, Any]:
    workload, source = job.workload, SOURCES.get(job.workload.data)
    task = {
        "data": str(job.data),
        "model": f"{models.__file__}:{workload.name}",
        "cost": 1,
        "init": str(job.init),
    }
    if source:
        task["normalize"] = {"mean": list(source.mean), "std": list(source.std)}
    else:
        task["data"] = {key: text.with_mask(one) if key[0] == "x" else one for key, one in np.load(job.data).items()}
    config = {
        "seed": 0,
        "clients": workload.clients,
        "per_round": workload.per_round,
        "rounds": workload.rounds,
        "device": job.device,
        "precision": job.precision,
        "partition": "natural",
        "local": {"epochs": workload.epochs, "batch_size": workload.batch_size, "lr": workload.lr},
        "eval": {"every": workload.rounds},
        "engine": {"without": list(job.without)},
        "tasks": {"task": task},
    }
    return config | METHODS[workload.method].settings


def outcome(job: Job, runs: Sequence[Result]) -> Outcome:
    """Of runs that trained side by side: the last one's clock, the samples of all, and their mean accuracy."""
    tables, audits = [one.metrics for one in runs], [one.summary["audit"]["task"] for one in runs]
    for audit in audits:
        if audit["fallbacks"]:
            raise SystemExit(f"the audit failed: {audit['fallbacks'][0]}")
    accuracy = mean(float(table["accuracy"].iloc[-1]) for table in tables)
    samples = np.sum([table["samples"] for table in tables], 0).tolist()
    seconds, accelerations = tables[-1]["seconds"].tolist(), tuple(audits[-1]["accelerations"])
    return Outcome(seconds, samples, accuracy, gpu_bytes(job), accelerations)


def run(job: Job) -> Outcome:
    return outcome(job, [vmfl.train(settings(job), out=job.scratch / "run")])
