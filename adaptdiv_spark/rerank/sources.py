"""Where a pool comes from: a model, somebody else's candidates, or popularity."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.interface import Model
from adaptdiv_spark.rerank.pools import Pool, best_of_rows, best_of_scores
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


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
        scores = self._placed.model.score(self._encoded[self._row_of[users]])
        barred = barred.renumbered(self._placed.numbers)
        scores[barred.owners, barred.items] = -np.inf
        if self._bars is not None:
            scores += self._bars
        if self._only is None:
            return best_of_scores(users, scores, self._placed.items, depth)
        offered = self._only.take(users).renumbered(self._placed.numbers)
        offered = offered.with_values(scores[offered.owners, offered.items])
        offered = offered.where(offered.values > -np.inf).renumbered(self._placed.items)
        return best_of_rows(users, offered, depth)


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
