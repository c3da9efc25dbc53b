"""Item attributes, laid out so that comparing two items does not depend on how many values exist.

An attribute's 64 commonest values are the bits of one word an item. Each rarer value has a list of
the items that hold it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from adaptdiv_spark.arrays import Array, owners_of, starts_of
from adaptdiv_spark.hashing import mix
from adaptdiv_spark.kernel import kernel, step

COMMON_VALUES = 64
SAMPLED_ITEMS = 20_000
"""Of more items, a sample of this many gives the mean similarity, the SVD and the clusters."""


class Attribute(NamedTuple):
    """One attribute of all items."""

    holds: sparse.csr_matrix
    """(items, values), 1 where the item has the value."""
    vectors: Array | None = None
    """(items, dimensions) unit vectors that give the similarity, in place of shared values."""
    names: pa.StringArray | None = None
    """(values,) what people are shown."""
    keys: Array | None = None
    """(items,) the hashes of the items' ids, so that a sample outlasts a new numbering."""


class Attributes(NamedTuple):
    """All attributes, for the kernels. Values are numbered across attributes, common ones first."""

    first_values: Array
    """(attributes + 1,) where each attribute's value numbers begin."""
    starts: Array
    """(attributes, items + 1) each item's run in `values`."""
    values: Array
    bits: Array
    """(attributes, items) uint64: the common values."""
    sizes: Array
    """(attributes, items) float64: the number of values, 0 where the item lacks the attribute."""
    holder_starts: Array
    """(values + 1,) each value's run in `holders`."""
    holders: Array
    mean_similarity: Array
    """(attributes,) the similarity of any pair in which an item lacks the attribute."""
    first_dimensions: Array
    """(attributes + 1,) each attribute's columns of `vectors`. One with none uses Jaccard."""
    vectors: Array
    """(items, dimensions) float32: the attributes' unit vectors, side by side."""

    def matrix(self) -> sparse.csr_matrix:
        """(items, values) over all attributes, 1 where the item has the value."""
        cells = (np.ones(len(self.holders), np.float32), self.holders, self.holder_starts)
        return sparse.csc_matrix(cells, (self.bits.shape[1], self.first_values[-1])).tocsr()


def lay_out(attributes: Sequence[Attribute], items: int, seed: int) -> Attributes:
    """Pack attributes for the kernels. Items outside the catalogue must hold no values."""
    matrices = [_common_first(attribute.holds) for attribute in attributes]
    first_values = starts_of(np.array([matrix.shape[1] for matrix in matrices]))
    starts = np.zeros((len(matrices), items + 1), np.int64)
    bits = np.zeros((len(matrices), items), np.uint64)
    values = np.empty(0, np.uint32)
    for number, matrix in enumerate(matrices):
        starts[number] = matrix.indptr + np.int64(len(values))
        values = np.concatenate([values, (matrix.indices + first_values[number]).astype(np.uint32)])
        common = matrix.indices < COMMON_VALUES
        flags = np.uint64(1) << matrix.indices[common].astype(np.uint64)
        np.bitwise_or.at(bits[number], owners_of(matrix.indptr)[common], flags)

    by_value = sparse.hstack([sparse.csr_matrix((items, 0)), *matrices]).tocsc()
    none = np.empty((items, 0), np.float32)
    vectors = [none if attribute.vectors is None else attribute.vectors for attribute in attributes]
    return Attributes(
        first_values=first_values,
        starts=starts,
        values=values,
        bits=bits,
        sizes=np.diff(starts).astype(np.float64),
        holder_starts=by_value.indptr.astype(np.int64),
        holders=by_value.indices.astype(np.uint32),
        mean_similarity=np.array([mean_similarity(a, seed) for a in attributes], np.float64),
        first_dimensions=starts_of(np.array([side.shape[1] for side in vectors])),
        vectors=np.ascontiguousarray(np.hstack([none, *vectors]), np.float32),
    )


@step
def similarity(attributes: Attributes, attribute: int, item: int, other: int) -> float:
    """Of two items, in [0, 1]: (1 + cosine) / 2 where the attribute has vectors, else Jaccard.

    Where either item lacks the attribute, it is the catalogue's mean, so that missing data counts
    neither as variety nor against it.
    """
    size, other_size = attributes.sizes[attribute, item], attributes.sizes[attribute, other]
    if not size * other_size:
        return attributes.mean_similarity[attribute]
    first, last = attributes.first_dimensions[attribute], attributes.first_dimensions[attribute + 1]
    shared = 0.0
    if first < last:
        for column in range(first, last):
            shared += attributes.vectors[item, column] * attributes.vectors[other, column]
        return (1 + shared) / 2
    starts, values = attributes.starts[attribute], attributes.values
    place, other_place = starts[item], starts[other]
    while place < starts[item + 1] and other_place < starts[other + 1]:  # both runs ascend
        value, other_value = values[place], values[other_place]
        shared += value == other_value
        place += value <= other_value
        other_place += other_value <= value
    return shared / (size + other_size - shared)


def sample_of(keys: Array, seed: int) -> Array:
    """The places of the keys with the lowest hashes. A new key displaces one at most."""
    if len(keys) <= SAMPLED_ITEMS:
        return np.arange(len(keys))
    return np.sort(np.argpartition(mix(keys, seed), SAMPLED_ITEMS)[:SAMPLED_ITEMS])


def mean_similarity(attribute: Attribute, seed: int) -> float:
    """The mean over all ordered pairs of items that have the attribute, each with itself too."""
    having = np.flatnonzero(attribute.holds.getnnz(axis=1))
    if len(having) < 2:
        return float(len(having))
    if attribute.vectors is not None:
        centre = attribute.vectors[having].mean(axis=0, dtype=np.float64)
        return float(1 + centre @ centre) / 2
    keys = having.astype(np.uint64) if attribute.keys is None else attribute.keys[having]
    holds = attribute.holds[having[sample_of(keys, seed)]].astype(bool)
    sampled = holds.shape[0]
    # Items with the same values are compared once.
    of_values = mix(np.arange(holds.shape[1], dtype=np.uint64), 1)
    hashes = np.add.reduceat(of_values[holds.indices], holds.indptr[:-1])
    _, firsts, copies = np.unique(hashes, return_index=True, return_counts=True)
    by_item = holds[firsts]
    by_value = by_item.tocsc()
    runs = (by_item.indptr, by_item.indices, by_value.indptr, by_value.indices)
    starts, values, holder_starts, holders = (run.astype(np.int32, copy=False) for run in runs)
    sizes, overlap = np.diff(starts).astype(float), np.zeros(len(firsts))
    unlike = _sum_of_jaccard(starts, values, holder_starts, holders, sizes, copies * 1.0, overlap)
    between_two = (2 * unlike + copies @ (copies - 1)) / (sampled * (sampled - 1))
    return float(1 + (len(having) - 1) * between_two) / len(having)


@kernel
def _sum_of_jaccard(
    starts: Array,
    values: Array,
    holder_starts: Array,
    holders: Array,
    sizes: Array,
    copies: Array,
    overlap: Array,
) -> float:
    """Over each set of values and each earlier one, times the copies of both."""
    total = 0.0
    for own in range(len(sizes)):
        for value in values[starts[own] : starts[own + 1]]:
            for other in holders[holder_starts[value] : holder_starts[value + 1]]:
                if other >= own:
                    break
                overlap[other] += 1
        size, summed = sizes[own], 0.0
        for other in range(own):
            summed += copies[other] * overlap[other] / (size + sizes[other] - overlap[other])
            overlap[other] = 0
        total += copies[own] * summed
    return total


def _common_first(holds: sparse.csr_matrix) -> sparse.csr_matrix:
    counts = holds.getnnz(axis=0)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return holds[:, order].sorted_indices()
