"""Hashes that are the same in every process, so that buckets, samples and noise repeat."""

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel


def hash_ids(ids: pa.StringArray) -> Array:
    """A well-mixed uint64 key for each id. The ids hold no nulls."""
    keys = np.empty(len(ids), np.uint64)
    if len(ids):
        _, offsets, text = ids.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(ids) + 1, 4 * ids.offset)
        bounds, letters = bounds.view(np.uint32), np.frombuffer(text or b"", np.uint8)
        # One signature, and so one compilation, whether or not Arrow's buffers are writable.
        bounds.flags.writeable = letters.flags.writeable = False
        _fnv1a(bounds, letters, keys)
    return mix(keys)


def mix(keys: Array, salt: Array | int = 0) -> Array:
    """Scramble uint64 keys with a salt, by the SplitMix64 finaliser. The arguments broadcast."""
    keys = keys + np.atleast_1d(salt).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def uniform(keys: Array, salt: Array | int) -> Array:
    """A number in [0, 1) for each key and salt."""
    return (mix(keys, salt) >> np.uint64(11)) / 2.0**53


@kernel
def _fnv1a(bounds: Array, letters: Array, keys: Array) -> None:
    for row in range(len(keys)):
        key = np.uint64(0xCBF29CE484222325)
        for letter in letters[bounds[row] : bounds[row + 1]]:
            key = (key ^ np.uint64(letter)) * np.uint64(0x100000001B3)
        keys[row] = key
