"""What clients do before and after the steps of one phase of local training.

Before the steps, a client gets its stored state and private tensors, and its algorithm's `start` runs. After them come
the algorithm's `finish`, then faults and compression. The engine calls all this for one chunk of lanes at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.algorithms.protocol import Client, Reply
from vmfl.data.feed import picker, upload
from vmfl.data.partitions import ClientIndex
from vmfl.engine.hooks import Own, over_lanes
from vmfl.engine.lanes import Lanes
from vmfl.engine.model import Tensors, unflatten
from vmfl.engine.updates import Change, LaneResults, TrainedChunk, Updates, dense_changes
from vmfl.simulation import clock
from vmfl.simulation.client_store import gathered
from vmfl.simulation.method import Method
from vmfl.simulation.population import partition_labels
from vmfl.simulation.run import Run
from vmfl.utils import keys
from vmfl.utils.nested import map_tensors, tensors_in, tensors_like, with_tensors
from vmfl.utils.ragged import ranges

_STORED = ("state", "private", "own", "left out")  # the entries of `TrainedChunk.kept` that go into a `ClientStore`
_FAULT_DRAWS, _COMPRESSION_DRAWS = 2**62, 2**62 + 1  # counters on a lane's key that no epoch reaches


class _Before(NamedTuple):
    received: Tensors  # the tensors of the received model that are needed
    own: Own
    client: Client | None


@dataclass(frozen=True)
class ClientRound:
    """This file's work, in the form that the engine calls: see `Around`.

    One object serves all runs of a stack. Their methods differ only in numbers that each lane carries, such as
    FedProx's mu.
    """

    method: Method
    phase: int
    task: int
    runs: Sequence[Run]
    run_of_group: np.ndarray  # [groups]
    server: Sequence[Tensor]  # the algorithm's server state, [runs, ...]
    losses: Tensor | None = None  # [lanes]: see `Client.loss`
    carried: Mapping[str, Mapping[str, Tensor]] | None = None  # by model: what earlier phases left, [lanes, ...]
    rows: np.ndarray | None = None  # [lanes]: reserved in their runs' stores

    @staticmethod
    def is_needed(method: Method, phase: int) -> bool:
        changes_start = method.private or method.carried(phase) or phase != method.last
        return bool(changes_start or method.sees_client or method.needs_rows)

    def before(self, starts: Tensors, chunk: Lanes, stacked: bool) -> tuple[Own, _Before]:
        method, phase = self.method, self.method.phases[self.phase]
        pick, carried = picker(chunk.group, method.model.device), self._carried(chunk)
        everything = method.sees_client or phase.model != "shared"
        names = method.model.dtypes if everything or self.phase != method.last else [*method.private, *carried]
        received = {name: pick(starts[name]) for name in names}
        private = self.stored("private", chunk, method.private, lambda: [received[name] for name in method.private])
        received |= private

        weights, anchor, notes, client = private | carried, dict[str, Tensor](), dict[str, Any](), None
        if phase.model != "shared":
            weights = carried or self.own_models(chunk) or received
            anchor = received
        if method.sees_client:
            client = self._client(received, chunk, stacked)
            each = partial(over_lanes, arguments=(client,), lanes=len(chunk), stacked=stacked)
            anchor = dict(each(method.algorithm.anchor)) if method.has("anchor") else anchor
            notes = each(partial(method.call, "start")) if method.has("start") else notes
        own = Own(weights, anchor, notes)
        return own, _Before(received, own, client)

    def after(self, chunk: Lanes, before: _Before, trained: TrainedChunk, stacked: bool) -> TrainedChunk:
        method, phase, changes = self.method, self.method.phases[self.phase], dict(trained.updates.changes)

        def values(names: Any) -> dict[str, Tensor]:
            starts = {**before.received, **before.own.weights}
            return {name: changes[name].dense() + starts[name] for name in names}

        if self.phase != method.last:
            names = method.carried(self.phase + 1) if phase.model == "shared" else method.model.dtypes
            later = [one.model for one in method.phases[self.phase + 1 :]]
            entry = "own" if phase.model == "own" and "own" not in later else "trained"
            return trained._replace(updates=Updates({}, (), chunk.group), kept={entry: values(names)})

        kept: dict[str, Any] = {"private": values(method.private)} if method.private else {}
        for name in method.carried(self.phase):  # so that each change counts from the received model
            changes[name].dense().add_(before.own.weights[name] - before.received[name])
        state = before.client.state if before.client else None
        if method.has("finish"):
            reply = self._reply(chunk, before, trained, stacked)
            changes |= dense_changes({name: _compact(one) for name, one in reply.update.items()}, method.model.params)
            if tensors_in(reply.message):  # it is averaged, even if it is a count
                message = tensors_like(method.reply.message, reply.message)
                kept["message"] = [one if one.is_floating_point() else one.float() for one in message]
            state = state if reply.state is None else reply.state
        if tensors_in(state):
            as_first = map_tensors(lambda first, one: one.to(first.dtype), method.client_state, state)
            kept["state"] = [one.expand(len(chunk), *one.shape[1:]) for one in tensors_in(as_first)]
        changes = {name: change for name, change in changes.items() if name not in method.private}
        if method.needs_rows:
            changes |= self._sent(chunk, changes, kept)
        return trained._replace(updates=Updates(changes, method.shared_params, chunk.group), kept=kept or None)

    def put_away(self, chunk: Lanes, kept: Any, results: LaneResults) -> Any:
        """New state goes to the stores, and messages become each run's `sums` unless they are needed one by one."""
        kept, device = dict(kept or {}), self.method.model.device
        run_of_lane = self.run_of_group[chunk.group]
        runs = np.unique(run_of_lane)
        for entry in (entry for entry in _STORED if entry in kept):
            assert self.rows is not None
            tensors = tensors_in(kept.pop(entry))
            for run in runs:
                lanes = np.flatnonzero(run_of_lane == run)
                own = tensors if len(runs) == 1 else [one.index_select(0, upload(lanes, device)) for one in tensors]
                self.runs[run].stores[self.task].write(entry, self.rows[chunk.number][lanes], own)
        if "message" in kept and any(not self.runs[run].rules[self.task].aggregator.keeps_rows for run in runs):
            weights = torch.stack([results.weight, (results.weight > 0).double()])
            mixing = upload(runs[:, None, None] == run_of_lane, device) * weights  # [runs, 2, lanes]
            all_finite = device.type == "cpu" and bool(results.finite.all())  # asking a GPU would wait for it
            tensors = [one if all_finite else one.nan_to_num(0, 0, 0) for one in kept["message"]]
            kept["sums"] = runs, [torch.tensordot(mixing.to(one.dtype), one, 1) for one in tensors]
            if not self.method.keeps_rows:
                del kept["message"]
        return kept or None

    def own_models(self, chunk: Lanes) -> dict[str, Tensor]:
        """Each lane's second model, if the algorithm has one. It begins as the run's first global model."""
        model = self.method.model

        def first() -> list[Tensor]:
            runs, place = np.unique(self.run_of_group[chunk.group], return_inverse=True)
            models = [model.tensors(self.runs[run].first_weights[self.task]) for run in runs]
            return [picker(place, model.device)(torch.stack([one[name] for one in models])) for name in model.dtypes]

        return self.stored("own", chunk, model.dtypes if self.method.has_own_model else (), first)

    def stored(self, entry: str, chunk: Lanes, names: Any, defaults: Callable[[], list[Tensor]]) -> dict[Any, Tensor]:
        """The lanes' tensors of one entry, by these names."""
        if not names:
            return {}
        run_of_lane, found = self.run_of_group[chunk.group], []
        for run in np.unique(run_of_lane):
            lanes = np.flatnonzero(run_of_lane == run)
            rows = self.runs[run].stores[self.task].read(entry, chunk.client[lanes])
            found += [(lanes[positions], tensors) for positions, tensors in rows]
        return dict(zip(names, gathered(found, len(chunk), defaults), strict=True))

    def _carried(self, chunk: Lanes) -> dict[str, Tensor]:
        tensors = (self.carried or {}).get(self.method.phases[self.phase].model, {})
        return {name: self._of_lanes(tensor, chunk) for name, tensor in tensors.items()}

    def _of_lanes(self, tensor: Tensor, chunk: Lanes) -> Tensor:
        assert chunk.number is not None
        return tensor.index_select(0, upload(chunk.number, tensor.device))

    def _client(self, received: Tensors, chunk: Lanes, stacked: bool) -> Client:
        method, device, form = self.method, self.method.model.device, self.method.client_state
        model, rows = method.as_model(received), max(map(len, received.values()))

        def of_newcomers() -> list[Tensor]:
            init = partial(method.call, "init_client")
            return tensors_like(form, over_lanes(init, (model,), rows, stacked and rows > 1))

        state = self.stored("state", chunk, range(len(tensors_in(form))), of_newcomers)
        server = with_tensors(method.server_state, map(picker(self.run_of_group[chunk.group], device), self.server))
        numbers = np.array([chunk.sizes, *(chunk.hyper[name] for name in ("lr", "momentum", "prox_mu"))], float)
        samples, lr, momentum, prox_mu = upload(numbers, device).to(method.model.dtype)
        loss = samples * torch.nan if self.losses is None else self._of_lanes(self.losses, chunk).to(samples.dtype)
        name, label_counts = method.phases[self.phase].name, upload(self._label_counts(chunk), device).to(samples.dtype)
        own_state = with_tensors(form, state.values())
        return Client(model, own_state, server, samples, lr, momentum, prox_mu, loss, name, label_counts)

    def _label_counts(self, chunk: Lanes) -> np.ndarray:
        """[lanes, classes]. A faulty client that flips its labels counts them as it sees them."""
        index = ClientIndex(chunk.samples[ranges(chunk.first, chunk.sizes)], chunk.sizes)
        counts = index.label_counts(partition_labels(self.runs[0].tasks[self.task].arrays), classes=self.method.classes)
        return counts if chunk.flipped is None else np.where(chunk.flipped[:, None] > 0, counts[:, ::-1], counts)

    def _reply(self, chunk: Lanes, before: _Before, trained: TrainedChunk, stacked: bool) -> Reply:
        method = self.method
        change = method.as_model({name: one.dense() for name, one in trained.updates.changes.items()})
        # The only batches that a lane skips are lone samples.
        planned = clock.processed(chunk.steps, chunk.sizes, np.array(method.rules.local.batch_size))
        taken = chunk.steps - planned + trained.counts
        steps = upload(np.maximum(taken, 1), method.model.device).to(method.model.dtype)
        return over_lanes(method.finish, (before.client, change, steps), len(chunk), stacked)

    def _sent(self, chunk: Lanes, changes: Mapping[str, Change], kept: dict[str, Any]) -> dict[str, Change]:
        """The parameters' changes after faults and compression. It adds to `kept` what must outlive the chunk."""
        method, device = self.method, self.method.model.device
        rows = _flat(changes, method.shared_params, len(chunk), method.model.dtype, device)
        if method.fault:
            runs = self.run_of_group[chunk.group]
            faulty = np.flatnonzero(
                [self.runs[run].faulty[self.task][one] for run, one in zip(runs, chunk.client, strict=True)]
            )
            if len(faulty):
                index, key = upload(np.array([faulty, keys.bits(chunk.key[faulty], np.array([_FAULT_DRAWS]))]), device)
                rows[index] = method.fault.instead_of(rows[index], key)
        if method.compression:
            if method.compression.feedback:
                rows += self.stored("left out", chunk, [0], lambda: [rows.new_zeros(1, rows.shape[1])])[0]
            key = upload(keys.bits(chunk.key, np.array([_COMPRESSION_DRAWS])), device)
            rows, whole = method.compression.decoded(rows, key), rows
            if method.compression.feedback:
                kept["left out"] = [whole.sub_(rows)]
        if method.keeps_rows:
            kept["rows"] = [rows, _flat(changes, method.shared_buffers, len(chunk), torch.float64, device)]
        return dense_changes(unflatten(rows, method.shared_params), method.model.params)


def _flat(changes: Mapping[str, Change], names: Any, lanes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[lanes, entries]"""
    rows = torch.empty(lanes, sum(shape.numel() for shape in names.values()), dtype=dtype, device=device)
    for name, piece in unflatten(rows, names).items():
        piece.copy_(changes[name].dense())
    return rows


def _compact(tensor: Tensor) -> Tensor:
    """With each lane's entries side by side in memory, in whatever order."""
    return tensor if tensor.stride(0) == tensor[0].numel() and 0 not in tensor.stride() else tensor.contiguous()
