"""Random draws that follow the keys of users and items, and never their places.

A row that is added to the log then leaves every other draw as it was, and lists stay steady.
"""

import numpy as np

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array

_KEYS_AT_ONCE = 2**12


def noise_of(keys: Array, width: int) -> Array:
    """(keys, width) float32, even between -0.5 and 0.5."""
    noise = np.empty((len(keys), width), np.float32)
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        some = slice(first, first + _KEYS_AT_ONCE)
        noise[some] = hashing.uniform(keys[some, None], np.arange(width)) - 0.5
    return noise


def starting_factors(keys: Array, counts: Array, factors: int) -> Array:
    """(items, factors) float32 that follow the keys, with a mean squared length of 1.

    An item's squared length goes by its count, so that a rare item does not stir the others.
    """
    lengths = np.sqrt(12 * counts / (factors * counts.mean()))
    return noise_of(keys, factors) * lengths.astype(np.float32)[:, None]
