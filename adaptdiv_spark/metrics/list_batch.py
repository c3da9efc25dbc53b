"""Lists together with all that they are judged by, and the steps that several metrics share.

`lists` is (users, lists, k), padded with -1. An item numbered beyond the attributes comes from
somebody else's lists, and has no values.
"""

from dataclasses import dataclass

import numpy as np

from adaptdiv_spark.arrays import Array, places_of, totals_by_item
from adaptdiv_spark.items.attributes import Attributes, similarity
from adaptdiv_spark.kernel import kernel, step, view
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.users.rows import Rows

ALPHA = 0.5
"""In α-nDCG, each earlier item with a value takes this share off the value's gain."""
TAIL_SHARE = 0.8
MOST_CHOICES = 50
"""The variety of a user's later choices is taken from about this many, which bounds its cost."""


def discounts(length: int) -> Array:
    """The weight of each rank in nDCG and α-nDCG."""
    return 1 / np.log2(np.arange(length) + 2)


def variety_of(rows: Rows, attributes: Attributes) -> Array:
    """(users, attributes): the mean distance between two of a user's items. NaN below two items."""
    totals, pairs = (
        np.zeros((rows.users, len(attributes.starts))),
        rows.lengths * (rows.lengths - 1),
    )
    _summed_similarity(np.array(rows.starts), rows.items.astype(np.int32), attributes, totals)
    return 1 - totals / np.where(pairs > 0, pairs / 2, np.nan)[:, None]


@view
def _values(attributes: Attributes, attribute: int, item: int) -> Array:
    runs = attributes.starts[attribute]
    known = 0 <= item < len(runs) - 1
    first, last = (runs[item], runs[item + 1]) if known else (0, 0)
    return attributes.values[first:last]


@step
def _reset(attributes: Attributes, attribute: int, items: Array, cells: Array, to: float) -> None:
    for item in items:
        for value in _values(attributes, attribute, item):
            cells[value] = to


@kernel
def _summed_similarity(starts: Array, items: Array, attributes: Attributes, totals: Array) -> None:
    for user in range(len(totals)):
        own = items[starts[user] : starts[user + 1]]
        for attribute in range(len(attributes.starts)):
            for place, item in enumerate(own):
                for other in own[:place]:
                    if max(item, other) < attributes.sizes.shape[1]:
                        totals[user, attribute] += similarity(attributes, attribute, item, other)
                    else:
                        totals[user, attribute] += attributes.mean_similarity[attribute]


@kernel
def mark_hits(lists: Array, starts: Array, relevant: Array, marks: Array, hits: Array) -> None:
    """`marks` is False for every item, and for one more entry that the padding reads."""
    for user in range(len(lists)):
        own = relevant[starts[user] : starts[user + 1]]
        for item in own:
            marks[item] = True
        for column in range(lists.shape[1]):
            for place, item in enumerate(lists[user, column]):
                hits[user, column, place] = marks[item]
        for item in own:
            marks[item] = False


@kernel
def cover(
    lists: Array,
    attributes: Attributes,
    discounts: Array,
    worth: Array,
    distinct: Array,
    gains: Array,
) -> None:
    """For each list and attribute, the distinct values (13) and the α-DCG (14). `worth` is 1s."""
    for user in range(len(lists)):
        for column in range(lists.shape[1]):
            for attribute in range(len(attributes.starts)):
                count, total = 0, 0.0
                for place, item in enumerate(lists[user, column]):
                    for value in _values(attributes, attribute, item):
                        count += worth[value] == 1
                        total += worth[value] * discounts[place]
                        worth[value] *= 1 - ALPHA
                distinct[user, column, attribute], gains[user, column, attribute] = count, total
                _reset(attributes, attribute, lists[user, column], worth, 1.0)


@kernel
def ideal_gains(
    starts: Array,
    items: Array,
    attributes: Attributes,
    discounts: Array,
    worth: Array,
    left: Array,
    ideals: Array,
) -> None:
    """The α-DCG of a greedy list from each run of items. As in ndeval, ties go to the later one."""
    for run in range(len(ideals)):
        own = items[starts[run] : starts[run + 1]]
        for attribute in range(len(attributes.starts)):
            for slot, item in enumerate(own):
                left[slot] = item
            total = 0.0
            for discount in discounts[: len(own)]:
                best, best_gain = 0, 0.0
                for slot in range(len(own)):
                    gain = 0.0
                    for value in _values(attributes, attribute, left[slot]):
                        gain += worth[value]
                    if gain >= best_gain:
                        best, best_gain = slot, gain
                for value in _values(attributes, attribute, left[best]):
                    worth[value] *= 1 - ALPHA
                left[best] = -1
                total += best_gain * discount
            ideals[run, attribute] = total
            _reset(attributes, attribute, own, worth, 1.0)


@kernel
def divergences(
    lists: Array,
    sizes: Array,
    starts: Array,
    profiles: Array,
    attributes: Attributes,
    smoothing: float,
    scratch: Array,
    totals: Array,
    counted: Array,
) -> None:
    """Add up KL(profile ‖ list) over the attributes that each profile has, and count those."""
    occurrences, mass, unmet = scratch[0], scratch[1], -np.log(smoothing)
    for user in range(len(lists)):
        profile = profiles[starts[user] : starts[user + 1]]
        for attribute in range(len(attributes.starts)):
            everything = 0
            for item in profile:
                for value in _values(attributes, attribute, item):
                    occurrences[value] += 1
                    everything += 1
            if not everything:
                continue
            counted[user] += 1
            for column in range(lists.shape[1]):
                for item in lists[user, column]:
                    for value in _values(attributes, attribute, item):
                        mass[value] += 1 / attributes.sizes[attribute, item]
                # Start from a list that meets no value, so that only met ones need a logarithm.
                scale = (1 - smoothing) / smoothing * everything / sizes[user, column]
                saved = 0.0
                for item in lists[user, column]:
                    for value in _values(attributes, attribute, item):
                        count = occurrences[value]
                        if count * mass[value] > 0:
                            saved += count * np.log(1 + scale * mass[value] / count)
                        mass[value] = 0.0
                totals[user, column] += unmet - saved / everything
            _reset(attributes, attribute, profile, occurrences, 0.0)


@kernel
def expected_distances(
    lists: Array, vectors: Array, known: Array, discounts: Array, totals: Array, weights: Array
) -> None:
    """EILD's numerator and denominator. `known` is False for the padding."""
    for user in range(len(lists)):
        for column in range(lists.shape[1]):
            items = lists[user, column]
            for place, item in enumerate(items):
                distance = seen = 0.0
                for other_place, other in enumerate(items):
                    if known[item] and known[other] and other_place != place:
                        cosine = np.float32(0)
                        for dimension in range(vectors.shape[1]):
                            cosine += vectors[item, dimension] * vectors[other, dimension]
                        discount = discounts[max(other_place - place - 1, 0)]
                        distance += discount * (1 - cosine)
                        seen += discount
                if seen:
                    totals[user, column] += discounts[place] * distance / seen
                    weights[user, column] += discounts[place]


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
        ideal_gains(rows.starts, items, *self._for_gains(), left, ideals)
        return ideals

    def cover(self, lists: Array) -> tuple[Array, Array]:
        """(users, lists, attributes) each: the number of distinct values, and the α-DCG."""
        distinct, gains = np.empty((2, *lists.shape[:2], len(self.attributes.starts)))
        cover(lists, *self._for_gains(), distinct, gains)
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
        mark_hits(self.tested_lists, relevant.starts, relevant.items, marks, hits)
        return hits

    @lazy
    def cover(self) -> tuple[Array, Array]:
        return self.item_stats.cover(self.lists)

    @lazy
    def later_variety(self) -> Array:
        """(users, attributes): the variety of the relevant items that are in the catalogue."""
        chosen = self.relevant.where(
            np.r_[self.item_stats.in_catalogue, False][self.relevant.items]
        )
        strides = np.repeat(chosen.lengths // MOST_CHOICES + 1, chosen.lengths)
        some = chosen.where(places_of(chosen.starts) % strides == 0)
        return variety_of(some, self.item_stats.attributes)

    def exposure(self) -> Array:
        """(lists, items): how many users get each item."""
        return totals_by_item(self.lists, len(self.item_stats.in_catalogue))

    def among_all(self, of_tested: Array) -> Array:
        """(users, lists) from (tested, lists), with NaN for the other users."""
        values = np.full(self.sizes.shape, np.nan)
        values[self.tested] = of_tested
        return values
