"""The diversity terms of Wasilewski and Hurley (2016), on item factors Q whose mean is 0.

With item distances D and L = diag(D1) - D, DQ is tr(QᵀDQ), LapDQ is tr(QᵀLQ), and PLapDQ is
tr(PQᵀLQPᵀ) / users. D = 11ᵀ - EEᵀ for unit embeddings E, so neither matrix is ever formed.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from adaptdiv_spark.arrays import Array


@dataclass(frozen=True)
class DistanceForm:
    """D or L as it acts on factors whose mean is 0: diag(diagonal) + sign EEᵀ, with E centred."""

    diagonal: Array
    """(items,)."""
    sign: int
    embeddings: Array
    """(items, dimensions)."""

    @classmethod
    def of(cls, embeddings: Array, laplacian: bool) -> Self:
        embeddings = embeddings.astype(np.float64)
        centred = embeddings - embeddings.mean(axis=0)
        if not laplacian:
            return cls(np.zeros(len(embeddings)), -1, centred)
        return cls(len(embeddings) - embeddings @ embeddings.sum(axis=0), 1, centred)

    @property
    def bound(self) -> float:
        """No eigenvalue is larger than this in size."""
        spread = np.linalg.eigvalsh(self.embeddings.T @ self.embeddings)[-1]
        # The floor is for equal embeddings, where the form is 0 but for rounding.
        return float(max(self.diagonal.max() + spread, 1e-3 * len(self.diagonal)))

    def times(self, factors: Array) -> Array:
        """(items, factors): half the gradient of the trace, among factors whose mean is 0."""
        product = self.diagonal[:, None] * factors
        product += self.sign * self.embeddings @ (self.embeddings.T @ factors)
        return product - product.mean(axis=0)
