"""What the users of an experiment's arms did, and how far the arms differ. Users are the unit."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.metrics.metric import Metric
from adaptdiv_spark.metrics.results import EVERYONE, group_matrix, group_names

POWER = 0.8
"""A difference is detectable if a sample of this size would show it so often."""


class Activity(NamedTuple):
    """(users,) each, since the user's first list."""

    positive_rows: Array
    on_recommended: Array
    """Those on an item of the list that the user had at that time."""
    ild: Array
    """Of the items that the user chose. NaN with fewer than two."""


OUTCOMES = {
    "positive_rows": Metric(
        "Positive rows a user",
        "Clicks, likes or purchases for each user who got a list, whether or not they came back.",
        lambda did: (did.positive_rows, np.ones(len(did.ild))),
    ),
    "recommended_share": Metric(
        "Share on recommended items",
        "The share of positive rows whose item was in the user's list at the time.",
        lambda did: (did.on_recommended, did.positive_rows),
        is_share=True,
    ),
    "chosen_ild": Metric(
        "Variety of choices",
        "How unlike two items that a user chose are, for users who chose two or more: 0 to 1.",
        lambda did: (np.nan_to_num(did.ild), np.isfinite(did.ild)),
    ),
}
"""Each is a ratio of two totals. Its function gives every user's part in both."""


class Ratio(NamedTuple):
    """Sums over users for a ratio Σy / Σx."""

    users: Array
    """Those whose x is above 0."""
    x: Array
    y: Array
    xx: Array
    xy: Array
    yy: Array

    @property
    def value(self) -> Array:
        return self.y / np.where(self.x > 0, self.x, np.nan)

    @property
    def variance(self) -> Array:
        """By the delta method, which allows for a user's rows being alike."""
        residuals = np.maximum(self.yy - 2 * self.value * self.xy + self.value**2 * self.xx, 0)
        users = np.where(self.users > 1, self.users, np.nan)
        return residuals * users / (users - 1) / np.where(self.x > 0, self.x, np.nan) ** 2


class ArmSums(NamedTuple):
    """(arms, groups) each. Adding two, field by field, pools their users."""

    users: Array
    ratios: dict[str, Ratio]

    @classmethod
    def of(
        cls, did: Activity, arms: Array, arm_count: int, cold: Array, quadrants: Array
    ) -> "ArmSums":
        """`arms` and `cold` are (users,), and `quadrants` (users, attributes)."""
        groups = group_matrix(cold, quadrants)

        def totals(values: Array) -> Array:
            return np.array([groups @ (values * (arms == arm)) for arm in range(arm_count)])

        ratios = {}
        for key, outcome in OUTCOMES.items():
            y, x = np.array(outcome.function(did), float)
            ratios[key] = Ratio(*map(totals, (x > 0, x, y, x * x, x * y, y * y)))
        return cls(totals(np.ones(len(arms))), ratios)

    def record(
        self, shares: Mapping[str, float], control: str, attributes: Sequence[str]
    ) -> dict[str, Any]:
        """Ready for JSON. `shares` are in the order of the arms' numbers."""
        base, names = list(shares).index(control), group_names(attributes)
        arms = {
            name: {"share": share, **self._figures(arm, base, EVERYONE)}
            | {
                "groups": {
                    names[group]: self._figures(arm, base, group)
                    for group in np.flatnonzero(self.users.any(axis=0))[1:]
                }
            }
            for arm, (name, share) in enumerate(shares.items())
        }
        sizes = _sizes_p_value(self.users[:, EVERYONE], np.array(list(shares.values())))
        return {"control": control, "sizes_p_value": sizes, "arms": arms}

    def _figures(self, arm: int, base: int, group: int) -> dict[str, Any]:
        def of_arm(ratio: Ratio, number: int) -> Ratio:
            return Ratio(*(sums[number, group] for sums in ratio))

        own = {key: of_arm(ratio, arm) for key, ratio in self.ratios.items()}
        differences = {
            key: _difference(own[key], of_arm(ratio, base))
            for key, ratio in self.ratios.items()
            if arm != base
        }
        return {
            "users": int(self.users[arm, group]),
            "active_users": int(own["recommended_share"].users),
            "metrics": {key: float(ratio.value) for key, ratio in own.items() if ratio.x},
            "margins": {key: found["margin"] for key in own if (found := _test([own[key]], 0))},
            "against_control": {key: found for key, found in differences.items() if found},
        }


def _difference(own: Ratio, control: Ratio) -> dict[str, float] | None:
    return _test([own, control], float(own.value - control.value))


def _test(samples: Sequence[Ratio], difference: float) -> dict[str, float] | None:
    """Welch's t-test of independent samples. None if they are too small, or do not vary."""
    from scipy.special import stdtr, stdtrit

    variance = float(sum(sample.variance for sample in samples))
    if not variance > 0:
        return None
    freedom = variance**2 / sum(sample.variance**2 / (sample.users - 1) for sample in samples)
    error = variance**0.5
    margin = float(stdtrit(freedom, 0.975)) * error
    return {
        "difference": difference,
        "margin": margin,
        "p_value": float(2 * stdtr(freedom, -abs(difference) / error)),
        "detectable": margin + float(stdtrit(freedom, POWER)) * error,
    }


def _sizes_p_value(users: Array, shares: Array) -> float:
    """Pearson's χ² test that the arms have the shares that they were given."""
    from scipy.special import chdtrc

    expected = users.sum() * shares / shares.sum()
    statistic = np.sum((users - expected) ** 2 / expected)
    return float(chdtrc(len(shares) - 1, statistic)) if len(shares) > 1 else 1.0
