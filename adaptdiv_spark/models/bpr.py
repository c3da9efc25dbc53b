"""Bayesian personalised ranking (Rendle et al. 2009), through `cornac`."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from adaptdiv_spark.extras import require_extra
from adaptdiv_spark.models.feedback import liked
from adaptdiv_spark.models.interface import Model, TrainingData
from adaptdiv_spark.models.one_machine import OneMachineTrainer
from adaptdiv_spark.models.user_vectors import UserVectorModel


class Bpr(OneMachineTrainer):
    """Matrix factorisation that ranks a user's items above the others, with a logistic loss."""

    name: ClassVar[str] = "bpr"
    model_type: ClassVar[type[Model]] = UserVectorModel

    factors: int = Field(32, ge=1, le=512)
    """The length of each factor vector."""
    epochs: int = Field(50, ge=1)
    """Passes over the liked rows."""
    learning_rate: float = Field(0.05, gt=0, le=1)
    """The size of a gradient step."""
    regularization: float = Field(0.025, ge=0, le=1)
    """The L2 penalty on the factors that a step touches."""

    def check(self) -> None:
        require_extra("cornac", ["cornac"], self.name)

    def model_bytes(self, data: TrainingData) -> int:
        return UserVectorModel.size(data, self.factors)

    def fit(self, data: TrainingData) -> UserVectorModel:
        known = data.counts.weighted > 0
        users = self.collect(data, known)

        import cornac

        likes = liked(users.history)
        cells = (likes.owners, likes.items, np.ones(len(likes.items)))
        fitted = cornac.models.BPR(
            k=self.factors,
            max_iter=self.epochs,
            learning_rate=self.learning_rate,
            lambda_reg=self.regularization,
            seed=data.seed % 2**32,  # which also keeps cornac to one thread, so that runs agree
        ).fit(cornac.data.Dataset(likes.users, int(known.sum()), None, None, cells))
        return UserVectorModel.with_biases(
            known, users, fitted.u_factors, fitted.i_factors, fitted.i_biases
        )
