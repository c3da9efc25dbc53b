"""The fitted forms of the item-to-item models: score(u, i) = Σ_j weight(u, j) W[j, i]."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models import links
from adaptdiv_spark.models.feedback import renumbering
from adaptdiv_spark.models.interface import ALL, Items, Model, Parts, TrainingData
from adaptdiv_spark.models.links import Links
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


@dataclass(frozen=True)
class ItemWeightsModel(Model):
    """W has a row for each known item, and a column for every item."""

    @property
    def sources(self) -> int:
        """The number of rows of W."""
        return int(self.known.sum())

    def items_of(self, sources: Array) -> Array:
        return np.flatnonzero(self.known)[sources]

    def encode(self, users: Users) -> Any:
        history = users.history.where(users.history.values != 0)
        return history.renumbered(renumbering(self.known)).matrix(self.sources)

    @abstractmethod
    def link_scores(self, shares: sparse.csr_matrix, items: Items) -> Array:
        """The (users, sources) shares times some columns of W."""

    def score(self, encoded: Any, items: Items = ALL) -> Array:
        return self.link_scores(encoded, items)

    def contributions(self, user: Users, items: Array) -> Array:
        return self.link_contributions(self.encode(user), user.history, items)

    def link_contributions(self, shares: sparse.csr_matrix, history: Rows, items: Array) -> Array:
        rows = np.searchsorted(history.items, self.items_of(shares.indices))
        shape = (len(history.items), self.sources)
        by_row = sparse.csr_matrix((shares.data, (rows, shares.indices)), shape)
        return self.link_scores(by_row, items).T.astype(np.float64)


@dataclass(frozen=True)
class DenseWeightsModel(ItemWeightsModel):
    shapes: ClassVar[dict[str, str]] = {"weights": "float32 sources items"}

    weights: Array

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

    def link_scores(self, shares: sparse.csr_matrix, items: Items) -> Array:
        columns = np.arange(len(self.known))[items]
        first, last = columns.min(initial=len(self.known)), columns.max(initial=-1) + 1
        scores = np.zeros((shares.shape[0], max(last - first, 0)), np.float32)
        _add_rows(scores, first, Links.of(shares), self.weights)
        return scores if scores.shape[1] == len(columns) else scores.take(columns - first, axis=1)

    def validate(self) -> None:
        super().validate()
        if len(self.weights) != self.sources:
            raise ValueError("weights lacks a row for each known item")


@dataclass(frozen=True)
class SparseWeightsModel(ItemWeightsModel):
    shapes: ClassVar[dict[str, str]] = {
        "starts": "int64 bounds",
        "neighbours": "uint32 links",
        "weights": "float32 links",
    }

    starts: Array
    """(sources + 1,): each row's run in the other two arrays."""
    neighbours: Array
    weights: Array

    @property
    def links(self) -> Links:
        return Links(self.starts, self.neighbours, self.weights)

    def link_scores(self, shares: sparse.csr_matrix, items: Items) -> Array:
        scores = np.zeros((shares.shape[0], self.known[items].size), np.float32)
        self.add_links(scores, shares, items)
        return scores

    def add_links(self, scores: Array, shares: sparse.csr_matrix, items: Items) -> None:
        columns = np.full(len(self.known), scores.shape[1], np.uint32)
        columns[items] = np.arange(scores.shape[1])
        _add_links(scores, columns, Links.of(shares), self.links)

    def parts(self, encoded: Any) -> Parts:
        starts, items, scores = links.product(Links.of(encoded), self.links, len(self.known))
        return Parts(None, Rows(starts, items.view(np.int32), scores, scores > 0))

    def validate(self) -> None:
        super().validate()
        bounds = np.concatenate([[0], self.starts, [len(self.neighbours)]])
        if len(self.starts) != self.sources + 1 or (np.diff(bounds) < 0).any():
            raise ValueError("starts does not fit the links")
        if (self.neighbours >= len(self.known)).any():
            raise ValueError("neighbours has a number past the last item")


@kernel
def _add_rows(scores: Array, first: int, shares: Links, weights: Array) -> None:
    for user, totals in enumerate(scores):
        for row in range(shares.starts[user], shares.starts[user + 1]):
            added, share = weights[shares.targets[row], first:], shares.weights[row]
            for column in range(len(totals)):
                totals[column] += share * added[column]


@kernel
def _add_links(scores: Array, columns: Array, shares: Links, found: Links) -> None:
    for user, totals in enumerate(scores):
        for row in range(shares.starts[user], shares.starts[user + 1]):
            source, share = np.intp(shares.targets[row]), shares.weights[row]
            for link in range(np.uint64(found.starts[source]), np.uint64(found.starts[source + 1])):
                column = columns[found.targets[link]]
                if column < len(totals):
                    totals[column] += share * found.weights[link]
