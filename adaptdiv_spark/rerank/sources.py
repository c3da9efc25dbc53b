"""Where a pool comes from: a model, somebody else's candidates, or popularity."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.interface import Model
from adaptdiv_spark.rerank.pools import Pool, best_of_pools, best_of_rows, best_of_scores
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

ITEMS_AT_ONCE = 2**14
"""A larger catalogue is scored in strips, so that the scores stay in the processor's cache."""


class Source(Protocol):
    """Scores for the users of one block. It offers eligible items only."""

    serves: Array
    """(users,) bool."""

    def pool(self, users: Array, barred: Rows, depth: int) -> Pool:
        """The best items of these users, without the items that `barred` has for each."""


@dataclass(frozen=True)
class PlacedModel:
    """A model, and how its items stand among today's. Both are numbered in text order."""

    model: Model
    numbers: Array
    """(items,) the model's number for each item, or -1."""
    items: Array
    """(model's items,) the reverse, or -1."""


class ModelSource:
    def __init__(
        self, placed: PlacedModel, users: Users, eligible: Array, only: Rows | None
    ) -> None:
        """With `only`, each user is offered just the items that it has for them."""
        self._placed, self._only = placed, only
        offered = placed.model.known & (placed.items >= 0) & eligible[placed.items]
        self._bars = None if offered.all() else np.where(offered, 0, -np.inf).astype(np.float32)
        users = Users(users.keys, users.history.renumbered(placed.numbers))
        self.serves = placed.model.serves(users)
        self._row_of = np.cumsum(self.serves) - 1
        served = users if self.serves.all() else users.take(np.flatnonzero(self.serves))
        self._encoded = placed.model.encode(served) if self.serves.any() else np.empty(0)

    def pool(self, users: Array, barred: Rows, depth: int) -> Pool:
        items, strips = self._placed.items, self._strips(users, barred)
        if self._only is None:
            return best_of_pools(
                [best_of_scores(users, scores, items[strip], depth) for strip, scores in strips]
            )
        offered = self._only.take(users).renumbered(self._placed.numbers)
        values = np.empty(len(offered.items), np.float32)
        for strip, scores in strips:
            inside, cells = _cells(offered, strip)
            values[inside] = scores[cells]
        offered = offered.with_values(values).where(values > -np.inf).renumbered(items)
        return best_of_rows(users, offered, depth)

    def _strips(self, users: Array, barred: Rows) -> Iterator[tuple[slice, Array]]:
        """The scores of each stretch of the model's items, with -inf for those not offered."""
        encoded = self._encoded[self._row_of[users]]
        barred = barred.renumbered(self._placed.numbers)
        for first in range(0, len(self._placed.items), ITEMS_AT_ONCE):
            strip = slice(first, first + ITEMS_AT_ONCE)
            scores = self._placed.model.score(encoded, strip)
            scores[_cells(barred, strip)[1]] = -np.inf
            if self._bars is not None:
                scores += self._bars[strip]
            yield strip, scores


def _cells(rows: Rows, strip: slice) -> tuple[Array, tuple[Array, Array]]:
    """Which rows have an item of the strip, and their places in its scores."""
    inside = (strip.start <= rows.items) & (rows.items < strip.stop)
    return inside, (rows.owners[inside], rows.items[inside] - strip.start)


class RowSource:
    """Rows whose values are scores."""

    def __init__(self, scored: Rows, eligible: Array) -> None:
        scored = scored.where(eligible.take(scored.items))
        self._scored = scored.highest_of_repeats()
        self._items = len(eligible)
        self.serves = self._scored.lengths > 0

    def pool(self, users: Array, barred: Rows, depth: int) -> Pool:
        scored = self._scored.take(users)
        out = np.zeros((len(users), self._items), bool)
        out[barred.owners, barred.items] = True
        return best_of_rows(users, scored.where(~out[scored.owners, scored.items]), depth)


class PopularSource:
    def __init__(self, ranked: Array, popularity: Array, users: int) -> None:
        """`ranked` holds the eligible items, most popular first."""
        self.serves = np.ones(users, bool)
        self._ranked, self._scores = ranked, popularity[ranked].astype(np.float32)
        self._place_of = np.full(len(popularity), -1, np.int32)
        self._place_of[ranked] = np.arange(len(ranked))

    def pool(self, users: Array, barred: Rows, depth: int) -> Pool:
        barred = barred.renumbered(self._place_of)
        reach = min(len(self._ranked), depth + barred.lengths.max(initial=0))
        barred = barred.where(barred.items < reach)
        scores = np.tile(self._scores[:reach], (len(users), 1))
        scores[barred.owners, barred.items] = -np.inf
        return best_of_scores(users, scores, self._ranked, depth)
