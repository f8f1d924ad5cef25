"""The scores of a round: on the test split, on the validation split, and on each client's own held-out data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vmfl.data.partitions import ClientIndex
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import client_means, sample_scores
from vmfl.simulation.perplexity import with_perplexity
from vmfl.simulation.personal import personal_scores
from vmfl.simulation.records import Played
from vmfl.simulation.run import Run

Scores = Mapping[str, Tensor]  # by metric: a value for each sample, or one for all


def scored_on(run: Run, task: int) -> str:
    """Where `<task>/accuracy` comes from."""
    if run.population.held_out:
        return "hold-outs"
    return "clients' test data" if run.training and run.methods[task].personalised else "test"


def evaluate(played: Sequence[Played], engines: Engines) -> list[Played]:
    """Add their scores to the rows of the runs that are due for it."""

    def scheduled(one: Played) -> bool:
        config = one.run.config
        return one.state.round % config.eval.every == 0 or one.state.round > config.rounds - config.eval.last

    scored = list(played)
    due = [i for i, one in enumerate(played) if one.run.training and (_is_last(one) or scheduled(one))]
    for task in range(len(played[0].run.tasks) if due else 0):
        for i, one in zip(due, _with_task([scored[i] for i in due], task, engines), strict=True):
            scored[i] = one
    for i in due:
        one, row, tasks = scored[i], dict(scored[i].row), scored[i].run.tasks
        for name in ("accuracy", "val_accuracy"):  # Eq. 20
            columns = [f"{task.name}/{name}" for task in tasks if "accuracy" in task.metrics]
            if columns and row.keys() >= {*columns}:
                row[name] = sum(row[column] for column in columns) / len(columns)
        finite = np.isfinite([row[f"{task.name}/loss"] for task in tasks]).all()
        scored[i] = one._replace(row=row, diverged=one.diverged or not finite)
    return scored


def _is_last(played: Played) -> bool:
    return played.state.round == played.run.config.rounds or played.diverged


def _with_task(played: Sequence[Played], number: int, engines: Engines) -> list[Played]:
    """With hold-outs, the test split is scored only at the end. Global models go through a split together."""
    task, personalised = played[0].run.tasks[number], played[0].run.methods[number].personalised

    def on_split(split: str, some: Sequence[Played]) -> dict[int, Scores]:
        if personalised or not some or split not in task.feeds:
            return {}
        samples, runs = np.arange(len(task.feeds[split])), [(one.run, one.state) for one in some]
        return dict(zip(map(id, some), sample_scores(runs, number, split, samples, engines), strict=True))

    tested = [one for one in played if _is_last(one) or not one.run.population.held_out]
    on_test, on_val = on_split("test", tested), on_split("val", played)
    means = iter(_means([scores for split in (on_test, on_val) for scores in split.values()]))
    test_means, val_means = ({key: next(means) for key in split} for split in (on_test, on_val))

    results = []
    for one in played:
        run, test, of_clients = one.run, test_means.get(id(one), {}), None
        row = {f"val_{name}": value for name, value in val_means.get(id(one), {}).items()}
        if (index := run.client_tests[number]) and any(one is other for other in tested):
            if personalised:
                scores = personal_scores(run, one.state, number, "test", index, engines, _is_last(one))
                test = _means([scores])[0]
            else:
                samples = torch.from_numpy(index.samples).to(run.device)
                scores = {name: values[samples] for name, values in on_test[id(one)].items() if values.dim()}
            of_clients = _by_client(scores, index), index
        if run.population.held_out:
            index = run.population.held_out[number]
            if personalised:
                scores = personal_scores(run, one.state, number, "train", index, engines, _is_last(one))
            else:
                (scores,) = sample_scores([(run, one.state)], number, "train", index.samples, engines)
            of_clients = _by_client(scores, index), index
            row |= {f"test_{name}": value for name, value in test.items()}
            row |= _weighted(scores, of_clients[0], run.sizes[:, number] * (index.sizes > 0))
        else:
            row |= test
        if of_clients:
            row |= _spread(*of_clients)
            table = np.stack(
                [of_clients[0].get(name, np.full(len(run.sizes), np.nan)) for name in ("accuracy", "loss")]
            )
            one = one._replace(
                state=replace(one.state, client_scores=one.state.client_scores | {number: torch.from_numpy(table)})
            )
        row = with_perplexity(row, task.arrays)
        results.append(one._replace(row=one.row | {f"{task.name}/{name}": value for name, value in row.items()}))
    return results


def _means(scores: Sequence[Scores]) -> list[dict[str, float]]:
    """They are fetched from the device together."""
    values = [one.double().mean() for own in scores for one in own.values()]
    fetched = iter(torch.stack(values).tolist() if values else ())
    return [{name: next(fetched) for name in own} for own in scores]


def _by_client(scores: Scores, index: ClientIndex) -> dict[str, np.ndarray]:
    """[clients]; NaN for a client without samples."""
    return {name: client_means(values, index).cpu().numpy() for name, values in scores.items() if values.dim()}


def _weighted(scores: Scores, by_client: Mapping[str, np.ndarray], weights: np.ndarray) -> dict[str, float]:
    """Each client's score on its own hold-out, weighted by its training data (Eq. 3 and 19)."""
    scored = weights > 0
    return {
        name: float(np.average(by_client[name][scored], weights=weights[scored]) if name in by_client else values)
        for name, values in scores.items()
    }


def _spread(by_client: Mapping[str, np.ndarray], index: ClientIndex) -> dict[str, float]:
    """Of the clients' accuracies. `pooled` counts every held-out sample the same."""
    if "accuracy" not in by_client:
        return {}
    means, sizes = by_client["accuracy"][index.sizes > 0], index.sizes[index.sizes > 0]
    worst_tenth = np.sort(means)[: -(-len(means) // 10)]
    figures = {
        "mean": means.mean(),
        "std": means.std(),
        "worst": worst_tenth.mean(),
        "pooled": means @ sizes / sizes.sum(),
    }
    return {f"client_{name}": float(value) for name, value in figures.items()}
