"""Learns the prices of exposure control on a sample of users, and holds lists to the cap."""

from collections.abc import Callable
from itertools import count
from typing import TypeVar

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.data.block import Block
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import uniform
from adaptdiv_spark.recommendation.planning import USER_BATCH_PARTS, served_users, user_batch_of
from adaptdiv_spark.rerank.exposure import (
    TOLERANCE,
    Exposure,
    sample_size,
    step_to_cap,
    with_prices,
)
from adaptdiv_spark.rerank.reranker import Plan, Reranker, UserBatch
from adaptdiv_spark.rerank.settings import SettingArrays

Shared = tuple[Plan, pa.StringArray, float, SettingArrays, list[Exposure]]

Made = TypeVar("Made")

BEFORE, AFTER = 0, 1
"""The rows of `before_and_after`."""
_MOST_CORRECTIONS = 4


def check_cap(dataset: Dataset, config: Config) -> None:
    """Refuse, before any training, a cap that no lists could meet."""
    cap, length, items = config.exposure.max_share, config.rerank.count, int(dataset.eligible.sum())
    least = max(min(length, items) / items, 1 / _users_to_serve(dataset))
    if cap and cap < least:
        raise InputError(
            f"exposure.max_share = {cap:g} cannot be met: with lists of {length} from {items:,} "
            f"items for {_users_to_serve(dataset):,} users, some item is in {least:.3g} of the "
            "lists. Raise it above that."
        )


def before_and_after(dataset: Dataset, plan: Plan, config: Config) -> SettingArrays:
    """Two settings: the candidates' own order, and the config's re-ranking with its prices."""
    settings = SettingArrays.of([None, config.rerank])
    if not config.exposure.is_on:
        return settings
    check_cap(dataset, config)
    share = sample_size(config.exposure) / _users_to_serve(dataset)
    shared = (plan, dataset.item_ids, share, settings, [Exposure(), config.exposure])
    with dataset.job.stage("price"):
        return _learn(dataset.blocks.only(*USER_BATCH_PARTS).sum(_sample, shared), shared)


def settle(
    dataset: Dataset,
    plan: Plan,
    config: Config,
    make: Callable[[SettingArrays], tuple[Made, Array, int]],
) -> tuple[SettingArrays, Made]:
    """Learn prices, and make everybody's lists again until they keep to the config's limits.

    `make` gets the settings of `before_and_after`. It gives its own result, each item's exposure
    under both settings as (2, items), and the number of users with a list.
    """
    settings = before_and_after(dataset, plan, config)
    for attempt in count():
        made, exposure, lists = make(settings)
        shares = exposure[AFTER] / max(lists, 1)
        if not (better := corrected(dataset, config, settings, shares, attempt)):
            break
        settings = better
    return settings, made


def corrected(
    dataset: Dataset, config: Config, settings: SettingArrays, shares: Array, attempt: int
) -> SettingArrays | None:
    """New prices if all users' lists, with these shares of each item, pass the cap. Else None."""
    cap = config.exposure.max_share
    if not cap or shares.max() <= cap * (1 + TOLERANCE):
        return None
    if attempt == _MOST_CORRECTIONS:
        [title] = dataset.titles(np.argsort(shares)[-1:])
        raise InputError(
            f"exposure.max_share = {cap:g} cannot be met: {title!r} stays in {shares.max():.3g} "
            "of the lists, as users have too few other items. Raise exposure.max_share or "
            "candidates.count, or loosen the rules."
        )
    prices = settings.prices.copy()
    prices[AFTER] += step_to_cap(shares, cap, settings.noise[AFTER]) * (shares > cap)
    return settings._replace(prices=prices)


def _users_to_serve(dataset: Dataset) -> int:
    tables = dataset.table_counts
    offered = tables.get("candidates")
    everyone = dataset.users + (offered.users - offered.users_with_history if offered else 0)
    return tables["users"].users if "users" in tables else everyone


def _sample(block: Block, shared: Shared) -> list[UserBatch]:
    plan, item_ids, share, *_ = shared
    served = served_users(block)
    sampled = served[uniform(block.keys[served], plan.seed + 1) < share]
    return [user_batch_of(block, item_ids, sampled)]


def _learn(sample: list[UserBatch], shared: Shared) -> SettingArrays:
    plan, _, _, settings, exposures = shared
    reranker = Reranker(plan, UserBatch.stack(sample))
    return with_prices(reranker, list(reranker.first_pools()), settings, exposures)
