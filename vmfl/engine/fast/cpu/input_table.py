"""A table with the inputs of all of a chunk's samples. It is computed once, and each step looks its batch up in it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmfl.engine.batches import BatchLayout, Inputs


class InputTable(NamedTuple):
    values: Tensor  # [samples of the chunk, ...]
    first: np.ndarray  # [lanes]: where each lane's samples begin
    extra: Mapping[str, Tensor] = {}  # see `Inputs`

    def row_numbers(self, layout: BatchLayout) -> Inputs:
        """For a step that looks its inputs up itself."""
        rows = torch.from_numpy(self.first[layout.lane] + layout.item)
        return Inputs(rows.__getitem__, rows.element_size(), self.extra)

    def looked_up(self, layout: BatchLayout) -> Inputs:
        rows = self.row_numbers(layout).take
        return Inputs(lambda entries: self.values.index_select(0, rows(entries)), self.values[0].nbytes, self.extra)
