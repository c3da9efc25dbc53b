"""The candidate cut: each user's best items by score, ties going to the earlier item.

Scores come as a matrix, as rows, as one ranking for many users, or as products of vectors.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array, owners_of, places_of
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.users.rows import Rows

_LOWEST = np.finfo(np.float32).min
_FIRST_ITEMS = 2**11
_SCORES_AT_ONCE = 2**20
_ROUNDING = 1 + 1e-4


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


class Ranking(NamedTuple):
    """Items by falling score: one run for everybody, and then one for each segment.

    A segment's run has only the items that score higher there than for everybody.
    """

    starts: Array
    items: Array
    scores: Array

    @classmethod
    def of(
        cls, scores: Array, eligible: Array, extras: sparse.csr_matrix | None = None
    ) -> "Ranking":
        """From (items,) scores, and what (segments, items) `extras` add to them."""
        own = sparse.csr_matrix((0, len(scores))) if extras is None else extras
        runs = np.r_[np.zeros(len(scores), np.int32), 1 + owners_of(own.indptr)]
        items = np.r_[np.arange(len(scores)), own.indices].astype(np.int32)
        values = np.r_[scores, scores[own.indices] + own.data].astype(np.float32)
        order = np.lexsort((items, -values, runs))
        order = order[eligible[items[order]]]
        starts = np.searchsorted(runs[order], np.arange(own.shape[0] + 2))
        return cls(starts, items[order], values[order])


def first_of(
    users: Array, ranking: Ranking, segments: Array, offered: Array, barred: Rows, depth: int
) -> Pool:
    """Cut a ranking. A user's segment is -1 where they have none. `offered` is (items,) bool."""
    pool, common = Pool.empty(users, depth), ranking.items[: ranking.starts[1]]
    places = np.flatnonzero(offered.take(common))[: depth + barred.lengths.max(initial=0)]
    rows = (np.array(barred.starts), np.array(barred.items))
    _first_of(ranking, places, segments, *rows, offered, np.zeros(len(offered), bool), pool)
    return pool


def united(first: Pool, second: Pool, items: int) -> Rows:
    """Each user's items of both pools. A value is the item's earliest place in either."""
    most = int(first.sizes.sum() + second.sizes.sum())
    starts, found = np.zeros(len(first.users) + 1, np.int64), np.empty((2, most), np.int32)
    _unite(first, second, np.full(items, -1, np.int32), starts, found[0], found[1])
    own, places = found[:, : starts[-1]]
    return Rows(starts, own, places, np.ones(len(own), bool))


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
    ranking: Ranking,
    common: Array,
    segments: Array,
    starts: Array,
    barred: Array,
    offered: Array,
    marks: Array,
    pool: Pool,
) -> None:
    """Merges the `common` places with the segment's run, where an item comes first if at all."""
    for row, segment in enumerate(segments):
        own, items, size = barred[starts[row] : starts[row + 1]], pool.items[row], 0
        for item in own:
            marks[item] = True
        at, end = ranking.starts[segment + 1], ranking.starts[segment + 2] * (segment >= 0)
        used = 0
        while size < len(items) and (at < end or used < len(common)):
            place = common[used] if used < len(common) else at
            if at < end and ranking.scores[at] >= ranking.scores[place]:
                place = at
                at += 1
            else:
                used += 1
            item = ranking.items[place]
            if offered[item] and not marks[item]:
                items[size], pool.scores[row, size], marks[item] = item, ranking.scores[place], True
                size += 1
        for item in own:
            marks[item] = False
        for item in items[:size]:
            marks[item] = False
        pool.sizes[row] = size


@kernel
def _unite(
    first: Pool, second: Pool, rows: Array, starts: Array, items: Array, places: Array
) -> None:
    """`rows` has where each item was last written."""
    for user in range(len(starts) - 1):
        end = starts[user]
        for place, item in enumerate(first.items[user, : first.sizes[user]]):
            items[end], places[end], rows[item] = item, place, end
            end += 1
        for place, item in enumerate(second.items[user, : second.sizes[user]]):
            if rows[item] >= starts[user]:
                places[rows[item]] = min(places[rows[item]], place)
            else:
                items[end], places[end] = item, place
                end += 1
        starts[user + 1] = end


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
        floor, cells, kept = floors[row], scores[row], keys[row]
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
                count += np.uint64(cells[column] >= floor)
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


class ByLength(NamedTuple):
    """A model's item vectors, longest first."""

    items: Array
    """int32: the item at each place."""
    places: Array
    """int32: the reverse."""
    vectors: Array
    lengths: Array
    scales: Array
    """(width,): lengths are taken of item vectors times this, and of user vectors over it."""

    @classmethod
    def of(cls, vectors: Array) -> "ByLength":
        # Giving every factor of the items the same spread tightens the bound.
        squares = np.einsum("ik,ik->k", vectors, vectors)
        scales = (np.maximum(squares, 1e-6 * squares.max() + 1e-30) ** -0.5).astype(np.float32)
        lengths = np.sqrt(np.einsum("ik,ik,k->i", vectors, vectors, scales**2))
        items = np.argsort(-lengths, kind="stable").astype(np.int32)
        places = np.empty_like(items)
        places[items] = np.arange(len(items))
        return cls(items, places, vectors.take(items, axis=0), lengths[items], scales)


def best_of_products(
    users: Array,
    vectors: Array,
    extras: Rows | None,
    by_length: ByLength,
    offered: Array,
    barred: Rows,
    depth: int,
) -> Pool:
    """Cut a model's `Parts` exactly, without scoring every item. `offered` is (items,) bool.

    A product x · y is at most |x| |y|. Items are scored in order of falling length, and a user is
    done when that bound is below the last score of their pool. Only their extras can still join it.
    """
    pool, vectors = Pool.empty(users, depth), np.ascontiguousarray(vectors)
    lengths = np.linalg.norm(vectors / by_length.scales, axis=1) * np.float32(_ROUNDING)
    bars = barred.with_values(np.full(len(barred.items), -np.inf, np.float32))
    added = [_placed(rows, by_length) for rows in (bars, extras) if rows]
    active, reached, first = np.arange(len(users)), np.zeros(len(users), np.int64), 0
    while len(active):
        last = first + min(
            max(first, _FIRST_ITEMS), max(_SCORES_AT_ONCE // len(active), _FIRST_ITEMS)
        )
        items = by_length.items[first:last]
        scores = vectors[active] @ by_length.vectors[first:last].T
        for rows in added:
            _add(scores, active, first, rows)
        if not (open_ := offered.take(items)).all():
            scores += np.where(open_, 0, -np.inf).astype(np.float32)
        found = best_of_scores(active, scores, items, depth, pool.floors()[active])
        if first:
            pool.merge(active, found)
        else:
            pool = found._replace(users=users)
        reached[active] = first = last
        if first >= len(by_length.items):
            break
        active = active[pool.floors()[active] < lengths[active] * by_length.lengths[first]]
    if extras:
        rest = _Placed(*map(np.empty_like, added[1]))
        count = _score_rest(added[1], reached, pool.floors(), vectors, lengths, by_length, rest)
        items = by_length.items.take(rest.places[:count])
        scored = Rows(rest.starts, items, rest.values[:count], np.ones(count, bool))
        scored = without(scored, barred, offered)
        pool.merge(np.arange(len(users)), best_of_rows(users, scored, depth))
    return pool


def without(rows: Rows, barred: Rows, offered: Array) -> Rows:
    """The rows of offered items that `barred` does not have for the same user."""
    keep, starts = np.empty(len(rows.items), bool), np.empty_like(rows.starts)
    own, other = ((np.array(one.starts), np.array(one.items)) for one in (rows, barred))
    _mark_kept(own, other, offered, np.zeros(len(offered), bool), keep, starts)
    return rows if starts[-1] == len(keep) else rows.gather(starts, keep)


class _Placed(NamedTuple):
    starts: Array
    places: Array
    values: Array


def _placed(rows: Rows, by_length: ByLength) -> _Placed:
    return _Placed(np.array(rows.starts), by_length.places.take(rows.items), rows.values)


@kernel
def _add(scores: Array, users: Array, first: int, rows: _Placed) -> None:
    for number, user in enumerate(users):
        totals = scores[number]
        for row in range(np.uint64(rows.starts[user]), np.uint64(rows.starts[user + 1])):
            column = np.uint64(rows.places[row] - first)
            if column < np.uint64(len(totals)):
                totals[column] += rows.values[row]


@kernel
def _score_rest(
    extras: _Placed,
    reached: Array,
    floors: Array,
    vectors: Array,
    lengths: Array,
    by_length: ByLength,
    rest: _Placed,
) -> int:
    """Score the extras past each user's last strip that could reach the floor."""
    count = rest.starts[0] = 0
    for user, vector in enumerate(vectors):
        first = last = count
        for row in range(np.uint64(extras.starts[user]), np.uint64(extras.starts[user + 1])):
            place, value = extras.places[row], extras.values[row]
            most = value + lengths[user] * by_length.lengths[np.uint32(place)]
            rest.places[last], rest.values[last] = place, value
            last += (place >= reached[user]) & (most >= floors[user])
        for row in range(first, last):
            other, score = by_length.vectors[rest.places[row]], rest.values[row]
            for k in range(len(vector)):
                score += vector[k] * other[k]
            rest.places[count], rest.values[count] = rest.places[row], score
            count += score >= floors[user]
        rest.starts[user + 1] = count
    return count


@kernel
def _mark_kept(
    rows: tuple[Array, Array],
    barred: tuple[Array, Array],
    offered: Array,
    marks: Array,
    keep: Array,
    starts: Array,
) -> None:
    count = starts[0] = 0
    for user in range(len(starts) - 1):
        own = barred[1][barred[0][user] : barred[0][user + 1]]
        for item in own:
            marks[item] = True
        for row in range(rows[0][user], rows[0][user + 1]):
            keep[row] = offered[rows[1][row]] & ~marks[rows[1][row]]
            count += keep[row]
        for item in own:
            marks[item] = False
        starts[user + 1] = count
