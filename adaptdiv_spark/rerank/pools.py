"""The candidate cut: each user's best items by score, ties going to the earlier item."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, places_of
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.rows import Rows


class Pool(NamedTuple):
    """The items from which some users' lists are picked, best first."""

    users: Array
    """(rows,) each row's user in the block."""
    items: Array
    """(rows, depth) int32."""
    scores: Array
    """(rows, depth) float64."""
    sizes: Array
    """(rows,) int32: how much of each row is filled."""
    popular: bool = False
    scaled: bool = True
    """Whether relevance is the min-max scaled score, or the score itself."""

    @classmethod
    def empty(cls, users: Array, depth: int) -> "Pool":
        shape = (len(users), depth)
        return cls(
            users, np.zeros(shape, np.int32), np.zeros(shape), np.zeros(len(users), np.int32)
        )

    def take(self, rows: Array | slice) -> "Pool":
        arrays = (self.users, self.items, self.scores, self.sizes)
        users, items, scores, sizes = (np.ascontiguousarray(array[rows]) for array in arrays)
        return self._replace(users=users, items=items, scores=scores, sizes=sizes)


def best_of_scores(users: Array, scores: Array, column_items: Array, depth: int) -> Pool:
    """Cut a (users, columns) float32 matrix, in which -inf bars a column.

    Selecting among all columns is slow, so they are dealt into groups. The depth-th highest group
    maximum is a floor that at least `depth` scores reach, and few more. Only those are sorted, as
    integers that hold both the score and the column, for which NumPy has a vectorised sort.
    """
    rows, columns = scores.shape
    groups = min(columns, max(-(-depth * 5 // 128) * 64, columns // 16))
    maxima = np.empty((rows, groups), np.float32)
    _group_maxima(scores, maxima)
    floors = np.full(rows, np.finfo(np.float32).min, np.float32)
    if groups > depth:
        floors = np.maximum(floors, np.partition(maxima, -depth, axis=1)[:, -depth])

    reaches_floor, pool = maxima >= floors[:, None], Pool.empty(users, depth)
    most = int(reaches_floor.sum(axis=1, dtype=np.int32).max()) * -(-columns // groups)
    keys, found = np.empty((rows, most + 1), np.uint64), np.empty(groups + 1, np.uint32)
    width = _keys_above(
        scores, scores.view(np.uint32), reaches_floor, floors, found, keys, pool.sizes
    )
    keys[:, :width].sort(axis=1)
    _unpack(keys, scores, column_items, pool)
    return pool


def best_of_pools(pools: Sequence[Pool]) -> Pool:
    """Join the cuts of consecutive stretches of one matrix."""
    if len(pools) == 1:
        return pools[0]
    places = np.arange(pools[0].items.shape[1])
    filled = [np.where(places < pool.sizes[:, None], pool.scores, -np.inf) for pool in pools]
    scores, items = np.hstack(filled, dtype=np.float32), np.hstack([pool.items for pool in pools])
    columns = np.arange(items.shape[1], dtype=np.int32)
    best = best_of_scores(pools[0].users, scores, columns, len(places))
    return best._replace(items=np.take_along_axis(items, best.items, axis=1))


def best_of_rows(users: Array, scored: Rows, depth: int) -> Pool:
    """Cut rows whose values are scores."""
    owners, places = scored.owners, places_of(scored.starts)
    padded = np.full((len(users), scored.lengths.max(initial=0)), np.inf)
    padded[owners, places] = -scored.values
    order = np.argsort(padded, axis=1, kind="stable")[:, :depth]
    rows = np.minimum(scored.starts[:-1, None] + order, len(owners) - 1)
    pool = Pool.empty(users, depth)
    pool.items[:, : rows.shape[1]] = scored.items[rows]
    pool.scores[:, : rows.shape[1]] = scored.values[rows]
    pool.sizes[:] = np.minimum(scored.lengths, depth)
    return pool


@kernel
def _group_maxima(scores: Array, maxima: Array) -> None:
    """Column c is in group c mod groups, so that this is an elementwise maximum of stretches."""
    groups = maxima.shape[1]
    for row in range(len(scores)):
        highest = maxima[row]
        for group in range(groups):
            highest[group] = scores[row, group]
        for first in range(groups, scores.shape[1], groups):
            stretch = scores[row, first : first + groups]
            for group in range(len(stretch)):
                old, new = highest[group], stretch[group]
                highest[group] = old if old > new else new


@kernel
def _keys_above(
    scores: Array,
    score_bits: Array,
    reaches_floor: Array,
    floors: Array,
    found: Array,
    keys: Array,
    counts: Array,
) -> int:
    """Write a sort key for each score that reaches its floor. Returns the padded rows' width."""
    columns, groups = np.uint32(scores.shape[1]), np.uint32(reaches_floor.shape[1])
    width = 0
    for row in range(len(scores)):
        floor, line, kept = floors[row], scores[row], keys[row]
        # Each step writes always and advances only on a hit: a branch here would be a coin toss.
        passing = np.uint64(0)
        for group in range(groups):
            found[passing] = group
            passing += np.uint64(reaches_floor[row, group])
        count = np.uint64(0)
        for first in range(np.uint32(0), columns, groups):
            while passing and first + found[passing - np.uint64(1)] >= columns:
                passing -= np.uint64(1)
            for group in found[:passing]:
                column = np.uint64(first + group)
                kept[count] = column
                count += np.uint64(line[column] >= floor)
        for place in range(count):
            bits = np.uint64(score_bits[row, kept[place]])
            # As unsigned integers, floats ascend above 0 and descend below it; -0 must equal 0.
            sign = np.uint64(0x80000000)
            descending = bits if bits > sign else sign - np.uint64(1) - (bits & ~sign)
            kept[place] |= descending << np.uint64(32)
        counts[row] = count
        width = max(width, counts[row])
    for row in range(len(scores)):
        for place in range(counts[row], width):
            keys[row, place] = ~np.uint64(0)
    return width


@kernel
def _unpack(keys: Array, scores: Array, column_items: Array, pool: Pool) -> None:
    for row in range(len(keys)):
        pool.sizes[row] = min(pool.sizes[row], pool.items.shape[1])
        for place in range(pool.sizes[row]):
            column = np.uint32(keys[row, place])
            pool.items[row, place] = column_items[column]
            pool.scores[row, place] = scores[row, column]
