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
    """(rows,) float64 seconds, where the job needs them."""

    @classmethod
    def empty(cls, users: int) -> "Rows":
        starts = np.zeros(users + 1, np.int64)
        return cls(starts, np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, bool))

    @classmethod
    def stack(cls, parts: Sequence["Rows"]) -> "Rows":
        """The users of all parts, one part after another."""
        times = [part.times for part in parts if part.times is not None]
        return cls(
            starts_of(np.concatenate([part.lengths for part in parts])),
            np.concatenate([part.items for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.positive for part in parts]),
            np.concatenate(times) if times else None,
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
        lengths = self.lengths[users]
        starts = starts_of(lengths)
        return self.gather(starts, np.repeat(self.starts[users], lengths) + places_of(starts))

    def gather(self, starts: Array, rows: Array) -> "Rows":
        """The rows that an index or a mask selects, grouped by `starts`."""
        times = None if self.times is None else self.times[rows]
        return Rows(starts, self.items[rows], self.values[rows], self.positive[rows], times)

    def sorted_by(self, *keys: Array) -> "Rows":
        """Each user's rows in order of the keys, the first key first; ties keep their order."""
        return self.gather(self.starts, np.lexsort((*reversed(keys), self.owners)))

    def renumbered(self, numbers: Array) -> "Rows":
        """Item i becomes `numbers[i]`; rows whose item becomes -1 are dropped."""
        items = numbers.astype(np.int32, copy=False).take(self.items)
        return replace(self, items=items).where(items >= 0)

    def matrix(self, items: int) -> sparse.csr_matrix:
        """The values as a (users, items) float32 matrix."""
        cells = (self.values.astype(np.float32), self.items, self.starts)
        return sparse.csr_matrix(cells, shape=(self.users, items))
