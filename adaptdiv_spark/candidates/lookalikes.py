"""Candidates for an item's similar items: those that a model relates to it, and then lookalikes,
whose attributes are most like its own."""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.candidates.pools import Pool, best_of_rows
from adaptdiv_spark.candidates.sources import Source
from adaptdiv_spark.items.attributes import Attributes, similarity
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.rows import Rows

MOST_COMPARED = 2048
"""An item is compared with this many that share a value with it, so that time stays linear."""
POPULARITY_WEIGHT = 1e-3
"""Breaks the ties between items that are equally alike."""
_RELATED_SHARE = 0.1
"""Of an item's best score. A model scores every item, and below this it mostly tells popularity."""


class RelatedSource(Source):
    """A model's candidates without the unrelated ones, which variety would else bring in."""

    def __init__(self, model: Source) -> None:
        self._model, self.serves = model, model.serves
        self._least = np.full(len(model.serves), np.nan)

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        pool = self._model.pool(users, barred, depth, mask)
        if mask is not None:  # a reserve takes the best of its items, related or not
            return pool
        # A user's first pool holds their best item. A later one, for a short list, does not.
        best = np.where(pool.scores[:, 0] > 0, pool.scores[:, 0], -np.inf)
        self._least[users] = least = np.fmax(self._least[users], _RELATED_SHARE * best)
        pool.sizes[:] = np.minimum(pool.sizes, np.sum(pool.scores >= least[:, None], axis=1))
        return pool


class Lookalikes(NamedTuple):
    """The eligible items, by the values that they hold."""

    attributes: Attributes
    importance: Array
    """(attributes,) adding up to 1."""
    bonus: Array
    """(items,) for popularity."""
    starts: Array
    values: Array
    """Each item's run of values, the rarest first. They are numbered in that order."""
    holder_starts: Array
    holders: Array
    """Each value's run of eligible items, the most popular first."""

    @classmethod
    def of(
        cls, attributes: Attributes, importance: Array, popularity: Array, ranked: Array
    ) -> "Lookalikes":
        """`ranked` holds the eligible items, most popular first."""
        holds = attributes.matrix()
        holds = holds[:, np.argsort(holds[ranked].getnnz(axis=0), kind="stable")].sorted_indices()
        by_value = holds[ranked].tocsc()
        runs = (holds.indptr, holds.indices, by_value.indptr, ranked[by_value.indices])
        bonus = POPULARITY_WEIGHT * popularity / max(popularity.max(), 1)
        weights = importance / (importance.sum() or 1)
        return cls(attributes, weights, bonus, *(run.astype(np.int64) for run in runs))


class LookalikeSource(Source):
    """For users whose profile is one item. A score is the mean similarity over attributes."""

    def __init__(self, index: Lookalikes, profiles: Rows) -> None:
        self._index, self._own = index, profiles.items.astype(np.int64)
        self.serves = np.diff(index.starts)[self._own] > 0

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        index, shape = self._index, (len(users), max(MOST_COMPARED, depth))
        items, scores = np.full(shape, -1, np.int32), np.empty(shape, np.float32)
        is_open = np.ones(len(index.bonus), bool) if mask is None else mask.copy()
        bars = (barred.starts.astype(np.int64), barred.items.astype(np.int64))
        _compare(index, self._own[users], *bars, is_open, items, scores)
        found = items >= 0
        scored = Rows(starts_of(found.sum(axis=1)), items[found], scores[found], found[found])
        return best_of_rows(users, scored, depth)


@kernel
def _compare(
    index: Lookalikes,
    own_items: Array,
    bar_starts: Array,
    bars: Array,
    is_open: Array,
    items: Array,
    scores: Array,
) -> None:
    """Each value of an item brings its share of the others; rare values leave theirs over."""
    for row, own in enumerate(own_items):
        barred, size = bars[bar_starts[row] : bar_starts[row + 1]], 0
        for place, item in enumerate(barred):
            if not is_open[item]:
                barred[place] = -1  # so that it is not opened afterwards
            is_open[item] = False
        values = index.values[index.starts[own] : index.starts[own + 1]]
        for place, value in enumerate(values):
            limit = size + (items.shape[1] - size) // (len(values) - place)
            for item in index.holders[index.holder_starts[value] : index.holder_starts[value + 1]]:
                if size == limit:
                    break
                if is_open[item]:
                    items[row, size], is_open[item] = item, False
                    size += 1
        for place in range(size):
            item, total = items[row, place], 0.0
            for attribute, importance in enumerate(index.importance):
                total += importance * similarity(index.attributes, attribute, own, item)
            scores[row, place], is_open[item] = total + index.bonus[item], True
        for item in barred:
            if item >= 0:
                is_open[item] = True
