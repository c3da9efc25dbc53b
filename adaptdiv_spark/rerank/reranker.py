"""Makes the lists of a batch of users: reserved ranks, candidates, then popular fill."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.candidates.supply import Supply, Tier
from adaptdiv_spark.hashing import mix
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.rerank.gains import SCALINGS, Gains
from adaptdiv_spark.rerank.greedy import Cache, Profiles, Workspace, extend, extend_many
from adaptdiv_spark.rerank.lists import MODEL, POPULAR, RESERVED, Lists
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.rules.reserve import last_places, places_to_keep
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.profiles import entropies, profiles_of
from adaptdiv_spark.users.rows import Rows

__all__ = ["BatchReranker", "Plan", "UserBatch"]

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

    def weights(self, rerank: Rerank) -> Array:
        """(users, attributes) each user's ω."""
        return self._weights(SettingArrays.of([rerank]))[0]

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

    def gains(self, settings: SettingArrays) -> Gains:
        plan, weights = self.plan, self._weights(settings)
        # Equation 6 divides by the number of attributes and by the largest weight.
        largest = np.where(settings.adaptation < 0, 1, settings.quadrant_weights.max(axis=1))
        weights /= np.where(settings.sees_tastes, 1, largest * weights.shape[2])[:, None, None]
        discounts = np.ones(weights.shape[:2])
        if settings.length_discount.any():
            shortness = plan.population.shortness(self.profiles.lengths)
            discounts = shortness ** settings.length_discount[:, None]
        by_item = [gains for rule in plan.rules if (gains := rule.item_gains()) is not None]
        by_user = [own for rule in plan.rules if (own := rule.user_gains(self.batch))]
        own = _merged(by_user) if by_user else Rows.empty(self.profiles.users)
        return Gains(
            relevance_weights=settings.relevance_weight[:, None] * discounts,
            variety_weights=1 - settings.relevance_weight,
            attribute_weights=weights * plan.item_side.importance,
            scaling=SCALINGS.index(plan.rerank.scaling_for(plan.probabilities)),
            mean_score=float(settings.mean_score[0]),
            length=plan.rerank.count,
            objectives=settings.objective,
            most_rises=settings.most_rise,
            novelty_weights=settings.novelty_weight,
            novelty=plan.item_side.novelty,
            penalties=settings.penalties,
            noise=settings.noise,
            user_keys=mix(self.batch.users.keys, plan.seed),
            item_keys=plan.item_side.keys,
            boosts=sum(by_item, np.zeros(len(plan.eligible) if by_item else 0)),
            own_starts=own.starts,
            own_items=own.items.view(np.uint32),
            own_boosts=own.values.astype(float),
        )

    def _weights(self, settings: SettingArrays) -> Array:
        """(settings, users, attributes) equation 5."""
        weights = np.ones((len(settings.adaptation), *self.entropy.shape))
        for kind, scale in enumerate((None, self.plan.rerank.fuzzy_scale)):
            if (rows := settings.adaptation == kind).any():
                found = self.plan.population.memberships(self.profiles.lengths, self.entropy, scale)
                weights[rows] = np.tensordot(settings.quadrant_weights[rows], found, (1, 2))
        return weights


class _Filler:
    """One set of lists, while the greedy loop fills them from pool after pool."""

    def __init__(self, reranker: BatchReranker, settings: SettingArrays, trace: bool) -> None:
        plan, count = reranker.plan, len(settings.objective)
        self._supply, self._settings, length = reranker.supply, settings, plan.rerank.count
        self._plan = plan
        self.lists = Lists.empty(reranker.profiles.users, count, length, trace)
        self._space = Workspace.allocate(
            plan.attributes, plan.item_side.caps, plan.depth, length, count
        )
        self._gains, self._profiles = reranker.gains(settings), None
        if settings.sees_tastes.any():
            self._profiles = Profiles.of(
                reranker.profiles, plan.attributes, plan.item_side.shares, self._space
            )
        self._kept: dict[int, list[Pool]] = {}
        """The reserves' first pools for the present users, where several settings need them."""
        reserves = [pair for pair in enumerate(plan.reserves) if pair[1].members.any()]
        # A small reserve goes first, so that a wider one does not take its items or their caps.
        self._reserves = dict(sorted(reserves, key=lambda pair: pair[1].members.sum()))

    def fill(self, pools: Iterable[Pool], settings: range) -> None:
        """Fill the empty places from the users' first pools, and then from further ones."""
        begun = np.zeros(len(self.lists.sizes), bool)
        for pool in pools:
            begun[pool.users] = True
            self._extend(pool, None, settings)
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
            self._extend(pool, source, [setting])
        self._fill_further(self._supply.reserved[number], wanting, source, setting)
        sources[users] *= items[users] >= 0

    def _reserve_pools(self, number: int, marked: Array) -> Iterator[Pool]:
        if number in self._kept:
            return _only(self._kept[number], marked)
        return self._supply.first_pools(self._supply.reserved[number], marked)

    def _fill_further(
        self, tiers: Sequence[Tier], marked: Array, source: int | None, setting: int
    ) -> None:
        """Go through the tiers until no place is open, or they have no item that fits."""
        items, sources = self.lists.items[:, setting], self.lists.sources[:, setting]
        short = np.flatnonzero(marked)
        for tier in tiers:
            has_more = tier.serves.copy()
            while True:
                is_open = items[short] < 0
                short = short[(is_open & (sources[short] == source) if source else is_open).any(1)]
                if not (asking := has_more & self._marked(short)).any():
                    break
                for pool in self._supply.further_pools(tier, asking, items):
                    has_more[pool.users] = pool.sizes == tier.depth
                    self._extend(pool, source, [setting])

    def _extend(self, pool: Pool, source: int | None, settings: Sequence[int]) -> None:
        """Several settings at once must all have empty lists."""
        target = (self.lists, pool, source or (POPULAR if pool.popular else MODEL))
        shared = (self._gains, self._plan.attributes, self._space)
        for sees_tastes, profiles in ((False, None), (True, self._profiles)):
            some = [one for one in settings if self._settings.sees_tastes[one] == sees_tastes]
            if len(some) >= _FEWEST_TOGETHER:
                extend_many(*target, np.array(some), *shared, profiles, self._cache)
                continue
            for setting in some:
                extend(*target, setting, *shared, profiles)

    @lazy
    def _cache(self) -> Cache:
        return Cache.allocate(self._space)

    def _marked(self, users: Array) -> Array:
        marked = np.zeros(len(self.lists.sizes), bool)
        marked[users] = True
        return marked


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
    stacked = Rows.stack(parts)
    by_user = stacked.take(np.arange(stacked.users).reshape(len(parts), -1).T.ravel())
    return by_user.gather(by_user.starts[:: len(parts)], np.arange(len(by_user.items)))
