"""Sets the prices of exposure control, and holds everybody's lists to what the config promises."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.exposure.prices import (
    AIM,
    OWN_ORDER,
    TOLERANCE,
    Exposure,
    Spread,
    Tolls,
    Widening,
    stacked,
    with_prices,
)
from adaptdiv_spark.exposure.samples import PriceSample, users_to_serve
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.users.grouping import numbers_of

Made = TypeVar("Made")

BEFORE, AFTER = 0, 1
"""The rows of the settings that `settle` makes lists with."""

_SAVED = ("relevance_weight", "noise")
_MOST_TRIES = 15
_MOST_SAMPLE_STEPS = 100
_MOST_WIDE_STEPS = 6
_LISTS_AT_THE_CAP = 1_600  # an item's share is then known to 2.5%
_WIDE_SHARE = 1 / 8
_FEWEST_TRIED = 10_000
_FURTHER_TRIED = 1 / 100


def check_cap(dataset: Dataset, config: Config, share: float = 1) -> None:
    """Refuse, before any training, a cap that no lists for this share of the users could meet."""
    cap, length, items = config.exposure.max_share, config.rerank.count, int(dataset.eligible.sum())
    users = max(round(share * users_to_serve(dataset)), 1)
    least = max(min(length, items) / items, 1 / users)
    if cap and cap < least:
        raise InputError(
            f"exposure.max_share = {cap:g} cannot be met: with lists of {length} from {items:,} "
            f"items for {users:,} users, some item is in {least:.3g} of the "
            "lists. Raise it above that."
        )


def settle(
    dataset: Dataset,
    plan: Plan,
    config: Config,
    make: Callable[[SettingArrays], tuple[Made, Array, int]],
) -> tuple[SettingArrays, Made]:
    """Set prices, and make everybody's lists again until they keep the cap and the spread.

    `make` gets two settings: the candidates' own order, and the config's re-ranking with its
    prices. It gives its own result, each item's exposure under both as (2, items), and the number
    of users with a list.
    """
    check_cap(dataset, config, plan.share)
    wanted, sample = config.exposure, PriceSample(dataset, plan)
    cap, floor = wanted.max_share or np.inf, _Floor(sample, plan)
    with dataset.job.stage("price"):
        widening = Widening(plan.eligible, sample)
        if wanted.max_share:
            setting, tolls = _within_cap(config.rerank, wanted, sample)
        else:
            setting = with_prices(SettingArrays.of([config.rerank]), [wanted], sample)
            setting = _wide_enough(setting, sample, widening) if wanted.keeps_spread else setting
    sample.release()

    for tries in range(1, _MOST_TRIES + 1):
        made, exposure, lists = make(_with_before(setting))
        shares = exposure[AFTER] / max(lists, 1)
        is_over = shares.max() > cap * (1 + TOLERANCE)
        is_narrow = wanted.keeps_spread and not floor.is_reached(exposure)
        if not (is_over or is_narrow) or tries == _MOST_TRIES:
            break
        if is_over:
            setting = tolls.moved(setting, shares[None], only_up=True)
        else:
            setting = widening.moved(setting, exposure[AFTER], floor.own_order(exposure))
            sample.release()

    if is_over:
        [title] = dataset.titles(np.argsort(shares)[-1:])
        raise InputError(
            f"exposure.max_share = {cap:g} cannot be met: {title!r} stays in {shares.max():.3g} "
            "of the lists, as users have too few other items. Raise exposure.max_share or "
            "candidates.count, or loosen the rules."
        )
    if is_narrow and floor.own_order(exposure).max() <= cap * (1 + TOLERANCE) * lists:
        dataset.job.notes.append(
            "No prices kept re-ranking from narrowing the catalogue, so the lists are in the "
            "candidates' order. Set exposure.strength = 0 to re-rank all the same."
        )
        setting = SettingArrays.of([OWN_ORDER])
        made = make(_with_before(setting))[0]
    return _with_before(setting), made


def saved_prices(settings: SettingArrays, item_ids: pa.StringArray) -> dict[str, Any] | None:
    """What `settle` has added to the config, ready for JSON."""
    if not settings.prices.size:
        varies = settings.objective[AFTER] != settings.objective[BEFORE]
        return None if varies or settings.novelty_weight[AFTER] else {"own_order": True}
    prices = settings.prices[AFTER]
    priced = np.flatnonzero(prices)
    by_item = zip(item_ids.take(priced).to_pylist(), prices[priced].tolist(), strict=True)
    numbers = {key: float(getattr(settings, key)[AFTER]) for key in _SAVED}
    return numbers | {"prices": dict(by_item)}


def restored_settings(
    config: Config, saved: dict[str, Any] | None, item_ids: pa.StringArray
) -> SettingArrays:
    """The one setting that a run's lists were made with."""
    setting = SettingArrays.of([config.rerank])
    if not saved or "own_order" in saved:
        return SettingArrays.of([OWN_ORDER]) if saved else setting
    places = numbers_of(item_ids, pa.array(list(saved["prices"]), pa.string()))
    prices = np.array([*saved["prices"].values(), 0.0])[places]
    numbers = {key: np.array([saved[key]], float) for key in _SAVED if key in saved}
    return setting._replace(prices=prices[None], **numbers)


class _Floor:
    """The spread that lists must keep. What the shop's own rules take from it is not made up."""

    def __init__(self, sample: PriceSample, plan: Plan) -> None:
        self._sample, self._in_catalogue = sample, plan.in_catalogue
        self._is_ruled = bool(plan.rules or plan.reserves or plan.item_side.caps.any())
        self._ruled: Array | None = None

    def own_order(self, exposure: Array) -> Array:
        """(items,) the exposure of `OWN_ORDER`. Under rules that takes a pass of its own."""
        if self._is_ruled and self._ruled is None:
            self._ruled = self._sample.exposure_among(np.inf, SettingArrays.of([OWN_ORDER]))[0][0]
        return exposure[BEFORE] if self._ruled is None else self._ruled

    def is_reached(self, exposure: Array) -> bool:
        before, after = (Spread.of(row, self._in_catalogue) for row in exposure)
        if after.reaches(before):
            return True
        ruled = Spread.of(self.own_order(exposure), self._in_catalogue)
        return after.reaches(before, ruled)


def _within_cap(
    rerank: Rerank, wanted: Exposure, sample: PriceSample
) -> tuple[SettingArrays, Tolls]:
    """Learn prices, and mend them on enough users that everybody's lists should keep the cap."""
    cap = wanted.max_share or 1
    users = max(min(_LISTS_AT_THE_CAP / cap, _WIDE_SHARE * sample.everybody), sample.users)
    # Shares in a sample are off by chance, so the aim leaves room for that.
    error = np.sqrt((1 - users / sample.everybody) / (users * cap))
    tolls = Tolls([wanted], len(sample.in_catalogue), np.clip(1 / (1 + 2.5 * error), 0.85, AIM))
    setting = with_prices(SettingArrays.of([rerank]), [wanted], sample, tolls)
    if users == sample.users:
        for _ in range(_MOST_SAMPLE_STEPS):
            if (shares := sample.shares(setting)).max() <= tolls.aims.max() * (1 + TOLERANCE):
                break
            setting = tolls.moved(setting, shares, only_up=True)
        return setting, tolls
    for _ in range(_MOST_WIDE_STEPS):
        exposure, lists = sample.exposure_among(users, setting)
        shares = exposure / max(lists[0], 1)
        setting = tolls.moved(setting, shares)
        if shares.max() <= tolls.aims.max() * (1 + 2 * TOLERANCE):
            break  # the step just taken makes up the rest, and to check it would cost a pass
    return setting, tolls


def _wide_enough(setting: SettingArrays, sample: PriceSample, widening: Widening) -> SettingArrays:
    """Where a pass over everybody is dear, mend the prices on a sample first."""
    users = _FEWEST_TRIED + _FURTHER_TRIED * sample.everybody
    is_worth = setting.prices.size and users <= _WIDE_SHARE * sample.everybody
    for _ in range(_MOST_WIDE_STEPS if is_worth else 0):
        others = SettingArrays.of([None, OWN_ORDER])
        exposure = sample.exposure_among(users, stacked([others, setting]))[0]
        before, ruled, after = (Spread.of(row, sample.in_catalogue) for row in exposure)
        if after.reaches(before, ruled):
            break
        setting = widening.moved(setting, exposure[2], exposure[1])
    return setting


def _with_before(setting: SettingArrays) -> SettingArrays:
    return stacked([SettingArrays.of([None]), setting])
