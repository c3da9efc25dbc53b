"""Training data without Spark, and a small click log to fill it with."""

import functools

import numpy as np
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.models.interface import ItemCounts
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


class InMemory:
    """A `TrainingData` whose blocks lie in this process."""

    def __init__(self, users, items, features=None, embeddings=None, seed=0, blocks=3):
        history = users.history
        self.everyone, self.blocks = users, blocks
        self.seed, self.items, self.users = seed, items, history.users
        self.counts = ItemCounts(
            *(
                np.bincount(history.items[rows], minlength=items)
                for rows in (slice(None), history.values > 0, history.positive)
            )
        )
        self._features = sparse.csr_matrix((items, 0)) if features is None else features
        self._embeddings = embeddings

    def sum(self, work, shared):
        blocks = np.array_split(np.arange(self.users), self.blocks)
        return functools.reduce(_add, (work(self.everyone.take(block), shared) for block in blocks))

    def collect(self):
        return self.everyone

    def features(self):
        return self._features

    def embeddings(self):
        return self._embeddings

    def progress(self, done, total):
        assert 1 <= done <= total


def _add(left, right):
    return tuple(map(_add, left, right)) if isinstance(left, tuple) else left + right


def users_of(weights, shown=None, salt=0):
    """Users from a dense (users, items) table. `shown` marks more rows, whose weight may be 0."""
    weights = np.asarray(weights, np.float32)
    present = (weights != 0) if shown is None else (weights != 0) | shown
    starts = np.r_[0, present.sum(axis=1).cumsum()]
    values = weights[present]
    history = Rows(starts, present.nonzero()[1].astype(np.int32), values, values > 0)
    keys = np.sort(hashing.mix(np.arange(len(weights), dtype=np.uint64), salt))
    return Users(keys, history)


def unit_vectors(items, dimensions=4, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(items, dimensions))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


TASTES = 3
ITEMS = 63
COLD = [0, 31, 62]
"""Items of the catalogue, one of each taste, that the log lacks."""


def taste_of(numbers):
    return np.asarray(numbers) % TASTES


def clicks(users=600, seed=0):
    """(weights, shown): users click items of their own taste, and pass over a few others."""
    random = np.random.default_rng(seed)
    suits = taste_of(range(users))[:, None] == taste_of(range(ITEMS))
    draws = random.random((users, ITEMS))
    draws[:, COLD] = 1
    weights = (draws < np.where(suits, 0.4, 0.01)) * random.integers(1, 3, draws.shape)
    return weights.astype(np.float32), ~suits & (draws < 0.1)


def click_data(**settings):
    """The clicks as training data, with taste as the items' one attribute."""
    features = sparse.csr_matrix(np.eye(TASTES, dtype=np.float32)[taste_of(range(ITEMS))])
    return InMemory(users_of(*clicks()), ITEMS, features, unit_vectors(ITEMS), **settings)
