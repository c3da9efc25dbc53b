"""Finds the best items of a model's `Parts` exactly, without scoring every item.

A product x · y is at most |x| |y|. Items are scored in order of falling length, and a user is done
when that bound is below the last score of their pool. Only their extras can then still join it.
"""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool, best_of_rows, best_of_scores
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.rows import Rows

_FIRST_ITEMS = 2**11
_SCORES_AT_ONCE = 2**20
_ROUNDING = 1 + 1e-4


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
    """Items are numbered as the model has them. `offered` is (items,) bool."""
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
