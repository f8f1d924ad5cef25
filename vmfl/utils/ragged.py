"""Runs of different lengths laid end to end, as clients' samples are."""

import numpy as np


def starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def counting(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 3]: the owner of each item, [0, 0, 1, 1, 1], and its number there, [0, 1, 0, 1, 2]."""
    return np.repeat(np.arange(len(counts)), counts), ranges(np.zeros(len(counts), int), counts)


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For first [10, 20] and counts [2, 3]: [10, 11, 20, 21, 22]."""
    return np.arange(counts.sum()) + np.repeat(first - starts(counts), counts)
