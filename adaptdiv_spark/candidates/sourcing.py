"""All that a plan needs to know of where candidates come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Ranking
from adaptdiv_spark.candidates.ranker import RankedSource, Ranker
from adaptdiv_spark.candidates.sources import (
    ModelSource,
    PlacedModel,
    PopularSource,
    RowSource,
    Source,
)
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.models.trending import TrendingModel, Trends
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.history import Users, decay
from adaptdiv_spark.users.rows import Rows


class Reasons(NamedTuple):
    """Why a model scored an item as it did for one user."""

    items: Array
    """The items of the history that add most to the score, the greatest first."""
    odds: dict[str, float]
    """For `ranked`: in plain words, what raises the odds most, and by what factor."""


@dataclass(frozen=True)
class Sourcing:
    """The item side of the candidates and of the fill. `training.sourcing_of` makes it."""

    eligible: Array
    popularity: Array
    """(items,) the number of users with a positive row."""
    model: PlacedModel | None = None
    """`None` where the users bring candidates of their own."""
    exclude: Literal["all", "positive", "none"] = "all"
    only_history: bool = False
    """Whether a user is offered only items of their own history."""
    half_life: tuple[float, Literal["days", "items"]] | None = None
    gives_probabilities: bool = False
    """Whether the scores of the first source are probabilities. Those of the fill never are."""
    fallback: Callable[[Rows], Source] | None = None
    """From a batch's profiles, a source to ask after the model and before the fill."""
    trends: Trends | None = None
    """Tonight's, where the model or the fill reads them."""
    fills_by_trends: bool = False
    ranker: Ranker | None = None

    @lazy
    def popular_items(self) -> Array:
        """The eligible items, the most popular first."""
        return self._by_popularity.items

    @property
    def is_new(self) -> Array:
        """(items,) bool: the items that have no positive row, or that the model lacks."""
        unscored = ~self.model.scored if self.model else False
        return ((self.popularity == 0) | unscored) & (not self.only_history)

    def candidates(self, batch: UserBatch) -> Source:
        """The model's scores, or those that the batch brings."""
        if self.model is None:
            return RowSource(batch.candidates or Rows.empty(len(batch.users.keys)), self.eligible)
        if isinstance(self.model.model, TrendingModel):
            return self._for_everybody(batch, self.trends)
        if self.ranker:
            return self._ranked(batch, self.ranker)
        only = batch.users.history if self.only_history else None
        return ModelSource(self.model, self._decayed(batch.users), self.eligible, only)

    def fill(self, batch: UserBatch) -> Source:
        """What continues a list whose candidates have run out."""
        return self._for_everybody(batch, self.trends if self.fills_by_trends else None)

    def reasons(self, user: UserBatch, items: Array) -> list[Reasons]:
        """For each of these items, why it scores as it does for a batch of one user."""
        if self.model is None:
            return [Reasons(items[:0], {}) for _ in items]
        odds = self._ranked(user, self.ranker).reasons(items) if self.ranker else [{}] * len(items)
        return list(map(Reasons, self.model.reasons(self._decayed(user.users), items), odds))

    def _ranked(self, batch: UserBatch, ranker: Ranker) -> RankedSource:
        users = self._decayed(batch.users)
        return RankedSource(ranker, users, batch.log, _segments(batch), self.only_history)

    def _for_everybody(self, batch: UserBatch, trends: Trends | None) -> Source:
        """By the trends of the users' segments, or without them by popularity."""
        history = batch.users.history
        segments = _segments(batch if trends else UserBatch(batch.users))
        if not self.only_history:
            ranking = self._by_trends if trends else self._by_popularity
            return PopularSource(ranking, self.eligible, segments)
        scores = self.popularity[history.items]
        if trends:
            scores = trends.scores(segments[history.owners], history.items)
        return RowSource(history.with_values(scores), self.eligible)

    @lazy
    def _by_popularity(self) -> Ranking:
        return Ranking.of(self.popularity, self.eligible)

    @lazy
    def _by_trends(self) -> Ranking:
        assert self.trends
        return Ranking.of(self.trends.counts[0], self.eligible, self.trends.extras)

    def _decayed(self, users: Users) -> Users:
        """The users with the weights that the model scores them by."""
        return Users(users.keys, decay(users.history, *self.half_life)) if self.half_life else users


def _segments(batch: UserBatch) -> Array:
    return (
        np.full(len(batch.users.keys), -1, np.int32) if batch.segments is None else batch.segments
    )
