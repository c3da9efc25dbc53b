"""The re-ranker's settings: as users write them, and as arrays for the greedy loop."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.rerank.objectives import OBJECTIVES
from adaptdiv_spark.section import Section

MAX_LIST_LENGTH = 500

Method = Literal["none", "mmr", "xquad", "dpp", "calibrated"]
Adaptation = Literal["quadrant", "fuzzy", "none"]
Weight = Annotated[float, Field(ge=0, le=1)]


class Rerank(Section):
    """How each list is chosen from the candidates."""

    method: Method = "mmr"
    """The objective."""
    adaptation: Adaptation = "quadrant"
    """How a user's weight on each attribute follows from their history."""
    count: int = Field(10, ge=1, le=MAX_LIST_LENGTH)
    """The length of a list."""
    fill: Literal["popular", "none"] = "popular"
    """What continues a list when the user's candidates run out. With `none` a list holds only
    candidates, even in a reserve, so it can be short, and a user without any gets none."""
    relevance_weight: Weight = 0.35
    """The paper's λ: 1 keeps the candidates' order, 0 looks at variety alone."""
    quadrant_weights: tuple[Weight, Weight, Weight, Weight] = (0.22, 0.22, 0.28, 0.28)
    """For profiles narrow and short, varied and short, narrow and long, varied and long."""
    redundancy: Literal["mean", "max", "product"] = "mean"
    """How earlier picks count against an item. `max` is for MMR, `product` for xQuAD."""
    novelty_weight: float = Field(0, ge=0)
    """Adds this times (1 - popularity) to every item's gain."""
    length_discount: float = Field(0, ge=-2, le=2)
    """Multiplies relevance by (median length / profile length) to this power. Above 0, variety and
    prices move long profiles' lists the most; below 0, short profiles'."""
    scaling: Literal["minmax", "none"] = "minmax"
    """Whether a user's scores are scaled to [0, 1] to become relevance."""
    min_profile: int = Field(5, ge=1)
    """The shortest profile that gets a quadrant."""
    fuzzy_scale: Literal["rank", "minmax"] = "rank"
    """How entropy and length are placed in the unit square. `minmax` is the paper's."""

    @field_validator("quadrant_weights")
    @classmethod
    def _not_all_zero(cls, weights: tuple[float, ...]) -> tuple[float, ...]:
        if not any(weights):
            raise ValueError('one weight must be above 0; for no re-ranking, set method = "none"')
        return weights

    @model_validator(mode="after")
    def _redundancy_suits_the_method(self) -> Self:
        owners = [known.method for known in OBJECTIVES if known.redundancy == self.redundancy]
        if self.method not in (*owners, "none"):
            raise ValueError(f'redundancy = "{self.redundancy}" is for method = "{owners[0]}"')
        return self

    @property
    def objective(self) -> str:
        """The name of the objective that `method` and `redundancy` choose."""
        return OBJECTIVES[_number_of(self)].name


def _number_of(rerank: Rerank) -> int:
    keys = (rerank.method, "mean" if rerank.method == "none" else rerank.redundancy)
    return [(known.method, known.redundancy) for known in OBJECTIVES].index(keys)


class SettingArrays(NamedTuple):
    """Several settings, to try on the same candidates. Each array has one row a setting."""

    objective: Array
    """Its place in `OBJECTIVES`."""
    reads_shares: Array
    most_rise: Array
    adaptation: Array
    """0 for hard memberships, 1 for fuzzy ones, -1 for a weight of 1 throughout."""
    relevance_weight: Array
    quadrant_weights: Array
    length_discount: Array
    novelty_weight: Array
    ruled: Array
    """Whether caps, reserves and the rules' gains apply. Barred items are always left out."""
    noise: Array
    """The scale of the seeded Gumbel noise on each gain."""
    prices: Array
    """(settings, items) taken from each gain, or (settings, 0) for no prices."""

    @classmethod
    def of(cls, reranks: Sequence[Rerank | None]) -> "SettingArrays":
        """`None` stands for the candidates' own order, with no cap, reserve, gain or price."""
        rows = [rerank or Rerank(method="none") for rerank in reranks]
        adaptations = {"quadrant": 0, "fuzzy": 1, "none": -1}
        numbers = np.array([_number_of(row) for row in rows])
        return cls(
            objective=numbers,
            reads_shares=np.array([known.reads == "shares" for known in OBJECTIVES])[numbers],
            most_rise=np.array([known.most_rise for known in OBJECTIVES], float)[numbers],
            adaptation=np.array([adaptations[row.adaptation] for row in rows]),
            relevance_weight=np.array(
                [1 if row.method == "none" else row.relevance_weight for row in rows], float
            ),
            quadrant_weights=np.array([row.quadrant_weights for row in rows], float),
            length_discount=np.array([row.length_discount for row in rows], float),
            novelty_weight=np.array([row.novelty_weight for row in rows], float),
            ruled=np.array([rerank is not None for rerank in reranks]),
            noise=np.zeros(len(rows)),
            prices=np.empty((len(rows), 0)),
        )

    def take(self, rows: Array | list[int] | slice) -> "SettingArrays":
        return SettingArrays(*(column[rows] for column in self))
