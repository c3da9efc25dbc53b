"""What the ranker knows of a user, of an item, and of the two together.

Every feature is a share, a cosine, a count or a time, with the same range on every log. Its value
is given as a place among the knots of its effect: from 1 to `KNOTS`, or 0 where it is missing.
A name starts with the reason that `explain` gives for it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.models.blend import BlendModel
from adaptdiv_spark.models.graph import Timeline, rarity_vectors, softened
from adaptdiv_spark.models.links import Links
from adaptdiv_spark.models.ranked import KNOTS
from adaptdiv_spark.models.trending import PACES, Trends
from adaptdiv_spark.users.history import SECONDS_A_DAY
from adaptdiv_spark.users.rows import Rows

Features = dict[str, Array]
"""By name, float32 places among the knots."""

VIEWS = ("recent", "last", "all")
"""The ways to weigh a history's rows."""
_MINUTE, _YEARS = 60, 1000 * SECONDS_A_DAY
_ORDERS_HALF_LIFE = 4


@dataclass(frozen=True)
class ItemFacts:
    """All that the features read of the items, at one instant."""

    placed: PlacedModel
    trends: Trends
    attributes: dict[str, sparse.csr_matrix]
    """(items, values) each."""

    @property
    def model(self) -> BlendModel:
        assert isinstance(self.placed.model, BlendModel)
        return self.placed.model

    @property
    def is_dated(self) -> bool:
        return self.trends.pace.half_life > 0

    @lazy
    def values(self) -> dict[str, Links]:
        return {name: rarity_vectors(holds) for name, holds in self.attributes.items()}

    @lazy
    def inverse_lengths(self) -> Array:
        """(model's items,) of their factors."""
        factors = self.model.item_factors
        return 1 / np.sqrt(np.einsum("ik,ik->i", factors, factors) + np.float32(1e-12))

    @lazy
    def segment_totals(self) -> Array:
        """(segments,) the sum of each one's scores, over that of everybody's."""
        extras = np.asarray(self.trends.extras.sum(axis=1)).ravel()
        return 1 + extras / (self.trends.counts[0].sum() + 1e-30)

    @lazy
    def log_users(self) -> Array:
        return np.log1p(self.trends.counts[-1])

    @lazy
    def features(self) -> Features:
        """(items,) each."""
        counts, pace = self.trends.counts, self.trends.pace
        shares = (counts + 0.1) / (counts.sum(axis=1, keepdims=True) + 1)
        found = {"popular": _logarithmic(shares[-1], 1e-6, 0.1)}
        if self.is_dated:
            for multiple, own in zip(PACES[:-1], shares, strict=False):
                found[f"trending now/{multiple}"] = _logarithmic(own, 1e-5, 0.1)
            found["the item's age"] = _logarithmic(self.trends.ages / pace.half_life, 0.1, 100)
        return found


class Histories(NamedTuple):
    """Some users, with items numbered as in `ItemFacts`."""

    history: Rows
    log: Rows
    segments: Array | None
    tastes: Array
    """(users, factors): the vectors of the first stage, 0 for a user that it does not serve."""


class Described(NamedTuple):
    """Some users' candidates. The features of items are left to `ItemFacts`."""

    candidates: Rows
    scores: Array
    """(candidates,) those of the first stage."""
    of_users: Features
    of_pairs: Features

    def features(self, facts: ItemFacts) -> Features:
        """All, as (candidates,) each."""
        items, owners = self.candidates.items, self.candidates.owners
        found = {name: places[owners] for name, places in self.of_users.items()}
        return found | {name: one[items] for name, one in facts.features.items()} | self.of_pairs


class Profiles:
    """What some users' histories say, worked out once for all their candidates."""

    def __init__(self, facts: ItemFacts, users: Histories) -> None:
        self._facts, self._users, model = facts, users, facts.model
        self._rows = rows = softened(
            users.history.where(users.history.values != 0), model.typical_weight
        )
        timeline, owners = Timeline.of(rows), rows.owners
        views = [model.following(rows, timeline), rows.values * (timeline.later == 0), rows.values]
        self._weights = np.array(
            [one / (np.bincount(owners, np.abs(one))[owners] + 1e-30) for one in views], np.float32
        )
        """(views, rows), adding up to 1 for a user."""
        popularity = np.abs(self._weights[0]) * facts.log_users.take(rows.items)
        self._usual_popularity = np.bincount(owners, popularity, rows.users).astype(np.float32)
        self._idle = np.full(rows.users, _YEARS, np.float32)
        if facts.is_dated and rows.times is not None:
            latest = timeline.later == 0
            self._idle[owners[latest]] = facts.trends.pace.now - rows.times[latest]
            np.maximum(self._idle, _MINUTE, out=self._idle)

    def describe(self, candidates: Rows, repeats: bool) -> Described:
        """With `repeats`, the candidates are items of the users' histories, in item order."""
        facts, items, lengths = self._facts, candidates.items, candidates.lengths
        of_users = {"": np.ones(candidates.users, np.float32)}
        of_users["/history"] = _logarithmic(self._rows.lengths, 1, 1000)
        scores, found = self._by_first_stage(candidates)
        for name, values in facts.values.items():
            for view, cosines in zip(VIEWS, self._cosines(values, candidates), strict=True):
                found[f"taste in {name}/{view}"] = _linear(np.sqrt(np.maximum(cosines, 0)), 0, 1)
        distances = facts.log_users.take(items) - self._usual_popularity.repeat(lengths)
        found["popular/against the usual"] = _linear(distances, -4, 4)
        if facts.is_dated:
            of_users["/idle"] = _logarithmic(self._idle, _MINUTE, _YEARS)
            ages = facts.trends.ages.take(items) / self._idle.repeat(lengths)
            found["the item's age/against the last visit"] = _logarithmic(ages, 0.01, 1000)
            fresh = (1 / (1 + self._idle / facts.trends.pace.half_life)).repeat(lengths)
            found["follows the user's items/fresh"] = (
                1 + (found["follows the user's items/recent"] - 1) * fresh
            )
        if ((segments := self._users.segments) is not None) and facts.trends.extras.shape[0]:
            lifts = (facts.trends.scores(segments.repeat(lengths), items) + 1) / (
                facts.trends.counts[0].take(items) + 1
            )
            totals = np.append(facts.segment_totals, 1)[segments]
            found["trending in the user's segment"] = _logarithmic(
                lifts / totals.repeat(lengths), 0.05, 20
            )
        if repeats:
            found |= _of_repeats(self._users.log, candidates, facts)
            scores += facts.model.repeat_weight * candidates.positive
        found["follows the user's items/score"] = _logarithmic(scores + 0.01, 0.01, 3)
        return Described(candidates, scores, of_users, found)

    def _by_first_stage(self, candidates: Rows) -> tuple[Array, Features]:
        """Its scores, and their parts under each view of the history."""
        facts, model, pairs = self._facts, self._facts.model, len(candidates.items)
        numbers = facts.placed.numbers.astype(np.int32, copy=False)
        history, offered = (_Runs.of(rows, numbers) for rows in (self._rows, candidates))
        links = np.zeros((len(VIEWS), pairs), np.float32)
        _link_sums(
            history,
            self._weights,
            offered,
            model.links,
            np.zeros(len(model.known), np.float32),
            links,
        )
        products, cosines = np.zeros(pairs, np.float32), np.zeros((len(VIEWS), pairs), np.float32)
        profiles = np.empty((len(VIEWS), len(model.strengths)), np.float32)
        factors = (model.item_factors, facts.inverse_lengths)
        _factor_sums(
            history,
            self._weights,
            offered,
            self._users.tastes,
            *factors,
            profiles,
            products,
            cosines,
        )
        found = {"liked by similar users": _logarithmic(products + 0.01, 0.01, 2)}
        for view, own_links, own_cosines in zip(VIEWS, links, cosines, strict=True):
            found[f"follows the user's items/{view}"] = _logarithmic(own_links + 0.002, 0.002, 3)
            found[f"liked by similar users/{view}"] = _linear(own_cosines, -0.1, 1)
        return links[0] + products, found

    def _cosines(self, values: Links, candidates: Rows) -> Array:
        """(views, candidates): the mean cosine of an attribute's values with the history's."""
        cosines = np.zeros((len(VIEWS), len(candidates.items)), np.float32)
        profile = np.zeros((values.targets.max(initial=0) + 1, len(VIEWS)), np.float32)
        _value_sums(
            _Runs.of(self._rows), self._weights, _Runs.of(candidates), values, profile, cosines
        )
        return cosines


def _of_repeats(log: Rows, candidates: Rows, facts: ItemFacts) -> Features:
    """How often and how lately each user has taken these items. An order is one instant's rows."""
    owners, timeline = log.owners, Timeline.of(log)
    # Each row of an order counts its share of it, so a running sum counts the orders.
    running = np.r_[0, np.cumsum(1 / timeline.tied[timeline.order])]
    before = running[log.starts]
    orders_ago = np.rint(running[log.starts[owners] + timeline.later] - before[owners])
    orders = np.rint(np.diff(before)).repeat(candidates.lengths)

    firsts, items = np.flatnonzero(log.first_of_repeats()), len(facts.log_users)
    cells = candidates.owners.astype(np.int64) * items + candidates.items
    runs = np.searchsorted(owners[firsts].astype(np.int64) * items + log.items[firsts], cells)

    def over_rows(operation: np.ufunc, values: Array) -> Array:
        return operation.reduceat(values, firsts).take(runs, mode="clip")

    taken = over_rows(np.add, log.positive.astype(np.float32))
    faded = over_rows(np.add, log.positive * np.exp2(-orders_ago / _ORDERS_HALF_LIFE))
    most = (1 - np.exp2(-orders / _ORDERS_HALF_LIFE)) / (1 - 2 ** (-1 / _ORDERS_HALF_LIFE))
    found = {
        "taken before/times": _logarithmic(taken + 0.5, 0.5, 50),
        "taken before/share": _logarithmic(taken / orders + 0.01, 0.01, 2),
        "taken before/recent share": _logarithmic(faded / most + 0.01, 0.01, 2),
        "taken before/weight": _logarithmic(
            candidates.values / facts.model.typical_weight, 0.1, 100
        ),
        "a repeat is due/orders ago": _logarithmic(1 + over_rows(np.minimum, orders_ago), 1, 100),
    }
    if facts.is_dated and log.times is not None:
        last, first = (over_rows(end, log.times) for end in (np.maximum, np.minimum))
        since = np.maximum(facts.trends.pace.now - last, _MINUTE)
        gaps = (last - first) / np.maximum(taken - 1, 1)
        found["a repeat is due/since"] = _logarithmic(since, _MINUTE, _YEARS)
        found["a repeat is due"] = _logarithmic(since / (gaps + 1), 0.05, 20) * (gaps > 0)
    return found


def _linear(values: Array, low: float, high: float) -> Array:
    places = values.astype(np.float32, copy=False) * np.float32((KNOTS - 1) / (high - low))
    places += np.float32(1 - low * (KNOTS - 1) / (high - low))
    return np.clip(places, 1, KNOTS, out=places)


def _logarithmic(values: Array, low: float, high: float) -> Array:
    logs = np.log(np.maximum(values, low, dtype=np.float32))
    return _linear(logs, np.log(low), np.log(high))


class _Runs(NamedTuple):
    """Each user's items. An item is -1 where the model lacks it."""

    starts: Array
    items: Array

    @classmethod
    def of(cls, rows: Rows, numbers: Array | None = None) -> "_Runs":
        items = np.array(rows.items) if numbers is None else numbers.take(rows.items)
        return cls(np.array(rows.starts), items)


@kernel
def _link_sums(
    history: _Runs, weights: Array, offered: _Runs, links: Links, totals: Array, sums: Array
) -> None:
    """Only the candidates' totals are read, so only those are cleared."""
    for user in range(len(history.starts) - 1):
        first = offered.starts[user]
        items = offered.items[first : offered.starts[user + 1]]
        for view in range(len(sums) if len(items) else 0):
            for item in items:
                totals[np.uint32(max(item, 0))] = 0
            for row in range(history.starts[user], history.starts[user + 1]):
                source, weight = history.items[row], weights[view, row]
                if source >= 0 and weight != 0:
                    for link in range(
                        np.uint64(links.starts[source]), np.uint64(links.starts[source + 1])
                    ):
                        totals[links.targets[link]] += weight * links.weights[link]
            found = sums[view, first:]
            for place, item in enumerate(items):
                if item >= 0:
                    found[place] = totals[np.uint32(item)]


@kernel
def _factor_sums(
    history: _Runs,
    weights: Array,
    offered: _Runs,
    tastes: Array,
    factors: Array,
    inverse_lengths: Array,
    profiles: Array,
    products: Array,
    cosines: Array,
) -> None:
    """Each candidate's product with the user's tastes, and its mean cosine with their items."""
    width = factors.shape[1]
    for user in range(len(tastes)):
        for view, profile in enumerate(profiles):
            for k in range(width):
                profile[k] = 0
            for row in range(history.starts[user], history.starts[user + 1]):
                item = history.items[row]
                if item >= 0 and weights[view, row] != 0:
                    weight, vector = weights[view, row] * inverse_lengths[item], factors[item]
                    for k in range(width):
                        profile[k] += weight * vector[k]
        own, first, second, third = tastes[user], profiles[0], profiles[1], profiles[2]
        for pair in range(np.uint64(offered.starts[user]), np.uint64(offered.starts[user + 1])):
            item = offered.items[pair]
            if item >= 0:
                vector, product = factors[item], np.float32(0)
                a = b = c = np.float32(0)
                for k in range(width):
                    product += own[k] * vector[k]
                    a += first[k] * vector[k]
                    b += second[k] * vector[k]
                    c += third[k] * vector[k]
                products[pair], scale = product, inverse_lengths[item]
                cosines[0, pair], cosines[1, pair], cosines[2, pair] = (
                    a * scale,
                    b * scale,
                    c * scale,
                )


@kernel
def _value_sums(
    history: _Runs, weights: Array, offered: _Runs, values: Links, profile: Array, sums: Array
) -> None:
    """`profile` is (values, views), and all 0 between users."""
    for user in range(len(history.starts) - 1):
        for row in range(history.starts[user], history.starts[user + 1]):
            item = history.items[row]
            for entry in range(values.starts[item], values.starts[item + 1]):
                for view in range(3):
                    profile[values.targets[entry], view] += (
                        weights[view, row] * values.weights[entry]
                    )
        for pair in range(np.uint64(offered.starts[user]), np.uint64(offered.starts[user + 1])):
            other = np.uint64(offered.items[pair])
            a = b = c = np.float32(0)
            for at in range(
                np.uint64(values.starts[other]), np.uint64(values.starts[other + np.uint64(1)])
            ):
                value, weight = values.targets[at], values.weights[at]
                a += weight * profile[value, 0]
                b += weight * profile[value, 1]
                c += weight * profile[value, 2]
            sums[0, pair], sums[1, pair], sums[2, pair] = a, b, c
        for item in history.items[history.starts[user] : history.starts[user + 1]]:
            for entry in range(values.starts[item], values.starts[item + 1]):
                for view in range(3):
                    profile[values.targets[entry], view] = 0
