"""RankALS (Takács and Tikk 2012), with the diversity terms of `diversity_terms`.

With r = 1 for a liked item and 0 for any other, e = p · q - r, and c a liked item's share of its
user's weight, the loss is

    mean_u Σ_i c_ui mean_j (e_ui - e_uj)² + regularization (mean_u |p_u|² + mean_i |q_i|²).

Only differences between items count, so Q is kept at mean 0. Each half step then has the form
that `least_squares` solves. Only item factors are kept: a user's are solved from their history.

The diversity terms of Wasilewski and Hurley (2016), on item factors Q whose mean is 0.

With item distances D and L = diag(D1) - D, DQ is tr(QᵀDQ), LapDQ is tr(QᵀLQ), and PLapDQ is
tr(PQᵀLQPᵀ) / users. D = 11ᵀ - EEᵀ for unit embeddings E, so neither matrix is ever formed.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import least_squares as item_steps
from adaptdiv_spark.models.als import ItemFactorsModel
from adaptdiv_spark.models.feedback import (
    liked,
    renumbering,
    require_feedback,
    seeded_keys,
    starting_factors,
)
from adaptdiv_spark.models.interface import Model, Trainer, TrainingData
from adaptdiv_spark.models.least_squares import Terms, solve_users
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows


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


MAX_EQUATION_BYTES = 128 * 2**20


@dataclass(frozen=True)
class RankAlsModel(ItemFactorsModel):
    def terms(self, history: Rows) -> Terms:
        """A row's confidence is its c. Rows that weigh 0 or less count for nothing."""
        weights, owners, items = np.maximum(history.values, 0), history.owners, self.known.sum()
        shares = weights / np.maximum(np.bincount(owners, weights, history.users), 1e-300)[owners]
        targets = shares * (1 - liked(history).lengths[owners] / items) + (weights > 0) / items
        return Terms.of(history, shares, targets, np.full(history.users, self.regularization))


class RankAls(Trainer):
    """Alternating least squares on the differences between a user's items."""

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

    def check_size(self, data: TrainingData) -> None:
        items = np.count_nonzero(data.counts.weighted)
        if items * item_steps.equation_bytes(self.factors) > MAX_EQUATION_BYTES:
            raise InputError(
                f"The equations of {items:,} items with {self.factors} factors pass the limit of "
                'rank_als. Lower candidates.rank_als.factors, or set candidates.model = "als".'
            )

    def fit(self, data: TrainingData) -> RankAlsModel:
        known = data.counts.weighted > 0
        require_feedback(data, "rank_als")
        distances = None
        if self.needs_embeddings:
            distances = DistanceForm.of(data.embeddings()[known], self.regularizer != "dq")

        keys, counts = seeded_keys(data, known), data.counts.weighted[known]
        factors = starting_factors(keys, counts, self.factors) * np.sqrt(self.factors) / 10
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
        pushes = np.tile(sums.pull / items, (items, 1))
        if distances is not None:
            metric = gram if self.regularizer == "plap_dq" else ridge * np.eye(self.factors)
            pushes -= self.slope(factors, distances) @ metric
            if self._convex:
                # The old gradient alone would overshoot. This charges a move the term's curvature.
                pushes += self.strength * factors @ metric
                gram = gram + self.strength * metric
        return item_steps.solve_equations(sums.equations, gram, np.full(items, ridge), pushes)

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


def _sums(users: Users, model: RankAlsModel) -> tuple[Array, Array, Array, int]:
    likes, (items, factors) = liked(users.history), model.item_factors.shape
    terms = model.terms(likes)
    solutions = solve_users(terms, terms.own_factors(model.item_factors), model.strengths)
    places = renumbering(model.known)[terms.items].astype(np.int32)
    by_item, count = item_steps.ItemTerms.of(terms), int(model.known.sum())
    equations = item_steps.equations(by_item, places, count, solutions, factors)
    user_factors = solutions[:, :factors]
    centres = likes.with_values(terms.confidences).matrix(items) @ model.item_factors
    errors = np.einsum("uk,uk->u", user_factors, centres) - 1
    gram, pull = user_factors.T @ user_factors, errors @ user_factors
    learners = int(np.count_nonzero(likes.lengths))
    return equations, gram.astype(np.float64), pull.astype(np.float64), learners
