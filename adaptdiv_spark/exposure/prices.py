"""Exposure control: a price on each item, which every user's gain for the item falls by.

Default prices follow from how common each item is, and `Widening` mends them where lists still
come out narrow. Those for a cap or a given strength are learnt in steps, from the lists they give.

Prices alone would move identical users together, so learnt prices come with seeded Gumbel noise on
each gain. With noise of scale σ, an item's share of the lists falls by a factor e for each σ of
price. That gives the step towards a cap, σ log(share / cap), as in Sinkhorn's algorithm. The noise
starts wide, so that prices travel fast, and narrows to where it costs little relevance.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.exposure import Exposure, depth_for
from adaptdiv_spark.metrics.aggregate import coverage, gini_equity
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays

TOLERANCE = 0.1
"""The share of `max_share` by which an item may pass it."""
AIM = 0.95
"""The share of `max_share` that prices aim at."""
DEFAULT_PRICE = 0.1
"""What the commonest item pays by default, in units of variety."""
OWN_ORDER = Rerank(method="none")
"""The candidates' order under the config's rules."""

_NOISE = 0.01
_CAP_NOISE = (0.15, 0.02)
_STEPS = 18
_NARROWING_STEPS = 14
_WIDENING = (0.002, 0.15)
_EVENING = (0.1, 0.15, 0.4, 0.7)
_MOST_TRIMS = 3
_LARGE_SHORTFALL = 0.05
_WIDENING_NOISE = 0.06
_TRIES_AT_FULL_VARIETY = 6
_ROUNDING = 1e-12


class Spread(NamedTuple):
    """How widely some lists cover the catalogue. Higher is wider."""

    coverage: float
    gini_equity: float
    lists_without_top_item: float

    @classmethod
    def of(cls, exposure: Array, in_catalogue: Array) -> "Spread":
        """Spreads compare only if they are of the same users' lists."""
        shown = exposure[in_catalogue]
        return cls(coverage(shown), gini_equity(shown), -float(shown.max()))

    def reaches(self, *floors: "Spread") -> bool:
        """Whether each figure is at least the lowest that the floors have."""
        return bool((np.array(self) >= np.min(floors, axis=0) - _ROUNDING).all())


class Sample(Protocol):
    """The users from whom prices are learnt."""

    in_catalogue: Array
    commonness: Array
    """(items,) how many users have each item: among their given candidates, else in the log."""

    @property
    def span(self) -> float:
        """How far a typical user's relevance falls over their candidates."""

    @property
    def steepness(self) -> float:
        """The share of that fall which lies within two lists' length of the top."""

    def shares(self, settings: SettingArrays) -> Array:
        """(settings, items): the share of lists with each item."""


def with_prices(
    settings: SettingArrays,
    exposures: Sequence[Exposure],
    sample: Sample,
    tolls: "Tolls | None" = None,
) -> SettingArrays:
    """The settings with their prices, one exposure a setting. Pass `tolls` to go on with them."""
    by_default = np.array([exposure.strength is None for exposure in exposures])
    weights = DEFAULT_PRICE * (1 - settings.relevance_weight) * by_default
    learnt = [row for row, exposure in enumerate(exposures) if exposure.is_learnt]
    if not (learnt or weights.any()):
        return settings
    base = np.log1p(sample.commonness) / np.log1p(max(sample.commonness.max(), 1))
    settings = settings._replace(penalties=np.outer(weights, base), noise=np.zeros(len(exposures)))
    if learnt:
        wanted = [exposures[row] for row in learnt]
        found = _learn(settings.take(learnt), wanted, sample, tolls or Tolls(wanted, len(base)))
        settings.penalties[learnt], settings.noise[learnt] = found.penalties, found.noise
    return settings


stacked = SettingArrays.stack
__all__ = ["Exposure", "depth_for"]


class Widening:
    """Moves one setting's prices until its lists are spread as widely as some others.

    A small shortfall causes a small change, so that lists stay steady. Where only the top share is
    too high, the items above it pay. Otherwise the item that is shown nth most aims at the exposure
    of the nth among the others, made more even. Each further try aims more evenly and adds noise,
    which parts users who would all turn to one item. Late tries give up variety too.
    """

    def __init__(self, eligible: Array, sample: Sample) -> None:
        self._eligible, self._sample, self._tries, self._trims = eligible, sample, 0, 0
        self._pace, self._last = np.ones(eligible.sum()), np.zeros(eligible.sum())

    def moved(self, setting: SettingArrays, exposure: Array, others: Array) -> SettingArrays:
        """`exposure` is that of the setting's lists."""
        own, floor = (Spread.of(one, self._eligible) for one in (exposure, others))
        shortfall = max(1 - own.coverage / floor.coverage, 1 - own.gini_equity / floor.gini_equity)
        shown, ladder = exposure[self._eligible], np.sort(others[self._eligible])
        if shortfall <= 0 and self._trims < _MOST_TRIMS:
            self._trims += 1
            steps = 2 * self._trims * np.log(np.maximum(shown / (AIM * ladder[-1]), 1))
        else:
            steps = self._towards(shown, ladder)
            steps *= 1 if self._tries or self._trims else min(shortfall / _LARGE_SHORTFALL + 0.1, 1)
            self._tries += 1
        unit, prices = _units(setting, self._sample.span), np.zeros((1, len(exposure)))
        prices += setting.penalties if setting.penalties.size else 0
        noise = unit * min(_NOISE * max(self._tries - 1, 0) ** 2, _WIDENING_NOISE)
        # Where the best candidates nearly tie, a small price moves many lists.
        stride = unit * np.clip(self._sample.steepness / 2, *_WIDENING)
        prices[0, self._eligible] += np.maximum(stride, noise) * steps
        if self._tries > _TRIES_AT_FULL_VARIETY:
            setting = setting._replace(relevance_weight=(1 + setting.relevance_weight) / 2)
            prices /= 2
        return setting._replace(penalties=prices, noise=np.maximum(setting.noise, noise))

    def _towards(self, shown: Array, ladder: Array) -> Array:
        """An item's steps grow while they point the same way, and shrink when they turn."""
        ladder = ladder + _EVENING[min(self._tries, len(_EVENING) - 1)] * (ladder.mean() - ladder)
        # Items that are shown equally share the mean of their rungs.
        _, groups, sizes = np.unique(shown, return_inverse=True, return_counts=True)
        targets = (np.add.reduceat(ladder, sizes.cumsum() - sizes) / sizes)[groups]
        excess = np.log(np.maximum((shown + 2) / (targets + 2), 0.5))
        self._pace *= np.choose(np.sign(excess * self._last).astype(int) + 1, [0.5, 1, 1.4])
        self._pace, self._last = self._pace.clip(0.03, 4), excess
        return self._pace * excess


class Tolls:
    """The part of the prices that keeps items under caps. Arrays have a row for each setting.

    Users who differ resist a price more than the noise alone would. So an item's steps grow while
    they point the same way, and shrink when they turn, down to the step that the noise gives.
    """

    def __init__(self, exposures: Sequence[Exposure], items: int, aim: float = AIM) -> None:
        """Prices move towards shares of `aim` times the cap."""
        self.aims = aim * np.array([[exposure.max_share or np.inf] for exposure in exposures])
        self._tolls, self._steps, self._last = np.zeros((3, len(exposures), items))

    def moved(self, settings: SettingArrays, shares: Array, only_up: bool = False) -> SettingArrays:
        """Prices that only rise come to rest, as in an auction, even where shares jump."""
        excess, noise = np.log(np.maximum(shares / self.aims, 0.3)), settings.noise[:, None]
        is_far = np.minimum(abs(excess), abs(self._last)) > TOLERANCE / 3
        self._steps *= np.where(excess * self._last < 0, 0.5, np.where(is_far, 1.3, 1))
        self._steps = np.where(self._tolls > 0, self._steps.clip(noise, 8 * noise), noise)
        change = np.maximum(self._steps * excess, 0 if only_up else -self._tolls)
        self._tolls, self._last = self._tolls + change, excess
        return settings._replace(penalties=settings.penalties + change)


def _learn(
    settings: SettingArrays, exposures: Sequence[Exposure], sample: Sample, tolls: Tolls
) -> SettingArrays:
    units, (soft, recent) = _units(settings, sample.span), np.zeros((2, *settings.penalties.shape))
    strengths = units * [exposure.strength or 0 for exposure in exposures]
    widest, narrowest = np.array(
        [_CAP_NOISE if e.max_share else (_NOISE,) * 2 for e in exposures]
    ).T
    widths = units * np.geomspace(widest, narrowest, _NARROWING_STEPS)
    for step in range(_STEPS):
        settings = settings._replace(noise=widths[min(step, len(widths) - 1)])
        shares = sample.shares(settings)
        settings = tolls.moved(settings, shares)
        if strengths.any():
            recent += (shares - recent) * 2 / (step + 2)
            slopes = np.array([_gini_slope(row, sample.in_catalogue) for row in recent])
            change = (strengths[:, None] * slopes - soft) * 2 / (step + 2)
            soft, settings = soft + change, settings._replace(penalties=settings.penalties + change)
    return settings


def _units(settings: SettingArrays, span: float) -> Array:
    """(settings,) the range of gains that relevance makes."""
    return span * np.maximum(settings.relevance_weight, 0.2)


def _gini_slope(shares: Array, in_catalogue: Array) -> Array:
    """What one more showing of each item costs `gini_equity`: the share of items shown less."""
    ordered = np.sort(shares[in_catalogue])
    return np.searchsorted(ordered, shares) / len(ordered)
