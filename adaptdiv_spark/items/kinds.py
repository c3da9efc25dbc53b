"""Numbers, embeddings and texts as attributes, and embeddings that are learnt from the log.

Each becomes a unit vector, which gives the similarity (1 + cosine) / 2, and one named value, which
the quadrants, caps and xQuAD count: a range for a number, and else a K-means cluster.

Lists should not change when one row does, so samples and first centres are drawn by hashes of ids.
BLAS runs on one thread, because sums over several would depend on the number of cores.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field
from scipy import sparse
from threadpoolctl import threadpool_limits

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.engine.machine import one_blas_thread
from adaptdiv_spark.hashing import mix, uniform
from adaptdiv_spark.items.attributes import sample_of
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.rows import Rows

Matrix = Any
"""An array, or a sparse matrix by rows."""
Count = int | Literal["elbow"]

_RANGES = 10
_TAIL_SHARE = 0.02
_WORDS = 50_000
_WORDS_A_NAME = 3
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff]+")
_DIMENSIONS = 64
_ROWS_AT_ONCE = 10_000
_CONE = (0.3, 0.5)
"""Between these mean cosines of two vectors, ever more of their shared direction is removed."""
_CLUSTERS = 20
_ELBOW_AMONG = (2, 3, 4, 6, 8, 10, 13, 16, 20, 25, 30, 40, 50)
_STEPS = 5
"""Of K-means. Over more of them, one new point would move many others."""
_SAME = 1e-10
_SPARE_DIMENSIONS = 12
_STEPS_AN_EPOCH = 2
_MOST_GAPS = 16
_RARE_SHARE = 0.3
"""An item with this share of the mean item's pairs counts half."""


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

    `keys` are the hashes of the rows' ids, and `titles` gives the titles of some rows. `weights`
    are for vectors that were learnt from the log, which are centred already.
    """
    units = reduced(lambda rows: vectors[rows].astype(np.float64), keys, seed)
    if weights is None:
        # Many embeddings lie in a narrow cone, where every item would be much like every other.
        mean = units.mean(axis=0)
        units = centred(units, np.ones(len(keys)), np.interp(mean @ mean, _CONE, (0, 1)))
    labels = cluster(units, keys, clusters, seed, weights)
    if weights is None:
        weights = np.einsum("ij,ij->i", units, unit_rows(membership(labels).T @ units)[labels])
    names = [f"like {''.join(titles(rows))}" for rows in leaders(labels, weights, 1)]
    return Described(units, labels, _distinct(names))


def of_texts(texts: pa.StringArray, keys: Array, clusters: Count | None, seed: int) -> Described:
    """TF-IDF of words, reduced by a truncated SVD. Values are clusters, named by their words."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

    def terms(text: str) -> list[str]:
        """Words, and pairs of characters where a script has no spaces."""
        runs = _UNSPACED.findall(text)
        pairs = [run[at : at + 2] for run in runs for at in range(max(len(run) - 1, 1))]
        spaced = _UNSPACED.sub(" ", text).split()
        return pairs + [word for word in spaced if len(word) > 1 and word not in ENGLISH_STOP_WORDS]

    # Marks belong to their words: in Indian scripts they are the vowels.
    texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    texts = pc.replace_substring_regex(texts, r"[^\pL\pM\pN_]+", " ")
    words = TfidfVectorizer(
        analyzer=terms, max_features=_WORDS, sublinear_tf=True, dtype=np.float32
    )
    chosen = sample_of(keys, seed)
    sample = texts.take(chosen).to_pylist()
    if not any(map(terms, sample)):
        return Described(np.zeros((len(keys), 0), np.float32), np.full(len(keys), -1), [])
    weights = words.fit_transform(sample)
    units = reduced(lambda rows: words.transform(texts.take(rows).to_pylist()), keys, seed, weights)
    units = centred(units, np.ones(len(keys)))
    labels = cluster(units, keys, clusters, seed)
    members, vocabulary = membership(labels)[chosen].T.tocsr(), words.get_feature_names_out()
    names, usual = [], weights.mean(axis=0).A1
    for own in members:
        total = (own @ weights).toarray()[0]
        best = np.argsort(own.nnz * usual - total, kind="stable")[:_WORDS_A_NAME]
        names.append(", ".join(vocabulary[best[total[best] > 0]]))
    return Described(units, labels, _distinct(names))


def unit_rows(rows: Matrix) -> Matrix:
    """float32, each row of length 1. A row of zeros stays so."""
    if sparse.issparse(rows):
        lengths = np.sqrt(rows.multiply(rows).sum(axis=1).A1)
        return (sparse.diags(1 / np.where(lengths > 0, lengths, 1)) @ rows).astype(np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return (rows / np.where(lengths > 0, lengths, 1)).astype(np.float32, copy=False)


def centred(vectors: Array, weights: Array, share: float = 1) -> Array:
    """Unit vectors without the direction that they share, so that unrelated ones have cosine 0."""
    vectors = unit_rows(vectors)
    present = vectors.any(axis=1)
    mean = (weights * present) @ vectors / (weights @ present or 1)
    if mean @ mean > 1 - 1e-6:  # all are one vector, and only rounding would be left
        return vectors
    return unit_rows(vectors - (share * mean).astype(np.float32) * present[:, None])


def reduced(
    read: Callable[[Array], Matrix], keys: Array, seed: int, sample: Matrix | None = None
) -> Array:
    """Each row's direction, as a unit vector of at most 64 dimensions. A row of zeros stays so.

    `read` gives the rows at some places, and `keys` are the hashes of all rows' ids. Longer rows
    are reduced by a truncated SVD of `sample_of` them, which the caller may have at hand.
    """
    chosen = sample_of(keys, seed)
    sample = unit_rows(read(chosen) if sample is None else sample)
    basis = np.eye(sample.shape[1]) if sample.shape[1] <= _DIMENSIONS else _svd(sample, seed)
    basis, units = basis.astype(np.float32), np.empty((len(keys), basis.shape[1]), np.float32)
    with one_blas_thread():
        units[chosen] = unit_rows(sample @ basis)
        rest = np.setdiff1d(np.arange(len(keys)), chosen, assume_unique=True)
        for first in range(0, len(rest), _ROWS_AT_ONCE):
            rows = rest[first : first + _ROWS_AT_ONCE]
            units[rows] = unit_rows(unit_rows(read(rows)) @ basis)
    return units


def _svd(rows: Matrix, seed: int) -> Array:
    """(columns, at most 64) the leading right singular vectors."""
    from sklearn.decomposition import TruncatedSVD

    # ARPACK cannot give as many as there are rows, and for so few the other solver is exact.
    algorithm = "arpack" if rows.shape[0] > _DIMENSIONS else "randomized"
    svd = TruncatedSVD(
        min(rows.shape[0], _DIMENSIONS), algorithm=algorithm, random_state=seed % 2**32
    )
    with one_blas_thread(), np.errstate(all="ignore"):  # equal rows have no variance to explain
        return svd.fit(rows).components_.T


def cluster(
    points: Array, keys: Array, count: Count | None, seed: int, weights: Array | None = None
) -> Array:
    """A cluster number for each unit vector, or -1 for a row of zeros.

    `keys` are the hashes of the rows' ids. `weights`, all above 0, are for points that are learnt
    from the log. Each row shifts them all a little, so their first centres go by weight alone.
    """
    from sklearn.cluster import KMeans

    labels, described = np.full(len(keys), -1), np.flatnonzero(points.any(axis=1))
    if not len(described):
        return labels
    chosen = described[sample_of(keys[described], seed)]
    sample, spread = points[chosen], 3 if weights is None else 0
    weights = np.ones(len(chosen)) if weights is None else weights[chosen]
    wanted = _ELBOW_AMONG if count == "elbow" else [count or _CLUSTERS]
    starts = _first_centres(sample, mix(keys[chosen], seed), weights, spread, max(wanted))
    counts = np.unique(np.minimum(wanted, len(starts)))
    with one_blas_thread(), threadpool_limits(1, "openmp"):
        fits = [
            KMeans(k, init=starts[:k], max_iter=_STEPS).fit(sample, sample_weight=weights)
            for k in counts
        ]
        best = fits[elbow(counts, np.array([fit.inertia_ for fit in fits]))]
        labels[described] = best.predict(points)[described]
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


def _distinct(names: list[str]) -> list[str]:
    """A name that an earlier value has gets the value's number too."""
    return [
        f"{name} ({number + 1})" if name in names[:number] else name
        for number, name in enumerate(names)
    ]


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
            with one_blas_thread():
                factors = self._factorise(information[known][:, known], keys[known], seed)
                met = np.bincount(sequences.items, minlength=len(keys))[known]
                vectors[known, : factors.shape[1]] = centred(factors, met)
        return vectors

    def _factorise(self, information: sparse.csr_matrix, keys: Array, seed: int) -> Array:
        """Item2Vec (Barkan and Koenigstein 2016) is skip-gram, with users as sentences and items as
        words. That implicitly factorises their pointwise mutual information (Levy and Goldberg
        2014). Doing so directly needs no more steps on a small log than on a large one."""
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
