"""Forward passes of the global models: the scores of a round, and the probes that policies ask for."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.data.partitions import Holdings
from vmfl.engine.workers import Workers
from vmfl.policies.protocol import Probe
from vmfl.run import Run

ERROR_PROBE_SAMPLES = 2000


def _scores(
    runs: Sequence[Run], task: int, split: str, samples: np.ndarray, workers: Workers
) -> list[dict[str, Tensor]]:
    workload = runs[0].workloads[task]
    weights = [run.state.weights(task) for run in runs]
    custom = bool(workload.task.metrics) or not workload.loss.builtin
    return workload.evaluator.scores(weights, workload.feeds[split], samples, workload.metrics, workers, custom)


def _client_means(values: Tensor, holdings: Holdings) -> Tensor:
    """[clients]; NaN for a client without samples."""
    lengths = upload(holdings.sizes, values.device)
    return torch.segment_reduce(values.double(), "sum", lengths=lengths, unsafe=True) / lengths


def on_test_split(runs: Sequence[Run], workers: Workers) -> list[dict[str, float]]:
    """Each run's `<task>/<metric>`. The runs go through the split together."""
    rows: list[dict[str, float]] = [{} for _ in runs]
    for task, workload in enumerate(runs[0].workloads if runs else ()):
        samples = np.arange(len(workload.arrays.y_test))
        for row, scores in zip(rows, _scores(runs, task, "test", samples, workers), strict=True):
            row |= {f"{workload.name}/{name}": float(values.double().mean()) for name, values in scores.items()}
    return rows


def on_hold_outs(run: Run, workers: Workers) -> dict[str, float]:
    """Each client's score on its own hold-out, weighted by its training data (Eq. 3 and 19)."""
    row = {}
    for task, (workload, held) in enumerate(zip(run.workloads, run.held_out, strict=True)):
        scored = held.sizes > 0
        for name, values in _scores([run], task, "train", held.samples, workers)[0].items():
            if values.dim() == 0:
                row[f"{workload.name}/{name}"] = float(values)
                continue
            means = _client_means(values, held).cpu().numpy()[scored]
            row[f"{workload.name}/{name}"] = float(np.average(means, weights=run.sizes[scored, task]))
            if name == "accuracy":
                spread = {
                    "mean": means.mean(),
                    "std": means.std(),
                    "worst": np.sort(means)[: -(-len(means) // 10)].mean(),
                }
                row |= {f"{workload.name}/client_{figure}": float(value) for figure, value in spread.items()}
    return row


def probe(run: Run, probes: Collection[Probe], workers: Workers) -> None:
    """Refresh what the view says of the global models. Probes see training data only."""
    if "client_losses" in probes:
        columns = [_client_means(sample_losses(run, t, h.samples, workers), h) for t, h in enumerate(run.holdings)]
        run.state = replace(run.state, losses=torch.stack(columns, 1))
    if "errors" in probes:
        errors = []
        for task, holdings in enumerate(run.holdings):
            samples = holdings.samples[:: -(-len(holdings.samples) // ERROR_PROBE_SAMPLES)]
            errors.append(1 - _scores([run], task, "train", samples, workers)[0]["accuracy"].double().mean())
        run.state = replace(run.state, errors=torch.stack(errors))


def sample_losses(run: Run, task: int, samples: np.ndarray, workers: Workers) -> Tensor:
    return _scores([run], task, "train", samples, workers)[0]["loss"]
