"""Soft-margin ranking (Weimer, Karatzoglou and Smola 2008), by stochastic gradient descent.

For a user u, an item i that they like and another item j, one step lowers

    max(0, 1 - p_u · (q_i - q_j)) + regularization (|p_u|² + |q_i|² + |q_j|²) / 2.

`cornac`'s MMMF leaves out the margin of 1, and then ranks worse than popularity.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.draws import draw_pairs, noise_of, seeded_keys
from adaptdiv_spark.models.interface import Model, TrainingData
from adaptdiv_spark.models.one_machine import OneMachineTrainer
from adaptdiv_spark.models.user_vectors import UserVectorModel


class SoftMargin(OneMachineTrainer):
    """Matrix factorisation that ranks a user's items above the others, with a hinge loss."""

    name: ClassVar[str] = "soft_margin"
    model_type: ClassVar[type[Model]] = UserVectorModel

    factors: int = Field(32, ge=1, le=512)
    """The length of each factor vector."""
    epochs: int = Field(30, ge=1)
    """Passes over the liked rows."""
    learning_rate: float = Field(0.05, gt=0, le=1)
    """The size of a gradient step in the first pass. It falls evenly towards 0."""
    regularization: float = Field(0.04, ge=0, le=1)
    """The L2 penalty on the factors that a step touches."""

    def model_bytes(self, data: TrainingData) -> int:
        return UserVectorModel.size(data, self.factors)

    def fit(self, data: TrainingData) -> UserVectorModel:
        known = data.counts.weighted > 0
        users = self.collect(data, known)
        keys = seeded_keys(data, known)
        user_vectors = noise_of(hashing.mix(users.keys, data.seed + 1), self.factors) / 100
        item_vectors = noise_of(keys, self.factors) / 100
        for epoch in range(self.epochs):
            pairs = draw_pairs(users, keys, 0, epoch)
            rate = np.float32(self.learning_rate * (1 - epoch / self.epochs))
            descend(user_vectors, item_vectors, pairs, rate, np.float32(self.regularization))
            data.progress(epoch + 1, self.epochs)
        return UserVectorModel.of(known, users, user_vectors, item_vectors)


@kernel
def descend(
    user_vectors: Array,
    item_vectors: Array,
    pairs: Array,
    rate: np.float32,
    regularization: np.float32,
) -> None:
    """One step for each of `draw_pairs`, in place."""
    shrink = np.float32(1) - rate * regularization
    for pair in pairs:
        user, better, worse = user_vectors[pair[0]], item_vectors[pair[1]], item_vectors[pair[2]]
        margin = np.float32(0)
        for k in range(len(user)):
            margin += user[k] * (better[k] - worse[k])
        push = rate * np.float32(margin < 1)
        for k in range(len(user)):
            change = push * user[k]
            user[k] = shrink * user[k] + push * (better[k] - worse[k])
            better[k] = shrink * better[k] + change
            worse[k] = shrink * worse[k] - change
