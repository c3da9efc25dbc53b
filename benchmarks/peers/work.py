"""The work that every stack does, and the parts of it that the peers share."""

import numpy as np
from scipy import sparse

CLICK_WEIGHT = 5
FACTORS = 32
ITERATIONS = 10
REGULARIZATION = 0.1
CANDIDATES = 200
LIST_LENGTH = 10
RELEVANCE_WEIGHT = 0.3
QUADRANT_WEIGHTS = np.array([0.1, 0.1, 0.2, 0.6])
ATTRIBUTES = ["category", "brand", "keywords"]


def indicators(catalogue):
    """One sparse items x values matrix an attribute."""
    return [
        sparse.csr_matrix(catalogue[name].str.get_dummies("|").to_numpy(np.float32))
        for name in ATTRIBUTES
    ]


def dense_embeddings(attributes, dimensions=32):
    """Unit vectors whose cosine approximates the attributes' mean overlap."""
    from scipy.sparse.linalg import svds  # here, so that the plain peer does not pay for it

    scaled = [sparse.diags(1 / np.sqrt(np.maximum(a.sum(axis=1).A1, 1))) @ a for a in attributes]
    vectors, strengths, _ = svds(sparse.hstack(scaled), dimensions, random_state=0)
    vectors = vectors * strengths
    return np.ascontiguousarray(vectors / np.linalg.norm(vectors, axis=1)[:, None], np.float32)


def min_max(scores):
    low, high = scores.min(axis=-1, keepdims=True), scores.max(axis=-1, keepdims=True)
    return (scores - low) / np.maximum(high - low, 1e-30)


def quadrant_diversity(history, attributes):
    """pyversity's one `diversity` number for each user, from their mean quadrant weight."""
    from scipy.special import entr

    profiles = history.sign()
    lengths = np.diff(profiles.indptr)
    classed = lengths >= 5
    weights = np.zeros(len(lengths))
    for attribute in attributes:
        counts = profiles @ attribute
        counts.data = entr(counts.data / np.repeat(counts.sum(axis=1).A1, np.diff(counts.indptr)))
        entropy = counts.sum(axis=1).A1
        high, long = entropy >= np.median(entropy[classed]), lengths >= np.median(lengths[classed])
        weights += np.where(classed, QUADRANT_WEIGHTS[high + 2 * long], QUADRANT_WEIGHTS.mean())
    variety = (1 - RELEVANCE_WEIGHT) * weights / len(attributes) / QUADRANT_WEIGHTS.max()
    return variety / (variety + RELEVANCE_WEIGHT)
