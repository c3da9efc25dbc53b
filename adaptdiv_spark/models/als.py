"""Implicit ALS (WRMF; Hu, Koren and Volinsky 2008), with the objective of `pyspark.ml`.

With r a summed weight and n the number of a user's items with r > 0, the user's factors are

    x = (YᵀY + Σ alpha |r| y yᵀ + regularization n I)⁻¹ Σ_{r>0} (1 + alpha r) y

and an item's likewise. Only item factors are kept: a user's are solved from their history.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import least_squares
from adaptdiv_spark.models.feedback import renumbering
from adaptdiv_spark.models.interface import ALL, Model, Trainer, TrainingData
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


@dataclass(frozen=True)
class AlsModel(Model):
    item_factors: Array
    """(items, factors), rotated so that YᵀY is diagonal. Rotation changes no score."""
    strengths: Array
    """(factors,) that diagonal."""
    regularization: float
    alpha: float

    def encode(self, users: Users) -> Array:
        history = users.history.where(self.known.take(users.history.items))
        confidences, targets = _terms(history, self.alpha)
        ridges = self.regularization * history.where(history.values > 0).lengths
        return least_squares.solve_users(
            history, confidences, targets, self.item_factors, self.strengths, ridges
        )

    def score(self, encoded: Array, items: slice = ALL) -> Array:
        return encoded @ self.item_factors[items].T


class Als(Trainer):
    """Implicit alternating least squares, trained on Spark."""

    model_type: ClassVar[type[Model]] = AlsModel
    scores_from_history: ClassVar[bool] = True

    factors: int = Field(32, ge=1, le=512)
    """The length of each factor vector."""
    iterations: int = Field(10, ge=1)
    """Passes over the log."""
    regularization: float = Field(0.1, gt=0)
    """The L2 penalty, for each item of a user and each user of an item."""
    alpha: float = Field(1, ge=0)
    """The confidence that one unit of weight adds."""
    trainer: Literal["auto", "blocks", "spark_ml"] = "auto"
    """`auto` sums item equations over blocks while they fit in 128 MB, then uses `pyspark.ml`."""

    def fit(self, data: TrainingData) -> AlsModel:
        known = data.counts.weighted > 0
        fits = least_squares.equations_fit(int(known.sum()), self.factors)
        if self.trainer == "blocks" and not fits:
            raise InputError(
                f"The equations of {known.sum():,} items with {self.factors} factors are too large "
                'to sum over blocks. Set candidates.als.trainer = "auto", or use fewer factors.'
            )
        if self.trainer == "spark_ml" or not fits:
            settings = self.model_dump(exclude={"trainer"})
            return self.model_of(data.fit_spark_als(**settings), known)

        # Items that nobody weighs above 0 have no factors, and take no room in the equations.
        numbers = renumbering(known)
        factors = np.random.default_rng(data.seed).normal(size=(known.sum(), self.factors))
        factors /= np.linalg.norm(factors, axis=1, keepdims=True)
        for iteration in range(self.iterations):
            model = self.model_of(factors, known[known])
            equations, gram = data.sum(equations_of_block, (model, numbers))
            ridges = self.regularization * data.counts.weighted[known]
            factors = least_squares.solve_items(equations, gram, ridges)
            data.progress(iteration + 1, self.iterations)
        return self.model_of(factors[numbers] * known[:, None], known)

    def model_of(self, item_factors: Array, known: Array) -> AlsModel:
        item_factors = item_factors.astype(np.float64)
        strengths, basis = np.linalg.eigh(item_factors.T @ item_factors)
        rotated = (item_factors @ basis).astype(np.float32)
        strengths = np.maximum(strengths, 0).astype(np.float32)
        return AlsModel(known, rotated, strengths, self.regularization, self.alpha)


def _terms(history: Rows, alpha: float) -> tuple[Array, Array]:
    """Each row's coefficient on the left and on the right of the equation."""
    confidences = np.float32(alpha) * np.abs(history.values)
    return confidences, (1 + confidences) * (history.values > 0)


def equations_of_block(users: Users, shared: tuple[AlsModel, Array]) -> tuple[Array, Array]:
    """Solve the block's users, and give their share of the item equations and of XᵀX."""
    model, numbers = shared
    history = users.history.where(users.history.values != 0).renumbered(numbers)
    user_factors = model.encode(Users(users.keys, history))
    equations = least_squares.item_equations(
        history, *_terms(history, model.alpha), user_factors, len(model.known)
    )
    return equations, (user_factors.T @ user_factors).astype(np.float64)
