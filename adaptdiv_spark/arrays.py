"""The array type, and arithmetic on runs: groups that lie one after another in a flat array."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Zeros that begin on a cache line: a vector instruction that straddles two costs double."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    first = -memory.ctypes.data % 64
    return memory[first : first + size].view(dtype).reshape(shape)


def starts_of(lengths: Array) -> Array:
    """Where each run begins, and where the last one ends: (runs + 1,)."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def owners_of(starts: Array) -> Array:
    """The run that each entry belongs to: (entries,)."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


def places_of(starts: Array) -> Array:
    """Each entry's place in its run, from 0: (entries,)."""
    return np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts))


def totals_by_item(lists: Array, items: int, weights: Array | None = None) -> Array:
    """(lists, items) from (users, lists, k) padded with -1: counts, or sums of (k,) weights."""
    each = None if weights is None else np.tile(weights, len(lists))
    by_list = lists.transpose(1, 0, 2) + 1
    return np.stack([np.bincount(held.ravel(), each, items + 1)[1:] for held in by_list])
