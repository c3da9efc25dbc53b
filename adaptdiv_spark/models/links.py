"""Weights between items, and the models that score by them: Σ_j weight(u, j) W[j, i].

Sums and products of sparse weights keep only each row's strongest. scipy's would hold a whole
result before it could be pruned, and allocate by the number of columns.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.models.feedback import renumbering
from adaptdiv_spark.models.interface import ALL, Items, Model, Parts, TrainingData
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


class Links(NamedTuple):
    """A sparse matrix. A row's links are in no particular order."""

    starts: Array
    """(rows + 1,) int64."""
    targets: Array
    """uint32."""
    weights: Array
    """float32."""

    @classmethod
    def of(cls, matrix: sparse.csr_matrix) -> "Links":
        weights = matrix.data.astype(np.float32, copy=False)
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), weights)

    @classmethod
    def room_for(cls, lengths: Array) -> "Links":
        """Unwritten links, for rows of at most these lengths."""
        most = int(lengths.sum(dtype=np.int64))
        starts = np.zeros(len(lengths) + 1, np.int64)
        return cls(starts, np.empty(most, np.uint32), np.empty(most, np.float32))

    def trimmed(self) -> "Links":
        return Links(self.starts, self.targets[: self.starts[-1]], self.weights[: self.starts[-1]])

    def validate(self, rows: int, columns: int) -> None:
        """Raise a `ValueError` unless they are a matrix of this shape."""
        bounds = np.concatenate([[0], self.starts, [len(self.targets)]])
        if len(self.starts) != rows + 1 or (np.diff(bounds) < 0).any():
            raise ValueError("starts does not fit the links")
        if (self.targets >= columns).any():
            raise ValueError("neighbours has a number past the last item")

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    def highest(self) -> Array:
        """(rows,) each row's highest weight, or 0."""
        found, filled = np.zeros(len(self.starts) - 1, np.float32), self.lengths > 0
        found[filled] = np.maximum.reduceat(self.weights, self.starts[:-1][filled])
        return found

    def scaled(self, factors: Array | float) -> "Links":
        """Times one number, or one for each row."""
        each = np.asarray(factors, np.float32)
        each = np.repeat(each, self.lengths) if each.ndim else each
        return self._replace(weights=self.weights * each)


class RowSum(NamedTuple):
    """Where one row is added up. `totals` is all 0 between rows."""

    totals: Array
    touched: Array
    found: Array
    found_bits: Array

    @classmethod
    def allocate(cls, columns: int) -> "RowSum":
        found, touched = np.empty(columns, np.float32), np.empty(columns + 1, np.uint32)
        return cls(np.zeros(columns, np.float32), touched, found, found.view(np.uint32))


def added(left: Links, right: Links, caps: Array, columns: int | None = None) -> Links:
    """The sum of two matrices, by default square, with at most `caps[i]` links in row i."""
    result = Links.room_for(np.minimum(left.lengths + right.lengths, caps))
    _added(left, right, caps, RowSum.allocate(columns or len(caps)), result)
    return result.trimmed()


def strongest(links: Links, caps: Array) -> Links:
    return added(links, Links.room_for(np.zeros_like(caps)), caps)


def product(left: Links, right: Links, columns: int, caps: Array | None = None) -> Links:
    """With `caps`, the product is square: it is pruned as in `added`, and has no diagonal."""
    reach = right.starts[1:].take(left.targets) - right.starts.take(left.targets)
    most = np.diff(np.concatenate([[0], reach.cumsum()])[left.starts])
    limits = np.full(len(most), columns, np.int32) if caps is None else caps
    result = Links.room_for(np.minimum(most, limits))
    _product(left, right, limits, caps is not None, RowSum.allocate(columns), result)
    return result.trimmed()


@step
def add_link(row: RowSum, count: np.uint64, target: int, weight: float) -> np.uint64:
    """Gives the new count of touched columns. It writes always: a branch would be a coin toss."""
    before = row.totals[target]
    row.totals[target], row.touched[count] = before + weight, target
    # Weights that cancel make a column new again, so the count needs a bound.
    return min(count + np.uint64(before == 0), np.uint64(len(row.totals)))


@step
def close_row(row: RowSum, count: np.uint64, cap: int, result: Links, number: int) -> None:
    """Move the `cap` totals of greatest size to a row of the result, and clear all."""
    if count == len(row.totals):  # at the bound, a touched column may have gone unrecorded
        for place in range(count):
            row.touched[place] = place
    for place in range(count):
        row.found[place] = row.totals[row.touched[place]]
        row.totals[row.touched[place]] = 0
    # Sizes ascend with their bits. Bisect for the least bits that at most `cap` sizes pass.
    bits, unsigned = row.found_bits[:count], np.uint32(0x7FFFFFFF)
    low, high, passing = np.uint32(0), unsigned if count > cap else np.uint32(0), np.int32(0)
    while low < high:
        middle, above = np.uint32(low + (high - low) // 2), np.int32(0)
        for place in range(len(bits)):
            above = np.int32(above + (np.uint32(bits[place] & unsigned) > middle))
        if above <= cap:
            high, passing = middle, above
        if above >= cap:
            low = middle if above == cap else np.uint32(middle + 1)
    end, ties = np.uint64(result.starts[number]), cap - passing if high else 0
    for place in range(count):
        size = np.uint32(bits[place] & unsigned)
        if size > high or (size == high and ties > 0):
            ties -= size == high
            result.targets[end], result.weights[end] = row.touched[place], row.found[place]
            end += np.uint64(1)
    result.starts[number + 1] = end


@step
def _add_row(row: RowSum, count: np.uint64, links: Links, source: Any, factor: Any) -> np.uint64:
    for link in range(np.uint64(links.starts[source]), np.uint64(links.starts[source + 1])):
        count = add_link(row, count, links.targets[link], factor * links.weights[link])
    return count


@kernel
def _added(left: Links, right: Links, caps: Array, row: RowSum, result: Links) -> None:
    for number, cap in enumerate(caps):
        count = _add_row(row, np.uint64(0), left, number, np.float32(1))
        close_row(row, _add_row(row, count, right, number, np.float32(1)), cap, result, number)


@kernel
def _product(
    left: Links, right: Links, caps: Array, square: bool, row: RowSum, result: Links
) -> None:
    for number, cap in enumerate(caps):
        count = np.uint64(0)
        for link in range(left.starts[number], left.starts[number + 1]):
            count = _add_row(row, count, right, np.intp(left.targets[link]), left.weights[link])
        if square:
            row.totals[number] = 0
        close_row(row, count, cap, result, number)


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
        starts, items, scores = product(Links.of(encoded), self.links, len(self.known))
        return Parts(None, Rows(starts, items.view(np.int32), scores, scores > 0))

    def validate(self) -> None:
        super().validate()
        self.links.validate(self.sources, len(self.known))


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
