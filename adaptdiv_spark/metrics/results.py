"""What a measurement keeps of its users, and the figures that follow from it.

A *column* is one way of making lists: a model's candidates, or a re-ranking of them. Blocks of
users give sums, from which the means, intervals and paired tests follow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array, totals_by_item
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch, variety_of
from adaptdiv_spark.users.profiles import Histogram
from adaptdiv_spark.users.rows import Rows

_NORMAL_QUANTILE = 1.959964
_STEPS = 1024
_TASTES_A_BATCH = 2_000


class Moments(NamedTuple):
    """Sums over the users who have a value."""

    users: Array
    total: Array
    squares: Array

    @classmethod
    def of(cls, values: Array, groups: sparse.spmatrix | None = None) -> "Moments":
        """Sum the first axis, leaving out NaN. With (groups, users), once for each group."""
        present = ~np.isnan(values)
        values = np.where(present, values, 0)
        terms = (present.astype(float), values, values * values)
        return cls(*(term.sum(axis=0) if groups is None else groups @ term for term in terms))

    @property
    def mean(self) -> Array:
        return self.total / np.where(self.users > 0, self.users, np.nan)

    @property
    def standard_error(self) -> Array:
        spread = np.maximum(self.squares - self.total * self.mean, 0)
        pairs = np.where(self.users > 1, self.users * (self.users - 1), np.nan)
        return np.sqrt(spread / pairs)

    @property
    def margin(self) -> Array:
        """Half the width of the mean's 95% interval, by the normal approximation."""
        return _NORMAL_QUANTILE * self.standard_error


class Paired(NamedTuple):
    """Each user's difference between two lists."""

    moments: Moments
    differences: Histogram
    """Those other than 0, to three digits: this bounds its size, and ties 0.3 - 0.2 with 0.1."""

    @classmethod
    def of(cls, differences: Array) -> "Paired":
        differences = differences[~np.isnan(differences)]
        rounded = differences[differences != 0].astype(np.float16).astype(np.float32)
        return cls(Moments.of(differences), Histogram.of(rounded[rounded != 0]))

    def p_value(self) -> float:
        """Wilcoxon's two-sided signed-rank test: the normal approximation, corrected for ties."""
        values, counts = self.differences.values, self.differences.counts.astype(float)
        if not len(values):
            return 1.0
        sizes = np.unique(np.abs(values), return_inverse=True)[1]
        tied = np.bincount(sizes, counts)
        ranks = (tied.cumsum() - (tied - 1) / 2)[sizes]
        z = (np.sign(values) * counts) @ ranks / math.sqrt(counts @ ranks**2)
        return math.erfc(abs(z) / math.sqrt(2))


class Joint(NamedTuple):
    """How many users have each pair of two figures in [0, 1], rounded so as to bound its size."""

    cells: Histogram

    @classmethod
    def of(cls, first: Array, second: Array) -> "Joint":
        # The steps are finest near 1, where the variety of most lists lies.
        steps = np.round(np.sqrt(np.clip(1 - np.array([first, second]), 0, 1)) * (_STEPS - 1))
        cells = steps[0] * _STEPS + steps[1]
        return cls(Histogram.of(cells[~np.isnan(cells)]))

    def rank_correlation(self) -> float:
        """Spearman's. NaN where either figure is the same for everybody."""
        counts, ranks = self.cells.counts, []
        for steps in np.divmod(self.cells.values.astype(np.int64), _STEPS):
            tied = np.bincount(steps, counts)
            ranks.append((tied.cumsum() - tied / 2 - counts.sum() / 2)[steps])
        spread = math.sqrt((counts @ ranks[0] ** 2) * (counts @ ranks[1] ** 2))
        return counts @ (ranks[0] * ranks[1]) / spread if spread else math.nan


Pair = tuple[int, int]
"""A column, and the one that it is compared with."""

EVERYONE, WARM, COLD, FIRST_QUADRANT = range(4)
"""The groups. From `FIRST_QUADRANT` on, each attribute has five: no quadrant, then 1 to 4."""


class Sums(NamedTuple):
    """Adding two, field by field, pools their users."""

    users: Array
    """(groups,)."""
    tested: int
    """Users with a relevant item."""
    lists: Array
    """(columns,) users with a list."""
    exposure: Array
    """(columns, items)."""
    ranks: Array
    """(columns, items): each item's summed rank."""
    moments: dict[str, Moments]
    """By metric, (groups, columns)."""
    paired: dict[tuple[str, int, int], Paired]
    """By metric, column and the column that it is compared with."""
    changed: dict[Pair, int]
    """For the same pairs of columns, the users whose two lists differ in more than order."""
    joint: dict[tuple[str, int], Joint]
    """By metric of correlation, and column."""
    tastes: Moments
    """As `tastes_of` gives them. A further, last column is for the users' later choices."""

    @classmethod
    def of(
        cls,
        batch: ListBatch,
        names: Sequence[str],
        pairs: Sequence[Pair],
        baselines: Sequence[int],
        cold: Array,
        quadrants: Array,
    ) -> "Sums":
        """`pairs` are compared on every metric. Each other column is compared with each of the
        `baselines`, on accuracy alone."""
        against = [(own, other) for other in baselines for own in range(baselines[0])]
        groups, moments = group_matrix(cold, quadrants), {}
        paired: dict[tuple[str, int, int], Paired] = {}
        joint: dict[tuple[str, int], Joint] = {}
        for name in names:
            if (kind := metrics.find(name).of) == "correlation":
                by_list, by_user = metrics.find(name).function(batch)
                joint |= {(name, n): Joint.of(own, by_user) for n, own in enumerate(by_list.T)}
            elif kind != "exposure":
                values = metrics.per_list(name, batch)
                # Accuracy counts few users of a click log, and the rest need not be summed.
                few = kind == "hits"
                values = values[batch.tested] if few else values
                moments[name] = Moments.of(values, groups[:, batch.tested] if few else groups)
                for a, b in [*pairs, *against] if few else pairs:
                    paired[name, a, b] = Paired.of(values[:, a] - values[:, b])
        lists = np.count_nonzero(batch.sizes, axis=0)
        exposure, places = batch.exposure(), np.arange(1.0, batch.lists.shape[2] + 1)
        ranks = totals_by_item(batch.lists, exposure.shape[1], places)
        held = {column: np.sort(batch.lists[:, column]) for pair in pairs for column in pair}
        changed = {(a, b): int((held[a] != held[b]).any(axis=1).sum()) for a, b in pairs}
        users, tested = groups.getnnz(axis=1), len(batch.tested)
        tastes = tastes_of(batch.lists, quadrants, batch.item_stats.attributes, batch.later_variety)
        return cls(users, tested, lists, exposure, ranks, moments, paired, changed, joint, tastes)


def tastes_of(lists: Array, quadrants: Array, attributes: Attributes, *further: Array) -> Moments:
    """(2, attributes, lists): the variety of narrow users' lists, and of varied users'.

    `lists` is (users, lists, k). Each of `further` is (users, attributes), and adds a column. Users
    come in the order of their hashes, so the first ones with a quadrant are a fair sample.
    """
    classed = np.flatnonzero(quadrants.any(axis=1))[:_TASTES_A_BATCH]
    variety = [variety_of(Rows.of_padded(own), attributes) for own in lists[classed].swapaxes(0, 1)]
    values = np.stack([*variety, *(column[classed] for column in further)], axis=2)
    is_narrow = quadrants[classed, :, None] % 2 == 1
    by_taste = [np.where(own, values, np.nan) for own in (is_narrow, ~is_narrow)]
    return Moments.of(np.stack(by_taste, axis=1))


def tastes_record(
    tastes: Moments, attributes: Sequence[str], columns: Sequence[int]
) -> dict[str, list[list[float | None]]]:
    """By attribute, the narrow users' means in these columns, and then the varied users'."""
    return {
        name: [[_finite(means[column]) for column in columns] for means in tastes.mean[:, place]]
        for place, name in enumerate(attributes)
    }


class Difference(NamedTuple):
    mean: float
    margin: float
    p_value: float


@dataclass(frozen=True)
class Results:
    columns: Sequence[str]
    metrics: Sequence[str]
    attributes: Sequence[str]
    item_stats: ItemStats
    sums: Sums
    baselines: Sequence[int] = ()
    """The last columns: simple rules, which the others are compared with."""
    _of_exposure: dict[tuple[str, int], float | None] = field(default_factory=dict, repr=False)
    """Kept, as each takes a pass over the catalogue."""

    def value(self, metric: str, column: int, group: int = EVERYONE) -> float | None:
        """None where no user counts, and for a group on a metric of all lists together."""
        if metric in self.sums.moments:
            return _finite(self.sums.moments[metric].mean[group, column])
        if group != EVERYONE:
            return None
        if (metric, column) in self.sums.joint:
            return _finite(self.sums.joint[metric, column].rank_correlation())
        if (metric, column) not in self._of_exposure:
            given = (self.sums.exposure[column], self.sums.lists[column], self.item_stats)
            self._of_exposure[metric, column] = _finite(metrics.find(metric).function(*given))
        return self._of_exposure[metric, column]

    def values(self, column: int, group: int = EVERYONE) -> dict[str, float]:
        found = {metric: self.value(metric, column, group) for metric in self.metrics}
        return {metric: value for metric, value in found.items() if value is not None}

    def margin(self, metric: str, column: int) -> float | None:
        moments = self.sums.moments.get(metric)
        return _finite(moments.margin[EVERYONE, column]) if moments else None

    def differences(self, metric: str, column: int) -> dict[int, Difference]:
        """By each column that this one was compared with."""
        return {
            other: Difference(
                float(paired.moments.mean), _finite(paired.moments.margin) or 0, paired.p_value()
            )
            for (name, own, other), paired in self.sums.paired.items()
            if (name, own) == (metric, column) and paired.moments.users
        }

    @property
    def groups(self) -> dict[str, int]:
        """The groups that have users, by name."""
        names = group_names(self.attributes)
        return {name: group for group, name in enumerate(names) if self.sums.users[group]}

    def record(self) -> dict[str, Any]:
        """Everything, ready for JSON."""
        users = {name: int(self.sums.users[group]) for name, group in self.groups.items()}
        return {
            "users": users | {"with a relevant item": self.sums.tested},
            "results": {name: self._record(column) for column, name in enumerate(self.columns)},
        }

    def _record(self, column: int) -> dict[str, Any]:
        against: dict[str, dict[str, Any]] = {}
        for metric in self.sums.moments:
            for other, difference in self.differences(metric, column).items():
                against.setdefault(self.columns[other], {})[metric] = difference._asdict()
        groups = {name: group for name, group in self.groups.items() if group != EVERYONE}
        tastes = tastes_record(self.sums.tastes, self.attributes, [column])
        return {
            "metrics": self.values(column),
            "margins": {metric: self.margin(metric, column) for metric in self.sums.moments},
            "against": against,
            "variety_by_taste": {
                name: {"narrow": narrow[0], "varied": varied[0]}
                for name, (narrow, varied) in tastes.items()
            },
            "groups": {name: self.values(column, group) for name, group in groups.items()},
        }


def group_names(attributes: Sequence[str]) -> list[str]:
    return ["all users", "with a history", "cold"] + [
        f"{attribute}: {f'quadrant {quadrant}' if quadrant else 'no quadrant'}"
        for attribute in attributes
        for quadrant in range(5)
    ]


def group_matrix(cold: Array, quadrants: Array) -> sparse.csc_matrix:
    """(groups, users), 1 where a user is in a group."""
    users, attributes = quadrants.shape
    by_attribute = FIRST_QUADRANT + 5 * np.arange(attributes) + quadrants
    own = np.c_[np.full(users, EVERYONE), np.where(cold, COLD, WARM), by_attribute]
    cells = (np.ones(own.size), own.ravel(), np.arange(users + 1) * own.shape[1])
    return sparse.csc_matrix(cells, (FIRST_QUADRANT + 5 * attributes, users))


def _finite(value: Array | float) -> float | None:
    return float(value) if np.isfinite(value) else None
