"""Each client's own model under a personalised algorithm, and its scores on that client's own data."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.attempt import Request
from vmfl.engine.model import Tensors, Weights
from vmfl.engine.own_scorer import Models, rows_of
from vmfl.engine.trainer import train
from vmfl.simulation.client_round import ClientRound
from vmfl.simulation.client_store import gathered
from vmfl.simulation.engines import Engines, note_audit
from vmfl.simulation.phases import Trainees, in_phase, joined, lanes_of, stacked_states
from vmfl.simulation.run import Run, State
from vmfl.utils import keys
from vmfl.utils.ragged import ranges

_TUNED_BYTES = 2**28  # of the copies that are trained before any is scored


def stored_models(run: Run, state: State, task: int, clients: np.ndarray) -> dict[str, Tensor]:
    """[clients or 1, ...]: each one's second model, or else the global one with its private tensors."""
    method = run.methods[task]
    own = method.has_own_model
    tensors = {name: one[None] for name, one in method.model.tensors(default_weights(run, state, task)).items()}
    if names := [*method.model.dtypes] if own else method.private:
        found = run.stores[task].read("own" if own else "private", clients)
        tensors |= zip(names, gathered(found, len(clients), lambda: [tensors[name] for name in names]), strict=True)
    return tensors


def default_weights(run: Run, state: State, task: int) -> Weights:
    """What the own model of a client that has never trained is."""
    return run.first_weights[task] if run.methods[task].has_own_model else state.weights(task)


def personal_scores(
    run: Run, state: State, task: int, split: str, index: ClientIndex, engines: Engines, keep: bool
) -> dict[str, Tensor]:
    """Each metric on each sample of `index`. With `keep`, fine-tuned copies stay in `run.tuned`."""
    method, shared = run.methods[task], run.tasks[task]
    tuning = method.tuning is not None and method.phases[method.tuning].epochs != 0
    clients = np.flatnonzero(run.sizes[:, task] + index.sizes if tuning and keep else index.sizes)
    blocks = -(-len(clients) * method.model.bytes // _TUNED_BYTES) if tuning else 1
    scores, kept = [], []
    for block in np.array_split(clients, min(blocks, len(clients))):
        models: Models = partial(_stored_in_block, run, state, task, block)
        if tuning:
            models = rows_of(tuned := _tuned(run, state, task, block, engines))
            kept.append((block, {name: one.cpu() for name, one in tuned.items() if keep}))
        own = ClientIndex(index.samples[ranges(index.first[block], index.sizes[block])], index.sizes[block])
        if len(own.samples):
            scorer, feed = engines.own_scorers[task], shared.feeds[split]
            scores.append(
                scorer.scores(
                    models, run.modules[task], state.round, feed, own, shared.metrics, shared.custom, engines.workers
                )
            )
    if tuning and keep:
        rows = [(np.searchsorted(clients, block), tensors) for block, tensors in kept]
        run.tuned[task] = {"clients": torch.from_numpy(clients), "tensors": joined(rows, len(clients))}
    return {name: torch.cat([one[name] for one in scores]) for name in scores[0]}


def _stored_in_block(run: Run, state: State, task: int, block: np.ndarray, some: np.ndarray) -> Tensors:
    return stored_models(run, state, task, block[some])


def _tuned(run: Run, state: State, task: int, clients: np.ndarray, engines: Engines) -> dict[str, Tensor]:
    """[clients, ...]. A client without training samples, or whose copy diverges, keeps the model as it was."""
    method, phase = run.methods[task], run.methods[task].tuning
    assert phase is not None
    before = stored_models(run, state, task, clients)
    tuned = {name: one.expand(len(clients), *one.shape[1:]).clone() for name, one in before.items()}
    at_work = np.flatnonzero(run.sizes[clients, task])
    if not len(at_work):
        return tuned
    key, rounds = keys.derive(run.config.seed, "tuning", state.round), np.full(len(at_work), state.round)
    terms = run.terms.take(np.full(len(at_work), task))
    trainees = Trainees([run], [key], np.array([len(at_work)]), clients[at_work], rounds, terms)
    lanes = in_phase(lanes_of(trainees, task), [run], trainees.counts, task, phase)
    around = ClientRound(method, phase, task, [run], np.zeros(1, int), stacked_states([state], task))
    starts = Weights(*(part[None] for part in state.weights(task)))
    request = Request(starts, [run.modules[task]], lanes, state.round, around=around)
    trainer = engines.trainers[task][phase]
    (trained,) = train([(trainer, request)], engines.workers)
    note_audit(run, trainer.name, trained)
    finite = trained.lanes.finite.cpu().numpy() > 0
    for index, kept in trained.kept:
        rows, places = upload(np.array([np.flatnonzero(finite[index]), at_work[index[finite[index]]]]), run.device)
        for name, tensor in kept["trained"].items():
            tuned[name].index_copy_(0, places, tensor if finite[index].all() else tensor[rows])
    return tuned
