"""EASE (Steck 2019): the W with a zero diagonal that minimises |X - XW|² + regularization |W|².

X is 1 where a user likes an item. With P = (XᵀX + regularization I)⁻¹,

    W[j, i] = -P[j, i] / P[i, i].
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from adaptdiv_spark.models.feedback import likes_matrix
from adaptdiv_spark.models.interface import Model, TrainingData
from adaptdiv_spark.models.item_weights import DenseWeightsModel
from adaptdiv_spark.models.one_machine import OneMachineTrainer


class Ease(OneMachineTrainer):
    """A ridge regression of each item on all the others, in closed form."""

    name: ClassVar[str] = "ease"
    model_type: ClassVar[type[Model]] = DenseWeightsModel
    scores_from_history: ClassVar[bool] = True

    regularization: float = Field(1000, gt=0)
    """The L2 penalty on the weights."""

    def fit(self, data: TrainingData) -> DenseWeightsModel:
        from scipy.linalg import inv

        known = data.counts.weighted > 0
        history = self.collect(data, known, DenseWeightsModel.size(data)).history
        likes = likes_matrix(history, int(known.sum()))
        gram = (likes.T @ likes).toarray().astype(np.float64)
        gram[np.diag_indices_from(gram)] += self.regularization
        weights = inv(gram, overwrite_a=True, check_finite=False)
        weights /= -weights.diagonal()
        np.fill_diagonal(weights, 0)
        return DenseWeightsModel.of(known, weights)
