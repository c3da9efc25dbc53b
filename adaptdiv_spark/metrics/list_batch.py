"""Lists together with all that they are judged by, and the steps that several metrics share."""

from dataclasses import dataclass

import numpy as np

from adaptdiv_spark.arrays import Array, totals_by_item
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.metrics import kernels
from adaptdiv_spark.metrics.accuracy import discounts
from adaptdiv_spark.users.rows import Rows

TAIL_SHARE = 0.8


@dataclass(frozen=True)
class ItemStats:
    """The item side of the metrics, all from the training part. It is broadcast."""

    length: int
    attributes: Attributes
    in_catalogue: Array
    """(items,). Items that only somebody else's lists have come last, beyond `attributes`."""
    popularity: Array
    """(items,) the number of profiles that hold each item."""
    vectors: Array | None = None
    """(items, dimensions) for `eild`: unit vectors, or 0."""
    eild_discount: float = 1

    @lazy
    def in_tail(self) -> Array:
        listed, in_tail = np.flatnonzero(self.in_catalogue), np.zeros(len(self.popularity), bool)
        ascending = listed[np.argsort(self.popularity[listed], kind="stable")]
        in_tail[ascending[: int(TAIL_SHARE * len(listed) + 1e-9)]] = True
        return in_tail

    @lazy
    def catalogue_ideal(self) -> Array:
        """(1, attributes)."""
        return self.ideals(Rows.of_padded(np.flatnonzero(self.in_catalogue)[None]))

    def ideals(self, rows: Rows) -> Array:
        """(users, attributes): the α-DCG of the greedy best list among each user's items."""
        ideals = np.empty((rows.users, len(self.attributes.starts)))
        left = np.empty(rows.lengths.max(initial=0), np.int32)
        items = rows.items.astype(np.int32)
        kernels.ideal_gains(rows.starts, items, *self._for_gains(), left, ideals)
        return ideals

    def cover(self, lists: Array) -> tuple[Array, Array]:
        """(users, lists, attributes) each: the number of distinct values, and the α-DCG."""
        distinct, gains = np.empty((2, *lists.shape[:2], len(self.attributes.starts)))
        kernels.cover(lists, *self._for_gains(), distinct, gains)
        return distinct, gains

    def _for_gains(self) -> tuple[Attributes, Array, Array]:
        return self.attributes, discounts(self.length), np.ones(self.attributes.first_values[-1])


@dataclass(frozen=True)
class ListBatch:
    """Several lists for each of some users."""

    item_stats: ItemStats
    lists: Array
    """(users, lists, k) int32, padded with -1."""
    sizes: Array
    ild: Array
    """(users, lists), which the greedy loop gives as a by-product."""
    profiles: Rows
    relevant: Rows
    """Each user's distinct positive test items. One that no list could hold is numbered last."""

    @lazy
    def tested(self) -> Array:
        """The users with a relevant item."""
        return np.flatnonzero(self.relevant.lengths)

    @lazy
    def tested_lists(self) -> Array:
        return self.lists if len(self.tested) == len(self.lists) else self.lists[self.tested]

    @lazy
    def hits(self) -> Array:
        """(tested, lists, k) bool."""
        relevant, hits = self.relevant.take(self.tested), np.empty(self.tested_lists.shape, bool)
        marks = np.zeros(len(self.item_stats.in_catalogue) + 2, bool)
        kernels.mark_hits(self.tested_lists, relevant.starts, relevant.items, marks, hits)
        return hits

    @lazy
    def cover(self) -> tuple[Array, Array]:
        return self.item_stats.cover(self.lists)

    def exposure(self) -> Array:
        """(lists, items): how many users get each item."""
        return totals_by_item(self.lists, len(self.item_stats.in_catalogue))

    def among_all(self, of_tested: Array) -> Array:
        """(users, lists) from (tested, lists), with NaN for the other users."""
        values = np.full(self.sizes.shape, np.nan)
        values[self.tested] = of_tested
        return values
