"""The fitted form of every model that learns a vector for each user."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.feedback import liked
from adaptdiv_spark.models.interface import ALL, Items, Model, Parts, TrainingData
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

DIVERGED = "Training diverged. Lower the model's learning_rate under [candidates]."
_LARGEST_FACTOR = 1e6
"""Far above any sound fit, and low enough that no float32 score overflows."""
_FOLD_IN_USERS = 100_000
"""The regression has a few dozen unknowns a factor, so more users would add nothing."""


@dataclass(frozen=True)
class UserVectorModel(Model):
    """A score is the product of a user's vector and an item's."""

    shapes: ClassVar[dict[str, str]] = {
        "keys": "uint64 users",
        "user_vectors": "float32 users width",
        "item_vectors": "float32 items width",
        "fold_in": "float32 items width",
    }

    keys: Array
    """(users,) the sorted keys of the users that training saw."""
    user_vectors: Array
    """(users, width) float32."""
    item_vectors: Array
    """(items, width) float32."""
    fold_in: Array
    """(items, width) float32. Any other user's vector is the mean of these over their items."""

    @classmethod
    def of(
        cls, known: Array, users: Users, user_vectors: Array, item_vectors: Array, **more: Array
    ) -> Self:
        """From the training users and their vectors. Known items are numbered from 0 here."""
        if not all(np.abs(side).max() < _LARGEST_FACTOR for side in (user_vectors, item_vectors)):
            raise InputError(DIVERGED)
        inputs = np.c_[item_vectors, np.ones(len(item_vectors))].astype(np.float64)
        sample = np.arange(0, len(users.keys), 1 + len(users.keys) // _FOLD_IN_USERS)
        # The linear map that best gives the training users' vectors from their items' vectors.
        means = _mean_over_likes(users.history.take(sample), inputs)
        gram = means.T @ means
        gram += 1e-4 * np.trace(gram) / len(gram) * np.eye(len(gram))
        mapping = np.linalg.solve(gram, means.T @ user_vectors[sample])

        def for_all_items(vectors: Array) -> Array:
            table = np.zeros((len(known), vectors.shape[1]), np.float32)
            table[known] = vectors
            return table

        stored = user_vectors.astype(np.float32)
        fold_in = for_all_items(inputs @ mapping)
        return cls(known, users.keys, stored, for_all_items(item_vectors), fold_in, **more)

    @classmethod
    def with_biases(
        cls, known: Array, users: Users, user_vectors: Array, item_vectors: Array, biases: Array
    ) -> Self:
        """Item biases become one more factor, so that scoring stays one matrix product."""
        ones = np.ones(len(user_vectors), np.float32)
        return cls.of(known, users, np.c_[user_vectors, ones], np.c_[item_vectors, biases])

    @staticmethod
    def size(data: TrainingData, factors: int) -> int:
        """The most bytes that the model can take."""
        users = min(data.users, int(data.counts.weighted.sum()))
        return 8 * users + 4 * (factors + 1) * (users + 2 * data.items)

    def encode(self, users: Users) -> Array:
        places = np.searchsorted(self.keys, users.keys)
        trained = places < np.searchsorted(self.keys, users.keys, "right")
        vectors = np.empty((len(places), self.fold_in.shape[1]), np.float32)
        vectors[trained], new = self.user_vectors[places[trained]], np.flatnonzero(~trained)
        history = users.history.take(new)
        history = history.where(self.known.take(history.items))
        vectors[new] = _mean_over_likes(history, self.fold_in)
        return vectors

    def score(self, encoded: Array, items: Items = ALL) -> Array:
        return encoded @ self.item_vectors[items].T

    def parts(self, encoded: Array) -> Parts | None:
        return Parts(encoded, None)

    def vectors(self) -> Array:
        return self.item_vectors


def _mean_over_likes(history: Rows, vectors: Array) -> Array:
    likes = liked(history)
    return likes.matrix(len(vectors)).sign() @ vectors / np.maximum(likes.lengths, 1)[:, None]
