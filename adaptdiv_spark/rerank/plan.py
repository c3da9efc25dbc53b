"""All that the re-ranker needs besides a batch of users."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.rerank.gains import ItemSide
from adaptdiv_spark.rerank.settings import Rerank
from adaptdiv_spark.rules.registry import BARS
from adaptdiv_spark.rules.reserve import NewItems, Reserve
from adaptdiv_spark.rules.rule import Rule
from adaptdiv_spark.users.profiles import Population

if TYPE_CHECKING:
    from adaptdiv_spark.dataset.block import BatchReader


@dataclass(frozen=True, kw_only=True)
class Plan:
    """It is shared with every block."""

    rerank: Rerank
    """Gives the list length and the scalings. The rest comes with each call, as `SettingArrays`."""
    depth: int
    """The number of candidates."""
    seed: int
    sourcing: Sourcing
    attributes: Attributes
    item_side: ItemSide
    population: Population
    in_catalogue: Array
    rules: tuple[Rule, ...] = ()
    reserves: tuple[Reserve, ...] = ()
    read: "BatchReader | None" = None
    """From a block, the batch of all its users as this plan sees them."""
    serves: Callable[[Array], Array] | None = None
    """For an arm of an experiment: from users' keys, whether each is in the arm."""
    share: float = 1.0
    """About this share of the users is in it."""

    @property
    def eligible(self) -> Array:
        return self.sourcing.eligible

    @property
    def probabilities(self) -> bool:
        """Whether each candidate's score is the probability that the user takes it."""
        return self.sourcing.gives_probabilities

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        """Some bars hold in every plan."""
        return (*BARS, *self.rules)

    @cached_property
    def new_items(self) -> list[NewItems]:
        """For each reserve, its items that have no positive row or that the model lacks."""
        is_new = self.sourcing.is_new & (self.rerank.fill != "none")
        described = (self.attributes, self.item_side, self.sourcing.popularity)
        return [NewItems.of(np.flatnonzero(r.members & is_new), *described) for r in self.reserves]
