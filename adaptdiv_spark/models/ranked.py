"""The default model: candidates from `blend` and `trending`, scored by a learnt probability.

`candidates/features.py` says what the ranker knows, and `candidates/learning.py` how it learns.
"""

from dataclasses import dataclass
from math import ceil
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.blend import Blend, BlendModel
from adaptdiv_spark.models.feedback import seeded_keys
from adaptdiv_spark.models.graph import (
    MAX_LINKS,
    Pairing,
    count_pairs,
    link_caps,
    tie_breaking_scales,
)
from adaptdiv_spark.models.interface import Model, Trainer, TrainingData
from adaptdiv_spark.models.links import Links

KNOTS = 10
"""A feature's effect is a straight line between each two of so many points."""
_STEP_LINKS = 100
_STEP_DECAY = 0.35
_STEP_WINDOW = 4
_STEP_PRIOR_USERS = 5


@dataclass(frozen=True)
class RankedModel(BlendModel):
    """Its `score` is that of the first stage. A job scores the candidates with `effects`."""

    shapes: ClassVar[dict[str, str]] = {
        "step_starts": "int64 step_bounds",
        "step_targets": "uint32 steps",
        "step_weights": "float32 steps",
        "effects": "float32 kinds features knots",
    }

    step_starts: Array
    step_targets: Array
    step_weights: Array
    features: list[str]
    effects: Array
    """What each feature adds to the log odds: of an item that is new to the user, and of a repeat.
    The first knot is for a feature that is missing."""
    half_life: float
    """That of the trends which it learnt from, in seconds."""

    @property
    def steps(self) -> Links:
        """From each item, the share of its users who take another within their next few rows."""
        return Links(self.step_starts, self.step_targets, self.step_weights)

    def validate(self) -> None:
        super().validate()
        self.steps.validate(len(self.known), len(self.known))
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
        return self.fit_after(None, data, 1)

    def fit_after(
        self, earlier: BlendModel | None, data: TrainingData, share: float
    ) -> RankedModel:
        """ALS goes on from an earlier model, for this share of its iterations. No effect is set."""
        blend = self.first_stage.fit_after(earlier, data, ceil(share * self.first_stage.iterations))
        users, keys = data.counts.weighted, seeded_keys(data)
        caps, scales = link_caps(users, _STEP_LINKS, MAX_LINKS // 2), tie_breaking_scales(keys)
        pairing = Pairing(keys, scales.astype(np.float32), caps, _STEP_DECAY, 0, _STEP_WINDOW)
        steps = data.sum(count_pairs, pairing).counts.scaled(1 / (users + _STEP_PRIOR_USERS))
        effects = np.zeros((2, 0, KNOTS + 1), np.float32)
        return RankedModel(
            **vars(blend),
            step_starts=steps.starts,
            step_targets=steps.targets,
            step_weights=steps.weights,
            features=[],
            effects=effects,
            half_life=0.0,
        )
