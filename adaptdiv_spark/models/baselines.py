"""The two models that learn nothing about a user, and that every other model should beat."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.interface import ALL, Items, Model, Trainer, TrainingData
from adaptdiv_spark.users.history import Users


@dataclass(frozen=True)
class RandomModel(Model):
    seed: int
    item_keys: Array | None = None
    """(items,) uint64. Without them, the draws follow the items' numbers."""

    def serves(self, users: Users) -> Array:
        return np.ones(len(users.keys), bool)

    def encode(self, users: Users) -> Array:
        return hashing.mix(users.keys, self.seed)

    def score(self, encoded: Array, items: Items = ALL) -> Array:
        keys = np.arange(len(self.known)) if self.item_keys is None else self.item_keys
        return hashing.uniform(encoded[:, None], keys[items]).astype(np.float32)

    def validate(self) -> None:
        super().validate()
        keys = self.item_keys
        if keys is not None and (keys.shape, keys.dtype) != (self.known.shape, np.uint64):
            raise ValueError("item_keys lacks a key for each item")


class Random(Trainer):
    """Every item in an order that only the seed and the user's id decide."""

    model_type: ClassVar[type[Model]] = RandomModel

    def fit(self, data: TrainingData) -> RandomModel:
        return RandomModel(np.ones(data.items, bool), data.seed, data.item_keys)


@dataclass(frozen=True)
class PopularityModel(Model):
    shapes: ClassVar[dict[str, str]] = {"counts": "float32 items"}

    counts: Array

    def serves(self, users: Users) -> Array:
        return np.ones(len(users.keys), bool)

    def encode(self, users: Users) -> Array:
        return users.keys

    def score(self, encoded: Array, items: Items = ALL) -> Array:
        return np.tile(self.counts[items], (len(encoded), 1))


class Popularity(Trainer):
    """The same scores for everyone: the number of users with a positive row for the item."""

    model_type: ClassVar[type[Model]] = PopularityModel

    def fit(self, data: TrainingData) -> PopularityModel:
        return PopularityModel(data.counts.seen > 0, data.counts.positive.astype(np.float32))
