"""K-means over an attribute's values, for attributes such as actors that have thousands."""

import warnings
from typing import Literal

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from adaptdiv_spark.arrays import Array

_ELBOW_AMONG = (2, 3, 4, 6, 8, 10, 13, 16, 20, 25, 30, 40, 50)
_DIMENSIONS = 32
_MOST_POINTS_FITTED = 20_000


def cluster(features: sparse.csr_matrix, count: int | Literal["elbow"], seed: int) -> Array:
    """A cluster number for each row of (values, features), or -1 for a row without features."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import TruncatedSVD
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.preprocessing import normalize

    labels, described = np.full(features.shape[0], -1), abs(features).sum(axis=1).A1 > 0
    if not described.any():
        return labels
    # One thread, because sums over several would depend on the number of cores.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct points than clusters
        points = normalize(features[described].astype(np.float64))
        if min(points.shape) > _DIMENSIONS:
            points = TruncatedSVD(_DIMENSIONS, random_state=seed).fit_transform(points)
        sample = np.random.default_rng(seed).permutation(points.shape[0])[:_MOST_POINTS_FITTED]
        counts = sorted(
            {min(k, len(sample)) for k in (_ELBOW_AMONG if count == "elbow" else [count])}
        )
        fits = [KMeans(k, n_init=1, random_state=seed).fit(points[sample]) for k in counts]
        chosen = fits[elbow(np.array(counts), np.array([fit.inertia_ for fit in fits]))]
        labels[described] = chosen.predict(points)
    return labels


def elbow(counts: Array, inertias: Array) -> int:
    """The place of the point that lies furthest below the line from the first to the last."""
    line = np.interp(counts, counts[[0, -1]], inertias[[0, -1]])
    return int(np.argmax(line - inertias))


def merge_values(holds: sparse.csr_matrix, labels: Array) -> sparse.csr_matrix:
    """(items, clusters) from (items, values). A value outside every cluster is dropped."""
    values = np.flatnonzero(labels >= 0)
    cells = (np.ones(len(values)), (values, labels[values]))
    return (holds @ sparse.csr_matrix(cells, (len(labels), labels.max(initial=0) + 1))).sign()
