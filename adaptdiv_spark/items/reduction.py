"""Reduces vectors to a few dimensions, so that a small change of the input changes them little.

Library solvers draw their start by position, and one new item then changes every vector. Here the
start comes from hashes of ids, and a fixed number of steps of subspace iteration follows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.hashing import mix

Matrix = Any
"""An array, or a sparse matrix by rows."""

DIMENSIONS = 64
_SAMPLED_ROWS = 20_000
_ROWS_AT_ONCE = 10_000
_STEPS = 4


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
            basis = leading_subspace(lambda basis: sample.T @ (sample @ basis), start, _STEPS)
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
