"""Spreads recommendations over the catalogue, by an *exposure penalty* on each item.

Every user's gain for an item falls by its penalty. The classes here each learn one part of it, in
steps, from the exposure that the last step gave. `solver.py` runs them on a sample of users.

Penalties alone would move identical users together, so learnt ones come with seeded Gumbel noise on
each gain. With noise of scale σ, an item's share of the lists falls by a factor e for each σ of
penalty. That gives the step towards a cap, σ log(share / cap), as in Sinkhorn's algorithm.
"""

import numpy as np
from pydantic import Field

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.section import Section

TOLERANCE = 0.1
"""The share of `max_share` by which an item may pass it."""
AIM = 0.95
"""The share of a limit that penalties aim at."""


class Exposure(Section):
    """Spreads recommendations over the catalogue, by a penalty on items that are shown often."""

    max_share: float | None = Field(None, gt=0, le=1)
    """No item is in more than this share of the lists, within a tenth of the share."""
    strength: float | None = Field(None, ge=0, le=10)
    """A push towards even exposure, which `tune` can search. Without this key, popular items pay a
    penalty that grows with the weight on variety. Either way, penalties are raised where
    re-ranking would narrow the catalogue. Only 0 turns that off."""

    @property
    def is_learnt(self) -> bool:
        """Whether the penalties take many steps to find."""
        return bool(self.max_share or self.strength)

    @property
    def keeps_spread(self) -> bool:
        return self.strength != 0


def depth_for(exposure: Exposure, length: int) -> int:
    """Enough candidates that even identical users can be spread under the cap."""
    return int(np.ceil(1.3 * length / exposure.max_share)) if exposure.max_share else 0


class CapPenalty:
    """Keeps each item's share of the lists at or below an aim.

    Users who differ resist a penalty more than the noise alone would. So an item's steps grow while
    they point the same way, and shrink when they turn, down to the step that the noise gives.
    """

    def __init__(self, items: int, aim: float) -> None:
        self.aim = aim
        self.values, self._steps, self._last = np.zeros((3, items))

    def learn(self, shares: Array, noise: float, only_up: bool) -> None:
        """Penalties that only rise come to rest, as in an auction, even where shares jump."""
        excess = np.log(np.maximum(shares / self.aim, 0.3))
        is_far = np.minimum(abs(excess), abs(self._last)) > TOLERANCE / 3
        steps = self._steps * np.where(excess * self._last < 0, 0.5, np.where(is_far, 1.3, 1))
        most = noise * (64 if only_up else 8)
        self._steps = np.where(self.values > 0, steps.clip(noise, most), noise)
        change = np.maximum(self._steps * excess, 0 if only_up else -self.values)
        self.values, self._last = self.values + change, excess


class GiniPenalty:
    """What one more showing of each item costs `gini_equity`: the share of items shown less.

    Shares and penalties are both running means, as in the Frank-Wolfe method, so that they settle.
    """

    def __init__(self, in_catalogue: Array) -> None:
        self._in_catalogue, self._steps = in_catalogue, 0
        self.values, self._shares = np.zeros((2, len(in_catalogue)))

    def learn(self, shares: Array) -> None:
        rate, self._steps = 2 / (self._steps + 2), self._steps + 1
        self._shares += rate * (shares - self._shares)
        ordered = np.sort(self._shares[self._in_catalogue])
        self.values += rate * (np.searchsorted(ordered, self._shares) / len(ordered) - self.values)


class SpreadPenalty:
    """Undoes narrowing: the item that is shown nth most aims at the nth exposure of other lists.

    Each further step aims more evenly and adds noise, which parts users who would all turn to one
    item. An item's steps grow while they point the same way, and shrink when they turn.
    """

    def __init__(self, eligible: Array) -> None:
        self._eligible, self.steps = eligible, 0
        self.values = np.zeros(len(eligible))
        self._pace, self._last = np.ones(eligible.sum()), np.zeros(eligible.sum())

    @property
    def noise(self) -> float:
        return min(0.002 * max(self.steps - 2, 0) ** 2, 0.04)

    def learn(self, exposure: Array, others: Array, shortfall: float) -> None:
        """`shortfall` is that of coverage or equity. With none, only the top share is too high."""
        shown, ranked = exposure[self._eligible], np.sort(others[self._eligible])
        if shortfall > 0:
            ranked = ranked + min(0.1 * 1.4**self.steps, 0.7) * (ranked.mean() - ranked)
            # Items with equal exposure get the same target.
            _, groups, sizes = np.unique(shown, return_inverse=True, return_counts=True)
            targets = (np.add.reduceat(ranked, sizes.cumsum() - sizes) / sizes)[groups]
            excess = np.log(np.maximum((shown + 2) / (targets + 2), 0.5))
            # A small shortfall causes a small change, so that lists stay steady between runs.
            excess *= 1 if self.steps else min(20 * shortfall + 0.1, 1)
        else:
            excess = 2 * np.log(np.maximum(shown / (AIM * ranked[-1]), 1))
        self._pace *= np.choose(np.sign(excess * self._last).astype(int) + 1, [0.5, 1, 1.5])
        self._pace, self._last, self.steps = self._pace.clip(0.03, 8), excess, self.steps + 1
        self.values[self._eligible] += 0.08 * self._pace * excess
