"""The few operations from which shuffles and batches are built, on arrays with an entry for each sample."""

from typing import Any

import numpy as np

from vmfl.utils import ragged

Array = Any  # of whole numbers, unless it says otherwise: a NumPy array, or a tensor on the device


class Indexing:
    """This one works in NumPy. An acceleration may put one in its place that works on a device, with the same results.

    So the code that uses it keeps to these methods and to the operators that arrays and tensors have in common.
    """

    def put(self, array: np.ndarray) -> Array:
        return array

    def put_samples(self, samples: np.ndarray) -> Array:
        """As `put`, for `Lanes.samples`, which all chunks of a round share."""
        return samples

    def counting(self, counts: np.ndarray) -> tuple[Array, Array]:
        """See `ragged.counting`."""
        return ragged.counting(counts)

    def places_of(self, marks: Array, count: int) -> Array:
        """Where `marks` is true, which it is `count` times."""
        return np.flatnonzero(marks)

    def sorted_by(self, values: Array, keys: Array) -> Array:
        """`values` in the order of rising `keys`. Neither may be negative, and equal keys must have rising values."""
        value_bits = int(values.max()).bit_length()
        if int(keys.max()).bit_length() + value_bits > 63:
            return values[keys.argsort(kind="stable")]
        packed = keys << value_bits | values  # a plain sort is several times faster than `argsort`
        packed.sort()
        return packed & (2**value_bits - 1)


IN_NUMPY = Indexing()
