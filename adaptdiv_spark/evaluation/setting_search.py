"""The settings that `tune` tries, and how it scores them by the thousand.

The grid is that of Di Noia et al., for each method and adaptation. The search starts at random, and
goes on among the neighbours of the best so far. A sample's candidates are computed once for all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.dataset.block import BATCH_FIELDS, Block
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.evaluation.measuring import (
    LISTS_AT_ONCE,
    item_stats_of,
    list_batch_of,
    relevant_of,
    users_to_test,
)
from adaptdiv_spark.evaluation.picks import Setting, Trials, frontier, most_diverse_above
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.exposure.solver import AFTER, OWN_ORDER, Solver
from adaptdiv_spark.lists.planning import user_batch_of
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch
from adaptdiv_spark.metrics.results import Moments
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.reranker import BatchReranker
from adaptdiv_spark.rerank.settings import Adaptation, Rerank, SettingArrays
from adaptdiv_spark.rules.rule import UserBatch
from adaptdiv_spark.users.rows import Rows

_NOVELTY_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)
_STRENGTHS = (0.1, 0.2, 0.35, 0.6, 1.0, 1.5, 2.5)
_LISTS_A_SEARCH = 1_500_000
_FEWEST, _MOST = 60, 1_800
_RANDOM_SHARE = 0.4
_ROUNDS = 6
_LAYERS = 2
_SETTINGS_WITH_EXPOSURE = 32
_LARGEST_LOSS_WITH_EXPOSURE = 0.3
_STEP_LENGTHS = np.array([1, 0.5, 0.5, 0.5, 0.5, 1, 1])  # a step of weight changes two weights
_EXPOSURES_A_PASS = 2**22

Score = Callable[[Sequence[Setting]], Array]
"""Gives (settings, 3), as `Trials.figures`."""


@dataclass(frozen=True)
class Grid:
    base: Rerank
    """Has the method and the adaptation."""
    steps: int
    novelty_weights: Sequence[float]
    length_discounts: Sequence[float]
    exposure: Exposure
    """One whose penalties need no learning."""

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
            "max_loss": None,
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


def _base(rerank: Rerank, objective: str, adaptation: Adaptation) -> Rerank:
    method, _, redundancy = objective.partition("_")
    keys = {"method": method, "redundancy": redundancy or "mean", "adaptation": adaptation}
    return rerank.model_copy(update=keys)


def settings_to_try(grids: int, users: int) -> int:
    """How many settings of each grid to try. A search then takes seconds at any size."""
    return int(np.clip(_LISTS_A_SEARCH / (grids * users), _FEWEST, _MOST))


def search(grids: Sequence[Grid], score: Score, limit: float, seed: int) -> Trials:
    """Try so many settings of each grid. Each round is one call of `score`, for all grids."""
    random = np.random.default_rng(seed)
    limits = [int(min(len(grid.points), limit)) for grid in grids]
    found = [np.full((len(grid.points), 3), np.nan) for grid in grids]
    for spent in np.linspace(_RANDOM_SHARE, 1, _ROUNDS + 1):
        chosen = [
            _next_rows(grid.points, scores, limit, spent, random)
            for grid, scores, limit in zip(grids, found, limits, strict=True)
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

    Penalties are learnt anew for each, which costs as much as some hundreds of settings without.
    """
    controls = [exposure for exposure in exposures if exposure.is_learnt]
    if not controls:
        return free
    losses = np.linspace(0, 1, max(_SETTINGS_WITH_EXPOSURE // len(controls) - 1, 1), endpoint=False)
    floors = free.scores[:, 0].max() * (1 - _LARGEST_LOSS_WITH_EXPOSURE * losses**3)
    reranks = [free.settings[most_diverse_above(free.scores, floor)].rerank for floor in floors]
    # The first setting keeps the candidates' order, so penalties are also tried alone.
    discounts = sorted({setting.rerank.length_discount for setting in free.settings})
    alone = [free.settings[0].rerank.model_copy(update={"length_discount": d}) for d in discounts]
    settings = [
        Setting(one, control) for one in dict.fromkeys(alone + reranks) for control in controls
    ]
    controlled = Trials(settings, score(settings))
    return controlled if len(controls) == len(exposures) else free + controlled


def _settings(grids: Sequence[Grid], rows: Sequence[Array]) -> list[Setting]:
    chosen = zip(grids, rows, strict=True)
    return [Setting(grid.rerank(row), grid.exposure) for grid, some in chosen for row in some]


def _next_rows(
    points: Array, scores: Array, limit: int, spent: float, random: np.random.Generator
) -> Array:
    """The untried points that bring a grid to this share of its limit."""
    untried = np.isnan(scores[:, 0])
    if limit == len(points):
        return np.flatnonzero(untried)
    priority = random.random(len(points))
    if not untried.all():
        priority += np.minimum(_distance_from_best(points, scores), len(points))
    # At λ = 1 the weights have no say, so one such point stands for all.
    priority[points[:, 0] == points[0, 0]] = np.inf
    priority[0] = -np.inf
    rows = np.flatnonzero(untried)
    wanted = int(spent * limit) - (len(points) - len(rows))
    return rows[np.argsort(priority[rows], kind="stable")[:wanted]]


def _distance_from_best(points: Array, scores: Array) -> Array:
    """Steps to the nearest point of the frontier. Each layer behind it counts as a step more."""
    from scipy.spatial.distance import cdist

    left, nearest = np.flatnonzero(~np.isnan(scores[:, 0])), np.full(len(points), np.inf)
    places = points * _STEP_LENGTHS
    for layer in range(_LAYERS):
        best = left[frontier(scores[left])]
        steps = cdist(places[best], places, "cityblock").min(axis=0, initial=np.inf)
        nearest, left = np.minimum(nearest, steps + layer), np.setdiff1d(left, best)
    return nearest


class _Shared(NamedTuple):
    plan: Plan
    item_stats: ItemStats
    names: list[str]
    before: SettingArrays
    settings: SettingArrays


@dataclass(frozen=True, slots=True)
class _Tested:
    """One block's share of the sample."""

    batch: UserBatch
    pools: list[Pool]
    relevant: Rows


class SettingScorer:
    """The sample is of users with a relevant item: the others say nothing of accuracy."""

    def __init__(
        self, dataset: TrainingPart, plan: Plan, tune: Tune, solver: Solver, cap: float | None
    ) -> None:
        self._job, self._solver, names = dataset.job, solver, [tune.accuracy, tune.diversity]
        with dataset.job.stage("candidates"):
            whole = dataset.blocks.only("test", *BATCH_FIELDS)
            share = tune.max_users / dataset.sizes.tested_users
            self._blocks = whole.derive(_sample, (plan, dataset.item_ids, share), _Tested)
            self.users: int = self._blocks.only("relevant").sum(
                lambda block, _: block.relevant.users, None
            )
        before = solver.quick_settings([(OWN_ORDER, Exposure(max_share=cap, strength=0))])
        self._shared = _Shared(plan, item_stats_of(dataset, plan, names), names, before, before)
        self.signs = np.array([metrics.find(name).sign for name in names])
        """+1, or -1 where lower is better. score * sign is the metric."""
        self._begun = 0

    @cached_property
    def baseline(self) -> Array:
        """(2,) the scores of the candidates' own order, under the rules and the cap."""
        return self._figures(self._shared.before)[0, :2]

    def __call__(self, tried: Sequence[Setting]) -> Array:
        """A `Score`, for settings with a fixed λ."""
        step, figures = max(_EXPOSURES_A_PASS // len(self._shared.plan.eligible), 1), []
        for first in range(0, len(tried), step):
            some = tried[first : first + step]
            self._begun += len(some)
            self._job.progress.detail = f"{self._begun:,} settings begun"
            figures.append(self._figures(self._solver.quick_settings(some)))
        return np.vstack(figures)

    def solved(self, tried: list[Setting]) -> Trials:
        """Settings whose λ follows from their `max_loss`."""
        found = [solution.settings.take([AFTER]) for solution in self._solver.solve(tried)]
        return Trials(tried, self._figures(SettingArrays.stack(found)))

    def _figures(self, settings: SettingArrays) -> Array:
        shared = self._shared._replace(settings=settings)
        before, change, moments, exposures, lists = self._blocks.sum(_sums, shared)
        metric, diversity = metrics.find(shared.names[1]), moments.mean
        if metric.of == "exposure":
            by_setting = zip(exposures, lists, strict=True)
            diversity = [metric.function(*sums, shared.item_stats) for sums in by_setting]
        scores = np.c_[before.mean + change.mean, diversity] * self.signs
        return np.nan_to_num(np.c_[scores, change.standard_error])


def _sample(block: Block, shared: tuple[Plan, pa.StringArray, float]) -> _Tested:
    plan, item_ids, share = shared
    users = users_to_test(block, share, plan.seed)
    batch = user_batch_of(block, plan, users)
    pools = list(BatchReranker(plan, batch).first_pools()) if len(users) else []
    return _Tested(batch, pools, relevant_of(block, item_ids).take(users))


def _sums(block: _Tested, shared: _Shared) -> tuple[Moments, Moments, Moments, Array, Array] | None:
    """The candidates' accuracy. Then by setting: its change, diversity, exposure and lists."""
    if not (users := block.relevant.users):
        return None
    plan, item_stats, (accuracy, diversity), own_order, settings = shared
    reranker, step = BatchReranker(plan, block.batch), LISTS_AT_ONCE // users + 1

    def judged(some: SettingArrays) -> ListBatch:
        made = reranker.lists(some, block.pools)
        return list_batch_of(item_stats, reranker, [made], block.relevant)

    before = metrics.per_list(accuracy, judged(own_order))
    turns = []
    for first in range(0, len(settings.objective), step):
        lists = judged(settings.take(slice(first, first + step)))
        change = Moments.of(metrics.per_list(accuracy, lists) - before)
        by_list = metrics.find(diversity).of == "lists"
        moments = Moments.of(metrics.per_list(diversity, lists)) if by_list else change
        turns.append((change, moments, (lists.exposure(), np.count_nonzero(lists.sizes, axis=0))))
    changes, diversities, shown = map(_joined, zip(*turns, strict=True))
    return Moments.of(before), Moments(*changes), Moments(*diversities), shown[0], shown[1]


def _joined(turns: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    return tuple(map(np.concatenate, zip(*turns, strict=True)))
