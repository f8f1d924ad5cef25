"""Lanes: what each is to train on, the order in which it meets its samples, and how lanes are cut into chunks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmfl.engine.indexing import IN_NUMPY, Array, Indexing
from vmfl.utils import keys
from vmfl.utils.ragged import counting

_DRAW_BITS = 32
_STEP_OVERHEAD = 2  # a step costs about as much as this many lanes, however few it has
_MOST_SAMPLES = 2**21  # that a chunk of several lanes goes through, since its batches are all laid out at once


@dataclass(frozen=True)
class Lanes:
    """A lane is one copy of a model that trains on one client's samples. Every array is [lanes] except `samples`."""

    client: np.ndarray
    group: np.ndarray  # which of the given weights it starts from, and which sum its update joins
    sizes: np.ndarray  # how many samples it has
    first: np.ndarray  # where they begin in `samples`
    samples: np.ndarray  # rows of the data set
    steps: np.ndarray  # it goes through its samples again and again, reshuffled, for this many batches
    key: np.ndarray  # what its shuffles and dropout masks are drawn from
    weight: np.ndarray  # its update joins the sum times weight x loss ** loss_power
    loss_power: np.ndarray
    hyper: dict[str, np.ndarray]  # the optimiser's hyper-parameters
    max_norm: np.ndarray | None = None  # a longer update joins the sum scaled down to this
    flipped: np.ndarray | None = None  # where positive, the lane trains on the label `flipped` - label
    number: np.ndarray | None = None  # its place among the round's lanes

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, index: np.ndarray) -> "Lanes":
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        picked = {name: value[index] for name, value in arrays.items() if name != "samples"}
        return Lanes(**picked, samples=self.samples, hyper={name: v[index] for name, v in self.hyper.items()})

    def at_work(self, steps: np.ndarray) -> np.ndarray:
        """How many have not finished by each of these steps, if they are sorted by falling `steps`."""
        return len(self) - np.searchsorted(self.steps[::-1], steps, side="right")

    def seen(self, batch_size: int) -> np.ndarray:
        """The samples that each goes through, with a short last batch counted as a full one."""
        return self.steps * np.minimum(self.sizes, batch_size)


def shuffles(lanes: Lanes, epochs: np.ndarray, indexing: Indexing = IN_NUMPY) -> tuple[Array, Array]:
    """Each lane's order in each of its epochs, end to end, and a key for each sample, which drives its augmentation."""
    lane, epoch = counting(epochs)
    passes, item = indexing.counting(lanes.sizes[lane])  # a pass is one epoch of one lane
    draws = keys.bits(indexing.put(keys.bits(lanes.key[lane], epoch))[passes], item)
    # One sort does every shuffle: by pass, and then by some bits of the draw.
    return indexing.sorted_by(item, passes << _DRAW_BITS | draws & (2**_DRAW_BITS - 1)), draws


def step_keys(lane_key: np.ndarray, step: np.ndarray) -> np.ndarray:
    """What a lane's dropout masks are drawn from in each step. The counters are negative, apart from the epochs'."""
    return keys.bits(lane_key, -1 - step)


class Sorting(NamedTuple):
    """What decides which chunk each lane goes into. Every array is [lanes]."""

    kind: np.ndarray  # a chunk holds lanes of one kind
    width: np.ndarray  # the most lanes in a chunk of that kind
    work: np.ndarray  # what the lane costs, in samples of the ordinary stacked step


def chunk_cost(chunk: np.ndarray, sorting: Sorting, seen: np.ndarray) -> float:
    return float(sorting.work[chunk].sum() + _STEP_OVERHEAD * seen[chunk[0]])


def cut_into_chunks(lanes: Lanes, sorting: Sorting, seen: np.ndarray, workers: int) -> list[np.ndarray]:
    """A chunk is the lanes that train at once, as their numbers, from the one with most steps to the one with fewest.

    No chunk is much more than one worker's fair share of all the work, so that the workers finish together.
    """
    kind, width, work = sorting
    order = np.lexsort((-lanes.sizes, -lanes.steps, kind))
    order = order[lanes.steps[order] > 0]
    fair_share = (work.sum() + _STEP_OVERHEAD * (seen.max() + (workers - 1) * seen.mean())) / workers
    kinds = np.split(order, np.flatnonzero(np.diff(kind[order])) + 1)
    multiple = workers if len(kinds) == 1 else 1
    chunks = []
    for left in filter(len, kinds):
        count = -(-len(left) // (width[left[0]] * multiple)) * multiple
        even_width = -(-len(left) // count)
        while len(left):
            costs = work[left[:even_width]]
            fair = _STEP_OVERHEAD * seen[left[0]] + np.cumsum(costs) - costs / 2 <= fair_share
            taken = max(1, int((fair & (np.cumsum(seen[left[:even_width]]) <= _MOST_SAMPLES)).sum()))
            chunks.append(left[:taken])
            left = left[taken:]
    return chunks
