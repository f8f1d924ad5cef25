"""Who trains on which samples at each step. All of it is worked out on the host before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmfl import keys
from vmfl.ragged import counting, starts

_DRAW_BITS = 32
_OVERHEAD = 2  # a step costs about as much as this many lanes, however few it has
_MOST_ROWS = 2**21  # in the schedule of a chunk with several lanes


@dataclass(frozen=True)
class Lanes:
    """A lane is one copy of a model that trains on one client's samples. Every array is [lanes] except `samples`."""

    group: np.ndarray  # which of the given weights it starts from, and which sum its update joins
    sizes: np.ndarray
    first: np.ndarray  # where its samples begin in `samples`
    samples: np.ndarray  # rows of the data set
    steps: np.ndarray  # it goes through its samples again and again, reshuffled, for this many batches
    key: np.ndarray
    weight: np.ndarray  # its update joins the sum times weight x loss ** loss_power
    loss_power: np.ndarray
    hyper: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def joined(cls, parts: Sequence["Lanes"], groups: Sequence[int]) -> "Lanes":
        """One after another, where each part numbers its own `groups` from 0."""
        lanes = [len(part) for part in parts]
        arrays = {name: np.concatenate([vars(p)[name] for p in parts]) for name in vars(parts[0]) if name != "hyper"}
        arrays["group"] += np.repeat(starts(np.array(groups)), lanes)
        arrays["first"] += np.repeat(starts(np.array([len(part.samples) for part in parts])), lanes)
        return cls(**arrays, hyper={name: np.concatenate([p.hyper[name] for p in parts]) for name in parts[0].hyper})

    def take(self, index: np.ndarray) -> "Lanes":
        picked = {name: value[index] for name, value in vars(self).items() if name not in ("samples", "hyper")}
        return Lanes(**picked, samples=self.samples, hyper={name: v[index] for name, v in self.hyper.items()})


class Call(NamedTuple):
    """Steps of the lanes from `low` up to `high`, with `rows` samples each, padding included."""

    step: int  # the first
    steps: int
    low: int
    high: int
    rows: int
    live: int  # lanes from here on have finished, and only fill the call up to a fixed width


class Schedule(NamedTuple):
    calls: list[Call]
    step_keys: np.ndarray  # a key for each lane of each step
    # One entry for each row of each lane of each step:
    lane: np.ndarray
    position: np.ndarray  # in the lanes' samples laid end to end
    share: np.ndarray  # the sample's weight in its batch's mean loss; 0 for padding
    sample_keys: np.ndarray


def shuffles(lanes: Lanes, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's order in each of its epochs, end to end, and a key for each sample in it."""
    lane, epoch = counting(epochs)
    passes, item = counting(lanes.sizes[lane])
    draws = keys.bits(keys.bits(lanes.key[lane], epoch)[passes], item)
    # One plain sort does every shuffle: by pass, then by the draw's top bits, with the item in the lowest bits.
    item_bits = int(lanes.sizes.max()).bit_length()
    if item_bits + len(lane).bit_length() <= 63 - _DRAW_BITS:
        packed = np.sort((passes << _DRAW_BITS | draws & (2**_DRAW_BITS - 1)) << item_bits | item)
        return packed & (2**item_bits - 1), draws
    return item[np.lexsort((draws & (2**_DRAW_BITS - 1), passes))], draws


def schedule(
    lanes: Lanes, batch_size: int, *, pad: bool, fewest_rows: int, fixed_shapes: bool = False, block: int = 1
) -> Schedule:
    """`lanes` come sorted by falling steps, so those still at work are always a prefix.

    With `pad`, a step is one call, and shorter batches repeat a sample at no weight. Without, neighbours with equally
    long batches share a call, and a batch under `fewest_rows` is skipped. `fixed_shapes` pads further, to few shapes.
    Steps of one shape that follow each other become one call, within each `block` of samples.
    """
    per_epoch = -(-lanes.sizes // batch_size)
    epochs = -(-lanes.steps // per_epoch)
    order, draws = shuffles(lanes, epochs)

    live = len(lanes) - np.searchsorted(lanes.steps[::-1], np.arange(lanes.steps[0]), side="right")
    widths = np.minimum(round_up(live, 2), len(lanes)) if pad and fixed_shapes else live
    step, lane = counting(widths)
    finished = step >= lanes.steps[lane]
    epoch, batch = np.divmod(np.where(finished, 0, step), per_epoch[lane])
    real = np.where(finished, 0, np.minimum(batch_size, lanes.sizes[lane] - batch * batch_size))
    begin = starts(epochs * lanes.sizes)[lane] + epoch * lanes.sizes[lane] + batch * batch_size
    if not pad:
        step, lane, real, begin = (array[real >= fewest_rows] for array in (step, lane, real, begin))

    opens = (np.diff(step, prepend=-1) != 0) | (np.diff(lane, prepend=-1) != 1)
    heads = np.flatnonzero(opens if pad else opens | (np.diff(real, prepend=0) != 0))
    width = np.diff(heads, append=len(lane))
    rows = np.maximum.reduceat(real, heads) if len(heads) else heads
    if pad:
        rows = np.maximum(np.full_like(rows, rows.max()) if fixed_shapes else rows, 2)
    shapes = np.stack([lane[heads], lane[heads] + width, rows, live[step[heads]]])
    alike = np.vstack([shapes, starts(rows * width) // block])
    new = np.flatnonzero(np.diff(alike, prepend=-1).any(0) | (rows == 1))
    calls = np.vstack([step[heads[new]], np.diff(new, append=len(heads)), shapes[:, new]]).T.tolist()

    entry, row = counting(np.repeat(rows, width))
    is_real = row < real[entry]
    source = begin[entry] + row * is_real
    return Schedule(
        calls=list(map(Call._make, calls)),
        step_keys=keys.bits(lanes.key[lane], -1 - step),
        lane=lane[entry],
        position=starts(lanes.sizes)[lane][entry] + order[source],
        share=(1 / np.maximum(real, 1)).astype(np.float32)[entry] * is_real,
        sample_keys=draws[source],
    )


def round_up(sizes: np.ndarray, per_octave: int) -> np.ndarray:
    """With two to the octave: to 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = np.maximum(2 ** np.floor(np.log2(sizes)).astype(np.int64) // per_octave, 1)
    return -(-sizes // unit) * unit


class Load(NamedTuple):
    """What decides a lane's chunk. Every array is [lanes]."""

    seen: np.ndarray  # the samples that it goes through
    work: np.ndarray  # as many ordinary samples as those cost
    kind: np.ndarray  # a chunk holds one kind
    width: np.ndarray  # the most lanes in a chunk of its kind

    def cost(self, chunk: np.ndarray) -> float:
        return float(self.work[chunk].sum() + _OVERHEAD * self.seen[chunk[0]])


def chunks(lanes: Lanes, load: Load, workers: int) -> list[np.ndarray]:
    """Sort the lanes by falling steps, and cut them into chunks that share out well."""
    seen, work, kind, width = load
    order = np.lexsort((-lanes.sizes, -lanes.steps, kind))
    order = order[lanes.steps[order] > 0]
    fair_share = (work.sum() + _OVERHEAD * (seen.max() + (workers - 1) * seen.mean())) / workers
    runs = np.split(order, np.flatnonzero(np.diff(kind[order])) + 1)
    multiple = workers if len(runs) == 1 else 1
    cut = []
    for run in filter(len, runs):
        even = -(-len(run) // (-(-len(run) // (width[run[0]] * multiple)) * multiple))
        while len(run):
            costs = work[run[:even]]
            fair = _OVERHEAD * seen[run[0]] + np.cumsum(costs) - costs / 2 <= fair_share
            count = max(1, int((fair & (np.cumsum(seen[run[:even]]) <= _MOST_ROWS)).sum()))
            cut.append(run[:count])
            run = run[count:]
    return cut
