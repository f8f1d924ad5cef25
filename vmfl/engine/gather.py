"""The tensors of each call of a schedule, gathered a block of samples at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from vmfl.data.feed import Feed, upload
from vmfl.engine.schedule import Lanes, Schedule
from vmfl.engine.span import Span
from vmfl.ragged import ranges, starts

_BLOCK_BYTES = {"cpu": 2**21, "cuda": 2**27}
_TABLE_BYTES = 2**25  # up to this, samples that are used several times are decoded only once


def block_size(feed: Feed, span: Span | None) -> int:
    return max(1, _BLOCK_BYTES.get(feed.device.type, 2**21) // (span.inputs[0].nbytes if span else feed.sample_bytes))


def batches(feed: Feed, lanes: Lanes, plan: Schedule, span: Span | None) -> Iterator[tuple]:
    """Each call, with the arguments of its step."""
    counts = [call.steps * (call.high - call.low) * call.rows for call in plan.calls]
    if not counts:
        return
    samples = lanes.samples[ranges(lanes.first, lanes.sizes)].astype(np.int64, copy=False)
    rows = upload(samples[plan.position], feed.store)
    rest = [
        feed.y[rows.to(feed.device, non_blocking=True)].split(counts),
        upload(plan.share, feed.device).split(counts),
        upload(plan.step_keys, feed.device).split([call.steps * (call.high - call.low) for call in plan.calls]),
    ]
    table = None
    if span:
        columns = plan.position - starts(lanes.sizes)[plan.lane]
        table, rows = span.inputs, upload(plan.lane * span.size + columns, feed.device)
        rest.append(upload(columns, feed.device).split(counts))
    elif len(rows) > 2 * len(samples) and len(samples) * feed.sample_bytes <= _TABLE_BYTES and not feed.augment:
        table, rows = feed.decode(upload(samples, feed.store)), upload(plan.position, feed.device)
    keys = upload(plan.sample_keys, feed.device) if feed.augment else None

    ends = np.cumsum([0, *counts])
    cuts = [0, *(np.flatnonzero(np.diff(ends[:-1] // block_size(feed, span))) + 1).tolist(), len(counts)]
    for first, last in pairwise(cuts):
        block, calls = slice(ends[first], ends[last]), slice(first, last)
        if table is None:
            x = feed.decode(rows[block], None if keys is None else keys[block])
        else:
            x = table.index_select(0, rows[block])
        inputs = (x if span else feed.shaped(x)).split_with_sizes(counts[calls])
        yield from zip(plan.calls[calls], inputs, *(part[calls] for part in rest), strict=True)
