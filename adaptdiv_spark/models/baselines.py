"""The two models that learn nothing about a user, and that every other model should beat."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.interface import ALL, Model, Trainer, TrainingData
from adaptdiv_spark.users.history import Users


@dataclass(frozen=True)
class RandomModel(Model):
    seed: int

    def serves(self, users: Users) -> Array:
        return np.ones(len(users.keys), bool)

    def encode(self, users: Users) -> Array:
        return hashing.mix(users.keys, self.seed)

    def score(self, encoded: Array, items: slice = ALL) -> Array:
        numbers = np.arange(*items.indices(len(self.known)))
        return hashing.uniform(encoded[:, None], numbers).astype(np.float32)


class Random(Trainer):
    """Every item in an order that only the seed and the user's id decide."""

    model_type: ClassVar[type[Model]] = RandomModel

    def fit(self, data: TrainingData) -> RandomModel:
        return RandomModel(np.ones(data.items, bool), data.seed)


@dataclass(frozen=True)
class PopularityModel(Model):
    counts: Array
    """(items,) float32."""

    def serves(self, users: Users) -> Array:
        return np.ones(len(users.keys), bool)

    def encode(self, users: Users) -> Array:
        return users.keys

    def score(self, encoded: Array, items: slice = ALL) -> Array:
        return np.tile(self.counts[items], (len(encoded), 1))


class Popularity(Trainer):
    """The same scores for everyone: the number of users with a positive row for the item."""

    model_type: ClassVar[type[Model]] = PopularityModel

    def fit(self, data: TrainingData) -> PopularityModel:
        return PopularityModel(data.counts.seen > 0, data.counts.positive.astype(np.float32))
