"""Measurements of the global models: the scores of a round, its fairness, and the probes that policies ask for."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vmfl import fpc
from vmfl.data.feed import upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.evaluator import Scored
from vmfl.engine.losses import LOSSES
from vmfl.policies.protocol import Probe
from vmfl.simulation.batchnorm import published_weights
from vmfl.simulation.engines import Engines
from vmfl.simulation.records import Played
from vmfl.simulation.run import Run, State

ERROR_PROBE_SAMPLES = 2000


def evaluate(played: Sequence[Played], engines: Engines) -> list[Played]:
    """Add their scores to the rows of the runs that are due for it."""

    def last(one: Played) -> bool:
        return one.state.round == one.run.config.rounds or one.diverged

    def scheduled(one: Played) -> bool:
        config = one.run.config
        return one.state.round % config.eval.every == 0 or one.state.round > config.rounds - config.eval.last

    due = [i for i, one in enumerate(played) if one.run.training and (last(one) or scheduled(one))]
    tested = [i for i in due if last(played[i]) or not played[i].run.population.held_out]
    on_test_split = dict(zip(tested, _on_test_split([played[i] for i in tested], engines), strict=True))
    scored = list(played)
    for i in due:
        one, run, row = played[i], played[i].run, on_test_split.get(i, {})
        if run.population.held_out:
            row = {name.replace("/", "/test_", 1): value for name, value in row.items()} | _on_hold_outs(one, engines)
        if accuracies := [row[f"{task.name}/accuracy"] for task in run.tasks if "accuracy" in task.metrics]:
            row["accuracy"] = sum(accuracies) / len(accuracies)  # Eq. 20
        finite = np.isfinite([row[f"{task.name}/loss"] for task in run.tasks]).all()
        scored[i] = one._replace(row={**one.row, **row}, diverged=one.diverged or not finite)
    return scored


def score_fairness(played: Sequence[Played]) -> list[Played]:
    """Of all runs at once, from the rows of the clients that were ever selected. Rows of zeros add nothing."""
    if not played:
        return []
    tables = []
    for one in played:
        selected, reference = one.state.counts.any(1).nonzero()[:, 0], one.returned.assignment.selection.view.reference
        tables.append([table.index_select(0, selected) for table in (one.state.counts, *reference)])
    counts, *shares = (pad_sequence(list(column), batch_first=True) for column in zip(*tables, strict=True))
    scores = torch.stack(fpc.from_counts(counts, fpc.Reference(*shares)), 1).tolist()
    scored = []
    for one, table, (inter, intra, mean) in zip(played, tables, scores, strict=True):
        row = {"fpc_inter": inter, "fpc_intra": intra, "fpc_mean": mean, "coverage": len(table[0]) / len(one.run.sizes)}
        scored.append(one._replace(row={**row, **one.row}))
    return scored


def probe(run: Run, probes: Collection[Probe], engines: Engines) -> State:
    """The run's state, with fresh measurements of its global models. Probes see training data only."""
    state, indexes = run.state, list(enumerate(run.population.training))
    if "client_losses" in probes:
        columns = [_client_means(losses_on(run, task, index.samples, engines), index) for task, index in indexes]
        state = replace(state, losses=torch.stack(columns, 1))
    if "errors" in probes:
        errors = []
        for task, index in indexes:
            samples = index.samples[:: -(-len(index.samples) // ERROR_PROBE_SAMPLES)]
            (scores,) = _scores([(run, state)], task, "train", samples, engines)
            errors.append(1 - scores["accuracy"].double().mean())
        state = replace(state, errors=torch.stack(errors))
    return state


def losses_on(run: Run, task: int, samples: np.ndarray, engines: Engines) -> Tensor:
    """The global model's loss on each of these training samples."""
    return _scores([(run, run.state)], task, "train", samples, engines)[0]["loss"]


def _scores(
    runs: Sequence[tuple[Run, State]], number: int, split: str, samples: np.ndarray, engines: Engines
) -> list[dict[str, Tensor]]:
    task = runs[0][0].tasks[number]
    models = [Scored(published_weights(run, state, number), run.modules[number], state.round) for run, state in runs]
    custom = bool(task.settings.metrics) or task.settings.loss not in LOSSES
    return engines.evaluators[number].scores(models, task.feeds[split], samples, task.metrics, engines.workers, custom)


def _client_means(values: Tensor, index: ClientIndex) -> Tensor:
    """[clients]; NaN for a client without samples."""
    lengths = upload(index.sizes, values.device)
    return torch.segment_reduce(values.double(), "sum", lengths=lengths, unsafe=True) / lengths


def _on_test_split(played: Sequence[Played], engines: Engines) -> list[dict[str, float]]:
    """Each run's `<task>/<metric>`. The runs go through the split together."""
    rows: list[dict[str, float]] = [{} for _ in played]
    runs = [(one.run, one.state) for one in played]
    for number, task in enumerate(played[0].run.tasks if played else ()):
        samples = np.arange(len(task.arrays.y_test))
        for row, scores in zip(rows, _scores(runs, number, "test", samples, engines), strict=True):
            row |= {f"{task.name}/{name}": float(values.double().mean()) for name, values in scores.items()}
    return rows


def _on_hold_outs(played: Played, engines: Engines) -> dict[str, float]:
    """Each client's score on its own hold-out, weighted by its training data (Eq. 3 and 19)."""
    run, row = played.run, {}
    for number, (task, held) in enumerate(zip(run.tasks, run.population.held_out, strict=True)):
        scored = held.sizes > 0
        for name, values in _scores([(run, played.state)], number, "train", held.samples, engines)[0].items():
            if values.dim() == 0:
                row[f"{task.name}/{name}"] = float(values)
                continue
            means = _client_means(values, held).cpu().numpy()[scored]
            row[f"{task.name}/{name}"] = float(np.average(means, weights=run.sizes[scored, number]))
            if name == "accuracy":
                worst_tenth = np.sort(means)[: -(-len(means) // 10)]
                spread = {"mean": means.mean(), "std": means.std(), "worst": worst_tenth.mean()}
                row |= {f"{task.name}/client_{figure}": float(value) for figure, value in spread.items()}
    return row
