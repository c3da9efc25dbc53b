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


def long_tail(exposure: Array, in_tail: Array) -> float:
    """Equation 18: the share of recommendations that go to the tail. 0 with no lists."""
    return float(exposure[in_tail].sum() / max(exposure.sum(), 1))


def personalization(exposure: Array, lists: int) -> float:
    """1 - the mean share of items that two lists have in common. NaN with fewer than two lists."""
    if lists < 2:
        return np.nan
    return float(1 - exposure @ (exposure - 1.0) / ((lists - 1) * exposure.sum()))
