"""The settings that `tune` may try: the grid of Di Noia et al., for each method and adaptation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tune import Tune
from adaptdiv_spark.rerank.exposure import Exposure
from adaptdiv_spark.rerank.settings import Adaptation, Rerank

_NOVELTY_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)
_STRENGTHS = (0.1, 0.2, 0.35, 0.6, 1.0, 1.5, 2.5)


@dataclass(frozen=True)
class Grid:
    base: Rerank
    """Has the method and the adaptation."""
    steps: int
    novelty_weights: Sequence[float]
    length_discounts: Sequence[float]
    exposure: Exposure
    """One whose prices need no learning."""

    @cached_property
    def points(self) -> Array:
        """(settings, 7): λ from 1 down and the four weights in steps, then places in the lists."""
        weights = np.zeros((1, 4), int)
        if self.base.adaptation != "none":
            three = np.indices([self.steps + 1] * 3).reshape(3, -1).T
            weights = np.c_[three, self.steps - three.sum(axis=1)]
            weights = weights[weights[:, 3] >= 0]
        shape = (len(self.novelty_weights), len(self.length_discounts), self.steps + 1)
        novelty, discount, variety, which = np.indices((*shape, len(weights))).reshape(4, -1)
        return np.c_[self.steps - variety, weights[which], novelty, discount]

    def rerank(self, row: int) -> Rerank:
        *steps, novelty, discount = self.points[row].tolist()
        relevance_weight, *weights = (round(step / self.steps, 6) for step in steps)
        keys = {
            "relevance_weight": relevance_weight,
            "novelty_weight": self.novelty_weights[novelty],
            "length_discount": self.length_discounts[discount],
        }
        adapted = {"quadrant_weights": tuple(weights)} if any(weights) else {}
        return self.base.model_copy(update=keys | adapted)


def grids_of(tune: Tune, rerank: Rerank, exposure: Exposure) -> list[Grid]:
    free = Exposure(strength=None if exposures_of(tune, exposure)[0].strength is None else 0)
    for_novelty = tune.diversity in ("epc", "long_tail")
    novelty = tune.novelty_weights or (_NOVELTY_WEIGHTS if for_novelty else [rerank.novelty_weight])
    further = sorted(set(novelty)), sorted(set(tune.length_discounts or [rerank.length_discount]))
    return [
        Grid(_base(rerank, method, adaptation), round(1 / tune.step), *further, free)
        for method, adaptation in dict.fromkeys(product(tune.methods, tune.adaptations))
    ]


def exposures_of(tune: Tune, exposure: Exposure) -> list[Exposure]:
    """The weakest first."""
    strengths = [exposure.strength]
    if tune.strengths:
        strengths = [*sorted(set(tune.strengths))]
    elif tune.diversity in ("gini_equity", "coverage"):
        strengths = [None if exposure.keeps_spread else 0, *_STRENGTHS]
    return [exposure.model_copy(update={"strength": one}) for one in strengths]


def family_of(rerank: Rerank) -> str:
    """The name of the setting's grid, such as `mmr quadrant`."""
    return f"{rerank.objective} {'plain' if rerank.adaptation == 'none' else rerank.adaptation}"


def _base(rerank: Rerank, objective: str, adaptation: Adaptation) -> Rerank:
    method, _, redundancy = objective.partition("_")
    keys = {"method": method, "redundancy": redundancy or "mean", "adaptation": adaptation}
    return rerank.model_copy(update=keys)
