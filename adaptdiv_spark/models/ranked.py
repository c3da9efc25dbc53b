"""The default model: candidates from `blend` and `trending`, scored by a learnt probability.

`candidates/features.py` says what the ranker knows, and `candidates/learning.py` how it learns.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.blend import Blend, BlendModel
from adaptdiv_spark.models.interface import Model, Trainer, TrainingData

KNOTS = 12
"""A feature's effect is a straight line between each two of so many points."""


@dataclass(frozen=True)
class RankedModel(BlendModel):
    """Its `score` is that of the first stage. A job scores the candidates with `effects`."""

    shapes: ClassVar[dict[str, str]] = {"effects": "float32 kinds features knots"}

    features: list[str]
    effects: Array
    """What each feature adds to the log odds: of an item that is new to the user, and of a repeat.
    The first knot is for a feature that is missing."""
    half_life: float
    """That of the trends which it learnt from, in seconds."""

    @classmethod
    def untrained(cls, first_stage: BlendModel) -> Self:
        """It keeps the first stage's order."""
        effects = np.zeros((2, 0, KNOTS + 1), np.float32)
        return cls(**vars(first_stage), features=[], effects=effects, half_life=0.0)

    def validate(self) -> None:
        super().validate()
        if self.effects.shape != (2, len(self.features), KNOTS + 1):
            raise ValueError("effects does not fit the features")


class Ranked(Trainer):
    """Candidates from `blend` and `trending`, scored by the probability of being taken next."""

    model_type: ClassVar[type[Model]] = RankedModel
    scores_from_history: ClassVar[bool] = True

    sources: tuple[Literal["blend", "trending"], ...] = Field(("blend", "trending"), min_length=1)
    """Where candidates come from. Each reads its own table of settings."""
    horizon_days: float | None = Field(None, gt=0)
    """The ranker learns what users take within so many days. By default it comes from the log."""

    _first_stage: Blend = PrivateAttr(Blend())

    @property
    def first_stage(self) -> Blend:
        return self._first_stage

    def over(self, first_stage: Blend) -> Self:
        """With the settings of `[candidates.blend]`."""
        copy = self.model_copy()
        copy._first_stage = first_stage
        return copy

    def model_bytes(self, data: TrainingData) -> int:
        return self.first_stage.model_bytes(data)

    def fit(self, data: TrainingData) -> RankedModel:
        """The first stage alone. The ranker needs a job's log: see `candidates.training.fit`."""
        return RankedModel.untrained(self.first_stage.fit(data))
