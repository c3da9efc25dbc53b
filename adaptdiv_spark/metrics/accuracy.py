"""Accuracy, for users with at least one relevant item. Higher is better; an empty list scores 0.

`hits` is (users, lists, k) and says which places hold a relevant item. `relevant` is (users, 1).
"""

import numpy as np

from adaptdiv_spark.arrays import Array


def discounts(length: int) -> Array:
    return 1 / np.log2(np.arange(length) + 2)


def precision(hits: Array, relevant: Array) -> Array:
    """Equation 9 of Di Noia et al. It divides by k, however short the list."""
    return _count(hits) / hits.shape[-1]


def recall(hits: Array, relevant: Array) -> Array:
    """Equation 10."""
    return _count(hits) / relevant


def ndcg(hits: Array, relevant: Array) -> Array:
    """Equation 11. The ideal list has min(k, relevant) hits."""
    gains = discounts(hits.shape[-1])
    return hits @ gains / gains.cumsum()[np.minimum(relevant, len(gains)) - 1]


def average_precision(hits: Array, relevant: Array) -> Array:
    """The precisions at the hits, summed and divided by min(k, relevant)."""
    return _summed_precisions(hits) / np.minimum(relevant, hits.shape[-1])


def average_precision_of_hits(hits: Array, relevant: Array) -> Array:
    """The same sum divided by the number of hits, as the code of PANDOR's authors has it."""
    return _summed_precisions(hits) / np.maximum(_count(hits), 1)


def reciprocal_rank(hits: Array, relevant: Array) -> Array:
    """1 over the rank of the first hit."""
    return hit(hits, relevant) / (hits.argmax(axis=-1) + 1)


def hit(hits: Array, relevant: Array) -> Array:
    """1 for a list with any hit."""
    return np.sign(_count(hits))


def _count(hits: Array) -> Array:
    return np.einsum("...k->...", hits, dtype=np.float64)


def _summed_precisions(hits: Array) -> Array:
    return (hits.cumsum(axis=-1) * hits) @ (1 / np.arange(1, hits.shape[-1] + 1))
