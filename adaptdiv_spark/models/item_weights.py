"""The fitted forms of the item-to-item models: score(u, i) = Σ_j weight(u, j) W[j, i]."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.feedback import numbers_of
from adaptdiv_spark.models.interface import Model, TrainingData
from adaptdiv_spark.users.history import Users


@dataclass(frozen=True)
class ItemWeightsModel(Model):
    """W has a row for each known item, and a column for every item."""

    def encode(self, users: Users) -> sparse.csr_matrix:
        history = users.history.where(users.history.values != 0)
        return history.renumbered(numbers_of(self.known)).matrix(int(self.known.sum()))


@dataclass(frozen=True)
class DenseWeightsModel(ItemWeightsModel):
    weights: Array
    """(known items, items) float32."""

    @classmethod
    def of(cls, known: Array, weights: Array) -> Self:
        """From the (known items, known items) weights."""
        table = np.zeros((len(weights), len(known)), np.float32)
        table[:, known] = weights
        return cls(known, table)

    @staticmethod
    def size(data: TrainingData) -> int:
        """The bytes that the model takes."""
        return 4 * int(np.count_nonzero(data.counts.weighted)) * data.items

    def score(self, encoded: sparse.csr_matrix) -> Array:
        return encoded @ self.weights


@dataclass(frozen=True)
class SparseWeightsModel(ItemWeightsModel):
    starts: Array
    """(known items + 1,) int64: each item's run in the other two arrays."""
    neighbours: Array
    """uint32."""
    weights: Array
    """float32."""

    def score(self, encoded: sparse.csr_matrix) -> Array:
        scores = np.zeros((encoded.shape[0], len(self.known)), np.float32)
        history = (encoded.indptr, encoded.indices, encoded.data)
        _add_neighbours(*history, self.starts, self.neighbours, self.weights, scores)
        return scores


@kernel
def _add_neighbours(
    history_starts: Array,
    items: Array,
    values: Array,
    starts: Array,
    neighbours: Array,
    weights: Array,
    scores: Array,
) -> None:
    for user in range(len(scores)):
        for row in range(history_starts[user], history_starts[user + 1]):
            item, value = items[row], values[row]
            for link in range(np.uint64(starts[item]), np.uint64(starts[item + 1])):
                scores[user, neighbours[link]] += value * weights[link]
