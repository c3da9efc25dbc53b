"""Reserves: which places of a list they claim, and how an item with no history finds its users."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool, best_of_scores
from adaptdiv_spark.candidates.sources import Source
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.rerank.gains import ItemSide, gumbel
from adaptdiv_spark.rerank.workspace import larger
from adaptdiv_spark.users.rows import Rows

NOISE = 0.1
"""On a new item's fit, which spans 0 to 1. It shares the users out among items that fit alike."""
_KEPT_PRODUCTS = 2**20


class Reserve(NamedTuple):
    members: Array
    """(items,) bool: the eligible items that meet its condition."""
    least: int
    """How many of them a list is to hold."""
    places: tuple[int, ...] = ()
    """Where they stand, from 0."""

    def holds(self, lists: Array) -> Array:
        """Which places of (users, length) lists have one of its items."""
        return np.append(self.members, False).take(lists)

    def is_met(self, lists: Array) -> Array:
        """(users,) bool."""
        holds = self.holds(lists)
        return (holds.sum(axis=1) >= self.least) & holds[:, list(self.places)].all(axis=1)

    def lacking(self, lists: Array) -> Array:
        """(users,) how many more of its items each list needs."""
        return np.maximum(self.least - self.holds(lists).sum(axis=1), 0)


def last_places(among: Array, counts: Array) -> Array:
    """So many of the last places that each row of `among` marks."""
    return among & (np.cumsum(among[:, ::-1], axis=1)[:, ::-1] <= counts[:, None])


def places_to_keep(reserves: Sequence[Reserve], lists: Array, reserved: Array) -> Array:
    """The `reserved` places, and the first others that count towards a reserve."""
    kept = reserved.copy()
    for reserve in reserves:
        holds = reserve.holds(lists)
        lacking, others = reserve.least - (holds & kept).sum(axis=1), holds & ~kept
        kept |= others & (np.cumsum(others, axis=1) <= lacking[:, None])
    return kept


class NewItems(NamedTuple):
    """Items that no model can score, described by their attributes."""

    items: Array
    keys: Array
    values: sparse.csr_matrix
    """(all items, values) for the values that new items have. The product of two rows is the sum
    over attributes of importance times the cosine of the items' values."""
    holders: sparse.csr_matrix
    """(values, new items): their rows of `values`, transposed."""
    usual: Array
    """(new items,) that product's mean over all users' profiles."""
    products: Array | None
    """(all items, new items) those products, if they are few enough to keep."""

    @classmethod
    def of(
        cls, items: Array, attributes: Attributes, item_side: ItemSide, popularity: Array
    ) -> "NewItems":
        values = attributes.matrix().tocoo()
        owners = np.searchsorted(attributes.first_values, values.col, "right") - 1
        values.data = np.sqrt(item_side.importance[owners] / attributes.sizes[owners, values.row])
        values = values.tocsr()
        values = values[:, np.unique(values[items].indices)]
        holders = values[items].T.tocsr()
        usual = popularity / max(popularity.sum(), 1) @ values @ holders
        few = values.shape[0] * len(items) <= _KEPT_PRODUCTS
        products = (values @ holders).toarray() if few else None
        return cls(items.astype(np.int32), item_side.keys[items], values, holders, usual, products)

    def summed_over(self, profiles: Rows) -> Array:
        """(users, new items) the products with each profile's items."""
        held = profiles.pattern(self.values.shape[0])
        if self.products is not None:
            return held @ self.products
        return (held @ self.values @ self.holders).toarray()


class NewItemSource(Source):
    """Offers each user the new items that fit their profile better than they fit everybody's.

    An item that suits all users alike so has no advantage, and cannot take every place.
    """

    def __init__(self, new: NewItems, profiles: Rows, keys: Array) -> None:
        self.serves = np.ones(profiles.users, bool)
        self._new, self._profiles, self._keys = new, profiles, keys
        self._column_of = np.full(new.values.shape[0], -1, np.int32)
        self._column_of[new.items] = np.arange(len(new.items))

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        new, profiles = self._new, self._profiles.take(users)
        sums = new.summed_over(profiles)
        scores = np.empty(sums.shape, np.float32)
        _fit(sums, profiles.lengths, new.usual, self._keys[users], new.keys, scores)
        barred = barred.renumbered(self._column_of)
        scores[barred.owners, barred.items] = -np.inf
        if mask is not None:
            scores += np.where(mask[new.items], np.float32(0), np.float32(-np.inf))
        return best_of_scores(users, scores, new.items, depth)


@kernel
def _fit(
    sums: Array, lengths: Array, usual: Array, keys: Array, item_keys: Array, scores: Array
) -> None:
    """Each profile's mean similarity less the usual one, min-max scaled, with seeded noise."""
    for row in range(len(sums)):
        fit, minus_low, high = sums[row], -np.inf, -np.inf
        each, has_profile = 1 / max(lengths[row], 1), lengths[row] > 0
        for column in range(len(fit)):
            value = fit[column] = fit[column] * each - usual[column] * has_profile
            minus_low, high = larger(minus_low, -value), larger(high, value)
        low = -minus_low
        scale = 1 / (high - low) if high - low > 1e-9 else 0.0
        for column in range(len(fit)):
            noise = NOISE * gumbel(keys[row], item_keys[column])
            scores[row, column] = (fit[column] - low) * scale + noise
