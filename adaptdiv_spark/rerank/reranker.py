"""Makes the lists of a batch of users: reserved ranks, candidates, then popular fill."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.candidates.supply import Offer, Supply
from adaptdiv_spark.hashing import mix
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.rerank import greedy
from adaptdiv_spark.rerank.gains import UserSide
from adaptdiv_spark.rerank.lists import MODEL, POPULAR, RESERVED, Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.rerank.workspace import Workspace
from adaptdiv_spark.rules.reserve import last_places, places_to_keep
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.profiles import entropies, profiles_of
from adaptdiv_spark.users.rows import Rows

__all__ = ["BatchReranker", "Plan", "Reranker", "UserBatch"]

_CANDIDATES_AT_ONCE = 2**20
_FEWEST_TOGETHER = 7
"""From this many settings on, it pays to compare a user's candidates once for them all."""


class BatchReranker:
    """Lists for one batch, under any number of settings."""

    def __init__(self, plan: Plan, batch: UserBatch) -> None:
        self.plan, self.batch = plan, batch
        self.profiles = profiles_of(batch.users.history, plan.in_catalogue)
        self.entropy = entropies(self.profiles, plan.attributes)
        self.quadrants = plan.population.quadrants(self.profiles.lengths, self.entropy)
        self.supply = Supply(plan, batch, self.profiles)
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
        return self.supply.first_pools(self.supply.main, np.ones(self.profiles.users, bool))

    def lists(
        self, settings: SettingArrays, pools: Iterable[Pool] | None = None, trace: bool = False
    ) -> Lists:
        """Every user's list under every setting.

        Pass `first_pools`, kept, to score only once. With only some of them, the other users' lists
        stay empty.
        """
        filler = _Filler(self, settings, trace)
        pools = self.first_pools() if pools is None else pools
        if self.plan.reserves:
            for some in _in_turns(pools):
                filler.fill_with_reserves(some)
        else:
            filler.fill(pools, range(len(settings.objective)))
        return filler.lists

    def user_side(self, fuzzy: bool) -> UserSide:
        plan, kinds = self.plan, (False, True) if fuzzy else (False,)
        return UserSide(
            mix(self.batch.users.keys, plan.seed),
            plan.population.shortness(self.profiles.lengths),
            self.profiles.starts,
            self.profiles.items.view(np.uint32),
            np.stack([self.memberships(kind) for kind in kinds]),
            *self._rule_gains,
        )

    @lazy
    def _rule_gains(self) -> tuple[Array, Array, Array, Array]:
        rules, items = self.plan.rules, len(self.plan.eligible)
        by_item = [gains for rule in rules if (gains := rule.item_gains()) is not None]
        by_user = [own for rule in rules if (own := rule.user_gains(self.batch))]
        rows = _merged(by_user) if by_user else Rows.empty(self.profiles.users)
        everybody = sum(by_item, np.zeros(items if by_item or by_user else 0))
        return everybody, rows.starts, rows.items.view(np.uint32), rows.values.astype(float)


Reranker = BatchReranker


class _Filler:
    """One set of lists, while the greedy loop fills them from pool after pool."""

    def __init__(self, reranker: BatchReranker, settings: SettingArrays, trace: bool) -> None:
        plan, count = reranker.plan, len(settings.objective)
        self._supply, self._settings, length = reranker.supply, settings, plan.rerank.count
        self._plan = plan
        self.lists = Lists.empty(reranker.profiles.users, count, length, trace)
        users = reranker.user_side(fuzzy=bool((settings.adaptation == 1).any()))
        slots = plan.depth + length
        space = Workspace.allocate(plan.attributes, slots, length, count, users.item_gains)
        self._sides = (plan.attributes, plan.item_side, users, space)
        self._kept: dict[int, list[Pool]] = {}
        """The reserves' first pools for the present users, where several settings need them."""
        reserves = [pair for pair in enumerate(plan.reserves) if pair[1].members.any()]
        # A small reserve goes first, so that a wider one does not take its items or their caps.
        self._reserves = dict(sorted(reserves, key=lambda pair: pair[1].members.sum()))

    def fill(self, pools: Iterable[Pool], settings: range) -> None:
        """Fill the empty places from the users' first pools, and then from further ones."""
        begun = np.zeros(len(self.lists.sizes), bool)
        step = len(settings) if len(settings) >= _FEWEST_TOGETHER else 1
        for pool in pools:
            begun[pool.users] = True
            for first in settings[::step]:
                self._extend(pool, None, first, first + step)
        sizes = self.lists.sizes[begun, settings.start : settings.stop]
        for number in np.flatnonzero((sizes < self.lists.items.shape[2]).any(axis=0)):
            self._fill_further(self._supply.main, begun, None, settings[number])

    def fill_with_reserves(self, pools: Sequence[Pool]) -> None:
        """Fill the reserved ranks, then the other places, and mend lists that lack a reserve."""
        lists, users = self.lists, np.concatenate([pool.users for pool in pools])
        self._kept = {}
        if len(self._settings.objective) > 1:
            self._kept = {
                n: list(self._reserve_pools(n, self._marked(users))) for n in self._reserves
            }
        for setting in range(len(self._settings.objective)):
            for number, reserve in self._reserves.items():
                if reserve.places:
                    places = np.isin(np.arange(lists.items.shape[2]), reserve.places)
                    self._reserve(number, users, places, setting)
            self.fill(pools, range(setting, setting + 1))
            self._mend(pools, users, setting)
            lists.close_gaps(users[lists.sizes[users, setting] < lists.items.shape[2]], setting)

    def _mend(self, pools: Sequence[Pool], users: Array, setting: int) -> None:
        """Where a list lacks a reserve's items, give them its last places.

        If the earlier picks leave them no room under the caps, they come first and those are picked
        again. Items that already count towards a reserve stay where they are.
        """
        items, sources = self.lists.items[:, setting], self.lists.sources[:, setting]
        unranked = {n: one for n, one in self._reserves.items() if one.least > len(one.places)}
        for afresh in (False, True):
            lacking = sum(reserve.lacking(items[users]) for reserve in unranked.values())
            if not len(users := users[np.flatnonzero(lacking)]):
                return
            kept = places_to_keep(list(unranked.values()), items[users], sources[users] >= RESERVED)
            for number, reserve in unranked.items():
                places = last_places(~kept, reserve.lacking(np.where(kept, items[users], -1)))
                items[users] = np.where(~kept if afresh else places, -1, items[users])
                self._reserve(number, users, places, setting)
                kept |= places & (items[users] >= 0)
        self.fill(_only(pools, self._marked(users)), range(setting, setting + 1))

    def _reserve(self, number: int, users: Array, places: Array, setting: int) -> None:
        """Fill these places, (users, length) or (length,) bool, with the reserve's items."""
        items, sources = self.lists.items[:, setting], self.lists.sources[:, setting]
        source = RESERVED + number
        sources[users] = np.where(places, source, sources[users])
        wanting = self._marked(users[np.broadcast_to(places, (len(users), items.shape[1])).any(1)])
        for pool in self._reserve_pools(number, wanting):
            self._extend(pool, source, setting, setting + 1)
        self._fill_further(self._supply.reserved[number], wanting, source, setting)
        sources[users] *= items[users] >= 0

    def _reserve_pools(self, number: int, marked: Array) -> Iterator[Pool]:
        if number in self._kept:
            return _only(self._kept[number], marked)
        return self._supply.first_pools(self._supply.reserved[number], marked)

    def _fill_further(
        self, offers: Sequence[Offer], marked: Array, source: int | None, setting: int
    ) -> None:
        """Go through the offers until no place is open, or they have no item that fits."""
        items, sources = self.lists.items[:, setting], self.lists.sources[:, setting]
        short = np.flatnonzero(marked)
        for offer in offers:
            has_more = offer.serves.copy()
            while True:
                is_open = items[short] < 0
                short = short[(is_open & (sources[short] == source) if source else is_open).any(1)]
                if not (asking := has_more & self._marked(short)).any():
                    break
                for pool in self._supply.further_pools(offer, asking, items, True):
                    has_more[pool.users] = pool.sizes == offer.depth
                    self._extend(pool, source, setting, setting + 1)

    def _extend(self, pool: Pool, source: int | None, first: int, last: int) -> None:
        source = source or (POPULAR if pool.popular else MODEL)
        scaling = scaling_of(pool, self._plan, self._settings.mean_score[first])
        greedy.extend(self.lists, pool, scaling, source, self._settings, first, last, *self._sides)

    def _marked(self, users: Array) -> Array:
        marked = np.zeros(len(self.lists.sizes), bool)
        marked[users] = True
        return marked


def scaling_of(pool: Pool, plan: Plan, mean_score: float) -> Array:
    """(rows, 3) `low`, `scale` and `floor`: relevance is `floor + (score - low) * scale`."""
    how, scaling = plan.rerank.scaling_for(plan.probabilities), np.zeros((len(pool.users), 3))
    if how != "minmax" and not pool.scaled:
        scaling[:, 1] = 1 / mean_score
    elif how == "mean" and pool.popular:
        # Counts are in proportion to probabilities, so fill loses no more than other lists do.
        best = pool.scores[:, : plan.rerank.count]
        filled = np.arange(best.shape[1]) < pool.sizes[:, None]
        total = best.sum(axis=1, where=filled)
        np.divide(filled.sum(axis=1), total, out=scaling[:, 1], where=total > 0)
    else:
        scaling[:, 0] = pool.scores[np.arange(len(pool.users)), np.maximum(pool.sizes - 1, 0)]
        span = pool.scores[:, 0] - scaling[:, 0]
        np.divide(1, span, out=scaling[:, 1], where=span > 0)
        scaling[:, 2] = span <= 0
    return scaling


def _only(pools: Iterable[Pool], marked: Array) -> Iterator[Pool]:
    for pool in pools:
        rows = marked[pool.users]
        yield pool if rows.all() else pool.take(rows)


def _in_turns(pools: Iterable[Pool]) -> Iterator[list[Pool]]:
    """As many pools at a time as may be kept in memory."""
    turn: list[Pool] = []
    for pool in pools:
        turn.append(pool)
        if sum(one.items.size for one in turn) >= _CANDIDATES_AT_ONCE:
            yield turn
            turn = []
    if turn:
        yield turn


def _merged(parts: Sequence[Rows]) -> Rows:
    """Each user's rows of all the parts."""
    if len(parts) == 1:
        return parts[0]
    stacked = Rows.stack(parts)
    by_user = stacked.take(np.arange(stacked.users).reshape(len(parts), -1).T.ravel())
    return by_user.gather(by_user.starts[:: len(parts)], np.arange(len(by_user.items)))
