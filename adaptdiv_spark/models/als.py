"""Implicit ALS (WRMF; Hu, Koren and Volinsky 2008), with the objective of `pyspark.ml`.

With r a summed weight and n the number of a user's items with r > 0, the user's factors are

    x = (YᵀY + Σ alpha |r| y yᵀ + regularization n I)⁻¹ Σ_{r>0} (1 + alpha r) y

and an item's likewise. Only item factors are kept: a user's are solved from their history.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import least_squares as item_steps
from adaptdiv_spark.models.feedback import liked, renumbering, seeded_keys, starting_factors
from adaptdiv_spark.models.interface import (
    ALL,
    Grid,
    Items,
    Model,
    Parts,
    Trainer,
    TrainingData,
)
from adaptdiv_spark.models.least_squares import ItemTerms, Slopes, Terms, solve_users
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

_ITEMS_AT_ONCE = 2**12
MAX_FACTOR_BYTES = 2**30
MAX_CONFIDENCE = 1e6
"""Beyond this, float32 loses a user's other rows beside this one."""
EQUATION_BYTES = 2**22
"""The items with the most users are solved exactly, as long as their equations fit in this."""
_LIGHT_LOAD = 0.1
"""An item whose s of `least_squares` should be below this need not be solved exactly."""
_TRAINING_TOLERANCE = 0.02


@dataclass(frozen=True)
class ItemFactorsModel(Model):
    """Keeps item factors, and solves a user's from their history."""

    shapes: ClassVar[dict[str, str]] = {
        "item_factors": "float32 items factors",
        "strengths": "float32 factors",
    }

    item_factors: Array
    """(items, factors), rotated so that the matrix common to all users' equations is diagonal.
    Rotation changes no score."""
    strengths: Array
    """(factors,) that diagonal."""
    regularization: float

    @abstractmethod
    def terms(self, history: Rows) -> Terms:
        """The users' equations, with a term for each row. The rows are of known items."""

    def encode(self, users: Users) -> Array:
        history = users.history
        terms = self.terms(history.where((history.values != 0) & self.known.take(history.items)))
        solutions = solve_users(terms, terms.own_factors(self.item_factors), self.strengths)
        return solutions[:, : len(self.strengths)]

    def score(self, encoded: Array, items: Items = ALL) -> Array:
        return encoded @ self.item_factors[items].T

    def vectors(self) -> Array:
        return self.item_factors

    def parts(self, encoded: Array) -> Parts:
        return Parts(encoded, None)

    def contributions(self, user: Users, items: Array) -> Array:
        """With M the matrix of the user's equation, a row gives target yᵀM⁻¹ y_item."""
        known = self.known.take(user.history.items)
        terms = self.terms(user.history.where(known))
        own = self.item_factors[terms.items[terms.columns]].astype(np.float64)
        matrix = own.T * terms.confidences @ own + np.diag(self.strengths + terms.ridges)
        shares = np.zeros((len(items), len(known)))
        shares[:, known] = self.item_factors[items] @ np.linalg.solve(matrix, own.T * terms.targets)
        return shares


def diagonalised(factors: Array) -> tuple[Array, Array, Array]:
    """The float32 factors Y in the basis where YᵀY is diagonal, that diagonal, and the basis."""
    factors = factors.astype(np.float32, copy=False)
    parts = (factors[at : at + _ITEMS_AT_ONCE] for at in range(0, len(factors), _ITEMS_AT_ONCE))
    strengths, basis = np.linalg.eigh(sum((part.T @ part).astype(np.float64) for part in parts))
    return factors @ basis.astype(np.float32), np.maximum(strengths, 0).astype(np.float32), basis


@dataclass(frozen=True)
class AlsModel(ItemFactorsModel):
    alpha: float

    def terms(self, history: Rows) -> Terms:
        return _terms(history, self.regularization, self.alpha)


class Als(Trainer):
    """Implicit alternating least squares."""

    model_type: ClassVar[type[Model]] = AlsModel
    scores_from_history: ClassVar[bool] = True
    grid: ClassVar[list[Grid]] = [
        {"alpha": [alpha], "regularization": [alpha / 10]} for alpha in (1, 3, 10, 30)
    ]

    factors: int = Field(64, ge=1, le=512)
    """The length of each factor vector."""
    iterations: int = Field(10, ge=1)
    """Passes over the log."""
    regularization: float = Field(0.3, gt=0)
    """The L2 penalty, for each item of a user and each user of an item."""
    alpha: float = Field(3, ge=0)
    """The confidence that one unit of weight adds."""
    trainer: Literal["blocks", "spark_ml"] = "blocks"
    """`blocks` trains on any engine. `spark_ml` uses `pyspark.ml`, and is slower."""

    def model_bytes(self, data: TrainingData) -> int:
        return 4 * data.items * self.factors

    def check_size(self, data: TrainingData) -> None:
        if self.model_bytes(data) > MAX_FACTOR_BYTES:
            raise InputError(
                f"{self.factors} factors for each of {data.items:,} items pass the limit of "
                f"{MAX_FACTOR_BYTES / 2**30:.0f} GB on a model. Lower candidates.als.factors."
            )

    def fit(self, data: TrainingData) -> AlsModel:
        if self.trainer != "spark_ml":
            return self.fit_after(None, data)
        factors = data.fit_spark_als(**self.model_dump(exclude={"trainer"}))
        return self.model_of(factors, data.counts.weighted > 0)

    def fit_after(
        self, earlier: Array | None, data: TrainingData, prior_users: float = 0
    ) -> AlsModel:
        """From `earlier` (items, factors) factors, or from a random start.

        An item's penalty counts `prior_users` beside its own, which holds rare items back.
        """
        # Items that nobody weighs above 0 have no factors, and take no part.
        known = data.counts.weighted > 0
        counts, keys = data.counts.weighted[known], seeded_keys(data, known)
        blocks = data.keep(_block_of, (renumbering(known), self.regularization, self.alpha))
        exact = self._exact_items(*blocks.sum(_loads, len(keys)), keys)
        ridges = self.regularization * (counts.astype(np.float64) + prior_users)

        factors = (
            starting_factors(keys, counts, self.factors) if earlier is None else earlier[known]
        )
        gram = np.eye(self.factors)
        for iteration in range(self.iterations):
            factors, strengths, basis = diagonalised(factors)
            # The users' gram is only known after the pass, so leverages are taken with the last.
            whitening = _whitening(basis.T @ gram @ basis)
            state = _State(
                factors, strengths, whitening, exact, from_zero=iteration == 0 and earlier is None
            )
            equations, slopes, gram = blocks.sum(_item_sums, state)
            margin = np.linalg.norm(np.linalg.solve(_whitening(gram), whitening), -2) ** -2
            if state.from_zero:
                factors[:] = 0
            item_steps.step_along(slopes, gram, margin, ridges, factors)
            factors[exact] = item_steps.solve_equations(equations, gram, ridges[exact])
            data.progress(iteration + 1, self.iterations)
        blocks.release()
        everyone = np.zeros((data.items, self.factors), np.float32)
        everyone[known] = factors
        return self.model_of(everyone, known)

    def model_of(self, item_factors: Array, known: Array) -> AlsModel:
        rotated, strengths, _ = diagonalised(item_factors)
        return AlsModel(known, rotated, strengths, self.regularization, self.alpha)

    def _exact_items(self, confidences: Array, users: int, keys: Array) -> Array:
        """The items whose equations are summed whole, ascending."""
        # Users' leverages add up to the number of factors.
        heavy = np.flatnonzero(confidences * self.factors > _LIGHT_LOAD * users)
        heaviest = heavy[np.lexsort((keys[heavy], -confidences[heavy]))]
        return np.sort(heaviest[: EQUATION_BYTES // item_steps.equation_bytes(self.factors)])


class _State(NamedTuple):
    """What a pass needs of the items."""

    factors: Array
    strengths: Array
    whitening: Array
    """A user's leverage is the squared length of their factors times this."""
    exact: Array
    from_zero: bool
    """Whether items step from 0, so that nothing stays of their random start."""


def _terms(history: Rows, regularization: float, alpha: float) -> Terms:
    confidences = np.minimum(alpha * np.abs(history.values, dtype=np.float64), MAX_CONFIDENCE)
    targets = (1 + confidences) * (history.values > 0)
    return Terms.of(history, confidences, targets, regularization * liked(history).lengths)


def _block_of(users: Users, shared: tuple[Array, float, float]) -> tuple[Terms, ItemTerms]:
    numbers, *settings = shared
    history = users.history.where(users.history.values != 0).renumbered(numbers)
    if not (learners := liked(history).lengths > 0).all():
        history = history.take(np.flatnonzero(learners))
    terms = _terms(history, *settings)
    return terms, ItemTerms.of(terms)


def _loads(block: tuple[Terms, ItemTerms], items: int) -> tuple[Array, int]:
    """Each item's sum of confidences, and the number of users."""
    terms = block[0]
    return np.bincount(terms.items[terms.columns], terms.confidences, items), len(terms.ridges)


def _item_sums(block: tuple[Terms, ItemTerms], state: _State) -> tuple[Array, Slopes, Array]:
    """Solve the block's users, and give their share of the items' sums and of XᵀX."""
    (terms, by_item), factors = block, len(state.strengths)
    own = terms.own_factors(state.factors)
    users = solve_users(terms, own, state.strengths, _TRAINING_TOLERANCE)
    places = np.full(len(state.factors), -1, np.int32)
    places[state.exact] = np.arange(len(state.exact))
    places = places[terms.items]
    equations = item_steps.equations(by_item, places, len(state.exact), users, factors)

    others, unpadded = np.flatnonzero(places < 0), users[:, :factors]
    whitened = unpadded[: len(users) if len(others) else 0] @ state.whitening.astype(np.float32)
    if state.from_zero:
        own[:] = 0
    rows = item_steps.slopes(by_item, others, users, own, np.einsum("uk,uk->u", whitened, whitened))
    return equations, Slopes(terms.items[others], rows), (unpadded.T @ unpadded).astype(np.float64)


def _whitening(gram: Array) -> Array:
    """W with W Wᵀ = gram⁻¹. Directions that no user has are given a little weight."""
    strengths, basis = np.linalg.eigh(gram)
    return basis / np.sqrt(np.maximum(strengths, 1e-5 * strengths[-1] + 1e-30))
