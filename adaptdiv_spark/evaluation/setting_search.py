"""Which settings are tried: a random start, then rounds among the neighbours of the best so far.

The settings that `tune` may try: the grid of Di Noia et al., for each method and adaptation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.evaluation.picks import frontier, most_diverse_above
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.exposure.prices import Exposure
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


_LISTS_A_SEARCH = 1_500_000
_FEWEST, _MOST = 60, 1_800
_RANDOM_SHARE = 0.4
_ROUNDS = 6
_LAYERS = 2
_PRICED_SETTINGS = 32
_LARGEST_PRICED_LOSS = 0.3
_STEP_LENGTHS = np.array([1, 0.5, 0.5, 0.5, 0.5, 1, 1])  # a step of weight changes two weights


class Setting(NamedTuple):
    rerank: Rerank
    exposure: Exposure = Exposure()


Score = Callable[[Sequence[Setting]], Array]
"""Gives (settings, 4), as `Trials.figures`."""


@dataclass(frozen=True)
class Trials:
    settings: list[Setting]
    figures: Array
    """(settings, 4): the two `scores`, `errors`, and 1 if the setting keeps the spread."""

    @property
    def scores(self) -> Array:
        """Accuracy and diversity, such that higher is better."""
        return self.figures[:, :2]

    @property
    def errors(self) -> Array:
        """The standard error of each setting's change in accuracy from the candidates' order."""
        return self.figures[:, 2]

    def __add__(self, other: "Trials") -> "Trials":
        return Trials(self.settings + other.settings, np.vstack([self.figures, other.figures]))

    def by_family(self) -> dict[str, Array]:
        """The rows of each method and adaptation that may be picked. The first changes least."""
        names = np.array([family_of(setting.rerank) for setting in self.settings])
        firsts = np.sort(np.unique(names, return_index=True)[1])
        allowed = self.figures[:, 3] > 0
        allowed[firsts] = True
        return {str(name): np.flatnonzero(allowed & (names == name)) for name in names[firsts]}


def budget_for(grids: int, users: int) -> int:
    """How many settings of each grid to try. A search then takes seconds at any size."""
    return int(np.clip(_LISTS_A_SEARCH / (grids * users), _FEWEST, _MOST))


def search(grids: Sequence[Grid], score: Score, budget: float, seed: int) -> Trials:
    """Try so many settings of each grid. Each round is one call of `score`, for all grids."""
    random = np.random.default_rng(seed)
    budgets = [int(min(len(grid.points), budget)) for grid in grids]
    found = [np.full((len(grid.points), 4), np.nan) for grid in grids]
    for spent in np.linspace(_RANDOM_SHARE, 1, _ROUNDS + 1):
        chosen = [
            _next_rows(grid.points, scores, budget, spent, random)
            for grid, scores, budget in zip(grids, found, budgets, strict=True)
        ]
        if settings := _settings(grids, chosen):
            parts = np.split(score(settings), np.cumsum([len(rows) for rows in chosen])[:-1])
            for scores, rows, part in zip(found, chosen, parts, strict=True):
                scores[rows] = part
    tried = [np.flatnonzero(~np.isnan(scores[:, 0])) for scores in found]
    kept = [scores[rows] for scores, rows in zip(found, tried, strict=True)]
    return Trials(_settings(grids, tried), np.vstack(kept))


def with_exposure(free: Trials, exposures: Sequence[Exposure], score: Score) -> Trials:
    """Try a few settings of the frontier under each exposure control.

    Prices are learnt anew for each, which costs as much as some hundreds of settings without.
    """
    controls = [exposure for exposure in exposures if exposure.is_learnt]
    if not controls:
        return free
    losses = np.linspace(0, 1, max(_PRICED_SETTINGS // len(controls) - 1, 1), endpoint=False)
    floors = free.scores[:, 0].max() * (1 - _LARGEST_PRICED_LOSS * losses**3)
    reranks = [free.settings[most_diverse_above(free.scores, floor)].rerank for floor in floors]
    # The first setting keeps the candidates' order, so prices are also tried alone.
    discounts = sorted({setting.rerank.length_discount for setting in free.settings})
    alone = [free.settings[0].rerank.model_copy(update={"length_discount": d}) for d in discounts]
    settings = [
        Setting(one, control) for one in dict.fromkeys(alone + reranks) for control in controls
    ]
    priced = Trials(settings, score(settings))
    return priced if len(controls) == len(exposures) else free + priced


def _settings(grids: Sequence[Grid], rows: Sequence[Array]) -> list[Setting]:
    chosen = zip(grids, rows, strict=True)
    return [Setting(grid.rerank(row), grid.exposure) for grid, some in chosen for row in some]


def _next_rows(
    points: Array, scores: Array, budget: int, spent: float, random: np.random.Generator
) -> Array:
    """The untried points that bring a grid to this share of its budget."""
    untried = np.isnan(scores[:, 0])
    if budget == len(points):
        return np.flatnonzero(untried)
    priority = random.random(len(points))
    if not untried.all():
        priority += np.minimum(_distance_from_best(points, scores), len(points))
    # At λ = 1 the weights have no say, so one such point stands for all.
    priority[points[:, 0] == points[0, 0]] = np.inf
    priority[0] = -np.inf
    rows = np.flatnonzero(untried)
    wanted = int(spent * budget) - (len(points) - len(rows))
    return rows[np.argsort(priority[rows], kind="stable")[:wanted]]


def _distance_from_best(points: Array, scores: Array) -> Array:
    """Steps to the nearest point of the frontier. Each layer behind it counts as a step more."""
    from scipy.spatial.distance import cdist

    left, nearest = np.flatnonzero(scores[:, 3] > 0), np.full(len(points), np.inf)
    places = points * _STEP_LENGTHS
    for layer in range(_LAYERS):
        best = left[frontier(scores[left])]
        steps = cdist(places[best], places, "cityblock").min(axis=0, initial=np.inf)
        nearest, left = np.minimum(nearest, steps + layer), np.setdiff1d(left, best)
    return nearest
