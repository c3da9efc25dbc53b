"""Diversity and novelty of each list: (users, lists), NaN where a list has no such figure.

Equation numbers are those of Di Noia et al. Higher is better, except for `miscalibration`.
"""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.metrics import kernels
from adaptdiv_spark.metrics.judging import Judged
from adaptdiv_spark.rerank.objectives import CALIBRATION_SMOOTHING


def ild(judged: Judged) -> Array:
    """Equation 12: the mean distance between two items of a list, for lists of two or more."""
    return judged.ild


def eild(judged: Judged) -> Array:
    """Expected intra-list distance (Vargas and Castells 2011), on 1 - cosine of embeddings.

    Items without an embedding are passed over. Without a discount it is the mean over pairs.
    """
    yardstick, (totals, weights) = judged.yardstick, np.zeros((2, *judged.sizes.shape))
    assert yardstick.vectors is not None
    known = np.r_[yardstick.vectors.any(axis=1), False]
    discounts = float(yardstick.eild_discount) ** np.arange(yardstick.length)
    kernels.expected_distances(judged.lists, yardstick.vectors, known, discounts, totals, weights)
    return _ratio(totals, weights)


def s_recall(judged: Judged) -> Array:
    """Equation 13: the share of the catalogue's values that a list has."""
    values = np.diff(judged.yardstick.attributes.first_values)
    return _of_lists(judged, _mean_share(judged.cover[0], values[None]))


def alpha_ndcg(judged: Judged) -> Array:
    """Equation 14 as printed: every item gains, and the ideal is greedy over the catalogue."""
    return _of_lists(judged, _mean_share(judged.cover[1], judged.yardstick.catalogue_ideal))


def alpha_ndcg_relevant(judged: Judged) -> Array:
    """α-nDCG (Clarke et al. 2008): only relevant items gain, and the ideal is greedy over them."""
    gains = judged.yardstick.cover(np.where(judged.hits, judged.tested_lists, np.int32(-1)))[1]
    ideals = judged.yardstick.ideals(judged.relevant.take(judged.tested))
    return judged.among_all(_mean_share(gains, ideals))


def miscalibration(judged: Judged) -> Array:
    """KL(profile ‖ list) in nats (Steck 2018), the mean over the attributes that a profile has."""
    attributes, profiles = judged.yardstick.attributes, judged.profiles
    totals, counted = np.zeros(judged.sizes.shape), np.zeros(profiles.users)
    scratch = np.zeros((2, attributes.first_values[-1]))
    given = (judged.lists, np.maximum(judged.sizes, 1), profiles.starts, profiles.items, attributes)
    kernels.divergences(*given, CALIBRATION_SMOOTHING, scratch, totals, counted)
    return _of_lists(judged, _ratio(totals, counted[:, None]))


def epc(judged: Judged) -> Array:
    """Equation 17: the mean of 1 - popularity, which is 1 for the most popular item."""
    popularity = judged.yardstick.popularity
    novelty = np.r_[1 - popularity / max(popularity.max(), 1), 0]
    return _ratio(np.einsum("...k->...", novelty[judged.lists]), judged.sizes)


def _mean_share(parts: Array, wholes: Array) -> Array:
    """The mean of part / whole over the attributes whose whole is above 0."""
    weights = np.divide(1, wholes, out=np.zeros(wholes.shape), where=wholes > 0)
    shares = np.einsum("ula,ua->ul", parts, np.broadcast_to(weights, parts.shape[::2]))
    return _ratio(shares, np.count_nonzero(wholes, axis=1)[:, None])


def _of_lists(judged: Judged, values: Array) -> Array:
    return np.where(judged.sizes > 0, values, np.nan)


def _ratio(totals: Array, counts: Array) -> Array:
    return totals / np.where(counts > 0, counts, np.nan)
