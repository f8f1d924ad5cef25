"""What a run's folder holds on each client: its row of clients.csv, its samples and its own model."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from vmfl.fpc import shares
from vmfl.output.text import cell, csv_bytes
from vmfl.simulation.personal import default_weights

if TYPE_CHECKING:
    from vmfl.simulation.run import Run


def clients_csv(run: "Run") -> memoryview:
    """Through Arrow, since it may have millions of rows."""
    counts, reference = run.state.counts.cpu(), run.view().reference
    tables: dict[str, Any] = {
        "client": np.arange(len(counts))[:, None],
        "task": np.arange(len(run.costs)),
        "samples": run.sizes,
        "speed": run.fleet.speed[:, None],
        "cost": run.costs,
        "selections": counts.numpy(),
        "reference_inter": reference.inter.cpu().numpy()[:, None],
        "observed_inter": shares(counts.sum(1)).numpy()[:, None],
        "reference_intra": reference.intra.cpu().numpy(),
        "observed_intra": shares(counts).numpy(),
    }
    columns = {name: _numbers(np.broadcast_to(table, counts.shape).flatten()) for name, table in tables.items()}
    columns["task"] = _texts(list(run.config.tasks)).take(columns["task"])
    if run.population.names:
        columns["name"] = _texts(run.population.names).take(columns["client"])
    if scores := run.state.client_scores:
        unscored = np.full((2, len(counts)), np.nan)
        table = np.stack(
            [scores[task].cpu().numpy() if task in scores else unscored for task in range(len(run.tasks))], 2
        )
        columns |= {name: _numbers(values.flatten()) for name, values in zip(("accuracy", "loss"), table, strict=True)}
    if any(rules.faulty for rules in run.rules):
        marks = np.stack([one if len(one) else np.zeros(len(counts), bool) for one in run.faulty], 1)
        columns["faulty"] = _numbers(marks.astype(np.int8).flatten())
    (buffer := io.BytesIO()).write(csv_bytes([list(columns)]))
    table = pa.Table.from_arrays(list(columns.values()), list(columns))
    pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=False))
    return buffer.getbuffer()


def indices_npz(run: "Run") -> memoryview:
    """For each task and part, the clients' samples end to end and each client's count, in the smallest types."""
    population, arrays = run.population, dict[str, Any]()
    for part, indexes in (("train", population.training), ("holdout", population.held_out), ("test", run.client_tests)):
        for task, index in enumerate(indexes):
            for name, values in {"samples": index.samples, "sizes": index.sizes}.items() if index else ():
                arrays[f"task{task}_{part}_{name}"] = values.astype(np.min_scalar_type(values.max(initial=0)))
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getbuffer()


def personal_models(run: "Run", task: int) -> dict[str, Any]:
    """`tensors` has a row for each of `clients`. All else is as in the state dict `default`."""
    method, stored = run.methods[task], run.stores[task].saved()
    entry, names = ("own", method.model.dtypes) if method.has_own_model else ("private", method.private)
    own = {"clients": stored["clients"], "tensors": dict(zip(names, stored["tables"].get(entry, ()), strict=False))}
    own = run.tuned.get(task, own)
    tensors = {
        slot: own["tensors"][name].cpu() for slot, name in method.model.aliases.items() if name in own["tensors"]
    }
    untuned = method.tuning is not None and method.phases[method.tuning].epochs != 0 and task not in run.tuned
    default = method.model.state_dict(default_weights(run, run.state, task))
    return {"clients": own["clients"], "tensors": tensors, "default": None if untuned else default}


# pa.array would do for both, but it imports pandas, which takes longer than all the logging of a short run.
def _numbers(values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _texts(texts: Sequence[str]) -> pa.Array:
    encoded = [cell(text).encode() for text in texts]
    buffers = pa.py_buffer(np.cumsum([0, *map(len, encoded)], dtype=np.int64)), pa.py_buffer(b"".join(encoded))
    return pa.Array.from_buffers(pa.large_string(), len(texts), [None, *buffers])
