"""The fitted form of the models that keep item factors, and solve a user's from their history."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.interface import ALL, Items, Model, Parts
from adaptdiv_spark.models.least_squares import Terms, solve_users
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

_ITEMS_AT_ONCE = 2**12


@dataclass(frozen=True)
class ItemFactorsModel(Model):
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
