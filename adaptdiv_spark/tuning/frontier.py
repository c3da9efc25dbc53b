"""Pareto frontiers. `scores` is (settings, 2): accuracy and diversity, and higher is better."""

import numpy as np

from adaptdiv_spark.arrays import Array


def frontier(scores: Array) -> Array:
    """The settings that no other beats, the most accurate first. Of equal ones, the earliest."""
    order = np.lexsort((-scores[:, 1], -scores[:, 0]))
    diversity = scores[order, 1]
    return order[diversity > np.maximum.accumulate(np.r_[-np.inf, diversity])[:-1]]


def hypervolume(scores: Array, reference: Array) -> float:
    """The area above `reference` that some setting beats."""
    accuracy, diversity = np.maximum(scores[frontier(scores)] - reference, 0).T
    return float(accuracy @ np.diff(diversity, prepend=0))
