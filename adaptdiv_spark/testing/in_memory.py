"""Training data without an engine, and a small click log to fill it with."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.engine.summing import add
from adaptdiv_spark.models.interface import ItemCounts
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

TASTES = 3
ITEMS = 63
COLD = [0, 31, 62]
"""Items of the catalogue, one of each taste, that the log lacks."""


class Values(list[Any]):
    """A `Kept` in this process."""

    def sum(self, work: Callable[[Any, Any], Any], shared: Any) -> Any:
        return functools.reduce(add, self.keep(work, shared))

    def keep(self, work: Callable[[Any, Any], Any], shared: Any) -> "Values":
        return Values(work(value, shared) for value in self)

    def release(self) -> None:
        self.clear()


class InMemory:
    """A `TrainingData` whose blocks lie in this process."""

    def __init__(
        self,
        users: Users,
        items: int,
        features: sparse.csr_matrix | None = None,
        embeddings: Array | None = None,
        seed: int = 0,
        blocks: int = 3,
    ) -> None:
        history = users.history
        self.everyone, self.seed, self.items, self.users = users, seed, items, history.users
        self.item_keys = hashing.mix(np.arange(items, dtype=np.uint64), 7)
        kinds = (history.items, history.items[history.values > 0], history.items[history.positive])
        self.counts = ItemCounts(*(np.bincount(rows, minlength=items) for rows in kinds))
        self._features = sparse.csr_matrix((items, 0)) if features is None else features
        self._embeddings = embeddings
        self._blocks = Values(map(users.take, np.array_split(np.arange(self.users), blocks)))

    def sum(self, work: Callable[[Users, Any], Any], shared: Any) -> Any:
        return self._blocks.sum(work, shared)

    def keep(self, work: Callable[[Users, Any], Any], shared: Any) -> Values:
        return self._blocks.keep(work, shared)

    def collect(self) -> Users:
        return self.everyone

    def features(self) -> sparse.csr_matrix:
        return self._features

    def embeddings(self) -> Array:
        return unit_vectors(self.items) if self._embeddings is None else self._embeddings

    def fit_spark_als(
        self, factors: int, iterations: int, regularization: float, alpha: float
    ) -> Array:
        raise RuntimeError("pyspark.ml needs the spark engine")

    def progress(self, done: int, total: int) -> None:
        assert 1 <= done <= total


def users_of(
    weights: ArrayLike, shown: Array | None = None, salt: int = 0, times: Array | None = None
) -> Users:
    """Users from dense (users, items) tables. `shown` marks more rows, whose weight may be 0."""
    table = np.asarray(weights, np.float32)
    present = (table != 0) if shown is None else (table != 0) | shown
    items, values = present.nonzero()[1].astype(np.int32), table[present]
    when = None if times is None else np.asarray(times, float)[present]
    history = Rows(starts_of(present.sum(axis=1)), items, values, values > 0, when)
    return Users(np.sort(hashing.mix(np.arange(len(table), dtype=np.uint64), salt)), history)


def unit_vectors(items: int, dimensions: int = 4, seed: int = 0) -> Array:
    vectors = np.random.default_rng(seed).normal(size=(items, dimensions))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def taste_of(numbers: ArrayLike) -> Array:
    return np.asarray(numbers) % TASTES


def clicks(users: int = 600, seed: int = 0) -> tuple[Array, Array]:
    """(weights, shown): users click items of their own taste, and pass over a few others."""
    random = np.random.default_rng(seed)
    suits = taste_of(range(users))[:, None] == taste_of(range(ITEMS))
    draws = random.random((users, ITEMS))
    draws[:, COLD] = 1
    weights = (draws < np.where(suits, 0.4, 0.01)) * random.integers(1, 3, draws.shape)
    return weights.astype(np.float32), ~suits & (draws < 0.1)


def click_data(seed: int = 0) -> InMemory:
    """The clicks as training data, with taste as the items' one attribute."""
    features = sparse.csr_matrix(np.eye(TASTES, dtype=np.float32)[taste_of(range(ITEMS))])
    return InMemory(users_of(*clicks()), ITEMS, features, seed=seed)
