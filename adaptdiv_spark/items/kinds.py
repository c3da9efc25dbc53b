"""Numbers, vectors and texts as attributes.

Each becomes a unit vector, which gives the similarity (1 + cosine) / 2, and one named value, which
the quadrants, caps and xQuAD count.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.items.clusters import (
    DEFAULT_COUNT,
    Count,
    centred,
    cluster,
    leaders,
    membership,
    reduced,
    sample_of,
    unit_rows,
)

_RANGES = 10
_TAIL_SHARE = 0.02
_WORDS = 50_000
_WORDS_A_NAME = 3


class Described(NamedTuple):
    """What an attribute says of each row."""

    vectors: Array
    """(rows, dimensions) float32, of length 1."""
    labels: Array
    """(rows,) the number of the row's value, or -1 if it has neither value nor vector."""
    names: list[str]
    """Of each value, all different."""


def of_numbers(numbers: Array, ranges: Count | None) -> Described:
    """A number is an angle from 0 to 180 degrees, and its value one of some equally full ranges.

    The scale is even up to the typical size and logarithmic beyond, and the outermost numbers count
    as its ends, so that neither a long tail nor a slip of the pen makes all others alike.
    """
    sizes = np.abs(numbers[numbers != 0])
    places = np.arcsinh(numbers / (np.median(sizes) if len(sizes) else 1))
    low, high = np.quantile(places, [_TAIL_SHARE, 1 - _TAIL_SHARE], method="nearest")
    low, high = (low, high) if low < high else (places.min(), places.max())
    angles = np.pi * np.clip((places - low) / (high - low or 1), 0, 1)
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)

    count, ordered = ranges if isinstance(ranges, int) else _RANGES, np.sort(numbers)
    tops = np.unique(ordered[(np.arange(1, count + 1) * len(ordered) - 1) // count])
    # A number that fills a range by itself, such as 0, shares it with no other.
    filling = np.searchsorted(ordered, tops, "right") - np.searchsorted(ordered, tops)
    below = np.searchsorted(ordered, tops[filling * count >= len(ordered)]) - 1
    tops = np.union1d(tops, ordered[below[below >= 0]])
    bottoms = ordered[np.r_[0, np.searchsorted(ordered, tops[:-1], "right")]]
    names = [
        f"{bottom:.6g}" if bottom == top else f"{bottom:.6g} to {top:.6g}"
        for bottom, top in zip(bottoms, tops, strict=True)
    ]
    return Described(vectors, np.searchsorted(tops, numbers), _distinct(names))


def of_vectors(
    vectors: Array,
    keys: Array,
    titles: Callable[[Array], list[str]],
    clusters: Count | None,
    seed: int,
    weights: Array | None = None,
) -> Described:
    """Values are clusters, each named after its heaviest row, or else its most typical one.

    `keys` are the hashes of the rows' ids, and `titles` gives the titles of some rows.
    """
    units = reduced(lambda rows: vectors[rows].astype(np.float64), keys, seed)
    labels = cluster(units, keys, clusters or DEFAULT_COUNT, seed, weights)
    if weights is None:
        weights = np.einsum("ij,ij->i", units, unit_rows(membership(labels).T @ units)[labels])
    names = [f"like {''.join(titles(rows))}" for rows in leaders(labels, weights, 1)]
    return Described(units, labels, _distinct(names))


def of_texts(texts: pa.StringArray, keys: Array, clusters: Count | None, seed: int) -> Described:
    """TF-IDF of words, reduced by a truncated SVD. Values are clusters, named by their words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = TfidfVectorizer(
        stop_words="english", max_features=_WORDS, sublinear_tf=True, dtype=np.float32
    )
    chosen = sample_of(keys, seed)
    sample = texts.take(chosen).to_pylist()
    if not any(map(words.build_analyzer(), sample)):
        return Described(np.zeros((len(keys), 0), np.float32), np.full(len(keys), -1), [])
    weights = words.fit_transform(sample)
    units = reduced(lambda rows: words.transform(texts.take(rows).to_pylist()), keys, seed, weights)
    units = centred(units, np.ones(len(keys)))
    labels = cluster(units, keys, clusters or DEFAULT_COUNT, seed)
    members, vocabulary = membership(labels)[chosen].T.tocsr(), words.get_feature_names_out()
    names, usual = [], weights.mean(axis=0).A1
    for own in members:
        total = (own @ weights).toarray()[0]
        best = np.argsort(own.nnz * usual - total, kind="stable")[:_WORDS_A_NAME]
        names.append(", ".join(vocabulary[best[total[best] > 0]]))
    return Described(units, labels, _distinct(names))


def _distinct(names: list[str]) -> list[str]:
    """A name that an earlier value has gets the value's number too."""
    return [
        f"{name} ({number + 1})" if name in names[:number] else name
        for number, name in enumerate(names)
    ]
