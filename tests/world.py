"""Plain Python data, and the product's arrays for it."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import starts_of
from adaptdiv_spark.items.attributes import Attribute, lay_out
from adaptdiv_spark.rerank.greedy import ItemSide
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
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
        plan = Plan(
            rerank=rerank,
            depth=self.depth,
            exclude=self.exclude,
            only_history=False,
            half_life=None,
            seed=0,
            model=None,
            attributes=attributes,
            item_side=ItemSide.of(
                attributes, self.popularity, importance, self.caps or [0] * count
            ),
            population=Population.of(
                profiles_of(history, everything), attributes, rerank.min_profile
            ),
            in_catalogue=everything,
            eligible=~np.isin(np.arange(items), list(self.ineligible)),
            popularity=self.popularity,
        )
        users = Users(np.arange(len(self.histories), dtype=np.uint64), history)
        blocked = self.blocked and rows_of([dict.fromkeys(items, 1) for items in self.blocked])
        return Reranker(plan, UserBatch(users, rows_of(self.candidates, np.float64), blocked))
