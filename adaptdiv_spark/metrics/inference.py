"""Means, intervals and paired tests, from sums that blocks of users can add up."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.users.profiles import Histogram

_NORMAL_QUANTILE = 1.959964


class Moments(NamedTuple):
    """Sums over the users who have a value."""

    users: Array
    total: Array
    squares: Array

    @classmethod
    def of(cls, values: Array, groups: sparse.spmatrix | None = None) -> "Moments":
        """Sum the first axis, leaving out NaN. With (groups, users), once for each group."""
        present = ~np.isnan(values)
        values = np.where(present, values, 0)
        terms = (present.astype(float), values, values * values)
        return cls(*(term.sum(axis=0) if groups is None else groups @ term for term in terms))

    @property
    def mean(self) -> Array:
        return self.total / np.where(self.users > 0, self.users, np.nan)

    @property
    def standard_error(self) -> Array:
        spread = np.maximum(self.squares - self.total * self.mean, 0)
        pairs = np.where(self.users > 1, self.users * (self.users - 1), np.nan)
        return np.sqrt(spread / pairs)

    @property
    def margin(self) -> Array:
        """Half the width of the mean's 95% interval, by the normal approximation."""
        return _NORMAL_QUANTILE * self.standard_error


class Paired(NamedTuple):
    """Each user's difference between two lists."""

    moments: Moments
    differences: Histogram
    """Those other than 0, to three digits: this bounds its size, and ties 0.3 - 0.2 with 0.1."""

    @classmethod
    def of(cls, differences: Array) -> "Paired":
        differences = differences[~np.isnan(differences)]
        rounded = differences[differences != 0].astype(np.float16).astype(np.float32)
        return cls(Moments.of(differences), Histogram.of(rounded[rounded != 0]))

    def p_value(self) -> float:
        """Wilcoxon's two-sided signed-rank test: the normal approximation, corrected for ties."""
        values, counts = self.differences.values, self.differences.counts.astype(float)
        if not len(values):
            return 1.0
        sizes = np.unique(np.abs(values), return_inverse=True)[1]
        tied = np.bincount(sizes, counts)
        ranks = (tied.cumsum() - (tied - 1) / 2)[sizes]
        z = (np.sign(values) * counts) @ ranks / math.sqrt(counts @ ranks**2)
        return math.erfc(abs(z) / math.sqrt(2))
