"""RankALS (Takács and Tikk 2012), with the diversity terms of `diversity_terms`.

With r = 1 for a liked item and 0 for any other, e = p · q - r, and c a liked item's share of its
user's weight, the loss is

    mean_u Σ_i c_ui mean_j (e_ui - e_uj)² + regularization (mean_u |p_u|² + mean_i |q_i|²).

Only differences between items count, so Q is kept at mean 0. Each half step then has the form
that `least_squares` solves. Only item factors are kept: a user's are solved from their history.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import least_squares
from adaptdiv_spark.models.diversity_terms import DistanceForm
from adaptdiv_spark.models.feedback import liked, renumbering, require_feedback
from adaptdiv_spark.models.interface import ALL, Model, Trainer, TrainingData
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


@dataclass(frozen=True)
class RankAlsModel(Model):
    item_factors: Array
    """(items, factors), rotated so that the matrix common to all users' equations is diagonal."""
    strengths: Array
    """(factors,) that diagonal."""
    regularization: float

    def encode(self, users: Users) -> Array:
        likes = liked(users.history.where(self.known.take(users.history.items)))
        terms = _terms(likes, int(self.known.sum()))
        ridges = np.full(likes.users, self.regularization)
        return least_squares.solve_users(likes, *terms, self.item_factors, self.strengths, ridges)

    def score(self, encoded: Array, items: slice = ALL) -> Array:
        return encoded @ self.item_factors[items].T


class RankAls(Trainer):
    """Alternating least squares on the differences between a user's items, trained on Spark."""

    model_type: ClassVar[type[Model]] = RankAlsModel
    scores_from_history: ClassVar[bool] = True

    factors: int = Field(32, ge=1, le=512)
    """The length of each factor vector."""
    iterations: int = Field(10, ge=1)
    """Passes over the log."""
    regularization: float = Field(0.2, gt=0)
    """The L2 penalty on the mean user's and the mean item's factors."""
    regularizer: Literal["none", "dq", "lap_dq", "plap_dq"] = "none"
    """The diversity term, on the cosine distances of Item2Vec vectors."""
    direction: Literal["min", "max"] = "max"
    """Whether training makes that term small or large."""
    strength: float = Field(0.5, ge=0)
    """The term's weight. Below 1 for `dq` with `min`, and for the other two with `max`."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.regularizer != "none" and not self._convex and self.strength >= 1:
            raise ValueError(
                f"with {self.regularizer} and {self.direction}, strength must be below 1: "
                "from there on the factors can grow without end"
            )
        return self

    @property
    def _convex(self) -> bool:
        return (self.regularizer == "dq") == (self.direction == "max")

    @property
    def needs_embeddings(self) -> bool:
        return self.regularizer != "none"

    def fit(self, data: TrainingData) -> RankAlsModel:
        known = data.counts.weighted > 0
        items = int(known.sum())
        if not least_squares.equations_fit(items, self.factors):
            raise InputError(
                f"The equations of {items:,} items with {self.factors} factors pass the limit of "
                'rank_als. Lower candidates.rank_als.factors, or set candidates.model = "als".'
            )
        require_feedback(data, "rank_als")
        distances = None
        if self.needs_embeddings:
            distances = DistanceForm.of(data.embeddings()[known], self.regularizer != "dq")

        factors = np.random.default_rng(data.seed).normal(0, 0.1, (items, self.factors))
        model = self._model_of(factors, known, distances)
        for iteration in range(self.iterations):
            sums = _Sums(*data.sum(_sums, model))
            factors = self._item_step(model.item_factors[known], sums, distances)
            model = self._model_of(factors, known, distances)
            data.progress(iteration + 1, self.iterations)
        return model

    def slope(self, factors: Array, distances: DistanceForm) -> Array:
        """D or L times the factors, with the sign and the scale that the settings give it."""
        sign = 1 if self.direction == "min" else -1
        return sign * self.strength / distances.bound * distances.times(factors)

    def _item_step(self, factors: Array, sums: "_Sums", distances: DistanceForm | None) -> Array:
        """Solve every item's equation with the other items held where they were.

        The loss couples items only through squares (a - b)² ≤ 2a² + 2b², so moving all of them at
        once cannot raise it.
        """
        items = len(factors)
        gram, ridge = sums.gram / items, self.regularization * sums.users / items
        right_sides = sums.equations[:, -self.factors :]
        right_sides += sums.pull / items
        if distances is not None:
            metric = gram if self.regularizer == "plap_dq" else ridge * np.eye(self.factors)
            right_sides -= self.slope(factors, distances) @ metric
            if self._convex:
                # The old gradient alone would overshoot. This charges a move the term's curvature.
                right_sides += self.strength * factors @ metric
                gram = gram + self.strength * metric
        return least_squares.solve_items(sums.equations, gram, np.full(items, ridge))

    def _model_of(
        self, factors: Array, known: Array, distances: DistanceForm | None
    ) -> RankAlsModel:
        factors = factors - factors.mean(axis=0)
        common = factors.T @ factors
        if distances is not None and self.regularizer == "plap_dq":
            common += factors.T @ self.slope(factors, distances)
        strengths, basis = np.linalg.eigh(common / len(factors))
        item_factors = np.zeros((len(known), self.factors), np.float32)
        item_factors[known] = factors @ basis
        strengths = np.maximum(strengths, 0).astype(np.float32)
        return RankAlsModel(known, item_factors, strengths, self.regularization)


class _Sums(NamedTuple):
    """What the item step needs of the users."""

    equations: Array
    gram: Array
    """PᵀP."""
    pull: Array
    """Σ_u p_u Σ_i c_ui e_ui: what every item gets from being the j of a pair."""
    users: int


def _terms(likes: Rows, items: int) -> tuple[Array, Array]:
    """Each row's coefficient on the left (c) and on the right of the equation."""
    owners = likes.owners
    shares = likes.values / np.bincount(owners, likes.values, likes.users)[owners]
    targets = shares * (1 - likes.lengths[owners] / items) + 1 / items
    return shares.astype(np.float32), targets.astype(np.float32)


def _sums(users: Users, model: RankAlsModel) -> tuple[Array, Array, Array, int]:
    user_factors = model.encode(users)
    item_factors = model.item_factors[model.known]
    items = len(item_factors)
    likes = liked(users.history).renumbered(renumbering(model.known))
    shares, targets = _terms(likes, items)
    equations = least_squares.item_equations(likes, shares, targets, user_factors, items)
    centres = replace(likes, values=shares).matrix(items) @ item_factors
    errors = np.einsum("uk,uk->u", user_factors, centres) - 1
    gram, pull = user_factors.T @ user_factors, errors @ user_factors
    learners = int(np.count_nonzero(likes.lengths))
    return equations, gram.astype(np.float64), pull.astype(np.float64), learners
