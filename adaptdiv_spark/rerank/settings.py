"""The re-ranker's settings: as users write them, and as arrays for the greedy loop."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.rerank.objectives import OBJECTIVES, Tastes
from adaptdiv_spark.section import Section

MAX_LIST_LENGTH = 500
DEFAULT_MAX_LOSS = 0.05
DEFAULT_RELEVANCE_WEIGHT = 0.35
"""For scores that are no probabilities, where no budget can choose it."""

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
    fill: Literal["trending", "popular", "none"] = "trending"
    """What continues a list when the user's candidates run out: what is popular now, or over the
    whole log. With `none` a list holds only candidates, even in a reserve, so it can be short, and
    a user without any gets none."""
    max_loss: float | None = Field(None, gt=0, lt=1)
    """The share of expected accuracy to spend on variety. The run finds the `relevance_weight`
    that does so. It needs scores that are probabilities, and is then 0.05 by default."""
    relevance_weight: Weight | None = None
    """The paper's λ, in place of `max_loss`: 1 keeps the candidates' order, 0 looks at variety
    alone. Where scores are no probabilities it is 0.35 by default."""
    quadrant_weights: tuple[Weight, Weight, Weight, Weight] = (0.17, 0.33, 0.17, 0.33)
    """For profiles narrow and short, varied and short, narrow and long, varied and long."""
    redundancy: Literal["mean", "max", "product"] = "mean"
    """How earlier picks count against an item. `max` is for MMR, `product` for xQuAD."""
    novelty_weight: float = Field(0, ge=0)
    """Adds this times (1 - popularity) to every item's gain."""
    length_discount: float = Field(0, ge=-2, le=2)
    """Multiplies relevance by (median length / profile length) to this power. Above 0, variety and
    penalties move long profiles' lists the most; below 0, short profiles'."""
    scaling: Literal["minmax", "mean", "none"] | None = None
    """How scores become relevance. `minmax` scales each user's to [0, 1]. `mean` divides all by
    the mean score of everybody's best `count`. By default `mean` for probabilities, else
    `minmax`."""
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

    def check_budget(self, probabilities: bool) -> None:
        """Stop a run in which `max_loss` can have no effect. Only `tune` can always use it."""
        if not self.max_loss or self.budget(probabilities):
            return
        if self.method == "none":
            raise InputError('rerank.max_loss buys no variety with method = "none". Remove one.')
        if self.relevance_weight is not None:
            raise InputError(
                "rerank.max_loss chooses rerank.relevance_weight, which is set too. Remove one."
            )
        raise InputError(
            "rerank.max_loss needs scores that are probabilities, which these candidates lack. Set "
            'rerank.relevance_weight in its place, or use candidates.model = "ranked", or a '
            "candidates.file with probabilities = true."
        )

    def budget(self, probabilities: bool) -> float | None:
        """The `max_loss` in force, given whether the scores are probabilities."""
        if probabilities and self.relevance_weight is None and self.method != "none":
            return self.max_loss or DEFAULT_MAX_LOSS
        return None

    def scaling_for(self, probabilities: bool) -> str:
        return self.scaling or ("mean" if probabilities else "minmax")

    @property
    def fixed_weight(self) -> float:
        """λ where no budget chooses it."""
        weight = 1 if self.method == "none" else self.relevance_weight
        return DEFAULT_RELEVANCE_WEIGHT if weight is None else weight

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
    sees_tastes: Array
    most_rise: Array
    adaptation: Array
    """0 for hard memberships, 1 for fuzzy ones, -1 for a weight of 1 throughout."""
    relevance_weight: Array
    quadrant_weights: Array
    length_discount: Array
    novelty_weight: Array
    mean_score: Array
    """What `scaling = "mean"` divides by. The solver measures it, and all rows have the same."""
    noise: Array
    """The scale of the seeded Gumbel noise on each gain."""
    penalties: Array
    """(settings, items) taken from each gain, or (settings, 0) for no exposure penalties."""

    @classmethod
    def of(cls, reranks: Sequence[Rerank | None]) -> "SettingArrays":
        """`None` stands for the candidates' own order. Rules apply under every setting."""
        rows = [rerank or Rerank(method="none") for rerank in reranks]
        adaptations = {"quadrant": 0, "fuzzy": 1, "none": -1}
        numbers = np.array([_number_of(row) for row in rows])
        return cls(
            objective=numbers,
            sees_tastes=np.array([known.sees is Tastes for known in OBJECTIVES])[numbers],
            most_rise=np.array([known.most_rise for known in OBJECTIVES], float)[numbers],
            adaptation=np.array([adaptations[row.adaptation] for row in rows]),
            relevance_weight=np.array([row.fixed_weight for row in rows], float),
            quadrant_weights=np.array([row.quadrant_weights for row in rows], float),
            length_discount=np.array([row.length_discount for row in rows], float),
            novelty_weight=np.array([row.novelty_weight for row in rows], float),
            mean_score=np.ones(len(rows)),
            noise=np.zeros(len(rows)),
            penalties=np.empty((len(rows), 0)),
        )

    @classmethod
    def stack(cls, parts: Sequence["SettingArrays"]) -> "SettingArrays":
        """All the parts' settings, of which only some may have penalties."""
        items = max(part.penalties.shape[1] for part in parts)
        padded = [
            part
            if part.penalties.size
            else part._replace(penalties=np.zeros((len(part[0]), items)))
            for part in parts
        ]
        return cls(*map(np.concatenate, zip(*padded, strict=True)))

    def take(self, rows: Array | list[int] | slice) -> "SettingArrays":
        return SettingArrays(*(column[rows] for column in self))
