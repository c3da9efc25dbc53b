"""Exposure control: a price on each item, which every user's gain for the item falls by.

Prices alone would move identical users together, so each gain also gets seeded Gumbel noise. With
noise of scale σ, an item's share of the lists falls by a factor e for each σ of price. That gives
the step towards a cap, σ log(share / cap), as in Sinkhorn's algorithm. The noise starts wide, so
that prices travel fast, and narrows to where it costs little relevance.
"""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from pydantic import Field

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.rerank.pools import Pool
from adaptdiv_spark.rerank.reranker import Reranker
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.section import Section

TOLERANCE = 0.1
"""The share of `max_share` by which an item may pass it."""

_AIM = 0.97  # below the cap, to leave room for what a sample misses
_NOISE = 0.01
_WIDEST_NOISE = 0.15
_ROUGH_STEPS = 40
_FINE_STEPS = 6
_MOST_CLOSING_STEPS = 150
_LISTS_AT_THE_CAP = 2_500  # an item's share is then known to 2%


class Exposure(Section):
    """Spreads recommendations over the catalogue, by a price on each item."""

    max_share: float | None = Field(None, gt=0, le=1)
    """No item is in more than this share of the lists, within a tenth of the share."""
    strength: float = Field(0, ge=0, le=10)
    """A softer push towards even exposure. `tune` can search it."""

    @property
    def is_on(self) -> bool:
        return bool(self.max_share or self.strength)


def sample_size(exposure: Exposure) -> int:
    """How many users prices are learnt from."""
    return int(np.clip(_LISTS_AT_THE_CAP / (exposure.max_share or 1), 30_000, 250_000))


def depth_for(exposure: Exposure, length: int) -> int:
    """Enough candidates that even identical users can be spread under the cap."""
    return int(np.ceil(1.5 * length / exposure.max_share)) if exposure.max_share else 0


def with_prices(
    reranker: Reranker,
    pools: Sequence[Pool],
    settings: SettingArrays,
    exposures: Sequence[Exposure],
) -> SettingArrays:
    """The settings with prices learnt on the reranker's users, one exposure a setting."""
    if not any(exposure.is_on for exposure in exposures):
        return settings
    prices, noise = (
        np.zeros((len(exposures), len(reranker.plan.eligible))),
        np.zeros(len(exposures)),
    )
    for row, exposure in enumerate(exposures):
        if exposure.is_on and pools:
            prices[row], noise[row] = _learn(reranker, pools, settings.take([row]), exposure)
    return settings._replace(prices=prices, noise=noise)


def step_to_cap(shares: Array, cap: float, noise: float) -> Array:
    """The change of price that would bring each item's share to just below the cap."""
    return noise * np.log(np.maximum(shares / (_AIM * cap), 0.3))


def _learn(
    reranker: Reranker, pools: Sequence[Pool], setting: SettingArrays, exposure: Exposure
) -> tuple[Array, float]:
    plan, cap = reranker.plan, exposure.max_share
    unit = _span_of_relevance(pools) * max(setting.relevance_weight[0], 0.2)
    tolls, soft, recent = (np.zeros(len(plan.eligible)) for _ in range(3))

    def shares_of(some: Sequence[Pool], noise: float) -> Array:
        priced = setting._replace(prices=(tolls + soft)[None], noise=np.array([noise]))
        lists = reranker.lists(priced, some)
        return lists.exposure(len(tolls))[0] / max(np.count_nonzero(lists.sizes), 1)

    # Rough steps see a part of the sample each. Every part has some pools of every kind.
    parts = max(1, min(10, sum(len(pool.users) for pool in pools) // 4_000))
    rough = cycle(
        [[pool.take(slice(part, None, parts)) for pool in pools] for part in range(parts)]
    )
    widths = np.geomspace(_WIDEST_NOISE if cap else _NOISE, _NOISE, _ROUGH_STEPS) * unit
    for step, noise in enumerate([*widths, *[widths[-1]] * _FINE_STEPS * bool(cap)]):
        shares = shares_of(next(rough) if step < _ROUGH_STEPS else pools, noise)
        if cap:
            tolls = np.maximum(0, tolls + step_to_cap(shares, cap, noise))
        if exposure.strength and step < _ROUGH_STEPS:
            recent += (shares - recent) * 2 / (step + 2)
            soft += (
                (exposure.strength * unit * _gini_slope(recent, plan.in_catalogue) - soft)
                * 2
                / (step + 2)
            )

    # Few users make shares move in jumps. From here prices only rise, as in an auction.
    for _ in range(_MOST_CLOSING_STEPS if cap else 0):
        shares = shares_of(pools, noise)
        if not cap or shares.max() <= cap * (1 + TOLERANCE / 2):
            break
        tolls += step_to_cap(shares, cap, noise) * (shares > cap)
    return tolls + soft, noise


def _gini_slope(shares: Array, in_catalogue: Array) -> Array:
    """What one more showing of each item costs `gini_equity`: the share of items shown less."""
    ordered = np.sort(shares[in_catalogue])
    return np.searchsorted(ordered, shares) / len(ordered)


def _span_of_relevance(pools: Sequence[Pool]) -> float:
    spans = [
        pool.scores[:, 0] - pool.scores[np.arange(len(pool.users)), pool.sizes - 1]
        for pool in pools
        if not pool.scaled
    ]
    return float(np.median(np.concatenate(spans))) or 1.0 if spans else 1.0
