"""RecNet (Sidana et al. 2017), with the diversity term of the PANDOR paper.

The score is g(u, i) = output · relu(hidden (U_u ⊙ V_i) + biases). `recnet_training` learns it.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import Field

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array, places_of, starts_of
from adaptdiv_spark.errors import require_extra
from adaptdiv_spark.models.feedback import OneMachineTrainer, draw_pairs, seeded_keys
from adaptdiv_spark.models.interface import ALL, Items, Model, TrainingData
from adaptdiv_spark.models.papers.user_vectors import UserVectorModel

_ACTIVATIONS_AT_ONCE = 2**19
"""Few enough to stay in the processor's cache."""
_STEPS_AN_EPOCH = 100
"""Adam visits every user's vector at each step, so a longer log gets larger batches, not more."""


@dataclass(frozen=True)
class RecNetModel(UserVectorModel):
    shapes: ClassVar[dict[str, str]] = {
        "hidden": "float32 units width",
        "biases": "float32 units",
        "output": "float32 units",
    }

    hidden: Array
    biases: Array
    output: Array

    def parts(self, encoded: Array) -> None:
        return None

    def score(self, encoded: Array, items: Items = ALL) -> Array:
        # A unit's input is (hidden ⊙ U_u) · V_i, so all units and items are one matrix product.
        # relu(x + b) = max(x, -b) + b then saves a pass over them.
        units, vectors = len(self.output), self.item_vectors[items]
        scores = np.empty((len(encoded), len(vectors)), np.float32)
        at_once = max(1, _ACTIVATIONS_AT_ONCE // (units * len(vectors)))
        for first in range(0, len(encoded), at_once):
            some = slice(first, first + at_once)
            probes = (encoded[some, None] * self.hidden).reshape(-1, encoded.shape[1])
            inputs = (probes @ vectors.T).reshape(-1, units, len(vectors))
            np.maximum(inputs, -self.biases[:, None], out=inputs)
            np.matmul(self.output, inputs, out=scores[some])
        scores += self.output @ self.biases
        return scores


class RecNet(OneMachineTrainer):
    """User and item vectors under a small neural network, learnt on pairs of items."""

    name: ClassVar[str] = "recnet"
    model_type: ClassVar[type[Model]] = RecNetModel
    max_rows: ClassVar[int] = 5_000_000

    factors: int = Field(16, ge=1, le=512)
    """The length of each user's and item's vector."""
    hidden_units: int = Field(8, ge=1, le=256)
    """The width of the hidden layer. Each unit costs one matrix product in scoring."""
    epochs: int = Field(15, ge=1)
    """Passes over the liked rows."""
    learning_rate: float = Field(0.005, gt=0, le=1)
    """Adam's step size."""
    regularization: float = Field(0.015, ge=0)
    """The L2 penalty on the three vectors of each pair."""
    shown_share: float = Field(0.5, ge=0, le=1)
    """The share of negatives drawn from the items that the user was shown and did not like. The
    rest are drawn from all items."""
    beta: float = 0
    """The weight of the KL divergence within users' top lists. Below 0 it rewards diversity."""
    list_length: int = Field(10, ge=2)
    """The length of those lists."""

    def check(self) -> None:
        require_extra("jax", ["jax", "optax"], self.name)

    def model_bytes(self, data: TrainingData) -> int:
        return RecNetModel.size(data, self.factors)

    def fit(self, data: TrainingData) -> RecNetModel:
        known = data.counts.seen > 0
        users = self.collect(data, known)

        from adaptdiv_spark.models.papers import recnet_training as training

        keys, items = seeded_keys(data, known), int(known.sum())
        network = training.start(users.keys, keys, self.factors, self.hidden_units, data.seed)
        objective = training.LossSettings(
            self.regularization, self.beta, min(self.list_length, items)
        )
        moments = training.first_moments(network)
        usual = int(data.counts.weighted.sum()) / _STEPS_AN_EPOCH
        for epoch in range(self.epochs):
            pairs = draw_pairs(users, keys, self.shown_share, epoch)
            draws = hashing.mix(users.keys[pairs[:, 0]] ^ keys[pairs[:, 1]], epoch)
            batches = _batches(pairs, draws, int(usual + 4 * np.sqrt(usual)) + 1)
            network, moments = training.run_epoch(
                network, moments, batches, objective, self.learning_rate
            )
            data.progress(epoch + 1, self.epochs)
        arrays = {name: np.array(array) for name, array in network._asdict().items()}
        return RecNetModel.of(known, users, **arrays)


def _batches(pairs: Array, draws: Array, room: int) -> Array:
    """(steps, room, 3), padded with -1: one shape, so that jax compiles once.

    A pair's draw chooses its batch, so that one more pair moves no other. The rare pair that finds
    no room waits for the next epoch.
    """
    steps = (draws % np.uint64(_STEPS_AN_EPOCH)).astype(np.int16)
    order = np.argsort(steps, kind="stable")
    places = places_of(starts_of(np.bincount(steps)))
    batches, fits = np.full((_STEPS_AN_EPOCH, room, 3), -1, np.int32), places < room
    batches[steps[order[fits]], places[fits]] = pairs[order[fits]]
    return batches
