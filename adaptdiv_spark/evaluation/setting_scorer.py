"""Scores settings by the thousand, on a sample of users whose candidates are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tune import Tune
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.splitting import TrainingPart
from adaptdiv_spark.evaluation.measuring import (
    LISTS_AT_ONCE,
    item_stats_of,
    list_batch_of,
    relevant_of,
)
from adaptdiv_spark.hashing import uniform
from adaptdiv_spark.metrics.inference import Moments
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch
from adaptdiv_spark.recommendation.planning import USER_BATCH_PARTS, served_users, user_batch_of
from adaptdiv_spark.rerank.exposure import Exposure, with_prices
from adaptdiv_spark.rerank.pools import Pool
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.tuning.search import Setting
from adaptdiv_spark.users.rows import Rows

_SETTINGS_A_PASS = 2**13
_EXPOSURES_A_PASS = 2**21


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


class SettingScorer:
    """The sample is of users with a relevant item: the others say nothing of accuracy."""

    def __init__(self, dataset: TrainingPart, plan: Plan, tune: Tune) -> None:
        self._job, self._plan, self._names = dataset.job, plan, [tune.accuracy, tune.diversity]
        self._item_stats = item_stats_of(dataset, plan, self._names)
        shared = (plan, dataset.item_ids, tune.max_users / dataset.sizes.tested_users)
        with dataset.job.stage("candidates"):
            whole = dataset.blocks.only("test", *USER_BATCH_PARTS)
            self._blocks = whole.derive(_sample, shared, _Sampled)
            self.users: int = self._blocks.only("relevant").sum(
                lambda block, _: block.relevant.users, None
            )
        self.signs = np.array([-1 if n in metrics.LOWER_IS_BETTER else 1 for n in self._names])
        """+1, or -1 where lower is better. score * sign is the metric."""
        self._begun = 0

    def baseline(self) -> Array:
        """(2,) the scores of the candidates' own order."""
        return self._figures(SettingArrays.of([None]))[0, :2]

    def __call__(self, tried: Sequence[Setting]) -> Array:
        settings = SettingArrays.of([setting.rerank for setting in tried])
        exposures = [setting.exposure for setting in tried]
        if any(exposure.is_on for exposure in exposures):
            sample = self._blocks.only("batch").sum(lambda block, _: [block.batch], None)
            settings = _priced(sample, (self._plan, settings, exposures))
        step = _SETTINGS_A_PASS
        if self._names[1] in metrics.AGGREGATE:
            step = max(_EXPOSURES_A_PASS // len(self._plan.eligible), 1)
        figures = []
        for first in range(0, len(tried), step):
            some = settings.take(slice(first, first + step))
            self._begun += len(some.objective)
            self._job.progress.detail = f"{self._begun:,} settings begun"
            figures.append(self._figures(some))
        return np.vstack(figures)

    def _figures(self, settings: SettingArrays) -> Array:
        shared = _Shared(self._plan, self._item_stats, self._names, settings)
        before, change, diversity = self._blocks.sum(_sums, shared)
        scores = np.c_[before.mean + change.mean, self._diversity(*diversity)] * self.signs
        return np.nan_to_num(np.c_[scores, change.standard_error])

    def _diversity(self, *sums: Array) -> Array:
        if self._names[1] not in metrics.AGGREGATE:
            return Moments(*sums).mean
        of_all, by_setting = metrics.AGGREGATE[self._names[1]], zip(*sums, strict=True)
        return np.array(
            [of_all(exposure, lists, self._item_stats) for exposure, lists in by_setting]
        )


def _sample(block: Block, shared: tuple[Plan, pa.StringArray, float]) -> _Sampled:
    plan, item_ids, share = shared
    users, relevant = served_users(block), relevant_of(block, item_ids)
    drawn = uniform(block.keys[users], plan.seed + 2) < share
    users = users[drawn & (relevant.lengths[users] > 0)]
    batch = user_batch_of(block, item_ids, users)
    pools = list(Reranker(plan, batch).first_pools()) if len(users) else []
    return _Sampled(batch, pools, relevant.take(users))


def _priced(
    sample: list[UserBatch], shared: tuple[Plan, SettingArrays, list[Exposure]]
) -> SettingArrays:
    reranker = Reranker(shared[0], UserBatch.stack(sample))
    return with_prices(reranker, list(reranker.first_pools()), *shared[1:])


def _sums(block: _Sampled, shared: _Shared) -> tuple[Moments, Moments, tuple[Array, ...]] | None:
    """The candidates' accuracy, each setting's change of it, and each setting's diversity.

    The last is `Moments` too, or else exposures and counts of lists.
    """
    if not (users := block.relevant.users):
        return None
    reranker, (accuracy, diversity) = Reranker(shared.plan, block.batch), shared.names

    def judge(settings: SettingArrays) -> ListBatch:
        made = reranker.lists(settings, block.pools)
        return list_batch_of(shared.item_stats, reranker, [made], block.relevant)

    before, step = (
        metrics.per_list(accuracy, judge(SettingArrays.of([None]))),
        LISTS_AT_ONCE // users + 1,
    )
    changes: list[Moments] = []
    diversities: list[tuple[Array, ...]] = []
    for first in range(0, len(shared.settings.objective), step):
        lists = judge(shared.settings.take(slice(first, first + step)))
        changes.append(Moments.of(metrics.per_list(accuracy, lists) - before))
        if diversity in metrics.AGGREGATE:
            diversities.append((lists.exposure(), np.count_nonzero(lists.sizes, axis=0)))
        else:
            diversities.append(Moments.of(metrics.per_list(diversity, lists)))
    return Moments.of(before), Moments(*_joined(changes)), _joined(diversities)


def _joined(turns: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    return tuple(map(np.concatenate, zip(*turns, strict=True)))
