"""The pools that a batch's lists are picked from: which source, for whom, without which items."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.candidates.sources import ITEMS_AT_ONCE, Source
from adaptdiv_spark.hashing import mix, uniform
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rules.reserve import NewItemSource
from adaptdiv_spark.rules.rule import Rule, UserBatch
from adaptdiv_spark.users.rows import Rows

_SCORES_AT_ONCE = 2**21
_MASK_BYTES = 2**24
_BARS_AT_ONCE = 2**21
_COMMON_VALUES = 32
"""A value is common if more than one in so many items have it."""


class Tier(NamedTuple):
    """A source, and the terms on which it is asked. A user's tiers are tried in order."""

    source: Source
    serves: Array
    """(users,) bool."""
    depth: int
    among: Array | None = None
    """(items,) bool: the only items to offer."""
    at_once: int = 1024
    """The most users in a pool."""


class Supply:
    """Every pool is cut after the bars: the user's history, and those of the rules."""

    def __init__(self, plan: Plan, batch: UserBatch, profiles: Rows) -> None:
        self._plan, self._batch, self._profiles = plan, batch, profiles
        self._items = len(plan.eligible)
        self._masks: dict[int, Array] = {}

    @lazy
    def main(self) -> list[Tier]:
        """The candidates, then popular fill."""
        plan, sourcing = self._plan, self._plan.sourcing
        sources = [sourcing.candidates(self._batch)]
        if sourcing.fallback:
            sources.append(sourcing.fallback(self._profiles))
        if plan.rerank.fill != "none":
            sources.append(sourcing.fill(self._batch))
        at_once = min(_SCORES_AT_ONCE // min(self._items, ITEMS_AT_ONCE), 1024)
        return [Tier(one, one.serves, plan.depth, None, at_once) for one in sources]

    @lazy
    def reserved(self) -> list[list[Tier]]:
        """Each reserve's tiers. Its new items come first for their share of the users."""
        plan, found = self._plan, []
        for number, (reserve, new) in enumerate(zip(plan.reserves, plan.new_items, strict=True)):
            members, known = int(reserve.members.sum()), reserve.members.copy()
            known[new.items] = False
            depth = max(min(-(-plan.depth * reserve.least // plan.rerank.count), members), 1)
            at_once = int(np.clip(_SCORES_AT_ONCE // max(members, 1), 16, 8192))
            # Somebody else's candidates can have a score for an item with no history.
            modelled = known if plan.sourcing.model else reserve.members
            masks = (modelled, *[known] * (len(self.main) - 1))
            tiers = [
                tier._replace(depth=depth, among=among, at_once=max(at_once, tier.at_once))
                for tier, among in zip(self.main, masks, strict=True)
                if among.any()
            ]
            if len(new.items):
                keys = mix(mix(self._batch.users.keys, plan.seed), number + 1)
                drawn = uniform(keys, 0) < len(new.items) / members
                source = NewItemSource(new, self._profiles, keys)
                first, last = (Tier(source, who, depth, None, at_once) for who in (drawn, ~drawn))
                tiers = [first, *tiers, last]
            found.append(tiers)
        return found

    def first_pools(self, tiers: list[Tier], waiting: Array) -> Iterator[Pool]:
        """One pool for each of the users that `waiting` marks, from their first tier."""
        for tier in tiers:
            for users in self._batches(tier, waiting & tier.serves):
                yield self._pool(tier, users, self._barred.take(users))
            waiting = waiting & ~tier.serves

    def further_pools(self, tier: Tier, short: Array, lists: Array) -> Iterator[Pool]:
        """Pools that hold only items which these users' (users, length) lists can still take."""
        for users in self._batches(tier, short):
            listed = Rows.of_padded(lists[users]).pattern(self._items)
            barred = listed + self._barred.take(users).pattern(self._items)
            if not self._plan.item_side.caps.any():
                yield self._pool(tier, users, Rows.of_pattern(barred))
                continue
            for rows, capped, among in self._capped(listed, tier.among):
                bars = Rows.of_pattern(barred[rows] + capped)
                yield self._pool(tier._replace(among=among), users[rows], bars)

    def _capped(
        self, listed: sparse.csr_matrix, among: Array | None
    ) -> Iterator[tuple[Array, sparse.csr_matrix, Array | None]]:
        """Some rows of the lists, and the items that their caps bar: by row, and as a mask.

        The items of a common value are too many to list for each user. So the users whose lists
        are full of the same common values go together, and share a mask without those items.
        """
        plan, holders = self._plan, self._holders
        caps = np.repeat(plan.item_side.caps, np.diff(plan.attributes.first_values))
        full, sizes = listed @ self._holds, np.diff(holders.indptr)
        full.data = (full.data == caps[full.indices]).astype(np.float32)
        full.eliminate_zeros()
        is_common = sizes > max(ITEMS_AT_ONCE, self._items / _COMMON_VALUES)
        common, rare = full[:, is_common].toarray() > 0, full.multiply(~is_common).tocsr()
        rare.eliminate_zeros()
        kinds, kind_of = np.unique(common, axis=0, return_inverse=True)
        for number, kind in enumerate(kinds):
            rows, mask = np.flatnonzero(kind_of.ravel() == number), among
            if kind.any():
                mask = np.ones(self._items, bool) if among is None else among.copy()
                mask[holders[np.flatnonzero(is_common)[kind]].indices] = False
            turns = np.cumsum(rare[rows] @ sizes) // _BARS_AT_ONCE
            for some in np.split(rows, np.flatnonzero(np.diff(turns)) + 1):
                yield some, rare[some] @ holders, mask

    def _pool(self, tier: Tier, users: Array, barred: Rows) -> Pool:
        scaled = tier.source is not self.main[0].source
        masks = [mask for mask in (self._mask(users[0]), tier.among) if mask is not None]
        mask = reduce(np.logical_and, masks) if masks else None
        popular = self._plan.rerank.fill != "none" and tier.source is self.main[-1].source
        pool = tier.source.pool(users, barred, tier.depth, mask)
        return pool._replace(popular=popular, scaled=scaled)

    def _batches(self, tier: Tier, marked: Array) -> Iterator[Array]:
        """The users of a batch are of one group."""
        users = np.flatnonzero(marked)
        parts = [users]
        if self._groups is not None:
            users = users[np.argsort(self._groups[users], kind="stable")]
            parts = np.split(users, np.flatnonzero(np.diff(self._groups[users])) + 1)
        for part in parts:
            for first in range(0, len(part), tier.at_once):
                yield part[first : first + tier.at_once]

    def _mask(self, user: int) -> Array | None:
        """(items,) what the user's group is allowed."""
        if self._groups is None:
            return None
        if (group := self._groups[user]) not in self._masks:
            if len(self._masks) * self._items > _MASK_BYTES:
                self._masks.clear()
            masks = [rule.allowed(self._batch, user) for rule, _ in self._grouping_rules]
            self._masks[group] = np.logical_and.reduce(masks)
        return self._masks[group]

    @lazy
    def _grouping_rules(self) -> list[tuple[Rule, Array]]:
        keyed = [(rule, rule.group_keys(self._batch)) for rule in self._plan.rules]
        return [(rule, keys) for rule, keys in keyed if keys is not None]

    @lazy
    def _groups(self) -> Array | None:
        """(users,) numbered from 0. Users of one group are allowed the same items."""
        keys = [keys for _, keys in self._grouping_rules]
        return np.unique(reduce(mix, keys), return_inverse=True)[1] if keys else None

    @lazy
    def _barred(self) -> Rows:
        history = self._batch.users.history
        own = {
            "all": history,
            "positive": history.where(history.positive),
            "none": Rows.empty(history.users),
        }[self._plan.sourcing.exclude]
        found = (rule.barred(self._batch) for rule in self._plan.all_rules)
        others = [rows.pattern(self._items) for rows in found if rows and len(rows.items)]
        return Rows.of_pattern(sum(others, own.pattern(self._items))) if others else own

    @lazy
    def _holds(self) -> sparse.csr_matrix:
        return self._plan.attributes.matrix()

    @lazy
    def _holders(self) -> sparse.csr_matrix:
        return self._holds.T.tocsr()
