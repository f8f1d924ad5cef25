"""clients.csv, through Arrow, since it may have millions of rows."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from vmfl.fpc import shares
from vmfl.output.text import cell, csv_bytes

if TYPE_CHECKING:
    from vmfl.simulation.run import Run


def clients_csv(run: "Run") -> memoryview:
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
    (buffer := io.BytesIO()).write(csv_bytes([list(columns)]))
    table = pa.Table.from_arrays(list(columns.values()), list(columns))
    pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=False))
    return buffer.getbuffer()


# pa.array would do for both, but it imports pandas, which takes longer than all the logging of a short run.
def _numbers(values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _texts(texts: Sequence[str]) -> pa.Array:
    encoded = [cell(text).encode() for text in texts]
    buffers = pa.py_buffer(np.cumsum([0, *map(len, encoded)], dtype=np.int64)), pa.py_buffer(b"".join(encoded))
    return pa.Array.from_buffers(pa.large_string(), len(texts), [None, *buffers])
