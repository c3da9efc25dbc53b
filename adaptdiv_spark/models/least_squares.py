"""The two halves of an alternating least squares step, on one block of users.

Both halves solve (G + Σ confidence v vᵀ + ridge I) x = Σ target v, where the sums run over a user's
items or an item's users, and v are the other side's factors.
"""

from typing import Any

import numpy as np

from adaptdiv_spark.arrays import Array, aligned_zeros
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.models.vectors import Width, dot, load, store, zeros
from adaptdiv_spark.users.rows import Rows

MAX_EQUATION_BYTES = 128 * 2**20
TOLERANCE = 5e-5
"""Conjugate gradients stop when a user's scores are right to this share of their norm."""

_ENTRY = np.dtype([("user", np.uint32), ("confidence", np.float32), ("target", np.float32)])


def equations_fit(items: int, factors: int) -> bool:
    return 4 * items * _equation_size(factors) <= MAX_EQUATION_BYTES


def solve_users(
    history: Rows,
    confidences: Array,
    targets: Array,
    item_factors: Array,
    strengths: Array,
    ridges: Array,
) -> Array:
    """(users, factors), for G = diag(strengths). Confidences and targets are float32 by row."""
    factors = item_factors.shape[1]
    solutions = aligned_zeros((history.users, factors), np.float32)
    _solve_users(
        history.starts,
        history.items.view(np.uint32),
        confidences,
        targets,
        np.ascontiguousarray(item_factors),
        np.ascontiguousarray(strengths),
        ridges.astype(np.float32),
        solutions,
        (0,) * factors,
    )
    return solutions


def item_equations(
    history: Rows, confidences: Array, targets: Array, user_factors: Array, items: int
) -> Array:
    """One row an item: the lower triangle of Σ confidence x xᵀ, then Σ target x."""
    factors = user_factors.shape[1]
    equations = np.empty((items, _equation_size(factors)), np.float32)
    by_item = np.empty(len(history.items), _ENTRY)
    counts = np.bincount(history.items, minlength=items)
    cursors = (counts.cumsum() - counts).astype(np.uint32)
    _sort_by_item(
        history.starts, history.items.view(np.uint32), confidences, targets, cursors, by_item
    )
    sums, user_factors = (
        aligned_zeros((factors, factors), np.float32),
        np.ascontiguousarray(user_factors),
    )
    _item_equations(by_item, cursors, user_factors, sums, equations, (0,) * factors)
    return equations


def solve_items(equations: Array, gram: Array, ridges: Array) -> Array:
    """(items, factors) from summed `item_equations`, for G = gram."""
    factors = len(gram)
    rows, columns = np.tril_indices(factors)
    unpack = np.empty((factors, factors), np.intp)
    unpack[rows, columns] = unpack[columns, rows] = np.arange(len(rows))
    solutions = np.empty((len(equations), factors))
    at_once = max(1, 2**18 // factors**2)
    for first in range(0, len(equations), at_once):
        some = slice(first, first + at_once)
        left = equations[some].take(unpack, axis=1) + gram
        np.einsum("nii->ni", left)[:] += ridges[some, None]
        solutions[some] = np.linalg.solve(left, equations[some, len(rows) :, None])[..., 0]
    return solutions


def _equation_size(factors: int) -> int:
    return factors * (factors + 3) // 2


@kernel
def _solve_users(
    starts: Array,
    items: Array,
    confidences: Array,
    targets: Array,
    item_factors: Array,
    strengths: Array,
    ridges: Array,
    solutions: Array,
    width: Width,
) -> None:
    """Conjugate gradients, preconditioned by the diagonal: n items need at most n steps."""
    for user in range(len(solutions)):
        first, last = np.uint64(starts[user]), np.uint64(starts[user + 1])
        diagonal = max(ridges[user], np.float32(1e-20)) + load(strengths, width)
        inverse = 1.0 / diagonal
        solution = residual = zeros(width)
        for row in range(first, last):
            residual = residual + targets[row] * load(item_factors[items[row]], width)
        direction = inverse * residual
        error = dot(residual, direction)
        for _ in range(4 * len(width)):
            # The matrix is at least its diagonal part, so `error` bounds the scores' squared error.
            if error <= max(TOLERANCE**2 * dot(solution, diagonal * solution), 1e-30):
                break
            product = diagonal * direction
            for row in range(first, last):
                vector = load(item_factors[items[row]], width)
                product = product + confidences[row] * dot(vector, direction) * vector
            length = error / dot(direction, product)
            solution = solution + length * direction
            residual = residual - length * product
            error, previous = dot(residual, inverse * residual), error
            direction = inverse * residual + error / previous * direction
        store(solutions[user], solution)


@kernel
def _sort_by_item(
    starts: Array, items: Array, confidences: Array, targets: Array, cursors: Array, by_item: Array
) -> None:
    """A counting sort. Each item's cursor moves from the start of its rows to their end."""
    for user in range(len(starts) - 1):
        for row in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            entry = by_item[cursors[items[row]]]
            entry.user, entry.confidence, entry.target = user, confidences[row], targets[row]
            cursors[items[row]] += 1


@kernel
def _item_equations(
    by_item: Array, ends: Array, user_factors: Array, sums: Array, equations: Array, width: Width
) -> None:
    """An item's sums stay in the first-level cache while its users are added, four at a time."""
    factors = len(width)
    for item in range(len(equations)):
        entries, right = by_item[(ends[item - 1] if item else 0) : ends[item]], zeros(width)
        for j in range(factors):
            store(sums[j], zeros(width))
        for first in range(0, len(entries), 4):
            a, a_scaled, a_right = _terms(entries, first, user_factors, width)
            b, b_scaled, b_right = _terms(entries, first + 1, user_factors, width)
            c, c_scaled, c_right = _terms(entries, first + 2, user_factors, width)
            d, d_scaled, d_right = _terms(entries, first + 3, user_factors, width)
            right = right + a_right + b_right + c_right + d_right
            for j in range(factors):
                row = load(sums[j], width) + user_factors[a, j] * a_scaled
                row = row + user_factors[b, j] * b_scaled + user_factors[c, j] * c_scaled
                store(sums[j], row + user_factors[d, j] * d_scaled)
        # Each row is written whole, and the next covers what lies beyond its diagonal.
        for j in range(factors):
            store(equations[item, j * (j + 1) // 2 :], load(sums[j], width))
        store(equations[item, factors * (factors + 1) // 2 :], right)


@step
def _terms(entries: Array, place: int, user_factors: Array, width: Width) -> tuple[Any, Any, Any]:
    """A user, and their factors times confidence and target: zeros past the last entry."""
    entry, present = entries[min(place, len(entries) - 1)], np.float32(place < len(entries))
    vector = load(user_factors[entry.user], width)
    return entry.user, present * entry.confidence * vector, present * entry.target * vector
