"""K-means, for vectors and for attributes such as actors that have thousands of values.

Lists should not change when one row does. So the sample and the first centres are drawn by hashes
of ids, and a point near a border pulls on the centres of both sides.

Reduces vectors to a few dimensions, so that a small change of the input changes them little.

Library solvers draw their start by position, and one new item then changes every vector. Here the
start comes from hashes of ids, and a fixed number of steps of subspace iteration follows.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.hashing import mix, uniform

Matrix = Any
"""An array, or a sparse matrix by rows."""

DIMENSIONS = 64
_SAMPLED_ROWS = 20_000
_ROWS_AT_ONCE = 10_000
_POWER_STEPS = 4


def unit_rows(rows: Matrix) -> Matrix:
    """float32, each row of length 1. A row of zeros stays so."""
    if sparse.issparse(rows):
        lengths = np.sqrt(rows.multiply(rows).sum(axis=1).A1)
        return (sparse.diags(1 / np.where(lengths > 0, lengths, 1)) @ rows).astype(np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return (rows / np.where(lengths > 0, lengths, 1)).astype(np.float32, copy=False)


def centred(vectors: Array, weights: Array) -> Array:
    """Unit vectors without the direction that they share, so that unrelated ones have cosine 0."""
    vectors = unit_rows(vectors)
    weights = weights * vectors.any(axis=1)
    mean = (weights @ vectors / (weights.sum() or 1)).astype(np.float32)
    if mean @ mean > 0.999:  # all are one vector, and only rounding would be left
        return vectors
    return unit_rows(vectors - mean * vectors.any(axis=1)[:, None])


def sample_of(keys: Array, seed: int, count: int = _SAMPLED_ROWS) -> Array:
    """The places of the `count` keys with the lowest hashes. A new key displaces one at most."""
    if len(keys) <= count:
        return np.arange(len(keys))
    return np.sort(np.argpartition(mix(keys, seed), count)[:count])


def random_signs(keys: Array, count: int, seed: int) -> Array:
    """(keys, count) float32, each 1 or -1. A row depends only on its key and the seed."""
    words = mix(mix(keys, seed)[:, None], np.arange(1, count // 64 + 2))
    return np.unpackbits(words.view(np.uint8), axis=1, count=count) * np.float32(2) - 1


def leading_subspace(multiply: Callable[[Array], Array], start: Array, steps: int) -> Array:
    """Orthonormal columns near a symmetric matrix's leading eigenvectors. At most its rank."""
    basis = _orthonormal(start)
    for _ in range(steps):
        basis = _orthonormal(multiply(basis))
    return basis


def reduced(
    read: Callable[[Array], Matrix], keys: Array, seed: int, sample: Matrix | None = None
) -> Array:
    """Each row's direction, as a unit vector of at most `DIMENSIONS`. A row of zeros stays so.

    `read` gives the rows at some places, and `keys` are the hashes of all rows' ids. Longer rows
    are reduced by a truncated SVD of `sample_of` them, which the caller may have at hand.
    """
    chosen = sample_of(keys, seed)
    sample = unit_rows(read(chosen) if sample is None else sample)
    # One thread, because sums over several would depend on the number of cores.
    with threadpool_limits(1):
        basis = np.eye(min(sample.shape[1], DIMENSIONS), dtype=np.float32)
        if sample.shape[1] > DIMENSIONS:
            start = sample.T @ random_signs(keys[chosen], DIMENSIONS, seed)
            basis = leading_subspace(lambda basis: sample.T @ (sample @ basis), start, _POWER_STEPS)
        units = np.empty((len(keys), basis.shape[1]), np.float32)
        units[chosen] = unit_rows(sample @ basis)
        rest = np.setdiff1d(np.arange(len(keys)), chosen, assume_unique=True)
        for first in range(0, len(rest), _ROWS_AT_ONCE):
            rows = rest[first : first + _ROWS_AT_ONCE]
            units[rows] = unit_rows(unit_rows(read(rows)) @ basis)
    return units


def _orthonormal(columns: Array) -> Array:
    """float32, with the same span. Columns that depend on the others are dropped."""
    columns = columns.astype(np.float64)
    squares, directions = np.linalg.eigh(columns.T @ columns)
    kept = squares > 1e-12 * squares.max(initial=0)
    return (columns @ (directions[:, kept] / np.sqrt(squares[kept]))).astype(np.float32)


Count = int | Literal["elbow"]

DEFAULT_COUNT = 20
_ELBOW_AMONG = (2, 3, 4, 6, 8, 10, 13, 16, 20, 25, 30, 40, 50)
_STEPS = 5
_SOFTNESS = 0.3
"""The width of a border, as a share of the mean margin by which points prefer their centre."""
_SAME = 1e-10
_POINTS_AT_ONCE = 10_000


def cluster(
    points: Array, keys: Array, count: Count, seed: int, weights: Array | None = None
) -> Array:
    """A cluster number for each unit vector, or -1 for a row of zeros.

    `keys` are the hashes of the rows' ids. `weights`, all above 0, are for points that are learnt
    from the log. Each row shifts them all a little, so their first centres go by weight alone.
    """
    labels = np.full(len(keys), -1)
    # One thread, because sums over several would depend on the number of cores.
    with threadpool_limits(1):
        described = np.flatnonzero(points.any(axis=1))
        if not len(described):
            return labels
        chosen = described[sample_of(keys[described], seed)]
        sample = points[chosen]
        spread = 3 if weights is None else 0
        weights = np.ones(len(chosen)) if weights is None else weights[chosen]
        weights = (weights / weights.sum()).astype(np.float32)
        wanted = _ELBOW_AMONG if count == "elbow" else [count]
        starts = _first_centres(sample, mix(keys[chosen], seed), weights, spread, max(wanted))
        counts = np.unique(np.minimum(wanted, len(starts)))
        fits = [_refined(starts[:k], sample, weights) for k in counts]
        inertias = [weights @ _distances(centres, sample).min(axis=0) for centres in fits]
        centres = fits[elbow(counts, np.array(inertias))]
        for rows in np.array_split(described, len(described) // _POINTS_AT_ONCE + 1):
            labels[rows] = _distances(centres, points[rows]).argmin(axis=0)
    return labels


def elbow(counts: Array, inertias: Array) -> int:
    """The place of the point that lies furthest below the line from the first to the last."""
    line = np.interp(counts, counts[[0, -1]], inertias[[0, -1]])
    return int(np.argmax(line - inertias))


def membership(labels: Array) -> sparse.csr_matrix:
    """(rows, clusters), 1 for each row's cluster."""
    rows = np.flatnonzero(labels >= 0)
    cells = (np.ones(len(rows), np.float32), (rows, labels[rows]))
    return sparse.csr_matrix(cells, (len(labels), labels.max(initial=0) + 1))


def leaders(labels: Array, scores: Array, count: int) -> list[Array]:
    """For each cluster, its `count` rows with the highest scores."""
    order = np.lexsort((-scores, labels))
    bounds = np.searchsorted(labels[order], np.arange(labels.max(initial=0) + 1))
    return [rows[:count] for rows in np.split(order, bounds)[1:]]


def _distances(centres: Array, points: Array) -> Array:
    """(centres, points), squared. The points have length 1."""
    return (-2 * centres) @ points.T + (1 + np.sum(centres**2, axis=1))[:, None]


def _first_centres(points: Array, keys: Array, weights: Array, spread: int, count: int) -> Array:
    """As k-means++, which has a `spread` of 1. Fewer than `count` if no other point is left."""
    nearest, chosen = np.ones(len(points)), []
    for number in range(count):
        # The winner of this race is a draw in proportion to the odds.
        odds = weights * nearest**spread * (nearest > _SAME)
        chosen.append(np.argmax(odds / -np.log(uniform(keys, number + 1))))
        distances = np.square(points - points[chosen[-1]]).sum(axis=1, dtype=np.float64)
        nearest = np.minimum(nearest, distances) if number else distances
        if nearest.max() <= _SAME:
            break
    return points[chosen]


def _refined(centres: Array, points: Array, weights: Array) -> Array:
    for _ in range(_STEPS if len(centres) > 1 else 0):
        excess = _distances(centres, points)
        excess -= excess.min(axis=0)
        margins = np.where(excess > 0, excess, 4).min(axis=0)
        shares = np.exp(-np.minimum(excess / (_SOFTNESS * (weights @ margins)), 40))
        shares *= weights / shares.sum(axis=0)
        centres = shares @ points / shares.sum(axis=1, keepdims=True)
    return centres
