"""The layout of all per-user data: one run of rows a user, in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array, owners_of, places_of, starts_of


@dataclass(frozen=True)
class Rows:
    """Rows of a log, a history, a candidates file or a table of lists, grouped by user.

    A user's rows are in item order. Items are numbered in the order of their ids as text.
    """

    starts: Array
    """(users + 1,) int64: user u has the rows from `starts[u]` to `starts[u + 1]`."""
    items: Array
    """(rows,) int32."""
    values: Array
    """(rows,) a weight, a score or a rank."""
    positive: Array
    """(rows,) bool."""
    times: Array | None = None
    """(rows,) float64 seconds, where the log has them."""
    disliked: Array | None = None
    """(rows,) bool, of a log that has dislikes."""

    @classmethod
    def empty(cls, users: int) -> "Rows":
        columns = (np.empty(0, kind) for kind in (np.int32, np.float32, bool, np.float64))
        return cls(np.zeros(users + 1, np.int64), *columns)

    @classmethod
    def of_pattern(cls, matrix: sparse.csr_matrix) -> "Rows":
        """The stored cells of a (users, items) matrix."""
        starts, items = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
        return cls(starts, items, matrix.data, np.ones(len(items), bool))

    @classmethod
    def of_padded(cls, lists: Array) -> "Rows":
        """(users, length) items padded with -1. The rows keep list order; values are ranks."""
        filled = lists >= 0
        starts = starts_of(filled.sum(axis=1))
        return cls(starts, lists[filled], places_of(starts) + 1, np.ones(starts[-1], bool))

    @classmethod
    def stack(cls, parts: Sequence["Rows"]) -> "Rows":
        """The users of all parts, one part after another."""
        times = [part.times for part in parts if part.times is not None]
        return cls(
            starts_of(np.concatenate([part.lengths for part in parts])),
            np.concatenate([part.items for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.positive for part in parts]),
            np.concatenate(times) if len(times) == len(parts) else None,
        )

    @property
    def users(self) -> int:
        return len(self.starts) - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    @property
    def owners(self) -> Array:
        """(rows,) the user of each row."""
        return owners_of(self.starts)

    def where(self, keep: Array) -> "Rows":
        """The same users with only the rows that `keep` marks."""
        if keep.all():
            return self
        return self.gather(starts_of(keep)[self.starts], keep)

    def take(self, users: Array) -> "Rows":
        """The given users, in the given order."""
        if len(users) and (np.diff(users) == 1).all():  # neighbours need no copy
            starts = self.starts[users[0] : users[-1] + 2]
            return self.gather(starts - starts[0], slice(starts[0], starts[-1]))
        firsts = self.starts[users]
        lengths = self.starts[1:][users] - firsts
        starts = starts_of(lengths)
        return self.gather(starts, np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1]))

    def gather(self, starts: Array, rows: Array | slice) -> "Rows":
        """The rows that an index, a slice or a mask selects, grouped by `starts`."""
        optional = (None if one is None else one[rows] for one in (self.times, self.disliked))
        return Rows(starts, self.items[rows], self.values[rows], self.positive[rows], *optional)

    def sorted_by(self, *keys: Array) -> "Rows":
        """Each user's rows in order of the keys, the first key first; ties keep their order."""
        return self.gather(self.starts, np.lexsort((*reversed(keys), self.owners)))

    def renumbered(self, numbers: Array) -> "Rows":
        """Item i becomes `numbers[i]`; rows whose item becomes -1 are dropped."""
        items = numbers.astype(np.int32, copy=False).take(self.items)
        return replace(self, items=items).where(items >= 0)

    def first_of_repeats(self) -> Array:
        """(rows,) bool: whether the row is its user's first for its item."""
        firsts = np.ones(len(self.items), bool)
        firsts[1:] = self.items[1:] != self.items[:-1]
        firsts[self.starts[:-1][self.lengths > 0]] = True
        return firsts

    def highest_of_repeats(self) -> "Rows":
        """One row for each user and item, with the highest of its values."""
        firsts = self.first_of_repeats()
        if firsts.all():
            return self
        highest = np.maximum.reduceat(self.values, np.flatnonzero(firsts))
        return self.where(firsts).with_values(highest)

    def with_values(self, values: Array) -> "Rows":
        return replace(self, values=values)

    def pattern(self, items: int) -> sparse.csr_matrix:
        """A (users, items) matrix with 1 for each row."""
        return self.with_values(np.ones(len(self.items))).matrix(items)

    def matrix(self, items: int) -> sparse.csr_matrix:
        """The values as a (users, items) float32 matrix."""
        cells = (self.values.astype(np.float32), self.items, self.starts)
        return sparse.csr_matrix(cells, shape=(self.users, items))
