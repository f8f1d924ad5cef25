"""vmfl through its public interface, with default settings."""

from typing import Any

import numpy as np

import vmfl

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


def run(job: Job) -> Outcome:
    result = vmfl.train(settings(job), out=job.scratch / "run")
    metrics, audit = result.metrics, result.summary["audit"]["task"]
    if audit["fallbacks"]:
        raise SystemExit(f"the audit failed: {audit['fallbacks'][0]}")
    accuracy = float(metrics["accuracy"].iloc[-1])
    seconds, samples = metrics["seconds"].tolist(), metrics["samples"].tolist()
    return Outcome(seconds, samples, accuracy, gpu_bytes(job), tuple(audit["accelerations"]))
