"""The scores of a round: on the test split, on the validation split, and on each client's own held-out data."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.own_scorer import rows_of
from vmfl.simulation.batchnorm import published_weights
from vmfl.simulation.engines import Engines
from vmfl.simulation.evaluation import client_means, sample_scores
from vmfl.simulation.perplexity import with_perplexity
from vmfl.simulation.personal import personal_scores
from vmfl.simulation.records import Played
from vmfl.simulation.run import Run
from vmfl.utils.nested import on_host, stacked
from vmfl.utils.ragged import slices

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
    tested = [one for one in played if _is_last(one) or not one.run.population.held_out]
    with_tests = [one for one in tested if one.run.client_tests[number]]
    with_hold_outs = [one for one in played if one.run.population.held_out]

    def on_split(split: str, some: Sequence[Played]) -> dict[int, Scores]:
        if personalised or not some or split not in task.feeds:
            return {}
        samples, runs = np.arange(len(task.feeds[split])), [(one.run, one.state) for one in some]
        return dict(zip(map(id, some), sample_scores(runs, number, split, samples, engines), strict=True))

    on_test, on_val, own_tests = on_split("test", tested), on_split("val", played), {}
    for one in with_tests:
        index = one.run.client_tests[number]
        assert index
        if personalised:
            scores = on_test[id(one)] = personal_scores(
                one.run, one.state, number, "test", index, engines, _is_last(one)
            )
        else:
            samples = upload(index.samples, one.run.device)
            scores = {name: values[samples] for name, values in on_test[id(one)].items() if values.dim()}
        own_tests[id(one)] = _by_client(scores, index)
    found = _means(on_test), _means(on_val), own_tests, _on_hold_outs(with_hold_outs, number, engines)
    test_means, val_means, own_tests, hold_outs = on_host(found)
    test_means, val_means = (_by_run(*pair) for pair in ((test_means, on_test), (val_means, on_val)))
    hold_outs = dict(zip(map(id, with_hold_outs), _split_by_run(hold_outs, with_hold_outs), strict=True))

    results = []
    for one in played:
        run, test = one.run, test_means.get(id(one), {})
        row = {f"val_{name}": value for name, value in val_means.get(id(one), {}).items()}
        index, by_client = run.client_tests[number], own_tests.get(id(one))
        if run.population.held_out:
            index, by_client = run.population.held_out[number], hold_outs[id(one)]
            row |= {f"test_{name}": value for name, value in test.items()}
            row |= _weighted(by_client, run.sizes[:, number] * (index.sizes > 0))
        else:
            row |= test
        if index and by_client:
            by_client = {name: values for name, values in by_client.items() if values.ndim}
            row |= _spread(by_client, index)
            table = np.stack([by_client.get(name, np.full(len(run.sizes), np.nan)) for name in ("accuracy", "loss")])
            scored = one.state.client_scores | {number: torch.from_numpy(table)}
            one = one._replace(state=one.state.but(client_scores=scored))
        row = with_perplexity(row, task.arrays)
        results.append(one._replace(row=one.row | {f"{task.name}/{name}": value for name, value in row.items()}))
    return results


def _on_hold_outs(played: Sequence[Played], number: int, engines: Engines) -> list[Scores]:
    """Each client's means. Runs whose hold-outs each fit in one batch go together, with their clients end to end."""
    if not played:
        return []
    task, indexes = played[0].run.tasks[number], [one.run.population.held_out[number] for one in played]
    sizes, personalised = (
        np.array([len(index.samples) for index in indexes]),
        played[0].run.methods[number].personalised,
    )
    if played[1:] and sizes.max() <= engines.evaluators[number].rows and not (personalised or task.custom):
        samples = np.concatenate([index.samples for index in indexes])
        tensors = task.model.tensors(stacked([published_weights(one.run, one.state, number) for one in played]))
        scorer, module, round = engines.own_scorers[number], played[0].run.modules[number], played[0].state.round
        scores = scorer.scores(
            rows_of(tensors),
            module,
            round,
            task.feeds["train"],
            ClientIndex(samples, sizes),
            task.metrics,
            False,
            engines.workers,
        )
        return [_by_client(scores, ClientIndex(samples, np.concatenate([index.sizes for index in indexes])))]
    found: list[Scores] = []
    for one, index in zip(played, indexes, strict=True):
        if personalised:
            scores = personal_scores(one.run, one.state, number, "train", index, engines, _is_last(one))
        else:
            (scores,) = sample_scores([(one.run, one.state)], number, "train", index.samples, engines)
        found.append(_by_client(scores, index))
    return found


def _split_by_run(found: list[dict[str, np.ndarray]], played: Sequence[Played]) -> list[dict[str, np.ndarray]]:
    """The result of `_on_hold_outs`, with an entry for each run."""
    if len(found) == len(played):
        return found
    clients = np.array([len(one.run.sizes) for one in played])
    return [{name: values[own] for name, values in found[0].items()} for own in slices(clients)]


def _means(scores: Mapping[int, Scores]) -> Scores:
    """For each metric, each run's mean."""
    together = stacked([*scores.values()]) if scores else {}
    return {name: values.double().view(len(scores), -1).mean(1) for name, values in together.items()}


def _by_run(means: Mapping[str, np.ndarray], runs: Mapping[int, Scores]) -> dict[int, dict[str, float]]:
    return {run: {name: float(values[row]) for name, values in means.items()} for row, run in enumerate(runs)}


def _by_client(scores: Scores, index: ClientIndex) -> dict[str, Tensor]:
    """[clients], with NaN for a client without samples. A metric's one number for all samples stays as it is."""
    return {name: client_means(values, index) if values.dim() else values for name, values in scores.items()}


def _weighted(by_client: Mapping[str, np.ndarray], weights: np.ndarray) -> dict[str, float]:
    """Each client's score on its own hold-out, weighted by its training data (Eq. 3 and 19)."""
    scored, shares = weights > 0, weights[weights > 0] / weights.sum()
    return {name: float(values[scored] @ shares if values.ndim else values) for name, values in by_client.items()}


def _spread(by_client: Mapping[str, np.ndarray], index: ClientIndex) -> dict[str, float]:
    """How the clients' accuracies vary. `pooled` is the accuracy over all their held-out samples together."""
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
