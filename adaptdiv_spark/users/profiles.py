"""How varied each user's profile is, and the quadrants that follow (Di Noia et al., section 3)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.items.attributes import Attributes
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.users.history import SECONDS_A_DAY
from adaptdiv_spark.users.rows import Rows

SECONDS_A_WEEK = 7 * SECONDS_A_DAY
FUZZY_VARIANCE = 0.1803
_CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])  # (entropy, length) of quadrants 1 to 4


def profiles_of(history: Rows, in_catalogue: Array) -> Rows:
    """Each user's catalogue items whose weight is above 0."""
    return history.where((history.values > 0) & in_catalogue.take(history.items))


def entropies(profiles: Rows, attributes: Attributes) -> Array:
    """Equation 4 in bits: (users, attributes). Rounded, so that equal profiles tie exactly."""
    result = np.empty((profiles.users, len(attributes.starts)))
    counts = np.zeros(attributes.first_values[-1], np.int32)
    met = np.empty(len(counts) + 1, np.uint32)
    possible = np.arange(1, profiles.lengths.max(initial=0) + 1)
    count_log_count = np.r_[0, possible * np.log2(possible)]
    fill_entropies(
        profiles.starts,
        profiles.items.view(np.uint32),
        attributes.starts,
        attributes.values,
        count_log_count,
        counts,
        met,
        result,
    )
    return np.abs(np.round(result, 6))


@kernel
def fill_entropies(
    starts: Array,
    items: Array,
    value_starts: Array,
    values: Array,
    count_log_count: Array,
    counts: Array,
    met: Array,
    result: Array,
) -> None:
    for user in range(len(result)):
        for attribute in range(len(value_starts)):
            runs = value_starts[attribute]
            distinct = total = 0
            for item in items[starts[user] : starts[user + 1]]:
                for value in values[runs[item] : runs[item + 1]]:
                    met[distinct] = value
                    distinct += counts[value] == 0
                    counts[value] += 1
                    total += 1
            weighted = 0.0
            for value in met[:distinct]:
                weighted += count_log_count[counts[value]]
                counts[value] = 0
            result[user, attribute] = np.log2(total) - weighted / total if total else 0.0


@dataclass(frozen=True)
class Histogram:
    """An exact distribution. Adding two pools their users."""

    values: Array
    counts: Array

    @classmethod
    def of(cls, samples: Array) -> "Histogram":
        return cls(*np.unique(samples, return_counts=True))

    def __add__(self, other: "Histogram") -> "Histogram":
        values = np.r_[self.values, other.values]
        order = np.argsort(values, kind="stable")  # merges the two sorted runs in linear time
        values, counts = values[order], np.r_[self.counts, other.counts][order]
        firsts = np.flatnonzero(np.diff(values, prepend=-np.inf))
        return Histogram(values[firsts], np.add.reduceat(counts, firsts))

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def median(self) -> float | None:
        if not self.total:
            return None
        middle = [(self.total - 1) // 2, self.total // 2]
        return float(self.values[np.searchsorted(self.counts.cumsum(), middle, "right")].mean())

    def scale(self, samples: Array, how: Literal["rank", "minmax"]) -> Array:
        """Place samples of this distribution in [0, 1]."""
        if how == "rank":
            places = (self.counts.cumsum() - self.counts / 2) / self.total
            return places[np.searchsorted(self.values, samples)]
        span = self.values[-1] - self.values[0]
        return (samples - self.values[0]) / span if span else np.full(len(samples), 0.5)


@dataclass(frozen=True)
class Population:
    """The lengths and entropies of all classed users. Adding two pools their users."""

    min_profile: int
    lengths: Histogram
    entropies: tuple[Histogram, ...]

    @classmethod
    def of(cls, profiles: Rows, attributes: Attributes, min_profile: int) -> "Population":
        classed = profiles.take(np.flatnonzero(profiles.lengths >= min_profile))
        histograms = tuple(Histogram.of(column) for column in entropies(classed, attributes).T)
        return cls(min_profile, Histogram.of(classed.lengths), histograms)

    def __add__(self, other: "Population") -> "Population":
        pooled = tuple(a + b for a, b in zip(self.entropies, other.entropies, strict=True))
        return Population(self.min_profile, self.lengths + other.lengths, pooled)

    def quadrants(self, lengths: Array, entropy: Array) -> Array:
        """(users, attributes): 1 to 4 as in figure 3, and 0 for a user who is not classed."""
        if not self.lengths.total:
            return np.zeros(entropy.shape, np.int8)
        high = entropy >= np.array([histogram.median() for histogram in self.entropies])
        long = lengths >= self.lengths.median()
        classed = lengths >= self.min_profile
        return ((1 + high + 2 * long[:, None]) * classed[:, None]).astype(np.int8)

    def shortness(self, lengths: Array) -> Array:
        """(users,) the median length over the user's own; 1 for a user who is not classed."""
        ratios = (self.lengths.median() or 1) / np.maximum(lengths, 1)
        return np.where(lengths >= self.min_profile, ratios, 1.0)

    def memberships(
        self, lengths: Array, entropy: Array, fuzzy: Literal["rank", "minmax"] | None
    ) -> Array:
        """(users, attributes, 4): times the quadrant weights, this is each user's weight.

        Hard membership is 1 in one quadrant; fuzzy membership is f_k of equation 5. A user who is
        not classed belongs a quarter to each, and so gets the mean of the four weights.
        """
        result = np.vstack([np.full(4, 0.25), np.eye(4)])[self.quadrants(lengths, entropy)]
        classed = np.flatnonzero(lengths >= self.min_profile)
        if fuzzy and len(classed):
            y = self.lengths.scale(lengths[classed], fuzzy)[:, None]
            for attribute, histogram in enumerate(self.entropies):
                x = histogram.scale(entropy[classed, attribute], fuzzy)[:, None]
                squared = (x - _CORNERS[:, 0]) ** 2 + (y - _CORNERS[:, 1]) ** 2
                result[classed, attribute] = np.exp(-squared / (2 * FUZZY_VARIANCE))
        return result


class LogStatistics(NamedTuple):
    """The shape of a log, as Sidana et al. give PANDOR's in their tables 2 and 3 and figure 1.

    Adding two, field by field, pools their users.
    """

    rows: Histogram
    """Users, by their number of rows."""
    positives: Histogram
    """Users, by their number of positive rows."""
    weekly_positives: Histogram
    """Positive rows, by their week since 1970. Empty where the job keeps no times."""
    weekly_users: Histogram
    """Users with a positive row, by week."""

    @classmethod
    def of(cls, log: Rows) -> "LogStatistics":
        liked, present = log.where(log.positive), log.lengths > 0
        weeks = active = np.empty(0, np.int64)
        if liked.times is not None and len(liked.times):
            weeks = (liked.times // SECONDS_A_WEEK).astype(np.int64)
            first, span = weeks.min(), np.ptp(weeks) + 1
            pairs = np.sort(liked.owners * span + (weeks - first))
            active = pairs[np.diff(pairs, prepend=-1) > 0] % span + first
        samples = (log.lengths[present], liked.lengths[present], weeks, active)
        return cls(*map(Histogram.of, samples))
