"""Which samples each lane of a chunk trains on at each step. It is all laid out before the first step."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vmfl.data.feed import Feed, upload
from vmfl.engine.indexing import IN_NUMPY, Array, Indexing
from vmfl.engine.lanes import Lanes, shuffles, step_keys
from vmfl.engine.step import Batch
from vmfl.utils.ragged import counting, starts

_BLOCK_BYTES = {"cpu": 2**21, "cuda": 2**27}  # of samples that are decoded at once


class Call(NamedTuple):
    """One call of the stacked step, for the lanes from `low` up to `high`."""

    step: int  # of local training, from 0
    low: int
    high: int
    rows: int  # samples for each lane, padding included


class BatchPlan(NamedTuple):
    """Which lanes take which steps together. A lane's part of a call is its *batch*."""

    calls: np.ndarray  # [calls, 4]: the fields of `Call`
    epochs: np.ndarray  # [lanes]: that each begins
    # The rest have an entry for each batch.
    lane: np.ndarray
    key: np.ndarray  # see `step_keys`
    rows: np.ndarray
    real: np.ndarray  # how many of those are not padding
    begin: np.ndarray  # where they are in the lanes' shuffled epochs, end to end


class BatchLayout(NamedTuple):
    calls: np.ndarray  # [calls, 4]: the fields of `Call`
    step_keys: np.ndarray  # a key for each lane of each call
    trained: np.ndarray  # [lanes]: the samples that each trains on, each epoch counted
    real: Array  # which of the entries below are not padding
    # The rest have an entry for each row of each lane of each call.
    lane: Array
    item: Array  # which of that lane's samples
    data_row: Array  # where that is in the data set
    share: Array  # in float32: the sample's weight in its batch's mean loss; 0 for padding
    sample_keys: Array | None  # if the samples are augmented


def plan_batches(lanes: Lanes, batch_size: int, *, pad: bool, fewest_rows: int, few_shapes: bool = False) -> BatchPlan:
    """`lanes` come sorted by falling steps, so those still at work are always the first ones.

    With `pad`, each step is one call, in which shorter batches repeat a sample at no weight. Without, neighbours with
    equally long batches share a call, and a batch under `fewest_rows` is skipped. `few_shapes` pads further: every
    call has the same rows, and lanes that have finished fill it up to one of a few widths.
    """
    per_epoch = -(-lanes.sizes // batch_size)
    epochs = -(-lanes.steps // per_epoch)

    # An entry for each lane of each step.
    at_work = lanes.at_work(np.arange(lanes.steps[0]))
    step, lane = counting(np.minimum(round_up(at_work, 2), len(lanes)) if pad and few_shapes else at_work)
    working, size = step < lanes.steps[lane], lanes.sizes[lane]
    epoch, batch = np.divmod(step * working, per_epoch[lane])
    real = np.minimum(batch_size, size - batch * batch_size) * working
    begin = starts(epochs * lanes.sizes)[lane] + epoch * size + batch * batch_size
    if not pad:
        step, lane, real, begin = (array[real >= fewest_rows] for array in (step, lane, real, begin))

    # An entry for each call.
    if pad:
        opens_call = lane == 0
    else:
        opens_call = (np.diff(step, prepend=-1) != 0) | (np.diff(lane, prepend=-1) != 1)
        opens_call |= np.diff(real, prepend=0) != 0
    heads = np.flatnonzero(opens_call)
    width = np.diff(heads, append=len(lane))
    rows = np.maximum.reduceat(real, heads) if len(heads) else heads
    if pad:
        rows = np.maximum(np.full_like(rows, rows.max()) if few_shapes else rows, 2)
    calls = np.stack([step[heads], lane[heads], lane[heads] + width, rows], 1)
    return BatchPlan(calls, epochs, lane, step_keys(lanes.key[lane], step), np.repeat(rows, width), real, begin)


def lay_out(lanes: Lanes, batches: BatchPlan, augmented: bool, indexing: Indexing = IN_NUMPY) -> BatchLayout:
    """Shuffle the lanes' samples, and fill the batches with them. Padding repeats its batch's first sample."""
    order, sample_keys = shuffles(lanes, batches.epochs, indexing)
    batch, row = indexing.counting(batches.rows)
    of_batches = np.array([batches.lane, lanes.first[batches.lane], batches.real, batches.begin])
    lane, first, real, begin = (values[batch] for values in indexing.put(of_batches))
    is_real = row < real
    source = begin + row * is_real
    item = order[source]
    return BatchLayout(
        calls=batches.calls,
        step_keys=batches.key,
        trained=np.bincount(batches.lane, batches.real, len(lanes)).astype(np.int64),
        real=indexing.places_of(is_real, int(batches.real.sum())),
        lane=lane,
        item=item,
        data_row=indexing.put_samples(lanes.samples)[first + item],
        share=indexing.put((1 / np.maximum(batches.real, 1)).astype(np.float32))[batch] * is_real,
        sample_keys=sample_keys[source] if augmented else None,
    )


def round_up(sizes: np.ndarray, per_octave: int) -> np.ndarray:
    """With two to the octave: to 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = np.maximum(2 ** np.floor(np.log2(sizes)).astype(np.int64) // per_octave, 1)
    return -(-sizes // unit) * unit


class Inputs(NamedTuple):
    """Where the `x` of a chunk's batches comes from."""

    take: Callable[[slice], Tensor]  # those of some entries of the layout
    bytes_each: int
    extra: Mapping[str, Tensor] = {}  # with a value for each entry, to go into `Batch.extra`


def decoded_inputs(feed: Feed, layout: BatchLayout) -> Inputs:
    def take(entries: slice) -> Tensor:
        keys = None if layout.sample_keys is None else upload(layout.sample_keys[entries], feed.device)
        return feed.shaped(feed.decode(upload(layout.data_row[entries], feed.store), keys))

    return Inputs(take, feed.sample_bytes)


def targets(feed: Feed, lanes: Lanes, lane: Array, rows: Array) -> Tensor:
    """Of these rows of the data set, each as its `lane` sees it."""
    y = feed.y.index_select(0, upload(rows, feed.device))
    if lanes.flipped is None or not lanes.flipped.any():
        return y
    last_class = upload(lanes.flipped, feed.device)[upload(lane, feed.device)].view(-1, *[1] * (y.dim() - 1))
    return (last_class - y).where((last_class > 0) & (y >= 0), y)  # a negative label marks a position to ignore


def gather(
    feed: Feed,
    lanes: Lanes,
    layout: BatchLayout,
    inputs: Inputs,
    may_join: np.ndarray | None = None,
    stretch: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Each call with its batch. The inputs are fetched a block at a time, so that they stay in the cache.

    Neighbouring calls for which `may_join` [calls] is true come together, with their batches end to end.
    So do neighbours that have the same number in `stretch` [calls].
    """
    if not len(layout.calls):
        return
    _, low, high, rows = layout.calls.T
    entries = (high - low) * rows
    block = starts(entries) // max(1, _BLOCK_BYTES.get(feed.device.type, 2**21) // inputs.bytes_each)
    joined = np.zeros(len(block) - 1, bool) if may_join is None else may_join[1:] & may_join[:-1]
    if stretch is not None:
        joined |= np.diff(stretch) == 0
    heads = np.flatnonzero(np.r_[True, (np.diff(block) > 0) | ~joined])
    calls = [layout.calls[first:last] for first, last in pairwise([*heads.tolist(), None])]
    sizes, widths = (np.add.reduceat(counts, heads).tolist() for counts in (entries, high - low))

    y = targets(feed, lanes, layout.lane, layout.data_row).split_with_sizes(sizes)
    share = upload(layout.share, feed.device).split_with_sizes(sizes)
    keys = upload(layout.step_keys, feed.device).split_with_sizes(widths)
    extra = {name: values.split_with_sizes(sizes) for name, values in inputs.extra.items()}
    ends = np.cumsum([0, *sizes])
    for first, last in pairwise([0, *(np.flatnonzero(np.diff(block[heads])) + 1).tolist(), len(sizes)]):
        pieces = inputs.take(slice(ends[first], ends[last])).split_with_sizes(sizes[first:last])
        for i, x in enumerate(pieces, first):
            yield calls[i], Batch(x, y[i], share[i], keys[i], {name: [parts[i]] for name, parts in extra.items()})
