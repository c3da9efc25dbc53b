"""EASE (Steck 2019): the W with a zero diagonal that minimises |X - XW|² + regularization |W|².

X is 1 where a user likes an item. With P = (XᵀX + regularization I)⁻¹,

    W[j, i] = -P[j, i] / P[i, i].
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.feedback import OneMachineTrainer, liked
from adaptdiv_spark.models.interface import Grid, Model, TrainingData
from adaptdiv_spark.models.links import DenseWeightsModel
from adaptdiv_spark.users.history import Users


class Ease(OneMachineTrainer):
    """A ridge regression of each item on all the others, in closed form."""

    name: ClassVar[str] = "ease"
    model_type: ClassVar[type[Model]] = DenseWeightsModel
    scores_from_history: ClassVar[bool] = True
    grid: ClassVar[list[Grid]] = [{"regularization": [100, 300, 1000]}]

    regularization: float = Field(1000, gt=0)
    """The L2 penalty on the weights."""

    def model_bytes(self, data: TrainingData) -> int:
        return DenseWeightsModel.size(data)

    def fit(self, data: TrainingData) -> DenseWeightsModel:
        known = data.counts.weighted > 0
        gram = gram_of(self.collect(data, known), np.arange(known.sum()))
        return DenseWeightsModel.of(known, weights_of(gram, self.regularization))


def gram_of(users: Users, numbers: Array) -> Array:
    """The lower triangle of XᵀX as int32. `numbers` ascends, and is -1 for an item left out."""
    likes = liked(users.history).renumbered(numbers)
    gram = np.zeros((numbers.max() + 1,) * 2, np.int32)
    _count_pairs(np.array(likes.starts), likes.items.view(np.uint32), gram)
    return gram


def weights_of(gram: Array, regularization: float) -> Array:
    """W, from `gram_of`."""
    from scipy.linalg import lapack

    matrix = gram.astype(np.float64)
    matrix[np.diag_indices_from(matrix)] += regularization
    # LAPACK reads by column, so it finds an upper triangle in the transpose, and works in place.
    factor, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
    if failed:
        raise InputError("EASE cannot be solved. Raise candidates.ease.regularization.")
    inverse = lapack.dpotri(factor, overwrite_c=True)[0].T
    scales = -1 / inverse.diagonal()
    np.fill_diagonal(inverse, 0)
    weights = inverse.astype(np.float32)
    weights += weights.T
    weights *= scales
    return weights


@kernel
def _count_pairs(starts: Array, items: Array, gram: Array) -> None:
    for user in range(len(starts) - 1):
        own = items[starts[user] : starts[user + 1]]
        for place, item in enumerate(own):
            counts = gram[item]
            for other in own[: place + 1]:
                counts[other] += 1
