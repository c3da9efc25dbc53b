"""Candidates for an item's similar items: those that a model relates to it, and then lookalikes,
whose attributes are most like its own."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array, places_of
from adaptdiv_spark.candidates.pools import Pool, best_of_rows, without
from adaptdiv_spark.candidates.sources import Source
from adaptdiv_spark.items.attributes import Attributes, similarity
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.rows import Rows

MOST_COMPARED = 2048
"""An item is compared with about this many that share a value with it, so time stays linear."""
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
    holds: sparse.csr_matrix
    """(items, values)."""
    holders: sparse.csr_matrix
    """(values, items): the most popular eligible items of each value."""

    @classmethod
    def of(
        cls, attributes: Attributes, importance: Array, popularity: Array, ranked: Array
    ) -> "Lookalikes":
        """`ranked` holds the eligible items, most popular first."""
        holds = attributes.matrix()
        holders = holds[ranked].T.tocsr()
        most = MOST_COMPARED * np.count_nonzero(holds.getnnz(axis=1)) // max(holds.nnz, 1) + 1
        cells = (places_of(holders.indptr) < most, ranked[holders.indices], holders.indptr)
        holders = sparse.csr_matrix(cells, holds.shape[::-1])
        holders.eliminate_zeros()
        bonus = POPULARITY_WEIGHT * popularity / max(popularity.max(), 1)
        return cls(attributes, importance / (importance.sum() or 1), bonus, holds, holders)


class LookalikeSource(Source):
    """For users whose profile is one item. A score is the mean similarity over attributes."""

    def __init__(self, index: Lookalikes, profiles: Rows) -> None:
        self._index, self._own = index, profiles.items
        self.serves = index.holds.getnnz(axis=1)[self._own] > 0

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        index, own = self._index, self._own[users]
        allowed = np.ones(len(index.bonus), bool) if mask is None else mask
        near = without(Rows.of_pattern(index.holds[own] @ index.holders), barred, allowed)
        scores = index.bonus[near.items].astype(np.float32)
        _add_similarity(index.attributes, index.importance, own[near.owners], near.items, scores)
        return best_of_rows(users, near.with_values(scores), depth)


@kernel
def _add_similarity(
    attributes: Attributes, importance: Array, items: Array, others: Array, scores: Array
) -> None:
    for pair in range(len(scores)):
        for attribute, weight in enumerate(importance):
            scores[pair] += weight * similarity(attributes, attribute, items[pair], others[pair])
