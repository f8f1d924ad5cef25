"""Runs of different lengths laid end to end, as clients' samples are."""

from itertools import accumulate, pairwise, starmap

import numpy as np


def starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def slices(counts: np.ndarray) -> list[slice]:
    """For counts [2, 3]: 0:2 and 2:5."""
    return [*starmap(slice, pairwise(accumulate(counts.tolist(), initial=0)))]


def owners(counts: np.ndarray) -> np.ndarray:
    """For counts [2, 3]: [0, 0, 1, 1, 1]."""
    return np.repeat(np.arange(len(counts)), counts)


def counting(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 3]: the owner of each item, [0, 0, 1, 1, 1], and its number there, [0, 1, 0, 1, 2]."""
    owner = owners(counts)
    return owner, np.arange(len(owner)) - starts(counts)[owner]


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For first [10, 20] and counts [2, 3]: [10, 11, 20, 21, 22]."""
    return np.arange(counts.sum()) + np.repeat(first - starts(counts), counts)
