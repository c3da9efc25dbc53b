"""Where a pool comes from: a model, somebody else's candidates, or popularity."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import (
    ByLength,
    Pool,
    Ranking,
    best_of_products,
    best_of_rows,
    best_of_scores,
    first_of,
    without,
)
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.models.feedback import bounded, renumbering
from adaptdiv_spark.models.interface import Model
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

ITEMS_AT_ONCE = 2**12
"""More items are searched, or scored in strips, so that scores stay in the processor's cache."""


class Source(ABC):
    """Scores for the users of one block. It offers eligible items only."""

    serves: Array
    """(users,) bool."""

    @abstractmethod
    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        """The best items of these users, without the items that `barred` has for each.

        With an (items,) mask, only the items that it marks are offered.
        """


@dataclass(frozen=True)
class PlacedModel:
    """A model, and how its items stand among today's. Both are numbered in text order."""

    model: Model
    numbers: Array
    """(items,) the model's number for each item, or -1."""
    items: Array
    """(model's items,) the reverse, or -1."""

    @lazy
    def by_length(self) -> ByLength:
        vectors = self.model.vectors()
        assert vectors is not None
        return ByLength.of(vectors)

    @property
    def scored(self) -> Array:
        """(items,) bool: those of today's items that the model can recommend."""
        return (self.numbers >= 0) & self.model.known[self.numbers]

    def read(self, users: Users) -> Users:
        """Today's users as the model sees them."""
        return Users(users.keys, bounded(users.history.renumbered(self.numbers)))

    def reasons(self, user: Users, items: Array, count: int = 3) -> list[Array]:
        """For each of today's items, those of one user's history that add most to its score.

        They are today's numbers, the greatest first. None is named where the model cannot tell.
        """
        user, scored = self.read(user), np.unique(items[self.scored[items]])
        tells = len(scored) and self.model.serves(user).all()
        shares = self.model.contributions(user, self.numbers[scored]) if tells else None
        if shares is None:
            return [np.empty(0, np.int32) for _ in items]
        own, orders = self.items[user.history.items], np.argsort(-shares, kind="stable")[:, :count]
        found = {
            item: own[order[share[order] > 0]]
            for item, share, order in zip(scored, shares, orders, strict=True)
        }
        return [found.get(item, own[:0]) for item in items]


class ModelSource(Source):
    def __init__(
        self, placed: PlacedModel, users: Users, eligible: Array, only: Rows | None
    ) -> None:
        """With `only`, each user is offered just the items that it has for them."""
        self._placed, self._only = placed, only
        self._offered = placed.model.known & (placed.items >= 0) & eligible[placed.items]
        users = placed.read(users)
        self.serves = placed.model.serves(users)
        self.rows = np.cumsum(self.serves) - 1
        """Each served user's row of `encoded`."""
        served = users if self.serves.all() else users.take(np.flatnonzero(self.serves))
        self.encoded: Any = placed.model.encode(served) if self.serves.any() else np.empty(0)

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        placed, encoded = self._placed, self.encoded[self.rows[users]]
        offered = self._offered if mask is None else self._offered & mask.take(placed.items)
        barred = barred.renumbered(placed.numbers)
        if self._only is not None:
            own = without(self._only.take(users).renumbered(placed.numbers), barred, offered)
            pool = best_of_rows(users, self._with_scores(own, encoded), depth)
        else:
            found = self._search(users, encoded, offered, barred, depth)
            pool = found or self._score_all(users, encoded, offered, barred, depth)
            if (linked_only := placed.model.offers_only_links(encoded)) is not None:
                pool.sizes[linked_only] = np.count_nonzero(pool.scores[linked_only] > 0, axis=1)
        return pool._replace(items=np.maximum(placed.items.take(pool.items), 0, dtype=np.int32))

    def _search(
        self, users: Array, encoded: Any, offered: Array, barred: Rows, depth: int
    ) -> Pool | None:
        """None where the model has no `parts`, or its vectors are so few that all are scored."""
        model = self._placed.model
        if model.vectors() is not None and np.count_nonzero(offered) <= ITEMS_AT_ONCE:
            return None
        if (parts := model.parts(encoded)) is None:
            return None
        vectors, extras = parts
        if vectors is not None:
            by_length = self._placed.by_length
            return best_of_products(users, vectors, extras, by_length, offered, barred, depth)
        assert extras is not None
        pool = best_of_rows(users, without(extras, barred, offered), depth)
        return pool._replace(sizes=np.count_nonzero(pool.scores > 0, axis=1).astype(np.int32))

    def _score_all(
        self, users: Array, encoded: Any, offered: Array, barred: Rows, depth: int
    ) -> Pool:
        pool, barred = None, barred.renumbered(renumbering(offered))
        for strip, items, scores in self._strips(encoded, np.flatnonzero(offered)):
            scores[_cells(barred, strip)[1]] = -np.inf
            if pool is None:
                pool = best_of_scores(users, scores, items, depth)
            else:
                found = best_of_scores(users, scores, items, depth, pool.floors())
                pool.merge(np.arange(len(users)), found)
        return pool or Pool.empty(users, depth)

    def _with_scores(self, rows: Rows, encoded: Any) -> Rows:
        wanted, columns = np.unique(rows.items, return_inverse=True)
        by_column = Rows(rows.starts, columns, rows.values, rows.positive)
        values = np.empty(len(columns), np.float32)
        for strip, _, scores in self._strips(encoded, wanted):
            inside, cells = _cells(by_column, strip)
            values[inside] = scores[cells]
        return rows.with_values(values)

    def _strips(self, encoded: Any, items: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Each stretch of the given items: its places, its items and their scores."""
        for first in range(0, len(items), ITEMS_AT_ONCE):
            strip = slice(first, first + ITEMS_AT_ONCE)
            some = items[strip].astype(np.int32)
            yield strip, some, self._placed.model.score(encoded, some)


def _cells(rows: Rows, strip: slice) -> tuple[Array, tuple[Array, Array]]:
    """Which rows have an item of the strip, and their places in its scores."""
    inside = (strip.start <= rows.items) & (rows.items < strip.stop)
    return inside, (rows.owners[inside], rows.items[inside] - strip.start)


class RowSource(Source):
    """Rows whose values are scores."""

    def __init__(self, scored: Rows, eligible: Array) -> None:
        self._scored = scored.where(eligible.take(scored.items)).highest_of_repeats()
        self._eligible = eligible
        self.serves = self._scored.lengths > 0

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        offered = self._eligible if mask is None else mask
        return best_of_rows(users, without(self._scored.take(users), barred, offered), depth)


class PopularSource(Source):
    """One ranking for everybody, or for each segment."""

    def __init__(self, ranking: Ranking, eligible: Array, segments: Array) -> None:
        """`segments` is (users,) int32, and -1 for a user who has none."""
        self.serves = np.ones(len(segments), bool)
        self._ranking, self._eligible, self._segments = ranking, eligible, segments

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        offered = np.array(self._eligible if mask is None else mask)
        return first_of(users, self._ranking, self._segments[users], offered, barred, depth)
