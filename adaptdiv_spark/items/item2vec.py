"""Item2Vec (Barkan and Koenigstein 2016), with users as sentences and items as words.

Skip-gram with negative sampling implicitly factorises the matrix of pointwise mutual information
between words and their contexts (Levy and Goldberg 2014). Here the positive part of that matrix is
factorised directly, which needs no more steps on a small log than on a large one.
"""

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.engine.machine import one_blas_thread
from adaptdiv_spark.hashing import mix
from adaptdiv_spark.items.kinds import centred
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.rows import Rows

_SPARE_DIMENSIONS = 12
_STEPS_AN_EPOCH = 2
_MOST_GAPS = 16
_RARE_SHARE = 0.3
"""An item with this share of the mean item's pairs counts half."""


class Item2Vec(Section):
    """Item vectors learnt from which items users met close together."""

    dimensions: int = Field(20, ge=2, le=512)
    """The length of each vector."""
    window: int = Field(3, ge=1)
    """How many items before and after an item count as its context."""
    epochs: int = Field(5, ge=1)
    """Rounds of the factorisation, each of two passes over the counts of pairs."""
    max_rows: int = Field(2_000_000, ge=1)
    """A longer log is sampled by user down to about this many rows: one core does the learning."""

    def fit(self, sequences: Rows, keys: Array, seed: int) -> Array:
        """(items, dimensions) float32 unit vectors, 0 for an item that was met beside no other.

        Each user's rows are in time order. `keys` are the hashes of the items' ids.
        """
        vectors = np.zeros((len(keys), self.dimensions), np.float32)
        information = positive_pmi(count_pairs(sequences, len(keys), self.window))
        known = np.flatnonzero(information.getnnz(axis=1))
        if len(known):
            # One thread, because sums over several would depend on the number of cores.
            with one_blas_thread():
                factors = self._factorise(information[known][:, known], keys[known], seed)
                met = np.bincount(sequences.items, minlength=len(keys))[known]
                vectors[known, : factors.shape[1]] = centred(factors, met)
        return vectors

    def _factorise(self, information: sparse.csr_matrix, keys: Array, seed: int) -> Array:
        sums = information.sum(axis=1).A1
        shares = sums / sums.sum()

        def multiply(basis: Array) -> Array:
            """By the matrix less what its sums alone predict, which only tells popularity."""
            return information @ basis - np.outer(sums, shares @ basis)

        # Subspace iteration, from signs that follow the ids, so that a new item moves no other.
        width = self.dimensions + _SPARE_DIMENSIONS
        hashes = mix(mix(keys, seed)[:, None], np.arange(1, width // 64 + 2))
        basis = _orthonormal(np.unpackbits(hashes.view(np.uint8), axis=1, count=width) * 2.0 - 1)
        for _ in range(_STEPS_AN_EPOCH * self.epochs):
            basis = _orthonormal(multiply(basis))
        strengths, directions = np.linalg.eigh(basis.T @ multiply(basis))
        # Each direction counts by its lead over the first that is left out, so that nothing jumps
        # when two of them swap places at the cut.
        cut = strengths[: -self.dimensions].max(initial=1e-5 * sums.mean())
        kept = np.flatnonzero(strengths > cut)[::-1]
        return basis @ (directions[:, kept] * np.sqrt(strengths[kept] - cut))


def count_pairs(sequences: Rows, items: int, window: int) -> sparse.csr_matrix:
    """(items, items), symmetric: how often two different items are within the window.

    As in word2vec, a pair counts 1 side by side, and falls to 1 / window at the window's end.
    Far gaps of a wide window are thinned out, and count for those left out.
    """
    owners, words = sequences.owners, sequences.items
    gaps = np.unique(np.geomspace(1, window, _MOST_GAPS).round().astype(int))
    counts = sparse.csr_matrix((items, items), dtype=np.float32)
    for gap, stands_for in zip(gaps, np.diff(gaps, prepend=0), strict=True):
        paired = (owners[gap:] == owners[:-gap]) & (words[gap:] != words[:-gap])
        weights = np.full(paired.sum(), stands_for * (window + 1 - gap) / window, np.float32)
        pairs = words[:-gap][paired], words[gap:][paired]
        counts += sparse.csr_matrix((weights, pairs), (items, items))
    return counts + counts.T


def positive_pmi(counts: sparse.csr_matrix) -> sparse.csr_matrix:
    """ln(a pair's count / the count that chance would give it), or 0 where that is below 0.

    Any pair of a rare item is far above chance, so it is discounted: else one row could turn
    every vector.
    """
    totals, lengths = counts.sum(axis=1).A1, np.diff(counts.indptr)
    if not counts.nnz:
        return counts
    by_chance = np.repeat(totals / totals.sum(), lengths) * totals[counts.indices]
    trust = totals / (totals + _RARE_SHARE * totals[totals > 0].mean())
    information = counts.copy()
    information.data = np.maximum(np.log(counts.data / by_chance), 0)
    information.data *= np.repeat(trust, lengths) * trust[counts.indices]
    information.eliminate_zeros()
    return information


def _orthonormal(columns: Array) -> Array:
    """float32, with the same span. Columns that depend on the others are dropped."""
    columns = columns.astype(np.float64)
    squares, directions = np.linalg.eigh(columns.T @ columns)
    kept = squares > 1e-12 * squares.max(initial=0)
    return (columns @ (directions[:, kept] / np.sqrt(squares[kept]))).astype(np.float32)
