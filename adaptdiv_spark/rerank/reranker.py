"""Makes the lists of one block: candidates, then deeper candidates, then popular fill."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.hashing import mix
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.rerank import greedy
from adaptdiv_spark.rerank.greedy import ItemSide, Lists, UserSide
from adaptdiv_spark.rerank.pools import Pool
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.rerank.sources import (
    ITEMS_AT_ONCE,
    ModelSource,
    PlacedModel,
    PopularSource,
    RowSource,
    Source,
)
from adaptdiv_spark.rerank.workspace import Workspace
from adaptdiv_spark.users.history import Users, decay
from adaptdiv_spark.users.profiles import Population, entropies, profiles_of
from adaptdiv_spark.users.rows import Rows

_SCORES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Plan:
    """All that a block needs besides its own users. It is broadcast."""

    rerank: Rerank
    """Gives the list length and the scalings. The rest comes with each call, as `SettingArrays`."""
    depth: int
    """The number of candidates."""
    exclude: Literal["all", "positive", "none"]
    only_history: bool
    """Whether a user is offered only items of their own history."""
    half_life: tuple[float, Literal["days", "items"]] | None
    seed: int
    model: PlacedModel | None
    """`None` where the blocks bring candidates of their own."""
    attributes: Attributes
    item_side: ItemSide
    population: Population
    in_catalogue: Array
    eligible: Array
    popularity: Array
    """(items,) the number of users with a positive row."""

    @cached_property
    def popular_items(self) -> Array:
        order = np.argsort(-self.popularity, kind="stable").astype(np.int32)
        return order[self.eligible[order]]


@dataclass(frozen=True)
class UserBatch:
    """The users of one block."""

    users: Users
    candidates: Rows | None = None
    blocked: Rows | None = None

    @classmethod
    def stack(cls, parts: Sequence["UserBatch"]) -> "UserBatch":
        candidates = [part.candidates for part in parts if part.candidates]
        blocked = [part.blocked for part in parts if part.blocked]
        others = (Rows.stack(rows) if rows else None for rows in (candidates, blocked))
        return cls(Users.stack([part.users for part in parts]), *others)

    def take(self, users: Array) -> "UserBatch":
        others = (rows and rows.take(users) for rows in (self.candidates, self.blocked))
        return UserBatch(self.users.take(users), *others)


class Reranker:
    """Lists for one batch, under any number of settings."""

    def __init__(self, plan: Plan, batch: UserBatch) -> None:
        self.plan, self.batch = plan, batch
        self.profiles = profiles_of(batch.users.history, plan.in_catalogue)
        self.entropy = entropies(self.profiles, plan.attributes)
        self.quadrants = plan.population.quadrants(self.profiles.lengths, self.entropy)
        self._memberships: dict[bool, Array] = {}

    def memberships(self, fuzzy: bool) -> Array:
        """(users, attributes, 4)."""
        if fuzzy not in self._memberships:
            scale = self.plan.rerank.fuzzy_scale if fuzzy else None
            found = self.plan.population.memberships(self.profiles.lengths, self.entropy, scale)
            self._memberships[fuzzy] = found
        return self._memberships[fuzzy]

    def weights(self, rerank: Rerank) -> Array:
        """(users, attributes) each user's ω."""
        if rerank.adaptation == "none":
            return np.ones(self.entropy.shape)
        return self.memberships(rerank.adaptation == "fuzzy") @ np.array(rerank.quadrant_weights)

    def first_pools(self) -> Iterator[Pool]:
        """One pool for each user, a few hundred users at a time. No setting changes them."""
        waiting = np.ones(self.profiles.users, bool)
        for source in self._sources:
            for users in self._batches(np.flatnonzero(waiting & source.serves)):
                yield self._pool(source, users, self._excluded.take(users))
            waiting &= ~source.serves

    def lists(
        self, settings: SettingArrays, pools: Iterable[Pool] | None = None, trace: bool = False
    ) -> Lists:
        """Every user's list under every setting.

        Pass `first_pools`, kept, to score only once. With only some of them, the other users' lists
        stay empty.
        """
        plan, count, length = self.plan, len(settings.objective), self.plan.rerank.count
        lists = Lists.empty(self.profiles.users, count, length, trace)
        kinds = (False, True) if (settings.adaptation == 1).any() else (False,)
        user_side = UserSide(
            mix(self.batch.users.keys, plan.seed),
            plan.population.shortness(self.profiles.lengths),
            self.profiles.starts,
            self.profiles.items.view(np.uint32),
            np.stack([self.memberships(fuzzy) for fuzzy in kinds]),
        )
        space = Workspace.allocate(plan.attributes, plan.depth + length, length, count)
        sides = (plan.attributes, plan.item_side, user_side, space)

        begun = np.zeros(self.profiles.users, bool)
        for pool in self.first_pools() if pools is None else pools:
            greedy.extend(lists, pool, settings, 0, count, *sides)
            begun[pool.users] = True
        for setting in map(int, np.flatnonzero((lists.sizes[begun] < length).any(axis=0))):
            for pool in self._further_pools(lists, begun, setting, settings.capped[setting]):
                greedy.extend(lists, pool, settings, setting, setting + 1, *sides)
        return lists

    def _further_pools(
        self, lists: Lists, begun: Array, setting: int, capped: bool
    ) -> Iterator[Pool]:
        """Pools for short lists. Each holds only items that the list can take, so lists grow."""
        for source in self._sources:
            has_more = source.serves & begun
            while (short := has_more & (lists.sizes[:, setting] < self.plan.rerank.count)).any():
                for users in self._batches(np.flatnonzero(short)):
                    barred = self._barred(users, lists.items[users, setting], capped)
                    pool = self._pool(source, users, barred)
                    has_more[users] = pool.sizes == self.plan.depth
                    yield pool

    def _barred(self, users: Array, held: Array, capped: bool) -> Rows:
        """Excluded items, those in the list, and those with a value that the list is full of."""
        items = len(self.plan.eligible)
        barred = Rows.of_padded(held).pattern(items)
        if capped and self.plan.item_side.caps.any():
            caps = np.repeat(self.plan.item_side.caps, np.diff(self.plan.attributes.first_values))
            full = barred @ self._holds
            full.data = (full.data == caps[full.indices]).astype(np.float32)
            full.eliminate_zeros()
            barred += full @ self._holds.T
        return Rows.of_pattern(barred + self._excluded.take(users).pattern(items))

    def _pool(self, source: Source, users: Array, barred: Rows) -> Pool:
        popular = source is self._sources[-1]
        scaled = popular or self.plan.rerank.scaling == "minmax"
        return source.pool(users, barred, self.plan.depth)._replace(popular=popular, scaled=scaled)

    def _batches(self, users: Array) -> Iterator[Array]:
        size = min(_SCORES_AT_ONCE // min(len(self.plan.eligible), ITEMS_AT_ONCE), 1024)
        return (users[first : first + size] for first in range(0, len(users), size))

    @cached_property
    def _holds(self) -> sparse.csr_matrix:
        return self.plan.attributes.matrix()

    @cached_property
    def _excluded(self) -> Rows:
        history, items = self.batch.users.history, len(self.plan.eligible)
        own = {
            "all": history,
            "positive": history.where(history.positive),
            "none": Rows.empty(history.users),
        }[self.plan.exclude]
        blocked = self.batch.blocked
        return Rows.of_pattern(own.pattern(items) + blocked.pattern(items)) if blocked else own

    @cached_property
    def _sources(self) -> tuple[Source, Source]:
        plan, users = self.plan, self.batch.users
        only = users.history if plan.only_history else None
        first: Source
        if plan.model is None:
            first = RowSource(self.batch.candidates or Rows.empty(len(users.keys)), plan.eligible)
        else:
            if plan.half_life:
                users = Users(users.keys, decay(users.history, *plan.half_life))
            first = ModelSource(plan.model, users, plan.eligible, only)
        if only:
            return first, RowSource(only.with_values(plan.popularity[only.items]), plan.eligible)
        return first, PopularSource(plan.popular_items, plan.popularity, len(users.keys))
