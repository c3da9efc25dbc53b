"""The formula of each metric. Equation numbers are those of Di Noia et al."""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.metrics.list_batch import ListBatch, discounts, divergences, expected_distances
from adaptdiv_spark.rerank.objectives import CALIBRATION_SMOOTHING

# Accuracy, for users with a relevant item. Higher is better, and an empty list scores 0. `hits` is
# (users, lists, k) and says which places hold a relevant item. `relevant` is (users, 1).


def precision(hits: Array, relevant: Array) -> Array:
    """Equation 9. It divides by k, however short the list."""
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


# Variety and novelty of each list: (users, lists), NaN where a list has no such figure. Higher is
# better, except for `miscalibration`.


def ild(batch: ListBatch) -> Array:
    """Equation 12: the mean distance between two items of a list, for lists of two or more."""
    return batch.ild


def eild(batch: ListBatch) -> Array:
    """Expected intra-list distance (Vargas and Castells 2011), on 1 - cosine of embeddings.

    Items without an embedding are passed over. Without a discount it is the mean over pairs.
    """
    item_stats, (totals, weights) = batch.item_stats, np.zeros((2, *batch.sizes.shape))
    assert item_stats.vectors is not None
    known = np.r_[item_stats.vectors.any(axis=1), False]
    discounts = float(item_stats.eild_discount) ** np.arange(item_stats.length)
    expected_distances(batch.lists, item_stats.vectors, known, discounts, totals, weights)
    return _ratio(totals, weights)


def s_recall(batch: ListBatch) -> Array:
    """Equation 13: the share of the catalogue's values that a list has."""
    values = np.diff(batch.item_stats.attributes.first_values)
    return _of_lists(batch, _mean_share(batch.cover[0], values[None]))


def alpha_ndcg(batch: ListBatch) -> Array:
    """Equation 14 as printed: every item gains, and the ideal is greedy over the catalogue."""
    return _of_lists(batch, _mean_share(batch.cover[1], batch.item_stats.catalogue_ideal))


def alpha_ndcg_relevant(batch: ListBatch) -> Array:
    """α-nDCG (Clarke et al. 2008): only relevant items gain, and the ideal is greedy over them."""
    gains = batch.item_stats.cover(np.where(batch.hits, batch.tested_lists, np.int32(-1)))[1]
    ideals = batch.item_stats.ideals(batch.relevant.take(batch.tested))
    return batch.among_all(_mean_share(gains, ideals))


def miscalibration(batch: ListBatch) -> Array:
    """KL(profile ‖ list) in nats (Steck 2018), the mean over the attributes that a profile has."""
    attributes, profiles = batch.item_stats.attributes, batch.profiles
    totals, counted = np.zeros(batch.sizes.shape), np.zeros(profiles.users)
    scratch = np.zeros((2, attributes.first_values[-1]))
    given = (batch.lists, np.maximum(batch.sizes, 1), profiles.starts, profiles.items, attributes)
    divergences(*given, CALIBRATION_SMOOTHING, scratch, totals, counted)
    return _of_lists(batch, _ratio(totals, counted[:, None]))


def epc(batch: ListBatch) -> Array:
    """Equation 17: the mean of 1 - popularity, which is 1 for the most popular item."""
    popularity = batch.item_stats.popularity
    novelty = np.r_[1 - popularity / max(popularity.max(), 1), 0]
    return _ratio(np.einsum("...k->...", novelty[batch.lists]), batch.sizes)


def variety_fit(batch: ListBatch) -> tuple[Array, Array]:
    """The two figures whose ranks are correlated: each list's ILD, and the later choices'."""
    return batch.ild, batch.later_variety.mean(axis=1)


def _mean_share(parts: Array, wholes: Array) -> Array:
    """The mean of part / whole over the attributes whose whole is above 0."""
    weights = np.divide(1, wholes, out=np.zeros(wholes.shape), where=wholes > 0)
    shares = np.einsum("ula,ua->ul", parts, np.broadcast_to(weights, parts.shape[::2]))
    return _ratio(shares, np.count_nonzero(wholes, axis=1)[:, None])


def _of_lists(batch: ListBatch, values: Array) -> Array:
    return np.where(batch.sizes > 0, values, np.nan)


def _ratio(totals: Array, counts: Array) -> Array:
    return totals / np.where(counts > 0, counts, np.nan)


# All lists together. `exposure` counts the lists that hold each catalogue item.


def coverage(exposure: Array) -> float:
    """Equation 15: the share of items in any list. Higher is wider."""
    return float(np.count_nonzero(exposure) / len(exposure))


def gini_equity(exposure: Array) -> float:
    """Equation 16, divided by all recommendations. 1 is even exposure; 0 with no lists."""
    items = len(exposure)
    standing = (items - np.arange(items)) / (items + 1)
    return float(2 * standing @ np.sort(exposure) / max(exposure.sum(), 1))


def long_tail(exposure: Array, in_tail: Array) -> float:
    """Equation 18: the share of recommendations that go to the tail. 0 with no lists."""
    return float(exposure[in_tail].sum() / max(exposure.sum(), 1))


def personalization(exposure: Array, lists: int) -> float:
    """1 - the mean share of items that two lists have in common. NaN with fewer than two lists."""
    if lists < 2:
        return np.nan
    return float(1 - exposure @ (exposure - 1.0) / ((lists - 1) * exposure.sum()))
