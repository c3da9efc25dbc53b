"""Seeded samples of the users, left in their blocks, and what their lists show of each item."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.pools import Pool
from adaptdiv_spark.dataset.block import Block
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.engine.interface import Blocks
from adaptdiv_spark.lists.planning import USER_BATCH_PARTS, served_users, user_batch_of
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
from adaptdiv_spark.rerank.settings import SettingArrays

_MOST_KEPT_USERS = 12_000
_MOST_KEPT_CANDIDATES = 2**24
_LISTS_AT_ONCE = 2**16
_SPREAD_BITS = np.uint64(3)


class _Draw(NamedTuple):
    plan: Plan
    item_ids: pa.StringArray
    share: float


@dataclass(frozen=True, slots=True)
class _Kept:
    """One block's users of the sample, with their candidates."""

    batch: UserBatch | None
    pools: list[Pool]


def users_to_serve(dataset: Dataset) -> int:
    tables = dataset.table_counts
    offered = tables.get("candidates")
    everyone = dataset.users + (offered.users - offered.users_with_history if offered else 0)
    return tables["users"].users if "users" in tables else everyone


class PriceSample:
    """The `Sample` of a dataset. Only sums by item reach the driver."""

    def __init__(self, dataset: Dataset, plan: Plan) -> None:
        self._dataset, self._plan, self.in_catalogue = dataset, plan, plan.in_catalogue
        self._blocks = dataset.blocks.only(*USER_BATCH_PARTS)
        self.everybody = max(round(users_to_serve(dataset) * plan.share), 1)
        self.users = min(self.everybody, _MOST_KEPT_USERS, _MOST_KEPT_CANDIDATES // plan.depth)
        """About so many users' candidates are kept, once `shares` is asked for."""
        given = None if plan.model else dataset.table_counts.get("candidates")
        counts = given.items.counts(dataset.item_ids).seen if given else dataset.counts.weighted
        self.commonness = counts * plan.eligible

    @cached_property
    def span(self) -> float:
        if self._plan.rerank.scaling == "minmax":
            return 1.0
        logs, users = self._kept.only("pools").sum(_log_spans, None)
        return float(np.exp(logs / max(users, 1)))

    @cached_property
    def steepness(self) -> float:
        total, users = self._kept.only("pools").sum(_steepness, 2 * self._plan.rerank.count)
        return total / max(users, 1)

    def shares(self, settings: SettingArrays) -> Array:
        found = self._kept.sum(_kept_exposure, (self._plan, settings))
        exposure, lists = found or _nothing(self._plan, settings)
        return exposure / np.maximum(lists, 1)[:, None]

    def exposure_among(self, users: float, settings: SettingArrays) -> tuple[Array, Array]:
        """(settings, items) and (settings,) lists, for so many users, who are scored anew."""
        found = self._blocks.sum(_fresh_exposure, (self._draw(users, self._plan), settings))
        return found or _nothing(self._plan, settings)

    def release(self) -> None:
        if kept := vars(self).pop("_kept", None):
            kept.release()

    @cached_property
    def _kept(self) -> Blocks[_Kept]:
        return self._blocks.derive(_keep, self._draw(self.users, self._plan), _Kept)

    def _draw(self, users: float, plan: Plan) -> _Draw:
        return _Draw(plan, self._dataset.item_ids, users / max(self.everybody, 1))


def _drawn(block: Block, plan: Plan, share: float) -> Array:
    """A key's top bits choose its block, so a small sample lies in a few of the blocks."""
    served = served_users(block, plan)
    return served[(block.keys[served] << _SPREAD_BITS) / 2.0**64 <= share]


def _keep(block: Block, draw: _Draw) -> _Kept:
    if not len(users := _drawn(block, draw.plan, draw.share)):
        return _Kept(None, [])
    batch = user_batch_of(block, draw.item_ids, users)
    return _Kept(batch, list(Reranker(draw.plan, batch).first_pools()))


def _log_spans(kept: _Kept, _: None) -> tuple[float, int]:
    found = _falls([pool for pool in kept.pools if not pool.scaled])
    return float(np.log(found[found > 0]).sum()), int(np.sum(found > 0))


def _steepness(kept: _Kept, place: int) -> tuple[float, int]:
    near, whole = _falls(kept.pools, place), _falls(kept.pools)
    return float(np.sum(near[whole > 0] / whole[whole > 0])), len(whole)


def _falls(pools: list[Pool], place: int | None = None) -> Array:
    """(users,) from the best score to the one at this place, or to the last."""
    falls = [
        pool.scores[:, 0] - pool.scores[np.arange(len(pool.users)), (pool.sizes - 1).clip(0, place)]
        for pool in pools
    ]
    return np.concatenate([[], *falls])


def _kept_exposure(kept: _Kept, shared: tuple[Plan, SettingArrays]) -> tuple[Array, Array] | None:
    plan, settings = shared
    return _exposure(Reranker(plan, kept.batch), settings, kept.pools) if kept.batch else None


def _fresh_exposure(
    block: Block, shared: tuple[_Draw, SettingArrays]
) -> tuple[Array, Array] | None:
    (plan, item_ids, share), settings = shared
    if not len(users := _drawn(block, plan, share)):
        return None
    everyone, (exposure, lists) = user_batch_of(block, item_ids, users), _nothing(plan, settings)
    for some in np.array_split(np.arange(len(users)), len(users) // _LISTS_AT_ONCE + 1):
        shown, made = _exposure(Reranker(plan, everyone.take(some)), settings, None)
        exposure, lists = exposure + shown, lists + made
    return exposure, lists


def _exposure(
    reranker: Reranker, settings: SettingArrays, pools: Iterable[Pool] | None
) -> tuple[Array, Array]:
    lists = reranker.lists(settings, pools)
    return lists.exposure(len(reranker.plan.eligible)), np.count_nonzero(lists.sizes, axis=0)


def _nothing(plan: Plan, settings: SettingArrays) -> tuple[Array, Array]:
    count = len(settings.objective)
    return np.zeros((count, len(plan.eligible)), int), np.zeros(count, int)
