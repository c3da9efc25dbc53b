"""The two halves of an alternating least squares step, on one block of users.

Both halves solve (G + Σ confidence v vᵀ + ridge I) x = Σ target v, where the sums run over a user's
items or an item's users, and v are the other side's factors.

The kernels take the number of factors as the length of a tuple. That makes it a constant of the
compiled code, which then keeps a whole vector in registers.
"""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.users.rows import Rows

MAX_EQUATION_BYTES = 128 * 2**20
TOLERANCE = 1e-5
"""Conjugate gradients stop when the residual has shrunk by this factor."""

Width = tuple[int, ...]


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
    solutions = np.zeros((history.users, factors), np.float32)
    _solve_users(
        history.starts,
        history.items.view(np.uint32),
        confidences,
        targets,
        item_factors,
        strengths,
        ridges.astype(np.float32),
        np.empty((5, factors), np.float32),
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
    rows = np.arange(len(history.items), dtype=np.uint32)
    ends = np.bincount(history.items, minlength=items).cumsum()
    _item_equations(
        history.items.view(np.uint32),
        history.owners.view(np.uint32),
        confidences,
        targets,
        user_factors,
        np.r_[0, ends[:-1]],
        rows,
        np.empty((factors + 1, factors), np.float32),
        np.empty((4, factors), np.float32),
        np.empty((4, factors + 1), np.float32),
        equations,
        (0,) * factors,
    )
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


@step
def _dot(left: Array, right: Array, width: Width) -> np.float32:
    total = np.float32(0)
    for k in range(len(width)):
        total += left[k] * right[k]
    return total


@step
def _add(total: Array, factor: np.float32, vector: Array, width: Width) -> None:
    for k in range(len(width)):
        total[k] += factor * vector[k]


@kernel
def _solve_users(
    starts: Array,
    items: Array,
    confidences: Array,
    targets: Array,
    item_factors: Array,
    strengths: Array,
    ridges: Array,
    scratch: Array,
    solutions: Array,
    width: Width,
) -> None:
    """Conjugate gradients, preconditioned by the diagonal: n items need at most n steps."""
    diagonal, residual, scaled = scratch[0], scratch[1], scratch[2]
    direction, product = scratch[3], scratch[4]
    for user in range(len(solutions)):
        first, last = np.uint64(starts[user]), np.uint64(starts[user + 1])
        for k in range(len(width)):
            diagonal[k] = max(strengths[k] + ridges[user], np.float32(1e-20))
            residual[k] = 0
        for row in range(first, last):
            _add(residual, targets[row], item_factors[items[row]], width)
        for k in range(len(width)):
            direction[k] = residual[k] / diagonal[k]
        error = _dot(residual, direction, width)
        small_enough = max(error * np.float32(TOLERANCE**2), np.float32(1e-30))
        for _ in range(4 * len(width)):
            if error <= small_enough:
                break
            for k in range(len(width)):
                product[k] = diagonal[k] * direction[k]
            for row in range(first, last):
                vector = item_factors[items[row]]
                _add(product, confidences[row] * _dot(vector, direction, width), vector, width)
            length = error / _dot(direction, product, width)
            _add(solutions[user], length, direction, width)
            for k in range(len(width)):
                residual[k] -= length * product[k]
                scaled[k] = residual[k] / diagonal[k]
            error, previous = _dot(residual, scaled, width), error
            for k in range(len(width)):
                direction[k] = scaled[k] + error / previous * direction[k]


@kernel
def _item_equations(
    items: Array,
    owners: Array,
    confidences: Array,
    targets: Array,
    user_factors: Array,
    cursors: Array,
    by_item: Array,
    sums: Array,
    vectors: Array,
    weights: Array,
    equations: Array,
    width: Width,
) -> None:
    """An item's sums stay in the first-level cache while its users are added, four at a time."""
    factors = len(width)
    for row in range(len(items)):
        by_item[cursors[items[row]]] = row
        cursors[items[row]] += 1
    for item in range(len(equations)):
        rows = by_item[(cursors[item - 1] if item else 0) : cursors[item]]
        for j in range(factors + 1):
            for k in range(factors):
                sums[j, k] = 0
        for first in range(0, len(rows), 4):
            for lane in range(4):
                row = rows[min(first + lane, len(rows) - 1)]
                present = np.float32(first + lane < len(rows))
                vector, confidence = user_factors[owners[row]], present * confidences[row]
                for k in range(factors):
                    vectors[lane, k] = vector[k]
                    weights[lane, k] = confidence * vector[k]
                weights[lane, factors] = present * targets[row]
            for j in range(factors + 1):
                a, b, c, d = weights[0, j], weights[1, j], weights[2, j], weights[3, j]
                for k in range(factors):
                    pair = a * vectors[0, k] + b * vectors[1, k]
                    sums[j, k] += pair + c * vectors[2, k] + d * vectors[3, k]
        packed = equations[item]
        for j in range(factors + 1):
            line = packed[j * (j + 1) // 2 :]
            for k in range(min(j + 1, factors)):
                line[k] = sums[j, k]
