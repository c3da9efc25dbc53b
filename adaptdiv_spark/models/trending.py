"""Popularity that fades, at the pace that best foretold the log's own last stretches.

An item's count is the sum of 0.5^(age / half-life) over the users who have a positive row for it.
A user counts once for an item, with their latest row, so that no crawler makes a trend.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.baselines import PopularityModel
from adaptdiv_spark.models.interface import Model, Trainer, TrainingData
from adaptdiv_spark.users.history import SECONDS_A_DAY, Users
from adaptdiv_spark.users.profiles import Histogram
from adaptdiv_spark.users.rows import Rows

FIRST_DATE = 10 * 365 * SECONDS_A_DAY
"""Earlier times are taken for places in an order, which say nothing of trends."""
PACES = (1, 0.25, 4, 16, np.inf)
"""Items are counted at these multiples of the half-life."""
_HALF_LIVES = 900 * 2 ** (np.arange(36) / 2)
"""Those that are tried: from a quarter of an hour to five years."""
_STRETCHES = 4
_STRETCH_ROWS = 5_000
_STRETCH_SHARES = (0.01, 0.1)
_CLOSE_FIT = 0.002
"""Half-lives whose cosines differ by about this are averaged, so that the choice is steady."""
_LEAST_PRIOR_ROWS = 20
_PRIOR_USERS = 10
_CELLS = ("data", "indices", "indptr")


class Pace(NamedTuple):
    """Both are seconds, and 0 where the log has no dates."""

    now: float = 0.0
    half_life: float = 0.0

    @classmethod
    def of(cls, data: TrainingData, half_life: float = 0.0) -> "Pace":
        """`now` is the minute of the newest positive row. A half-life of 0 is learnt."""
        minutes = data.sum(_minutes, None)
        if (minutes.median() or 0) * 60 < FIRST_DATE:
            return cls()
        times, rows = minutes.values * 60, minutes.counts.cumsum()
        late, last = times[np.searchsorted(rows, np.array([0.99, 0.999]) * minutes.total)]
        now = float(times[times <= 2 * last - late][-1]) + 60  # a stray later row is passed over
        return cls(now, half_life or _best_half_life(data, np.minimum(times, now), rows))


class FadedCounts(NamedTuple):
    """Sums over users' positive rows."""

    counts: Array
    """(paces, items) float32."""
    ages: Array
    """(items,) float32 seconds."""
    weights: Array
    """(items,) float32: ln(1 + weight), which grows with repeats."""
    by_segment: sparse.csr_matrix
    """(segments, items) at the first pace."""
    squares: Array
    """(segments,) the squares of those rows' weights."""

    @classmethod
    def of(
        cls, history: Rows, segments: Array, pace: Pace, segment_count: int, items: int
    ) -> "FadedCounts":
        """A user's segment is -1 where they have none."""
        rows = history.where(history.positive)
        ages = np.zeros(len(rows.items), np.float32)
        if pace.half_life and rows.times is not None:
            ages[:] = np.maximum(pace.now - rows.times, 0)
        halvings = ages / np.float32(pace.half_life or 1)
        # The floor leaves items that have long been idle in the order of their popularity.
        weights = [np.exp2(-np.minimum(halvings / np.float32(one), 30)) for one in PACES]
        columns = (*weights, ages, np.log1p(np.abs(rows.values)))
        sums = np.array([np.bincount(rows.items, one, items) for one in columns], np.float32)
        own = segments.repeat(rows.lengths)
        own, held, faded = (column[own >= 0] for column in (own, rows.items, weights[0]))
        by_segment = sparse.csr_matrix((faded, (own, held)), (segment_count, items))
        return cls(
            sums[:-2], sums[-2], sums[-1], by_segment, np.bincount(own, faded**2, segment_count)
        )


class Trends(NamedTuple):
    """What users have been taking up to one instant."""

    pace: Pace
    counts: Array
    """(paces, items)."""
    ages: Array
    """(items,) the mean age of an item's rows, in seconds."""
    weights: Array
    """(items,) the mean of ln(1 + weight) for an item's users, over that of all rows."""
    extras: sparse.csr_matrix
    """(segments, items): what a segment adds to the first row of `counts`."""

    @classmethod
    def of(cls, sums: FadedCounts, pace: Pace) -> "Trends":
        """A segment's own rows count beside so many rows that are spread as everybody's are."""
        extras = sums.by_segment * np.float32(sums.counts[0].sum() / _prior_rows(sums))
        users, weights = sums.counts[-1], sums.weights / (sums.weights.sum() + np.float32(1e-20))
        weights = (weights * users.sum() + _PRIOR_USERS) / (users + _PRIOR_USERS)
        return cls(pace, sums.counts, sums.ages / np.maximum(users, 1), weights, extras)

    def flat(self) -> dict[str, Array]:
        """As arrays of one dimension."""
        cells = {name: getattr(self.extras, name) for name in _CELLS}
        return {"counts": self.counts.ravel(), "ages": self.ages, "weights": self.weights, **cells}

    @classmethod
    def of_flat(cls, arrays: dict[str, Array], pace: Pace) -> "Trends":
        """The reverse of `flat`."""
        shape = (len(arrays["indptr"]) - 1, len(arrays["ages"]))
        extras = sparse.csr_matrix(tuple(arrays[name] for name in _CELLS), shape)
        counts = arrays["counts"].reshape(len(PACES), -1)
        return cls(pace, counts, arrays["ages"], arrays["weights"], extras)

    def scores(self, segments: Array, items: Array) -> Array:
        """For pairs of a segment and an item."""
        scores = self.counts[0].take(items)
        if len(own := np.flatnonzero(segments >= 0)):
            scores[own] += np.asarray(self.extras[segments[own], items[own]]).ravel()
        return scores

    def lifts(self, segments: Array, items: Array) -> Array:
        """For such pairs, the item's share in the segment over its share among everybody."""
        totals = 1 + np.asarray(self.extras.sum(axis=1)).ravel() / (self.counts[0].sum() + 1e-20)
        ratios = (self.scores(segments, items) + 1) / (self.counts[0].take(items) + 1)
        return ratios / np.append(totals, 1)[segments]


@dataclass(frozen=True)
class TrendingModel(PopularityModel):
    """The counts are those of the training log. A job counts its own log at this half-life."""

    half_life: float


class Trending(Trainer):
    """What users are taking now: popularity that fades, by `users.segment` where there is one."""

    model_type: ClassVar[type[Model]] = TrendingModel

    half_life_days: float | None = Field(None, gt=0)
    """How fast popularity fades, also in the fill and in `ranked`. By default it is learnt."""

    @property
    def half_life(self) -> float:
        """In seconds, or 0."""
        return (self.half_life_days or 0) * SECONDS_A_DAY

    def fit(self, data: TrainingData) -> TrendingModel:
        pace = Pace.of(data, self.half_life)
        counts = data.sum(_faded_counts, (pace, data.items))
        return TrendingModel(data.counts.seen > 0, counts, pace.half_life)


def _faded_counts(users: Users, shared: tuple[Pace, int]) -> Array:
    pace, items = shared
    return FadedCounts.of(users.history, np.full(len(users.keys), -1), pace, 0, items).counts[0]


def _minutes(users: Users, _: None) -> Histogram:
    history = users.history
    return Histogram.of(
        np.empty(0) if history.times is None else history.times[history.positive] // 60
    )


def _best_half_life(data: TrainingData, times: Array, rows: Array) -> float:
    """By the cosine of the faded counts before each of the last stretches, and the counts in it.

    `rows` counts the rows up to each of the ascending `times`. The cosine goes mostly by the items
    at the top, as lists do.
    """
    stretch = np.clip(_STRETCH_ROWS, *np.multiply(_STRETCH_SHARES, rows[-1]))

    def times_back(stretches: Array) -> Array:
        return np.unique(times[np.searchsorted(rows, rows[-1] - stretches * stretch)])

    # Rows are counted in bins of time, which grow wider towards the past.
    edges = times_back(np.r_[np.arange(64) / 8, 8 * 1.2 ** np.arange(16)])
    binned = data.sum(_binned, (edges, data.items))
    products, middles = (binned @ binned.T).toarray(), (edges + np.r_[edges[1:], edges[-1]]) / 2
    starts = np.searchsorted(edges, times_back(np.arange(1, _STRETCHES + 1)))
    fits = np.zeros(len(_HALF_LIVES))
    for first, end in zip(starts, [*starts[1:], len(edges)], strict=True):
        if first:
            fading = np.exp2((middles[:first] - middles[first - 1]) / _HALF_LIVES[:, None])
            squares = (fading @ products[:first, :first] * fading).sum(axis=1)
            squares *= products[first:end, first:end].sum()
            fits += fading @ products[:first, first:end].sum(axis=1) / np.sqrt(squares + 1e-30)
    shares = np.exp((fits - fits.max()) / (_STRETCHES * _CLOSE_FIT))
    return float(np.exp(np.average(np.log(_HALF_LIVES), weights=shares)))


def _binned(users: Users, shared: tuple[Array, int]) -> sparse.csr_matrix:
    """(bins, items) the positive rows from each edge up to the next."""
    (edges, items), rows = shared, users.history.where(users.history.positive)
    assert rows.times is not None
    bins = np.searchsorted(edges[1:], rows.times, "right")
    return sparse.csr_matrix((np.ones(len(bins)), (bins, rows.items)), (len(edges), items))


def _prior_rows(sums: FadedCounts) -> float:
    """Many where segments differ no more than chance has them, and few where they differ much.

    It is the concentration of a Dirichlet prior on their shares, by the method of moments.
    """
    total = float(sums.counts[0].sum(dtype=np.float64)) + 1e-30
    shares, own = sums.counts[0] / np.float64(total), sums.by_segment.astype(np.float64)
    sizes = np.asarray(own.sum(axis=1)).ravel() + 1e-30
    distances = np.asarray(own.power(2).sum(axis=1)).ravel() - 2 * sizes * (own @ shares)
    distances += sizes**2 * (shares @ shares)
    outside = 1 - sizes / total  # a segment cannot differ from the part of everybody that it is
    beyond_chance = np.sum((distances - sums.squares * outside * (1 - shares @ shares)) / sizes)
    most = np.sum((sizes**2 - sums.squares) * outside**2 / sizes)
    return max(most / beyond_chance, _LEAST_PRIOR_ROWS) if beyond_chance > 0 else np.inf
