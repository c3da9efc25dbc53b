"""Measures of all lists together. `exposure` counts the lists that hold each catalogue item."""

import numpy as np

from adaptdiv_spark.arrays import Array


def coverage(exposure: Array) -> float:
    """Equation 15 of Di Noia et al.: the share of items in any list. Higher is wider."""
    return float(np.count_nonzero(exposure) / len(exposure))


def gini_equity(exposure: Array) -> float:
    """Equation 16, divided by all recommendations. 1 is even exposure; 0 with no lists."""
    items = len(exposure)
    standing = (items - np.arange(items)) / (items + 1)
    return float(2 * standing @ np.sort(exposure) / max(exposure.sum(), 1))
