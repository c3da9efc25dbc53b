"""Scores settings by the thousand, on a sample of users whose candidates are computed once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.splitting import TrainingPart
from adaptdiv_spark.evaluation.measuring import (
    LISTS_AT_ONCE,
    item_stats_of,
    list_batch_of,
    relevant_of,
)
from adaptdiv_spark.evaluation.setting_search import Setting
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.exposure.prices import OWN_ORDER, Spread, Widening, stacked, with_prices
from adaptdiv_spark.exposure.samples import PriceSample
from adaptdiv_spark.hashing import uniform
from adaptdiv_spark.lists.planning import USER_BATCH_PARTS, served_users, user_batch_of
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch
from adaptdiv_spark.metrics.results import Moments
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.users.rows import Rows

_MOST_TRIES = 4
_EXPOSURES_A_PASS = 2**22

_Draw = tuple[Plan, pa.StringArray, float]
"""With the share of the tested users who are in the sample."""


class _Shared(NamedTuple):
    plan: Plan
    item_stats: ItemStats
    names: list[str]
    settings: SettingArrays


@dataclass(frozen=True, slots=True)
class _Sampled:
    """One block's share of the sample."""

    batch: UserBatch
    pools: list[Pool]
    relevant: Rows


def accuracy_by_user(dataset: TrainingPart, plan: Plan, tune: Tune) -> Array:
    """Of the candidates' own order, for the users of the sample."""
    plan = replace(plan, depth=plan.rerank.count)
    item_stats = item_stats_of(dataset, plan, [tune.accuracy])
    shared = _Shared(plan, item_stats, [tune.accuracy], SettingArrays.of([None]))
    blocks = dataset.blocks.only("test", *USER_BATCH_PARTS)
    return np.concatenate([[], *blocks.sum(_accuracy, (_draw(dataset, plan, tune), shared))])


class SettingScorer:
    """The sample is of users with a relevant item: the others say nothing of accuracy."""

    def __init__(self, dataset: TrainingPart, plan: Plan, tune: Tune) -> None:
        self._job, self._plan, self._names = dataset.job, plan, [tune.accuracy, tune.diversity]
        self._item_stats = item_stats_of(dataset, plan, self._names)
        self._prices = PriceSample(dataset, plan)
        with dataset.job.stage("candidates"):
            whole = dataset.blocks.only("test", *USER_BATCH_PARTS)
            self._blocks = whole.derive(_sample, _draw(dataset, plan, tune), _Sampled)
            self.users: int = self._blocks.only("relevant").sum(
                lambda block, _: block.relevant.users, None
            )
        self.signs = np.array([metrics.find(name).sign for name in self._names])
        """+1, or -1 where lower is better. score * sign is the metric."""
        self._begun = 0

    @cached_property
    def baseline(self) -> Array:
        """(2,) the scores of the candidates' own order."""
        return self._figures(SettingArrays.of([None]))[0][0, :2]

    def __call__(self, tried: Sequence[Setting]) -> Array:
        """(settings, 4), as `Trials.figures`."""
        step, figures = max(_EXPOSURES_A_PASS // len(self._plan.eligible), 1), []
        for first in range(0, len(tried), step):
            reranks, exposures = zip(*tried[first : first + step], strict=True)
            self._begun += len(reranks)
            self._job.progress.detail = f"{self._begun:,} settings begun"
            settings = with_prices(SettingArrays.of(reranks), exposures, self._prices)
            figures.append(self._widened(settings, [one.keeps_spread for one in exposures]))
        return np.vstack(figures)

    def _widened(self, settings: SettingArrays, keeps_spread: list[bool]) -> Array:
        """As a run would, mend the prices of narrow lists, though in fewer tries."""
        figures, rows = np.zeros((len(keeps_spread), 4)), np.arange(len(keeps_spread))
        widenings: dict[int, Widening] = defaultdict(
            lambda: Widening(self._plan.eligible, self._prices)
        )
        for _ in range(_MOST_TRIES):
            figures[rows, :3], exposures = self._figures(settings)
            figures[rows, 3] = [
                not keeps_spread[row] or self._spread(exposure).reaches(*self._floors)
                for row, exposure in zip(rows, exposures, strict=True)
            ]
            if not len(narrow := np.flatnonzero(figures[rows, 3] == 0)):
                break
            mended = [
                widenings[rows[n]].moved(settings.take([n]), exposures[n], self._own_orders[1])
                for n in narrow.tolist()
            ]
            settings, rows = stacked(mended), rows[narrow]
        return figures

    @cached_property
    def _own_orders(self) -> Array:
        """(2, items) the exposure of the candidates' order, without and with the rules."""
        return self._figures(SettingArrays.of([None, OWN_ORDER]))[1]

    @cached_property
    def _floors(self) -> list[Spread]:
        return list(map(self._spread, self._own_orders))

    def _spread(self, exposure: Array) -> Spread:
        return Spread.of(exposure, self._plan.in_catalogue)

    def _figures(self, settings: SettingArrays) -> tuple[Array, Array]:
        """(settings, 3) the scores and the standard error, and (settings, items) exposure."""
        shared = _Shared(self._plan, self._item_stats, self._names, settings)
        before, change, moments, exposures, lists = self._blocks.sum(_sums, shared)
        metric, diversity = metrics.find(self._names[1]), moments.mean
        if metric.of == "exposure":
            by_setting = zip(exposures, lists, strict=True)
            diversity = [metric.function(*sums, self._item_stats) for sums in by_setting]
        scores = np.c_[before.mean + change.mean, diversity] * self.signs
        return np.nan_to_num(np.c_[scores, change.standard_error]), exposures


def _draw(dataset: TrainingPart, plan: Plan, tune: Tune) -> _Draw:
    return plan, dataset.item_ids, tune.max_users / dataset.sizes.tested_users


def _sample(block: Block, draw: _Draw) -> _Sampled:
    plan, item_ids, share = draw
    users, relevant = served_users(block), relevant_of(block, item_ids)
    drawn = uniform(block.keys[users], plan.seed + 2) < share
    users = users[drawn & (relevant.lengths[users] > 0)]
    batch = user_batch_of(block, item_ids, users)
    pools = list(Reranker(plan, batch).first_pools()) if len(users) else []
    return _Sampled(batch, pools, relevant.take(users))


def _judged(
    block: _Sampled, reranker: Reranker, settings: SettingArrays, item_stats: ItemStats
) -> ListBatch:
    made = reranker.lists(settings, block.pools)
    return list_batch_of(item_stats, reranker, [made], block.relevant)


def _accuracy(block: Block, given: tuple[_Draw, _Shared]) -> list[Array]:
    sampled, (plan, item_stats, [name], settings) = _sample(block, given[0]), given[1]
    if not sampled.relevant.users:
        return []
    lists = _judged(sampled, Reranker(plan, sampled.batch), settings, item_stats)
    return [metrics.per_list(name, lists)[:, 0]]


def _sums(
    block: _Sampled, shared: _Shared
) -> tuple[Moments, Moments, Moments, Array, Array] | None:
    """The candidates' accuracy. Then by setting: its change, diversity, exposure and lists."""
    if not (users := block.relevant.users):
        return None
    plan, item_stats, (accuracy, diversity), settings = shared
    reranker, step = Reranker(plan, block.batch), LISTS_AT_ONCE // users + 1
    before = metrics.per_list(
        accuracy, _judged(block, reranker, SettingArrays.of([None]), item_stats)
    )
    turns = []
    for first in range(0, len(settings.objective), step):
        lists = _judged(block, reranker, settings.take(slice(first, first + step)), item_stats)
        change = Moments.of(metrics.per_list(accuracy, lists) - before)
        by_list = metrics.find(diversity).of == "lists"
        moments = Moments.of(metrics.per_list(diversity, lists)) if by_list else change
        turns.append((change, moments, (lists.exposure(), np.count_nonzero(lists.sizes, axis=0))))
    changes, diversities, shown = map(_joined, zip(*turns, strict=True))
    return Moments.of(before), Moments(*changes), Moments(*diversities), shown[0], shown[1]


def _joined(turns: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    return tuple(map(np.concatenate, zip(*turns, strict=True)))
