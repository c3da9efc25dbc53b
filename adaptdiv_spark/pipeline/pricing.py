"""Learns the prices of exposure control on a sample of users, and holds lists to the cap."""

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import uniform
from adaptdiv_spark.pipeline.dataset import Dataset
from adaptdiv_spark.pipeline.planning import AUDIENCE_PARTS, audience_of, served_users
from adaptdiv_spark.rerank import exposure
from adaptdiv_spark.rerank.lister import Audience, Lister, Plan
from adaptdiv_spark.rerank.settings import Exposure, Settings
from adaptdiv_spark.spark.blocks import Block

Shared = tuple[Plan, pa.StringArray, float, Settings, list[Exposure]]

BEFORE, AFTER = 0, 1
"""The rows of `before_and_after`."""
_MOST_CORRECTIONS = 4


def check_cap(dataset: Dataset, config: Config) -> None:
    """Refuse, before any training, a cap that no lists could meet."""
    cap, length, items = config.exposure.max_share, config.rerank.count, int(dataset.eligible.sum())
    least = max(min(length, items) / items, 1 / _audience_size(dataset))
    if cap and cap < least:
        raise InputError(
            f"exposure.max_share = {cap:g} cannot be met: with lists of {length} from {items:,} "
            f"items for {_audience_size(dataset):,} users, some item is in {least:.3g} of the "
            "lists. Raise it above that."
        )


def before_and_after(dataset: Dataset, plan: Plan, config: Config) -> Settings:
    """Two settings: the candidates' own order, and the config's re-ranking with its prices."""
    settings = Settings.of([None, config.rerank])
    if not config.exposure.is_on:
        return settings
    check_cap(dataset, config)
    share = exposure.sample_size(config.exposure) / _audience_size(dataset)
    shared = (plan, dataset.item_ids, share, settings, [Exposure(), config.exposure])
    with dataset.job.stage("price"):
        return dataset.blocks.only(*AUDIENCE_PARTS).sum(_sample, shared, then=_learn)


def corrected(
    dataset: Dataset, config: Config, settings: Settings, shares: Array, attempt: int
) -> Settings | None:
    """New prices if all users' lists, with these shares of each item, pass the cap. Else None."""
    cap = config.exposure.max_share
    if not cap or shares.max() <= cap * (1 + exposure.TOLERANCE):
        return None
    if attempt == _MOST_CORRECTIONS:
        [title] = dataset.titles(np.argsort(shares)[-1:])
        raise InputError(
            f"exposure.max_share = {cap:g} cannot be met: {title!r} stays in {shares.max():.3g} "
            "of the lists, as users have too few other items. Raise exposure.max_share or "
            "candidates.count, or loosen the rules."
        )
    prices = settings.prices.copy()
    prices[AFTER] += exposure.step_to_cap(shares, cap, settings.noise[AFTER]) * (shares > cap)
    return settings._replace(prices=prices)


def _audience_size(dataset: Dataset) -> int:
    census = dataset.census
    offered = census.get("candidates")
    everyone = dataset.users + (offered.users - offered.users_with_history if offered else 0)
    return census["users"].users if "users" in census else everyone


def _sample(block: Block, shared: Shared) -> list[Audience]:
    plan, item_ids, share, *_ = shared
    served = served_users(block)
    sampled = served[uniform(block["keys"][served], plan.seed + 1) < share]
    return [audience_of(block, item_ids, sampled)]


def _learn(sample: list[Audience], shared: Shared) -> Settings:
    plan, _, _, settings, exposures = shared
    lister = Lister(plan, Audience.stack(sample))
    return exposure.with_prices(lister, list(lister.first_pools()), settings, exposures)
