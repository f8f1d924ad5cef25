"""What clients keep between rounds, for one task of one run. Only those that have trained take any memory."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload


class ClientStore:
    """Tables with a row for each client. An *entry*, such as "private", is the tables for one purpose.

    A round writes to spare rows, which take the place of the old ones only once the round has succeeded:
    `reserve`, then `write` from any thread, then `stage` the clients whose updates count, then `commit`.
    """

    def __init__(self, clients: int, expected: int, row_bytes: int, device: torch.device) -> None:
        """`expected` is about the most rows that the whole run will need."""
        self._row_bytes, self._device, self._lock = row_bytes, device, threading.Lock()
        self._row = np.full(clients if row_bytes else 0, -1, np.int32)  # each client's, or -1
        self._owner = np.full(expected if row_bytes else 0, -1, np.int32)  # each row's, or -1
        self._tables: dict[str, list[Tensor]] = {}
        self._staged: tuple[np.ndarray, np.ndarray] | None = None  # clients in rising order, and their new rows

    def reserve(self, count: int) -> np.ndarray:
        """Spare rows for this round. Lower ones come first, since on the host a row takes memory once it is written."""
        if (needed := count + np.count_nonzero(self._owner >= 0)) > len(self._owner):
            self._owner = np.pad(self._owner, (0, int(needed) * 3 // 2 - len(self._owner)), constant_values=-1)
            for entry, old in self._tables.items():
                self._tables[entry] = self._new_tables(old)
                for table, kept in zip(self._tables[entry], old, strict=True):
                    table[: len(kept)] = kept
        return np.flatnonzero(self._owner < 0)[:count]

    def write(self, entry: str, rows: np.ndarray, tensors: Sequence[Tensor]) -> None:
        with self._lock:
            tables = self._tables[entry] = self._tables.get(entry) or self._new_tables(tensors)
        index = upload(rows, tables[0].device)
        for table, tensor in zip(tables, tensors, strict=True):
            table.index_copy_(0, index, tensor.to(table.device, table.dtype))

    def stage(self, clients: np.ndarray, rows: np.ndarray) -> None:
        order = clients.argsort()
        self._staged = (clients[order], rows[order]) if len(clients) else None

    def discard(self) -> None:
        self._staged = None

    def commit(self) -> None:
        if self._staged:
            (clients, rows), self._staged = self._staged, None
            old = self._row[clients]
            self._owner[old[old >= 0]] = -1
            self._row[clients], self._owner[rows] = rows, clients

    def read(self, entry: str, clients: np.ndarray) -> list[tuple[np.ndarray, list[Tensor]]]:
        """What is stored for those of `clients` that have a row, whether it is committed or only staged.

        The result is empty if none has one. Otherwise it has one pair: their positions in `clients`, and their tensors.
        """
        rows = self._row[clients].astype(np.int64)
        if self._staged:
            staged, new_rows = self._staged
            place = np.searchsorted(staged, clients).clip(max=len(staged) - 1)
            rows = np.where(staged[place] == clients, new_rows[place], rows)
        known = np.flatnonzero(rows >= 0)
        if not len(known):
            return []
        index = upload(rows[known], self._tables[entry][0].device)
        return [(known, [table.index_select(0, index).to(self._device) for table in self._tables[entry]])]

    def saved(self) -> dict[str, Any]:
        """For a checkpoint: the clients and their rows. It first closes the gaps, so that no copy is needed."""
        self.discard()
        count = np.count_nonzero(self._owner >= 0)
        gaps, last = np.flatnonzero(self._owner[:count] < 0), count + np.flatnonzero(self._owner[count:] >= 0)
        for entry in self._tables if len(gaps) else ():
            self.write(entry, gaps, self.read(entry, self._owner[last])[0][1])
        self.stage(self._owner[last], gaps)
        self.commit()
        # Through DLPack, since saving a plain view would write the whole table behind it.
        tables = {name: [torch.from_dlpack(one[:count].cpu()) for one in own] for name, own in self._tables.items()}
        return {"clients": torch.from_numpy(self._owner[:count].astype(np.int64)), "tables": tables}

    def restore(self, saved: Mapping[str, Any]) -> None:
        rows = self.reserve(len(saved["clients"]))
        for entry, tensors in saved["tables"].items():
            self.write(entry, rows, tensors)
        self.stage(saved["clients"].numpy(), rows)
        self.commit()

    def _new_tables(self, like: Sequence[Tensor]) -> list[Tensor]:
        """A GPU keeps them only if they fit well."""
        rows, device = len(self._owner), self._device
        if device.type == "cuda" and rows * self._row_bytes > torch.cuda.mem_get_info(device)[0] / 4:
            device = torch.device("cpu")
        return [one.new_empty(rows, *one.shape[1:], device=device) for one in like]


def gathered(found: Sequence[tuple[np.ndarray, list[Tensor]]], count: int, defaults: Any) -> list[Tensor]:
    """Tensors [count, ...] from what stores have `found`. The rest are from `defaults()`, [count or 1, ...]."""
    if len(found) == 1 and len(found[0][0]) == count:
        return found[0][1]
    if not found:
        return defaults()
    if sum(len(positions) for positions, _ in found) < count:
        tensors = [one.expand(count, *one.shape[1:]).clone(memory_format=torch.contiguous_format) for one in defaults()]
    else:
        tensors = [one.new_empty(count, *one.shape[1:]) for one in found[0][1]]
    for positions, rows in found:
        index = upload(positions, tensors[0].device)
        for tensor, own in zip(tensors, rows, strict=True):
            tensor.index_copy_(0, index, own.to(tensor.dtype))
    return tensors
