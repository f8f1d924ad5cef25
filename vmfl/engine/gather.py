"""The tensors of each call of a schedule, gathered a block of samples at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from torch import Tensor

from vmfl.data.feed import Feed, upload
from vmfl.engine.schedule import Lanes, Schedule
from vmfl.engine.span import Span
from vmfl.ragged import ranges, starts

_BLOCK_BYTES = {"cpu": 2**21, "cuda": 2**27}
_TABLE_BYTES = 2**25


class Gather:
    def __init__(self, feed: Feed, lanes: Lanes, batch_size: int, span: Span | None, by_step: bool) -> None:
        """Samples that are used several times are decoded once. With `by_step`, a step then looks up its own."""
        self._feed, self._lanes, self._span = feed, lanes, span
        self._samples = lanes.samples[ranges(lanes.first, lanes.sizes)].astype(np.int64, copy=False)
        self._table = span.inputs if span else None
        reused = lanes.steps @ np.minimum(lanes.sizes, batch_size) > 2 * len(self._samples)
        if reused and len(self._samples) * feed.sample_bytes <= _TABLE_BYTES and not (span or feed.augment):
            self._table = feed.decode(upload(self._samples, feed.store))
        self.table = self._shaped(self._table) if by_step and self._table is not None else None
        row_bytes = 8 if self.table is not None else span.inputs[0].nbytes if span else feed.sample_bytes
        self.block = max(1, _BLOCK_BYTES.get(feed.device.type, 2**21) // row_bytes)  # samples

    def batches(self, plan: Schedule, joined: bool) -> Iterator[tuple]:
        """Each list of calls, with their steps' arguments. If there is a `table`, its rows stand for the inputs.

        If `joined`, a list has all the calls of a block, but for those with one row. Otherwise it has one.
        """
        if not plan.calls:
            return
        feed, span, (_, steps, low, high, length, _) = self._feed, self._span, np.array(plan.calls).T
        keyed = steps * (high - low)
        blocks, alone = starts(keyed * length) // self.block, (length == 1) | (not joined)
        heads = np.flatnonzero(np.r_[True, (np.diff(blocks) > 0) | alone[1:] | alone[:-1]])
        lists = [plan.calls[first:last] for first, last in pairwise([*heads.tolist(), None])]
        counts, lane_steps = (np.add.reduceat(sizes, heads).tolist() for sizes in (keyed * length, keyed))
        rows = upload(self._samples[plan.position], feed.store)
        rest = [
            feed.y.index_select(0, rows.to(feed.device, non_blocking=True)).split_with_sizes(counts),
            upload(plan.share, feed.device).split_with_sizes(counts),
            upload(plan.step_keys, feed.device).split_with_sizes(lane_steps),
        ]
        if span:
            columns = plan.position - starts(self._lanes.sizes)[plan.lane]
            rows = upload(plan.lane * span.size + columns, feed.device)
            rest.append(upload(columns, feed.device).split_with_sizes(counts))
        elif self._table is not None:
            rows = upload(plan.position, feed.device)
        keys = upload(plan.sample_keys, feed.device) if feed.augment else None

        ends = np.cumsum([0, *counts])
        cuts = [0, *(np.flatnonzero(np.diff(blocks[heads])) + 1).tolist(), len(counts)]
        for first, last in pairwise(cuts):
            block, calls = slice(ends[first], ends[last]), slice(first, last)
            x = rows[block]
            if self._table is None:
                x = self._shaped(feed.decode(x, None if keys is None else keys[block]))
            elif self.table is None:
                x = self._shaped(self._table.index_select(0, x))
            inputs = x.split_with_sizes(counts[calls])
            yield from zip(lists[calls], inputs, *(part[calls] for part in rest), strict=True)

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows if self._span else self._feed.shaped(rows)
