"""The fitted forms of the item-to-item models: score(u, i) = Σ_j weight(u, j) W[j, i]."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.feedback import renumbering
from adaptdiv_spark.models.interface import ALL, Model, TrainingData
from adaptdiv_spark.users.history import Users

History = tuple[Array, Array, Array]
"""The starts, columns and values of a sparse matrix's rows."""


@dataclass(frozen=True)
class ItemWeightsModel(Model):
    """W has a row for each known item, and a column for every item."""

    def encode(self, users: Users) -> sparse.csr_matrix:
        history = users.history.where(users.history.values != 0)
        return history.renumbered(renumbering(self.known)).matrix(int(self.known.sum()))

    def score(self, encoded: sparse.csr_matrix, items: slice = ALL) -> Array:
        first, last, _ = items.indices(len(self.known))
        scores = np.zeros((encoded.shape[0], last - first), np.float32)
        self._add_to(scores, first, (encoded.indptr, encoded.indices, encoded.data))
        return scores

    @abstractmethod
    def _add_to(self, scores: Array, first: int, history: History) -> None:
        """Add the history's rows of W, from column `first` on."""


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

    def _add_to(self, scores: Array, first: int, history: History) -> None:
        _add_rows(scores, first, history, self.weights)


@dataclass(frozen=True)
class SparseWeightsModel(ItemWeightsModel):
    starts: Array
    """(known items + 1,) int64: each item's run in the other two arrays."""
    neighbours: Array
    """uint32."""
    weights: Array
    """float32."""

    def _add_to(self, scores: Array, first: int, history: History) -> None:
        _add_neighbours(scores, first, history, self.starts, self.neighbours, self.weights)


@kernel
def _add_rows(scores: Array, first: int, history: History, weights: Array) -> None:
    history_starts, items, values = history
    for user, totals in enumerate(scores):
        for row in range(history_starts[user], history_starts[user + 1]):
            added, value = weights[items[row], first:], values[row]
            for column in range(len(totals)):
                totals[column] += value * added[column]


@kernel
def _add_neighbours(
    scores: Array, first: int, history: History, starts: Array, neighbours: Array, weights: Array
) -> None:
    history_starts, items, values = history
    for user, totals in enumerate(scores):
        for row in range(history_starts[user], history_starts[user + 1]):
            item, value = items[row], values[row]
            for link in range(np.uint64(starts[item]), np.uint64(starts[item + 1])):
                column = neighbours[link] - first
                if 0 <= column < len(totals):
                    totals[column] += value * weights[link]
