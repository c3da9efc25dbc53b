"""What the users of an experiment's arms did, and how far the arms differ. Users are the unit.

It takes three passes over the users. The first two do not look at who is in which arm, so they
cannot favour one.

1. Find a cap for each user's totals, so that no crawler or wholesaler decides the outcome.
2. Predict each outcome from the user's activity before the experiment (CUPED, Deng et al. 2013).
3. Sum, by arm, what the prediction leaves. It varies less than the outcome itself does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.metrics import Metric
from adaptdiv_spark.metrics.results import EVERYONE, group_matrix, group_names

POWER = 0.8
"""A difference is detectable if a sample of this size would show it so often."""
CAPPED_SHARE = 0.01
"""Of the users whose total is not 0, so many count only as much as the next highest."""

_FEWEST_CAPPED = 2
_BIN_EDGES = 2 ** np.arange(-20, 60, 1 / 16)
_ROUNDING = 1e-9
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, slots=True)
class Activity:
    """Some users who got a list, and what each did from their first list on."""

    arms: Array
    cold: Array
    quadrants: Array
    """(users, attributes). Like `cold`, they are from before the experiment."""
    totals: Array
    """(users, periods, 2): positive rows and `readout.value`. Period 0 is the experiment, and the
    others lie before it."""
    recommended: Array
    """(users, shelves + 1): positive rows on an item that the shelf held at that time. The last
    column is for a list without shelves."""
    ild: Array
    """Of the items that the user chose. NaN with fewer than two."""

    @property
    def rows(self) -> Array:
        return self.totals[:, 0, 0]

    @property
    def value(self) -> Array:
        return self.totals[:, 0, 1]

    def capped(self, caps: Array) -> "Activity":
        """A capped user keeps their share of rows on recommended items."""
        totals = np.clip(self.totals, -caps, caps)
        kept = totals[:, 0, 0] / np.maximum(self.rows, 1)
        return replace(self, totals=totals, recommended=self.recommended * kept[:, None])


OUTCOMES = {
    "value": Metric(
        "Value per user",
        "The sum of readout.value for each user who got a list, whether or not they came back.",
        lambda did: (did.value, None),
    ),
    "positive_rows": Metric(
        "Positive rows per user",
        "Clicks, likes or purchases for each user who got a list, whether or not they came back.",
        lambda did: (did.rows, None),
    ),
    "conversion": Metric(
        "Users who convert",
        "The share of users whose value is above 0; without readout.value, with a positive row.",
        lambda did: (did.value > 0, None),
        is_share=True,
    ),
    "recommended_share": Metric(
        "Share on recommended items",
        "The share of positive rows whose item was in the user's list at the time.",
        lambda did: (did.recommended.sum(axis=1), did.rows),
        is_share=True,
    ),
    "chosen_ild": Metric(
        "Variety of choices",
        "How unlike two items that a user chose are, for users who chose two or more: 0 to 1.",
        lambda did: (np.nan_to_num(did.ild), np.isfinite(did.ild)),
    ),
}
"""Each is a ratio Σy / Σx, and its function gives every user's y and x. In a mean, x is None."""

Total = Callable[[Callable[[Activity, Any], Any], Any], Any]
"""Adds up `work(activity, shared)` over all users, as `Blocks.sum` does."""


class Sums(NamedTuple):
    """Over users, for one outcome. A user's e is their capped y less its prediction."""

    users: Array
    """Those whose x is above 0."""
    x: Array
    e: Array
    xx: Array
    xe: Array
    ee: Array
    eee: Array
    predicted: Array
    uncapped_x: Array
    uncapped_y: Array

    @property
    def variance(self) -> float:
        """Of Σe / Σx, by the delta method, which allows for a user's rows being alike."""
        ratio = self.e / self.x
        squares = max(self.ee - 2 * ratio * self.xe + ratio**2 * self.xx, 0)
        return float(squares * self.users / (self.users - 1) / self.x**2)

    @property
    def skewness(self) -> float:
        """Of e, whose mean over all users is 0."""
        return float(self.eee * self.users**0.5 / self.ee**1.5) if self.ee else 0


def compare(
    total: Total,
    shares: Mapping[str, float],
    attributes: Sequence[str],
    shelves: Sequence[str],
    outcomes: Sequence[str],
) -> dict[str, Any]:
    """The figures of a readout, ready for JSON. `shares` are in the order of the arms' numbers."""
    caps = _caps(total(_histograms, None))
    weights = {
        key: np.linalg.lstsq(gram, products, rcond=_ROUNDING)[0]
        for key, (gram, products) in total(_normal_equations, (caps, outcomes)).items()
    }
    users, on_shelves, above_cap, sums = total(_sums, (caps, weights, len(shares)))
    control = "control" if "control" in shares else next(iter(shares))
    base, names, arms = list(shares).index(control), group_names(attributes), {}
    for arm, (name, share) in enumerate(shares.items()):
        figures = {
            names[group]: {"users": int(users[arm, group])} | _figures(sums, arm, base, group)
            for group in np.flatnonzero(users.any(axis=0)).tolist()
        }
        rows = max(float(sums["recommended_share"].x[arm, EVERYONE]), 1)
        by_shelf = dict(zip(shelves, (on_shelves[arm] / rows).tolist(), strict=False))
        everyone = figures.pop(names[EVERYONE])
        arms[name] = {"share": share, **everyone, "shelves": by_shelf, "groups": figures}
    return {
        "control": control,
        "sizes_p_value": _sizes_p_value(users[:, EVERYONE], np.array(list(shares.values()))),
        "caps": {
            key: {"cap": float(caps[0, place]), "users_above": int(above_cap[place])}
            for place, key in enumerate(("positive_rows", "value"))
            if key in outcomes
        },
        "arms": arms,
    }


def _histograms(did: Activity, _: None) -> Array:
    """(periods, 2, bins): the sizes of the totals that are not 0."""
    counts = np.zeros((*did.totals.shape[1:], len(_BIN_EDGES)), np.int64)
    users, *cell = np.nonzero(did.totals)
    np.add.at(counts, (*cell, np.searchsorted(_BIN_EDGES[:-1], abs(did.totals[users, *cell]))), 1)
    return counts


def _caps(histograms: Array) -> Array:
    """(periods, 2): the upper edge of the bin that holds the highest total that is not capped."""
    at_or_above = np.cumsum(histograms[..., ::-1], axis=-1)[..., ::-1]
    active = at_or_above[..., :1]
    capped = np.minimum(np.maximum(CAPPED_SHARE * active, _FEWEST_CAPPED), active // 2)
    return _BIN_EDGES[np.maximum((at_or_above > capped).sum(axis=-1) - 1, 0)]


def _terms(did: Activity, key: str, caps: Array) -> tuple[Array, Array, Array]:
    """Each user's y and x, and the (users, n) columns from which y is predicted."""
    y, x = OUTCOMES[key].function(did)
    if x is not None:
        return np.asarray(y, float), np.asarray(x, float), np.asarray(x, float)[:, None]
    earlier = np.hstack(list((did.totals / caps)[:, 1:].swapaxes(0, 1)))
    ones = np.ones(len(y))
    return np.asarray(y, float), ones, np.c_[ones, earlier, earlier > 0]


def _normal_equations(did: Activity, shared: tuple[Array, Sequence[str]]) -> dict[str, Any]:
    caps, outcomes = shared
    did = did.capped(caps)
    terms = ((key, *_terms(did, key, caps)) for key in outcomes)
    return {key: (columns.T @ columns, columns.T @ y) for key, y, _, columns in terms}


def _sums(
    uncapped: Activity, shared: tuple[Array, Mapping[str, Array], int]
) -> tuple[Array, Array, Array, dict[str, Sums]]:
    """The users of each arm and group, each arm's rows on each shelf, the capped users, and each
    outcome's sums as (arms, groups) arrays."""
    caps, weights, arms = shared
    did, groups = uncapped.capped(caps), group_matrix(uncapped.cold, uncapped.quadrants)
    in_arm = (did.arms[:, None] == np.arange(arms)).astype(float)

    def by_arm(values: Array) -> Array:
        return (groups @ (in_arm * values[:, None])).T

    sums = {}
    for key, own in weights.items():
        y, x, columns = _terms(did, key, caps)
        e, (raw_y, raw_x, _) = y - columns @ own, _terms(uncapped, key, caps)
        parts = (x > 0, x, e, x * x, x * e, e * e, e * e * e, y - e, raw_x, raw_y)
        sums[key] = Sums(*map(by_arm, parts))
    above_cap = np.sum(did.totals[:, 0] != uncapped.totals[:, 0], axis=0)
    return by_arm(np.ones(len(did.arms))), in_arm.T @ did.recommended, above_cap, sums


def _figures(sums: Mapping[str, Sums], arm: int, base: int, group: int) -> dict[str, Any]:
    found: dict[str, Any] = {"metrics": {}, "estimates": {}, "margins": {}, "against_control": {}}
    for key, whole in sums.items():
        own, control = (Sums(*(part[one, group] for part in whole)) for one in (arm, base))
        if not own.x:
            continue
        predicted = whole.predicted[:, group].sum() / whole.x[:, group].sum()
        found["metrics"][key] = float(own.uncapped_y / own.uncapped_x)
        found["estimates"][key] = estimate = float(predicted + own.e / own.x)
        if own.users < 2:
            continue
        found["margins"][key] = _Z * own.variance**0.5
        if arm != base and control.users > 1:
            everybody = Sums(*(part[:, EVERYONE].sum() for part in whole))
            if test := _test(own, control, everybody.skewness, _ROUNDING * abs(estimate)):
                found["against_control"][key] = test
    return {"active_users": int(sums["recommended_share"].users[arm, group])} | found


def _test(own: Sums, control: Sums, skewness: float, noise: float) -> dict[str, float] | None:
    """A permutation test, computed from moments. None if users differ by no more than `noise`.

    A small arm often misses the heavy users, and then has both a low mean and a low variance, so
    Welch's test would call it a loser too often. Here both arms together give the variance, and a
    Cornish-Fisher term allows for the `skewness` of one user's outcome.
    """
    both = Sums(*np.add(own, control))
    error = (both.variance * both.x * (1 / own.x + 1 / control.x)) ** 0.5
    if error <= noise:
        return None
    difference = own.e / own.x - control.e / control.x
    bend = skewness * (own.users - control.users) / (own.users * control.users * both.users) ** 0.5
    bend, t = bend / 6, difference / error
    z = t + bend * (t**2 - 1) + bend**2 * t**3 / 3  # the last term makes it rise with t (Hall 1992)

    def bound(z: float) -> float:
        """The true difference at which the observed one would score `z`.

        Arms that differ also differ in variance. So the error moves from that of equal arms at 0
        to the arms' own at the observed difference.
        """
        root = np.cbrt(1 + 3 * bend * (z + bend))
        t = 3 * (z + bend) / (root**2 + root + 1)
        if_equal, reach = difference - t * error, t * (own.variance + control.variance) ** 0.5
        if if_equal * difference <= 0:
            return if_equal
        return difference - reach if t * difference <= 0 else difference / (1 + reach / if_equal)

    found: dict[str, Any] = {
        "difference": difference,
        "low": bound(_Z),
        "high": bound(-_Z),
        "margin": (bound(-_Z) - bound(_Z)) / 2,
        "p_value": math.erfc(abs(z) / 2**0.5),
        "detectable": (_Z + NormalDist().inv_cdf(POWER)) * error,
    }
    return {key: float(value) for key, value in found.items()}


def _sizes_p_value(users: Array, shares: Array) -> float:
    """Pearson's χ² test that the arms have the shares that they were given."""
    from scipy.special import chdtrc

    expected = users.sum() * shares / shares.sum()
    statistic = np.sum((users - expected) ** 2 / expected)
    return float(chdtrc(len(shares) - 1, statistic)) if len(shares) > 1 else 1.0
