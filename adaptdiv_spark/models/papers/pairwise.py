"""Matrix factorisation on pairs of items: BPR (Rendle et al. 2009) and soft-margin ranking.

For a user u, an item i that they like and another item j, the margin is
m = p_u · (q_i - q_j) + b_i - b_j. One step of stochastic gradient descent lowers

    loss(m) + regularization (|p_u|² + |q_i|² + |q_j|² + b_i² + b_j²) / 2.

The libraries that have these models draw their pairs by position, so one more row in the log gives
quite another model. Here the draws follow the ids.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.feedback import draw_pairs, noise_of, seeded_keys
from adaptdiv_spark.models.interface import Model, TrainingData
from adaptdiv_spark.models.one_machine import OneMachineTrainer
from adaptdiv_spark.models.papers.user_vectors import UserVectorModel


class _Pairwise(OneMachineTrainer):
    model_type: ClassVar[type[Model]] = UserVectorModel
    hinge: ClassVar[bool]

    factors: int = Field(32, ge=1, le=512)
    """The length of each factor vector."""
    epochs: int = Field(50, ge=1)
    """Passes over the liked rows."""
    learning_rate: float = Field(0.05, gt=0, le=1)
    """The size of a gradient step in the first pass. It falls evenly towards 0."""
    regularization: float = Field(0.025, ge=0, le=1)
    """The L2 penalty on the factors that a step touches."""

    def model_bytes(self, data: TrainingData) -> int:
        return UserVectorModel.size(data, self.factors)

    def fit(self, data: TrainingData) -> UserVectorModel:
        known = data.counts.weighted > 0
        users, keys = self.collect(data, known), seeded_keys(data, known)
        user_vectors = noise_of(hashing.mix(users.keys, data.seed + 1), self.factors) / 100
        item_vectors, biases = noise_of(keys, self.factors) / 100, np.zeros(len(keys), np.float32)
        for epoch in range(self.epochs):
            pairs = draw_pairs(users, keys, 0, epoch)
            rate = np.float32(self.learning_rate * (1 - epoch / self.epochs))
            penalty = np.float32(self.regularization)
            descend(user_vectors, item_vectors, biases, pairs, rate, penalty, self.hinge)
            data.progress(epoch + 1, self.epochs)
        return UserVectorModel.with_biases(known, users, user_vectors, item_vectors, biases)


class Bpr(_Pairwise):
    """Matrix factorisation that ranks a user's items above the others, with a logistic loss."""

    name: ClassVar[str] = "bpr"
    hinge: ClassVar[bool] = False

    learning_rate: float = Field(0.08, gt=0, le=1)
    """The size of a gradient step in the first pass. It falls evenly towards 0."""
    regularization: float = Field(0.015, ge=0, le=1)
    """The L2 penalty on the factors that a step touches."""


class SoftMargin(_Pairwise):
    """Matrix factorisation that ranks a user's items above the others, with a hinge loss."""

    name: ClassVar[str] = "soft_margin"
    hinge: ClassVar[bool] = True


@kernel
def descend(
    user_vectors: Array,
    item_vectors: Array,
    biases: Array,
    pairs: Array,
    rate: np.float32,
    regularization: np.float32,
    hinge: bool,
) -> None:
    """One step for each of `draw_pairs`, in place.

    The loss is -ln sigmoid(m), or the hinge max(0, 1 - m) of Weimer et al. 2008 with its corner
    rounded from 0 to 1 (Rennie and Srebro 2005): a sharp one magnifies any change in the log.
    """
    shrink = np.float32(1) - rate * regularization
    for pair in pairs:
        user, better, worse = user_vectors[pair[0]], item_vectors[pair[1]], item_vectors[pair[2]]
        margin = biases[pair[1]] - biases[pair[2]]
        for k in range(len(user)):
            margin += user[k] * (better[k] - worse[k])
        slope = min(max(1 - margin, 0), 1) if hinge else 1 / (1 + np.exp(margin))
        push = rate * np.float32(slope)
        biases[pair[1]] = shrink * biases[pair[1]] + push
        biases[pair[2]] = shrink * biases[pair[2]] - push
        for k in range(len(user)):
            change = push * user[k]
            user[k] = shrink * user[k] + push * (better[k] - worse[k])
            better[k] = shrink * better[k] + change
            worse[k] = shrink * worse[k] - change
