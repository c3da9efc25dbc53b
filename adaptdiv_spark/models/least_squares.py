"""The users' half of an alternating least squares step, on one block.

Both halves solve (G + Σ confidence v vᵀ + ridge I) x = Σ target v, where the sums run over a user's
items or an item's users, and v are the other side's factors. `item_steps` has the items' half.
"""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array, aligned_zeros
from adaptdiv_spark.kernel import kernel, step
from adaptdiv_spark.models.feedback import renumbering
from adaptdiv_spark.models.vectors import LANES, load, padded, store, total, zeros
from adaptdiv_spark.users.rows import Rows

TOLERANCE = 5e-5
"""Conjugate gradients stop when a user's scores are right to this share of their norm."""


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
    width, one = factors.shape[1], np.float32(1)
    strengths, diagonal, inverse = space[0], space[1], space[2]
    residual, direction, product = space[3], space[4], space[5]
    for user, solution in enumerate(solutions):
        first, last = terms.starts[user], terms.starts[user + 1]
        columns, confidences = terms.columns[first:last], terms.confidences[first:last]
        errors = zeros()
        for at in range(0, width, LANES):
            own = max(terms.ridges[user], np.float32(1e-20)) + load(strengths, at)
            right, scale = _weighted_sum(factors, columns, terms.targets[first:last], at), one / own
            store(diagonal, at, own)
            store(inverse, at, scale)
            store(residual, at, right)
            store(direction, at, scale * right)
            errors = errors + scale * right * right
        error, size = total(errors), np.float32(0)
        for _ in range(4 * width):
            # The matrix is at least its diagonal part, so `error` bounds the scores' squared error.
            if error <= max(tolerance * size, np.float32(1e-30)):
                break
            for row in range(len(columns)):
                weights[row] = confidences[row] * dot(factors, columns[row], direction, 0, width)
            curvature = errors = sizes = zeros()
            for at in range(0, width, LANES):
                moved = load(diagonal, at) * load(direction, at)
                moved = moved + _weighted_sum(factors, columns, weights, at)
                store(product, at, moved)
                curvature = curvature + load(direction, at) * moved
            length = error / total(curvature)
            for at in range(0, width, LANES):
                found = load(solution, at) + length * load(direction, at)
                left = load(residual, at) - length * load(product, at)
                store(solution, at, found)
                store(residual, at, left)
                errors = errors + left * left * load(inverse, at)
                sizes = sizes + found * found * load(diagonal, at)
            error, previous, size = total(errors), error, total(sizes)
            for at in range(0, width, LANES):
                downhill = load(inverse, at) * load(residual, at)
                store(direction, at, downhill + error / previous * load(direction, at))


@step
def dot(left: Array, left_row: int, right: Array, right_row: int, width: int) -> float:
    """Of two rows of padded factors."""
    left_first, right_first = np.intp(left_row) * width, np.intp(right_row) * width
    products = load(left, left_first) * load(right, right_first)
    for at in range(LANES, width, LANES):
        products = products + load(left, left_first + at) * load(right, right_first + at)
    return total(products)


@step
def _weighted_sum(factors: Array, rows: Array, weights: Array, at: int) -> Array:
    """`LANES` numbers of Σ weight factors[row], from place `at` on."""
    sums = zeros()
    for place in range(len(rows)):
        sums = sums + weights[place] * load(factors, np.intp(rows[place]) * factors.shape[1] + at)
    return sums
