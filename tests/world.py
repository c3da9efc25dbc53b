"""Plain Python data, and the product's arrays for it."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import starts_of
from adaptdiv_spark.candidates.sourcing import Sourcing
from adaptdiv_spark.items.attributes import Attribute, lay_out
from adaptdiv_spark.rerank.gains import ItemSide
from adaptdiv_spark.rerank.reranker import BatchReranker, Plan, UserBatch
from adaptdiv_spark.rules.boost import Boost
from adaptdiv_spark.rules.fatigue import Fatigue
from adaptdiv_spark.rules.match import Match
from adaptdiv_spark.rules.reserve import Reserve
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.profiles import Population, profiles_of
from adaptdiv_spark.users.rows import Rows


def rows_of(users, dtype=np.float32):
    """Rows from one dict a user, of value by item."""
    pairs = [pair for user in users for pair in sorted(user.items())]
    items, values = (
        np.array([i for i, _ in pairs], np.int32),
        np.array([v for _, v in pairs], dtype),
    )
    return Rows(starts_of(np.array([len(user) for user in users])), items, values, values > 0)


def attribute_of(sets):
    names = sorted(set().union(*sets))
    holds = [[name in values for name in names] for values in sets]
    return Attribute(sparse.csr_matrix(np.array(holds, float).reshape(len(sets), len(names))))


def random_attribute(random, items, values, most, missing=0.15):
    def draw():
        return set(random.integers(0, values, random.integers(1, most + 1)).tolist())

    return [set() if random.random() < missing else draw() for _ in range(items)]


@dataclass
class World:
    attributes: list
    histories: list
    candidates: list
    depth: int = 12
    exclude: str = "all"
    importance: list = None
    caps: list = None
    ineligible: set = field(default_factory=set)
    blocked: list = None
    disliked: list = None
    markets: list = None
    """For each item, a set of numbers below 9."""
    countries: list = None
    """For each user, the numbers that an item's markets must include."""
    boost: list = None
    ignored: list = None
    """For each user, the number of ignored showings by item."""
    penalty: float = 0
    max_shown: int = None
    reserves: list = ()
    """Each is a set of items, their count, and ranks."""

    @classmethod
    def random(cls, seed, users=10, items=45, offered=30, **fields):
        """Scores tie often, and one attribute has far more than 64 values."""
        random = np.random.default_rng(seed)

        def some(most, values):
            chosen = random.choice(items, random.integers(0, most), replace=False)
            return {int(item): float(random.choice(values)) for item in chosen}

        shapes = [(4, 1), (9, 3), (150, 12)]
        attributes = [random_attribute(random, items, *shape) for shape in shapes]
        histories = [some(14, [-1, 0, 1, 1, 1, 5]) for _ in range(users)]
        scores = np.round(random.normal(size=25), 2)
        return cls(attributes, histories, [some(offered, scores) for _ in range(users)], **fields)

    @property
    def profiles(self):
        return [[item for item, weight in user.items() if weight > 0] for user in self.histories]

    @property
    def popularity(self):
        held = [item for profile in self.profiles for item in profile]
        return np.bincount(held, minlength=len(self.attributes[0]))

    def reranker(self, rerank):
        items, count = len(self.attributes[0]), len(self.attributes)
        attributes = lay_out([attribute_of(sets) for sets in self.attributes], items, seed=0)
        history, everything = rows_of(self.histories), np.ones(items, bool)
        importance = np.array(self.importance or [1] * count, float)
        eligible = ~np.isin(np.arange(items), list(self.ineligible))
        plan = Plan(
            rerank=rerank,
            depth=self.depth,
            seed=0,
            sourcing=Sourcing(eligible, self.popularity, exclude=self.exclude),
            attributes=attributes,
            item_side=ItemSide.of(
                attributes, self.popularity, importance, self.caps or [0] * count
            ),
            population=Population.of(
                profiles_of(history, everything), attributes, rerank.min_profile
            ),
            in_catalogue=everything,
            rules=tuple(self.rules()),
            reserves=tuple(
                Reserve(
                    eligible & np.isin(range(items), [*own]), count, tuple(r - 1 for r in ranks)
                )
                for own, count, ranks in self.reserves
            ),
        )
        users = Users(np.arange(len(self.histories), dtype=np.uint64), history)
        blocked, disliked, traits = (
            sets and rows_of([dict.fromkeys(own, 1) for own in sets])
            for sets in (self.blocked, self.disliked, self.countries)
        )
        candidates, ignored = rows_of(self.candidates, np.float64), rows_of(self.ignored or [])
        tables = {"blocked": blocked, "disliked": disliked, "match": traits}
        tables["fatigue"] = self.ignored and ignored
        tables = {name: rows for name, rows in tables.items() if rows}
        return BatchReranker(plan, UserBatch(users, candidates, tables=tables))

    def rules(self):
        if self.markets:
            holders = [[value in own for own in self.markets] for value in range(10)]
            yield Match(sparse.csr_matrix(np.array(holders, np.float32)))
        if self.boost:
            yield Boost(np.array(self.boost))
        if self.ignored:
            yield Fatigue(self.penalty, self.max_shown, None)

    def allowed(self, user):
        """The items that no rule keeps from the user."""
        history = self.histories[user]
        barred = {*{"all": history, "positive": self.profiles[user], "none": []}[self.exclude]}
        barred |= self.ineligible.union(
            *(own[user] for own in (self.blocked, self.disliked) if own)
        )
        if self.markets:
            barred |= {i for i, own in enumerate(self.markets) if not self.countries[user] <= own}
        if self.max_shown:
            barred |= {item for item, n in self.ignored[user].items() if n >= self.max_shown}
        return set(range(len(self.attributes[0]))) - barred

    def keeps_caps(self, items):
        return all(
            sum(value in attribute[other] for other in items) <= cap
            for attribute, cap in zip(self.attributes, self.caps or [], strict=False)
            if cap
            for item in items
            for value in attribute[item]
        )
