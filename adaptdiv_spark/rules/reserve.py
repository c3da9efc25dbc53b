"""`rules.reserve`: places kept for some items, and how an item with no history finds its users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool, best_of_scores
from adaptdiv_spark.candidates.sources import Source
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.rerank.gains import ItemSide, gumbel
from adaptdiv_spark.rerank.lists import RESERVED
from adaptdiv_spark.rules.eligible import eligible_items, items_meeting
from adaptdiv_spark.rules.rule import Columns, Rule, UserBatch
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.rows import Rows

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config
    from adaptdiv_spark.dataset.dataset import Dataset
    from adaptdiv_spark.rerank.plan import Plan

MAX_RESERVES = 16
NOISE = 0.1
"""On a new item's fit, which spans 0 to 1. It shares the users out among items that fit alike."""
_KEPT_PRODUCTS = 2**20


class ReserveSettings(Section):
    """Places in each list for certain items: pins, new items, or "at least one of these"."""

    where: str = Field(min_length=1)
    """A Spark SQL condition on the catalogue's columns: `"age_days < 30"`."""
    count: PositiveInt = 1
    """The least number of such items in a list, where the user may have that many. With `ranks`,
    the default is their number."""
    ranks: list[PositiveInt] = []
    """The ranks that such items take. Without any, a list that lacks them ends with them."""

    @model_validator(mode="before")
    @classmethod
    def _count_follows_ranks(cls, keys: Any) -> Any:
        ranks = keys.get("ranks") if isinstance(keys, dict) else None
        return {"count": len(ranks), **keys} if ranks and isinstance(ranks, list) else keys

    @model_validator(mode="after")
    def _ranks_fit_the_count(self) -> Self:
        if len(self.ranks) > self.count:
            raise ValueError(f"{len(self.ranks)} ranks need a count of as many; raise count")
        return self


class Reserve(NamedTuple):
    members: Array
    """(items,) bool: the eligible items that meet its condition."""
    least: int
    """How many of them a list is to hold."""
    places: tuple[int, ...] = ()
    """Where they stand, from 0."""

    def holds(self, lists: Array) -> Array:
        """Which places of (users, length) lists have one of its items."""
        return np.append(self.members, False).take(lists)

    def is_met(self, lists: Array) -> Array:
        """(users,) bool."""
        holds = self.holds(lists)
        return (holds.sum(axis=1) >= self.least) & holds[:, list(self.places)].all(axis=1)

    def lacking(self, lists: Array) -> Array:
        """(users,) how many more of its items each list needs."""
        return np.maximum(self.least - self.holds(lists).sum(axis=1), 0)


@dataclass(frozen=True)
class Reserves(Rule):
    """The re-ranker fills the places of the plan's `reserves`. This counts how that went."""

    name = "reserve"
    conditions: tuple[str, ...]
    reserves: tuple[Reserve, ...]

    class Settings(Section):
        reserve: list[ReserveSettings] = Field([], max_length=MAX_RESERVES)
        """Write `[[rules.reserve]]` above each reserve."""

    @classmethod
    def check_config(cls, config: "Config") -> None:
        wanted, length = config.rules.reserve, config.rerank.count
        ranks = [rank for one in wanted for rank in one.ranks]
        if twice := [rank for rank in ranks if ranks.count(rank) > 1]:
            raise ValueError(
                f"rules.reserve names rank {twice[0]} twice; give each rank to one reserve"
            )
        if (needed := max([sum(one.count for one in wanted), *ranks])) > length:
            raise ValueError(
                f"rules.reserve needs lists of {needed}, but rerank.count is {length}; reserve "
                "fewer or earlier places, or raise rerank.count"
            )

    @classmethod
    def columns(cls, config: "Config") -> Columns:
        numbered = enumerate(config.rules.reserve)
        return Columns({f"rules.reserve.{n}.where": (one.where, "flag") for n, one in numbered})

    @classmethod
    def check(cls, dataset: "Dataset", config: "Config") -> None:
        cap = config.exposure.max_share
        if not cap or config.rules.match:  # with `match`, a reserve may be for few users
            return
        for wanted, reserve in zip(config.rules.reserve, reserves_of(dataset, config), strict=True):
            items = int(reserve.members.sum())
            if items and (share := min(reserve.least / items, 1)) > cap:
                raise InputError(
                    f"exposure.max_share = {cap:g} and the reserve for {wanted.where!r} cannot "
                    f"both hold: its {items:,} items would each be in {share:.3g} of the lists. "
                    "Raise the cap, or widen the reserve."
                )

    @classmethod
    def of(cls, dataset: "Dataset", config: "Config") -> Self | None:
        conditions = tuple(one.where for one in config.rules.reserve)
        return cls(conditions, reserves_of(dataset, config)) if conditions else None

    def counts(self, batch: UserBatch, lists: Array, sources: Array) -> dict[str, Array]:
        served, items = (lists >= 0).any(axis=1), len(self.reserves[0].members)
        return {
            "exposure": np.bincount(lists[lists >= 0], minlength=items),
            "unmet": np.array([np.sum(served & ~one.is_met(lists)) for one in self.reserves]),
            "reserved": np.array(
                [np.sum(sources == RESERVED + n) for n in range(len(self.reserves))]
            ),
        }

    def summary(self, counts: dict[str, Array], plan: "Plan", notes: list[str]) -> Any:
        entries = []
        for number, condition in enumerate(self.conditions):
            exposure = counts["exposure"][self.reserves[number].members]
            unmet = int(counts["unmet"][number])
            entries.append(
                {
                    "where": condition,
                    "items": len(exposure),
                    "new_items": len(plan.new_items[number].items),
                    "items_served": int(np.count_nonzero(exposure)),
                    "places": int(exposure.sum()),
                    "places_reserved": int(counts["reserved"][number]),
                    "top_item_share": float(exposure.max(initial=0) / max(exposure.sum(), 1)),
                    "lists_unmet": unmet,
                }
            )
            if unmet:
                notes.append(
                    f"{unmet:,} lists do not meet the reserve for {condition!r}: their users may "
                    f"get too few of its {len(exposure):,} items."
                )
        return entries


def reserves_of(dataset: "Dataset", config: "Config") -> tuple[Reserve, ...]:
    return tuple(
        Reserve(
            eligible_items(dataset, config)
            & items_meeting(dataset, config, "rules.reserve.where", one.where),
            one.count,
            tuple(rank - 1 for rank in one.ranks),
        )
        for one in config.rules.reserve
    )


def last_places(among: Array, counts: Array) -> Array:
    """So many of the last places that each row of `among` marks."""
    return among & (np.cumsum(among[:, ::-1], axis=1)[:, ::-1] <= counts[:, None])


def places_to_keep(reserves: Sequence[Reserve], lists: Array, reserved: Array) -> Array:
    """The `reserved` places, and the first others that count towards a reserve."""
    kept = reserved.copy()
    for reserve in reserves:
        holds = reserve.holds(lists)
        lacking, others = reserve.least - (holds & kept).sum(axis=1), holds & ~kept
        kept |= others & (np.cumsum(others, axis=1) <= lacking[:, None])
    return kept


class NewItems(NamedTuple):
    """Items that no model can score, described by their attributes."""

    items: Array
    keys: Array
    values: sparse.csr_matrix
    """(all items, values) for the values that new items have. The product of two rows is the sum
    over attributes of importance times the cosine of the items' values."""
    holders: sparse.csr_matrix
    """(values, new items): their rows of `values`, transposed."""
    usual: Array
    """(new items,) that product's mean over all users' profiles."""
    products: Array | None
    """(all items, new items) those products, if they are few enough to keep."""

    @classmethod
    def of(
        cls, items: Array, attributes: Attributes, item_side: ItemSide, popularity: Array
    ) -> "NewItems":
        values = attributes.matrix().tocoo()
        owners = np.searchsorted(attributes.first_values, values.col, "right") - 1
        values.data = np.sqrt(item_side.importance[owners] / attributes.sizes[owners, values.row])
        values = values.tocsr()
        values = values[:, np.unique(values[items].indices)]
        holders = values[items].T.tocsr()
        usual = popularity / max(popularity.sum(), 1) @ values @ holders
        few = values.shape[0] * len(items) <= _KEPT_PRODUCTS
        products = (values @ holders).toarray() if few else None
        return cls(items.astype(np.int32), item_side.keys[items], values, holders, usual, products)

    def summed_over(self, profiles: Rows) -> Array:
        """(users, new items) the products with each profile's items."""
        held = profiles.pattern(self.values.shape[0])
        if self.products is not None:
            return held @ self.products
        return (held @ self.values @ self.holders).toarray()


class NewItemSource(Source):
    """Gives each user the new items that fit their profile better than they fit everybody's.

    An item that suits all users alike so has no advantage, and cannot take every place.
    """

    def __init__(self, new: NewItems, profiles: Rows, keys: Array) -> None:
        self.serves = np.ones(profiles.users, bool)
        self._new, self._profiles, self._keys = new, profiles, keys
        self._column_of = np.full(new.values.shape[0], -1, np.int32)
        self._column_of[new.items] = np.arange(len(new.items))

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        new, profiles = self._new, self._profiles.take(users)
        sums = new.summed_over(profiles)
        scores = np.empty(sums.shape, np.float32)
        _fit(sums, profiles.lengths, new.usual, self._keys[users], new.keys, scores)
        barred = barred.renumbered(self._column_of)
        scores[barred.owners, barred.items] = -np.inf
        if mask is not None:
            scores += np.where(mask[new.items], np.float32(0), np.float32(-np.inf))
        return best_of_scores(users, scores, new.items, depth)


@kernel
def _fit(
    sums: Array, lengths: Array, usual: Array, keys: Array, item_keys: Array, scores: Array
) -> None:
    """Each profile's mean similarity less the usual one, min-max scaled, with seeded noise."""
    for row in range(len(sums)):
        fit, low, high = sums[row], np.inf, -np.inf
        each, has_profile = 1 / max(lengths[row], 1), lengths[row] > 0
        for column in range(len(fit)):
            value = fit[column] = fit[column] * each - usual[column] * has_profile
            low, high = min(low, value), max(high, value)
        scale = 1 / (high - low) if high - low > 1e-9 else 0.0
        for column in range(len(fit)):
            noise = NOISE * gumbel(keys[row], item_keys[column])
            scores[row, column] = (fit[column] - low) * scale + noise
