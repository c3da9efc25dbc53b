"""The candidate cut: each user's best items by score, ties going to the earlier item."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, places_of
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.users.rows import Rows

_LOWEST = np.finfo(np.float32).min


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

    def floors(self) -> Array:
        """(rows,) float32: the score that an item must reach to join each row."""
        full = self.sizes == self.items.shape[1]
        return np.where(full, self.scores[:, -1], _LOWEST).astype(np.float32)

    def merge(self, rows: Array, other: "Pool") -> None:
        """Let the other pool's items join the given rows, in place. No item is in both."""
        _merge(self, rows, other)


def best_of_scores(
    users: Array, scores: Array, column_items: Array, depth: int, floors: Array | None = None
) -> Pool:
    """Cut a (users, columns) float32 matrix, in which -inf bars a column. So do a row's `floors`.

    Selecting among all columns is slow, so they are dealt into groups. The depth-th highest group
    maximum is a floor that at least `depth` scores reach, and few more. Only those are sorted, as
    integers that hold both the score and the column, for which NumPy has a vectorised sort.
    """
    rows, columns = scores.shape
    groups = min(columns, max(-(-depth * 5 // 128) * 64, columns // 16))
    maxima = np.empty((rows, groups), np.float32)
    _group_maxima(scores, maxima)
    floors = np.full(rows, _LOWEST, np.float32) if floors is None else floors
    if groups > depth and (floors == _LOWEST).any():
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


def best_of_rows(users: Array, scored: Rows, depth: int) -> Pool:
    """Cut rows whose values are scores. Unless those are float32, a user's items must ascend."""
    pool = Pool.empty(users, depth)
    pool.sizes[:] = np.minimum(scored.lengths, depth)
    for some in _of_like_length(scored.lengths):
        cut = _by_keys if scored.values.dtype == np.float32 else _by_order
        items, scores = cut(scored, some, depth)
        pool.items[some, : items.shape[1]], pool.scores[some, : items.shape[1]] = items, scores
    return pool


def first_of(users: Array, ranked: Array, scores: Array, barred: Rows, depth: int) -> Pool:
    """Cut one ranking for all users. The items of `barred` are places in it."""
    pool, reach = Pool.empty(users, depth), depth + barred.lengths.max(initial=0)
    rows = (np.array(barred.starts), np.array(barred.items))
    ranking = (ranked[:reach].astype(np.int32), scores[:reach].astype(np.float64))
    _first_of(*ranking, *rows, np.zeros(reach, bool), pool)
    return pool


def _of_like_length(lengths: Array) -> Iterator[Array]:
    """Groups of users, so that padding each group to its longest at most doubles it."""
    classes = np.frexp(lengths)[1]
    return (np.flatnonzero(classes == one) for one in np.unique(classes[lengths > 0]))


def _by_order(scored: Rows, users: Array, depth: int) -> tuple[Array, Array]:
    scored = scored.take(users)
    padded = np.full((len(users), scored.lengths.max()), np.inf)
    padded[scored.owners, places_of(scored.starts)] = -scored.values
    order = np.argsort(padded, axis=1, kind="stable")[:, :depth]
    rows = np.minimum(scored.starts[:-1, None] + order, len(scored.items) - 1)
    return scored.items[rows], scored.values[rows]


def _by_keys(scored: Rows, users: Array, depth: int) -> tuple[Array, Array]:
    keys = np.empty((len(users), scored.lengths[users].max()), np.uint64)
    _keys_of_rows(scored.starts, scored.items, scored.values.view(np.uint32), users, keys)
    if keys.shape[1] > 2 * depth:
        keys.partition(depth, axis=1)
        keys = keys[:, :depth]
    keys.sort(axis=1)
    keys = keys[:, :depth]
    descending = (keys >> np.uint64(32)).astype(np.uint32)
    bits = np.where(descending >> 31, descending, 0x7FFFFFFF - descending)
    bits[keys == ~np.uint64(0)] = 0
    return keys.astype(np.uint32).view(np.int32).clip(0), bits.view(np.float32)


@step
def _key(score_bits: int, number: int) -> np.uint64:
    """Ascends as the score descends, and then with the number."""
    # As unsigned integers, floats ascend above 0 and descend below it; -0 must equal 0.
    bits, sign = np.uint64(score_bits), np.uint64(0x80000000)
    descending = bits if bits > sign else sign - np.uint64(1) - (bits & ~sign)
    return descending << np.uint64(32) | np.uint64(number)


@kernel
def _keys_of_rows(starts: Array, items: Array, bits: Array, users: Array, keys: Array) -> None:
    for row, user in enumerate(users):
        first, last, kept = starts[user], starts[user + 1], keys[row]
        own_items, own_bits = items[first:last], bits[first:last]
        for place in range(len(own_items)):
            kept[place] = _key(own_bits[place], own_items[place])
        for place in range(len(own_items), len(kept)):
            kept[place] = ~np.uint64(0)


@kernel
def _first_of(
    ranked: Array, scores: Array, starts: Array, barred: Array, marks: Array, pool: Pool
) -> None:
    for row in range(len(pool.sizes)):
        own, size = barred[starts[row] : starts[row + 1]], 0
        for place in own:
            if place < len(marks):
                marks[place] = True
        for place in range(len(ranked)):
            if size == pool.items.shape[1]:
                break
            if not marks[place]:
                pool.items[row, size], pool.scores[row, size] = ranked[place], scores[place]
                size += 1
        for place in own:
            if place < len(marks):
                marks[place] = False
        pool.sizes[row] = size


@kernel
def _merge(pool: Pool, rows: Array, other: Pool) -> None:
    """From the worst end, so that nothing is overwritten before it has moved."""
    for number, row in enumerate(rows):
        items, scores, old, new = (
            pool.items[row],
            pool.scores[row],
            pool.sizes[row],
            other.sizes[number],
        )
        pool.sizes[row] = min(old + new, len(items))
        while new:
            item, score = other.items[number, new - 1], other.scores[number, new - 1]
            place = old + new - 1
            if old and (scores[old - 1], -items[old - 1]) < (score, -item):
                old -= 1
                item, score = items[old], scores[old]
            else:
                new -= 1
            if place < len(items):
                items[place], scores[place] = item, score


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
            kept[place] = _key(score_bits[row, kept[place]], kept[place])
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
