"""Histories as the ranking models read them: a user likes the items that weigh above 0."""

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models.interface import TrainingData
from adaptdiv_spark.users.rows import Rows

MAX_WEIGHT = 1e12


def require_feedback(data: TrainingData, model: str) -> None:
    """Raise an `InputError` if nobody likes anything."""
    if not data.counts.weighted.any():
        raise InputError(
            f"No row of the log weighs above 0, so {model} has nothing to learn from. "
            "Check interactions.value and interactions.positive_from."
        )


def bounded(history: Rows) -> Rows:
    """With weights that no float32 sum of them overflows on."""
    return history.with_values(history.values.clip(-MAX_WEIGHT, MAX_WEIGHT))


def renumbering(marked: Array) -> Array:
    """The marked items numbered from 0, and -1 for the others."""
    return np.where(marked, np.cumsum(marked) - 1, -1)


def liked(history: Rows) -> Rows:
    """The rows that count as feedback for an item."""
    return history.where(history.values > 0)


def likes_matrix(history: Rows, items: int) -> sparse.csr_matrix:
    """(users, items) float32, 1 where the weight is above 0."""
    return liked(history).matrix(items).sign()
