"""All that a plan needs to know of where candidates come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.sources import (
    ModelSource,
    PlacedModel,
    PopularSource,
    RowSource,
    Source,
)
from adaptdiv_spark.lazy import lazy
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

    @lazy
    def popular_items(self) -> Array:
        """The eligible items, the most popular first."""
        order = np.argsort(-self.popularity, kind="stable").astype(np.int32)
        return order[self.eligible[order]]

    @property
    def is_new(self) -> Array:
        """(items,) bool: the items that have no positive row, or that the model lacks."""
        unscored = ~self.model.scored if self.model else False
        return ((self.popularity == 0) | unscored) & (not self.only_history)

    def candidates(self, batch: UserBatch) -> Source:
        """The model's scores, or those that the batch brings."""
        if self.model is None:
            return RowSource(batch.candidates or Rows.empty(len(batch.users.keys)), self.eligible)
        only = batch.users.history if self.only_history else None
        return ModelSource(self.model, self._decayed(batch.users), self.eligible, only)

    def fill(self, batch: UserBatch) -> Source:
        """What continues a list whose candidates have run out."""
        history = batch.users.history
        if self.only_history:
            return RowSource(history.with_values(self.popularity[history.items]), self.eligible)
        return PopularSource(self.popular_items, self.popularity, history.users)

    def reasons(self, user: UserBatch, items: Array) -> list[Reasons]:
        """For each of these items, why it scores as it does for a batch of one user."""
        if self.model is None:
            return [Reasons(items[:0], {}) for _ in items]
        return [Reasons(own, {}) for own in self.model.reasons(self._decayed(user.users), items)]

    def _decayed(self, users: Users) -> Users:
        """The users with the weights that the model scores them by."""
        return Users(users.keys, decay(users.history, *self.half_life)) if self.half_life else users
