"""The items' half of an alternating least squares step, from sums over blocks.

An item solves (G + A + ridge I) y = b, where A = Σ confidence x xᵀ and b = Σ target x.

`equations` gives A and b, which take factors² numbers an item. `slopes` gives only b - A y at the
present y, and s = Σ confidence xᵀG⁻¹x. As A is at most s G, the step

    (G + s G + ridge I) new y = b - A y + s G y

never raises the loss, rests only at the solution, and leaves at most s / (1 + s) of the error. So
it suits the items that hold a small share of all users: in a large catalogue, nearly all of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, aligned_zeros, starts_of
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.models.least_squares import Terms, dot
from adaptdiv_spark.models.vectors import LANES, load, padded, store, zeros

_ENTRY = np.dtype([("user", np.uint32), ("confidence", np.float32), ("target", np.float32)])
_ITEMS_AT_ONCE = 2**12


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


def equation_bytes(factors: int) -> int:
    return 4 * (factors * (factors + 1) // 2 + padded(factors))


def equations(by_item: ItemTerms, places: Array, count: int, users: Array, factors: int) -> Array:
    """`count` rows, each the lower triangle of an A and then its b.

    `places` has the row of each of the block's items, or -1. `users` are their padded factors.
    """
    rows = np.zeros((count, equation_bytes(factors) // 4), np.float32)
    _equations(by_item, places, users, aligned_zeros((factors, users.shape[1]), np.float32), rows)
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
def _equations(by_item: ItemTerms, places: Array, users: Array, sums: Array, rows: Array) -> None:
    """An item's sums stay in the first-level cache while its users are added, four at a time."""
    factors, width = sums.shape
    for column, place in enumerate(places):
        if place < 0:
            continue
        entries, row = (
            by_item.entries[by_item.starts[column] : by_item.starts[column + 1]],
            rows[place],
        )
        for at in range(0, width, LANES):
            for j in range(at, factors):
                store(sums, j * width + at, zeros())
            right = zeros()
            for first in range(0, len(entries), 4):
                a, a_scaled, a_right = _term(entries, first, users, at)
                b, b_scaled, b_right = _term(entries, first + 1, users, at)
                c, c_scaled, c_right = _term(entries, first + 2, users, at)
                d, d_scaled, d_right = _term(entries, first + 3, users, at)
                right = right + a_right + b_right + c_right + d_right
                for j in range(np.uint64(at), np.uint64(factors)):
                    cell = np.intp(j) * width + at
                    line = load(sums, cell) + users[a, j] * a_scaled + users[b, j] * b_scaled
                    store(sums, cell, line + users[c, j] * c_scaled + users[d, j] * d_scaled)
            store(row, len(row) - width + at, right)
        for j in range(factors):
            first, line = j * (j + 1) // 2, sums[j]
            # A vector that runs past the diagonal is covered by the next line, but must spare b.
            if first + j + LANES < len(row) - width:
                for at in range(0, j + 1, LANES):
                    store(row, first + at, load(line, at))
            else:
                for at in range(j + 1):
                    row[first + at] = line[at]


@step
def _term(entries: Array, place: int, users: Array, at: int) -> tuple[Any, Any, Any]:
    """A user, and their factors times confidence and target: zeros past the last entry."""
    entry, present = entries[min(place, len(entries) - 1)], np.float32(place < len(entries))
    vector = load(users, np.intp(entry.user) * users.shape[1] + at)
    return entry.user, present * entry.confidence * vector, present * entry.target * vector


@kernel
def _solve(sums: Array, gram: Array, ridges: Array, matrix: Array, solutions: Array) -> None:
    """Gaussian elimination on a lower triangle. LAPACK's calls cost more than such small sums."""
    factors = len(gram)
    for item, solution in enumerate(solutions):
        for i in range(factors):
            line, packed, shared = matrix[i], sums[item, i * (i + 1) // 2 :], gram[i]
            for j in range(i + 1):
                line[j] = packed[j] + shared[j]
            line[i] += ridges[item]
        for last in range(factors - 1, -1, -1):
            pivot = matrix[last]
            pivot[last] = 1 / max(pivot[last], ridges[item])  # only rounding makes it less
            for i in range(last):
                line, share = matrix[i], pivot[i] * pivot[last]
                solution[i] -= share * solution[last]
                for j in range(i + 1):
                    line[j] -= share * pivot[j]
        for i in range(factors):
            line, rest = matrix[i], solution[i]
            for j in range(i):
                rest -= line[j] * solution[j]
            solution[i] = rest * line[i]


@kernel
def _slopes(
    by_item: ItemTerms, columns: Array, users: Array, factors: Array, leverages: Array, rows: Array
) -> None:
    width = users.shape[1]
    for place, column in enumerate(columns):
        row, damping = rows[place], np.float32(0)
        for at in range(0, width, LANES):
            store(row, at, zeros())
        for entry in by_item.entries[by_item.starts[column] : by_item.starts[column + 1]]:
            miss = entry.target - entry.confidence * dot(users, entry.user, factors, column, width)
            damping += entry.confidence * leverages[entry.user]
            for at in range(0, width, LANES):
                store(row, at, load(row, at) + miss * load(users, np.intp(entry.user) * width + at))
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
        for at in range(0, len(row) - 1, LANES):
            store(row, at, load(one, at) + both * load(other, at))
        row[-1] = one[-1] + both * other[-1]
        i, j, count = i + from_left, j + from_right, count + 1
    return count
