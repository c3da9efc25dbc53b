"""All that the re-ranker needs besides a batch of users."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.sources import PlacedModel, Source
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.rerank.gains import ItemSide
from adaptdiv_spark.rerank.settings import Rerank
from adaptdiv_spark.rules.registry import BARS
from adaptdiv_spark.rules.reserve import NewItems, Reserve
from adaptdiv_spark.rules.rule import Rule, UserBatch
from adaptdiv_spark.users.history import Users, decay
from adaptdiv_spark.users.profiles import Population
from adaptdiv_spark.users.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Plan:
    """It is shared with every block."""

    rerank: Rerank
    """Gives the list length and the scalings. The rest comes with each call, as `SettingArrays`."""
    depth: int
    """The number of candidates."""
    exclude: Literal["all", "positive", "none"] = "all"
    only_history: bool = False
    """Whether a user is offered only items of their own history."""
    half_life: tuple[float, Literal["days", "items"]] | None = None
    seed: int
    model: PlacedModel | None = None
    """`None` where the blocks bring candidates of their own."""
    attributes: Attributes
    item_side: ItemSide
    population: Population
    in_catalogue: Array
    eligible: Array = None
    popularity: Array = None
    """(items,) the number of users with a positive row."""
    rules: tuple[Rule, ...] = ()
    reserves: tuple[Reserve, ...] = ()
    serves: Callable[[Array], Array] | None = None
    """For an arm of an experiment: from users' keys, whether each is in the arm."""
    share: float = 1.0
    """About this share of the users is in it."""
    fallback: Callable[[Rows], Source] | None = None
    """From a batch's profiles, a source to ask after the model and before popular fill."""
    probabilities: bool = False
    """Whether each candidate's score is the probability that the user takes it."""

    sourcing: Sourcing | None = None
    read: Callable[[Any], UserBatch] | None = None
    """From a block, the batch of all its users as this plan sees them."""

    def __post_init__(self) -> None:  # until the callers have moved
        if self.sourcing:
            for name in ("eligible", "popularity", "model", "exclude", "only_history", "half_life"):
                object.__setattr__(self, name, getattr(self.sourcing, name))
            object.__setattr__(self, "probabilities", self.sourcing.gives_probabilities)

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        """Some bars hold in every plan."""
        return (*BARS, *self.rules)

    def decayed(self, users: Users) -> Users:
        """The users with the weights that the model scores them by."""
        return Users(users.keys, decay(users.history, *self.half_life)) if self.half_life else users

    @cached_property
    def popular_items(self) -> Array:
        order = np.argsort(-self.popularity, kind="stable").astype(np.int32)
        return order[self.eligible[order]]

    @cached_property
    def new_items(self) -> list[NewItems]:
        """For each reserve, its items that have no positive row or that the model lacks."""
        is_new = self.popularity == 0
        if self.model:
            is_new |= ~self.model.scored
        is_new &= not self.only_history and self.rerank.fill != "none"
        described = (self.attributes, self.item_side, self.popularity)
        return [NewItems.of(np.flatnonzero(r.members & is_new), *described) for r in self.reserves]
