"""What clients keep between rounds, for one task of one run. Only those that have trained take any memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmfl.data.feed import upload

Entries = Mapping[str, Sequence[Tensor]]  # by what they are, such as "private": tensors [clients, ...]


class ClientStore:
    """A round's changes are first staged, and take the place of the old rows only once the round has succeeded."""

    def __init__(self, clients: int, expected: int, row_bytes: int, device: torch.device) -> None:
        """`expected` is how many of the clients will train over the whole run, at most."""
        self._clients, self._expected, self._row_bytes, self._device = clients, expected, row_bytes, device
        self._row = np.full(clients if row_bytes else 0, -1, np.int32)  # each client's, or -1
        self._used = 0
        self._tables: dict[str, list[Tensor]] = {}
        self.staged: list[tuple[np.ndarray, Entries]] = []

    def read(self, entry: str, clients: np.ndarray) -> list[tuple[np.ndarray, list[Tensor]]]:
        """For those of `clients` that have the entry: their positions, and their tensors. Later pairs are newer."""
        found = []
        if entry in self._tables:
            known = np.flatnonzero(self._row[clients] >= 0)
            found.append((known, self._rows(self._tables[entry], self._row[clients[known]])))
        for staged, entries in self.staged:
            _, positions, rows = np.intersect1d(clients, staged, return_indices=True)
            if len(rows):
                order = positions.argsort()
                found.append((positions[order], self._rows(entries[entry], rows[order])))
        return [one for one in found if len(one[0])]

    def commit(self) -> None:
        for clients, entries in self.staged:
            new = clients[self._row[clients] < 0]
            self._row[new] = self._used + np.arange(len(new))
            self._used += len(new)
            for entry, tensors in entries.items():
                tables = self._with_room(entry, tensors)
                rows = upload(self._row[clients].astype(np.int64), tables[0].device)
                for table, tensor in zip(tables, tensors, strict=True):
                    table.index_copy_(0, rows, tensor.to(table.device, table.dtype))
        self.staged = []

    def saved(self) -> dict[str, Any]:
        """For a checkpoint: the clients in the order of their rows, and the rows in use."""
        known = np.flatnonzero(self._row >= 0)
        # Through DLPack, since saving a plain view would write the whole table behind it.
        tables = {
            name: [torch.from_dlpack(one[: self._used].cpu()) for one in own] for name, own in self._tables.items()
        }
        return {"clients": torch.from_numpy(known[self._row[known].argsort()]), "tables": tables}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.staged = [(saved["clients"].cpu().numpy(), saved["tables"])]
        self.commit()

    def _rows(self, tensors: Sequence[Tensor], rows: np.ndarray) -> list[Tensor]:
        index = upload(rows.astype(np.int64), tensors[0].device)
        return [tensor.index_select(0, index).to(self._device) for tensor in tensors]

    def _with_room(self, entry: str, like: Sequence[Tensor]) -> list[Tensor]:
        """On the host, rows that were never written take no memory. A GPU keeps the tables only if they fit well."""
        old = self._tables.get(entry)
        if old is None or len(old[0]) < self._used:
            rows, device = min(self._clients, max(self._expected, self._used * 3 // 2)), self._device
            if device.type == "cuda" and rows * self._row_bytes > torch.cuda.mem_get_info(device)[0] / 4:
                device = torch.device("cpu")
            self._tables[entry] = [one.new_empty(rows, *one.shape[1:], device=device) for one in like]
            for table, kept in zip(self._tables[entry], old or (), strict=False):
                table[: len(kept)] = kept
        return self._tables[entry]


def gathered(found: Sequence[tuple[np.ndarray, list[Tensor]]], count: int, defaults: Any) -> list[Tensor]:
    """Tensors [count, ...] from what stores have `found`. The rest are from `defaults()`, [count or 1, ...]."""
    if len(found) == 1 and len(found[0][0]) == count:
        return found[0][1]
    if not found:
        return defaults()
    if len(np.unique(np.concatenate([positions for positions, _ in found]))) < count:
        tensors = [one.expand(count, *one.shape[1:]).clone(memory_format=torch.contiguous_format) for one in defaults()]
    else:
        tensors = [one.new_empty(count, *one.shape[1:]) for one in found[0][1]]
    for positions, rows in found:
        index = upload(positions, tensors[0].device)
        for tensor, own in zip(tensors, rows, strict=True):
            tensor.index_copy_(0, index, own.to(tensor.dtype))
    return tensors
