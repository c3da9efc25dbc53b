"""The two halves of an alternating least squares step.

Both solve (G + A + ridge I) y = b, where A = Σ confidence x xᵀ and b = Σ target x. The sums run
over a user's items or an item's users, and x are the other side's factors. A block solves its own
users. An item's users lie in many blocks, so its sums are added up on the driver.

`equations` gives an item's A and b, which take factors² numbers. `slopes` gives only b - A y at the
present y, and s = Σ confidence xᵀG⁻¹x. As A is at most s G, the step

    (G + s G + ridge I) new y = b - A y + s G y

never raises the loss, rests only at the solution, and leaves at most s / (1 + s) of the error. So
it suits the items that hold a small share of all users: in a large catalogue, nearly all of them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, aligned_zeros, starts_of
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.models.feedback import renumbering
from adaptdiv_spark.users.rows import Rows

TOLERANCE = 5e-5
"""Conjugate gradients stop when a user's scores are right to this share of their norm."""
_ENTRY = np.dtype([("user", np.uint32), ("confidence", np.float32), ("target", np.float32)])
_ITEMS_AT_ONCE = 2**12
_USERS_AT_ONCE = 2**12


def padded(length: int) -> int:
    """Vectors are padded with zeros to a length that the processor takes in whole registers."""
    return length + -length % 32


class Terms(NamedTuple):
    """The terms of a block's sums, by user."""

    items: Array
    """The items that the block has rows for, ascending."""
    starts: Array
    """(users + 1,) int64."""
    columns: Array
    """(rows,) uint32 places in `items`."""
    confidences: Array
    """(rows,) float32, as are the others."""
    targets: Array
    ridges: Array
    """(users,)."""

    @classmethod
    def of(cls, history: Rows, confidences: Array, targets: Array, ridges: Array) -> "Terms":
        present = np.zeros(history.items.max(initial=0) + 1, bool)
        present[history.items] = True
        columns = renumbering(present).astype(np.uint32).take(history.items)
        numbers = (np.asarray(one, np.float32) for one in (confidences, targets, ridges))
        return cls(np.flatnonzero(present), history.starts, columns, *numbers)

    def own_factors(self, item_factors: Array) -> Array:
        """The factors of `items`, padded with zeros as the kernels need them."""
        factors = item_factors.shape[1]
        own = aligned_zeros((len(self.items), padded(factors)), np.float32)
        item_factors.take(self.items, axis=0, out=own[:, :factors], mode="clip")
        return own


def solve_users(
    terms: Terms, own_factors: Array, strengths: Array, tolerance: float = TOLERANCE
) -> Array:
    """(users, padded factors) float32, for G = diag(strengths)."""
    width = own_factors.shape[1]
    solutions = aligned_zeros((len(terms.ridges), width), np.float32)
    space = aligned_zeros((6, width), np.float32)
    space[0, : len(strengths)] = strengths
    weights = np.empty(np.diff(terms.starts).max(initial=0), np.float32)
    _solve_users(terms, own_factors, np.float32(tolerance**2), space, weights, solutions)
    return solutions


@kernel
def _solve_users(
    terms: Terms,
    factors: Array,
    tolerance: np.float32,
    space: Array,
    weights: Array,
    solutions: Array,
) -> None:
    """Conjugate gradients, preconditioned by the diagonal: n items need at most n steps."""
    width, zero = factors.shape[1], np.float32(0)
    strengths, diagonal, inverse = space[0], space[1], space[2]
    residual, direction, product = space[3], space[4], space[5]
    for user in range(len(solutions)):  # a row that `enumerate` gives is not vectorised
        solution = solutions[user]
        first, last = terms.starts[user], terms.starts[user + 1]
        columns, confidences = terms.columns[first:last], terms.confidences[first:last]
        ridge, error, size = max(terms.ridges[user], np.float32(1e-20)), zero, zero
        for k in range(width):
            diagonal[k], inverse[k] = ridge + strengths[k], np.float32(1) / (ridge + strengths[k])
            residual[k] = 0
        _add_rows(residual, factors, columns, terms.targets[first:last])
        for k in range(width):
            direction[k] = inverse[k] * residual[k]
            error += direction[k] * residual[k]
        for _ in range(4 * width):
            # The matrix is at least its diagonal part, so `error` bounds the scores' squared error.
            if error <= max(tolerance * size, np.float32(1e-30)):
                break
            for row in range(len(columns)):
                weights[row] = confidences[row] * _dot(factors[columns[row]], direction)
            for k in range(width):
                product[k] = diagonal[k] * direction[k]
            _add_rows(product, factors, columns, weights)
            length, previous, error, size = error / _dot(direction, product), error, zero, zero
            for k in range(width):
                found, left = solution[k] + length * direction[k], residual[k] - length * product[k]
                solution[k], residual[k] = found, left
                error += left * left * inverse[k]
                size += found * found * diagonal[k]
            for k in range(width):
                direction[k] = inverse[k] * residual[k] + error / previous * direction[k]


@step
def _dot(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@step
def _add_rows(total: Array, factors: Array, rows: Array, weights: Array) -> None:
    """Add Σ weight factors[row], two at a time, which halves the trips of `total` to memory."""
    for place in range(0, len(rows), 2):
        other = min(place + 1, len(rows) - 1)
        a, b = factors[rows[place]], factors[rows[other]]
        a_weight, b_weight = weights[place], weights[other] * np.float32(other > place)
        for k in range(len(total)):
            total[k] += a_weight * a[k] + b_weight * b[k]


class ItemTerms(NamedTuple):
    """A block's `Terms`, by item."""

    starts: Array
    entries: Array

    @classmethod
    def of(cls, terms: Terms) -> "ItemTerms":
        starts = starts_of(np.bincount(terms.columns, minlength=len(terms.items)))
        entries = np.empty(len(terms.columns), _ENTRY)
        _sort_by_item(terms, starts[:-1].copy(), entries)
        return cls(starts, entries)


@dataclass(frozen=True)
class Slopes:
    """A row for some of the items, so that a block's share does not grow with the catalogue."""

    items: Array
    """Ascending."""
    rows: Array
    """(items, padded factors + 1) float32: b - A y, then s."""

    def __add__(self, other: "Slopes") -> "Slopes":
        most = len(self.items) + len(other.items)
        items, rows = np.empty(most, np.intp), np.empty((most, self.rows.shape[1]), np.float32)
        count = _merge(self.items, self.rows, other.items, other.rows, items, rows)
        return Slopes(items[:count], rows[:count])

    # A cluster sums large results by ranges of items: see `engine.interface.ByItem`.
    @property
    def end(self) -> int:
        return int(self.items[-1]) + 1 if len(self.items) else 0

    def between(self, first: int, end: int) -> "Slopes":
        kept = slice(*np.searchsorted(self.items, [first, end]))
        return Slopes(self.items[kept], self.rows[kept])

    @staticmethod
    def joined(parts: list["Slopes"]) -> "Slopes":
        items, rows = zip(*((part.items, part.rows) for part in parts), strict=True)
        return Slopes(np.concatenate(items), np.concatenate(rows))


def equation_bytes(factors: int) -> int:
    return 4 * (factors * (factors + 1) // 2 + padded(factors))


def equations(by_item: ItemTerms, places: Array, count: int, users: Array, factors: int) -> Array:
    """`count` rows, each the lower triangle of an A and then its b.

    `places` has the row of each of the block's items, or -1. `users` are their padded factors.
    """
    rows = np.zeros((count, equation_bytes(factors) // 4), np.float32)
    lengths, lower = np.diff(by_item.starts), np.flatnonzero(np.tri(factors))
    waiting = np.flatnonzero(places >= 0)
    waiting = waiting[np.argsort(-lengths[waiting], kind="stable")]
    while len(waiting):  # items with about as many users are padded, and multiplied in one call
        steps = np.arange(lengths[waiting[0]])
        some, waiting = np.split(waiting, [max(_USERS_AT_ONCE // (len(steps) + factors), 1)])
        entries = by_item.entries.take(by_item.starts[some, None] + steps, mode="clip")
        vectors, present = users.take(entries["user"], axis=0), steps < lengths[some, None]
        targets = entries["target"] * present
        rows[places[some], len(lower) :] = (targets[:, None] @ vectors)[:, 0]
        vectors *= np.sqrt(entries["confidence"] * present)[:, :, None]
        squares = vectors[:, :, :factors].transpose(0, 2, 1) @ vectors[:, :, :factors]
        rows[places[some], : len(lower)] = squares.reshape(len(some), -1).take(lower, axis=1)
    return rows


def solve_equations(sums: Array, gram: Array, ridges: Array, pushes: Array | None = None) -> Array:
    """(items, factors) from summed `equations`, for G = gram. `pushes` are added to b."""
    factors = len(gram)
    solutions = sums[:, -padded(factors) :][:, :factors].astype(np.float64, order="C")
    if pushes is not None:
        solutions += pushes
    _solve(sums, np.ascontiguousarray(gram), ridges, np.empty_like(gram, order="C"), solutions)
    return solutions


def slopes(
    by_item: ItemTerms, columns: Array, users: Array, own_factors: Array, leverages: Array
) -> Array:
    """The rows of `Slopes` for some of a block's items. `leverages` has each user's xᵀG⁻¹x."""
    rows = np.empty((len(columns), users.shape[1] + 1), np.float32)
    _slopes(by_item, columns, users, own_factors, leverages, rows)
    return rows


def step_along(sums: Slopes, gram: Array, margin: float, ridges: Array, factors: Array) -> None:
    """Move the (items, factors) float32 factors, in place. Every s is multiplied by `margin`."""
    strengths, basis = (part.astype(np.float32) for part in np.linalg.eigh(gram))
    strengths = np.maximum(strengths, 0)
    for first in range(0, len(sums.items), _ITEMS_AT_ONCE):
        items, rows = (part[first : first + _ITEMS_AT_ONCE] for part in (sums.items, sums.rows))
        damping = np.float32(margin) * rows[:, -1:] * strengths
        moved = rows[:, : len(gram)] @ basis + damping * (factors[items] @ basis)
        moved /= damping + strengths + ridges[items, None].astype(np.float32)
        factors[items] = moved @ basis.T


@kernel
def _sort_by_item(terms: Terms, cursors: Array, entries: Array) -> None:
    """A counting sort. Each item's cursor moves from the start of its rows to their end."""
    for user in range(len(terms.ridges)):
        for row in range(np.uint64(terms.starts[user]), np.uint64(terms.starts[user + 1])):
            entry = entries[cursors[terms.columns[row]]]
            entry.user = user
            entry.confidence, entry.target = terms.confidences[row], terms.targets[row]
            cursors[terms.columns[row]] += 1


@kernel
def _solve(sums: Array, gram: Array, ridges: Array, matrix: Array, solutions: Array) -> None:
    """Gaussian elimination on a lower triangle. LAPACK's calls cost more than such small sums."""
    factors = len(gram)
    for item in range(len(solutions)):
        solution = solutions[item]
        for i in range(factors):
            cells, packed, shared = matrix[i], sums[item, i * (i + 1) // 2 :], gram[i]
            for j in range(i + 1):
                cells[j] = packed[j] + shared[j]
            cells[i] += ridges[item]
        for last in range(factors - 1, -1, -1):
            pivot = matrix[last]
            pivot[last] = 1 / max(pivot[last], ridges[item])  # only rounding makes it less
            for i in range(last):
                cells, share = matrix[i], pivot[i] * pivot[last]
                solution[i] -= share * solution[last]
                for j in range(i + 1):
                    cells[j] -= share * pivot[j]
        for i in range(factors):
            cells, rest = matrix[i], solution[i]
            for j in range(i):
                rest -= cells[j] * solution[j]
            solution[i] = rest * cells[i]


@kernel
def _slopes(
    by_item: ItemTerms, columns: Array, users: Array, factors: Array, leverages: Array, rows: Array
) -> None:
    width = users.shape[1]
    for place, column in enumerate(columns):
        row, damping = rows[place], np.float32(0)
        for k in range(width):
            row[k] = 0
        for entry in by_item.entries[by_item.starts[column] : by_item.starts[column + 1]]:
            vector = users[entry.user]
            miss = entry.target - entry.confidence * _dot(vector, factors[column])
            damping += entry.confidence * leverages[entry.user]
            for k in range(width):
                row[k] += miss * vector[k]
        row[width] = damping


@kernel
def _merge(
    left: Array, left_rows: Array, right: Array, right_rows: Array, items: Array, rows: Array
) -> int:
    """Join two ascending lists of items, and add the rows of those that are in both."""
    i = j = count = 0
    while i < len(left) or j < len(right):
        from_left = j == len(right) or (i < len(left) and left[i] <= right[j])
        from_right = i == len(left) or (j < len(right) and right[j] <= left[i])
        items[count] = left[i] if from_left else right[j]
        one, row = left_rows[i] if from_left else right_rows[j], rows[count]
        other, both = right_rows[j] if from_right else one, np.float32(from_left and from_right)
        for k in range(len(row)):
            row[k] = one[k] + both * other[k]
        i, j, count = i + from_left, j + from_right, count + 1
    return count
