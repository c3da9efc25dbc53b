"""What the ranker knows of a user, of an item, and of the two together.

Every feature is a share, a cosine, a count or a time, with the same range on every log. Its value
is given as a place among the knots of its effect: from 1 to `KNOTS`, or 0 where it is missing.
A name up to its slash is the reason that `explain` gives for the feature.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.models.graph import Timeline, softened
from adaptdiv_spark.models.links import Links
from adaptdiv_spark.models.ranked import KNOTS, RankedModel
from adaptdiv_spark.models.trending import PACES, Trends
from adaptdiv_spark.users.history import SECONDS_A_DAY
from adaptdiv_spark.users.rows import Rows

Features = dict[str, Array]
"""By name, float32 places among the knots."""

FIRST_STAGE = "goes with the history"
_MINUTE, _YEARS = 60, 1000 * SECONDS_A_DAY
_ORDERS_HALF_LIFE = 4


@dataclass(frozen=True)
class ItemFacts:
    """All that the features read of the items, at one instant."""

    model: RankedModel
    numbers: Array
    """(items,) int32: the model's number for each item, or -1."""
    trends: Trends
    attributes: dict[str, Links]
    """Each item's values, as a unit vector."""

    @lazy
    def inverse_lengths(self) -> Array:
        """(model's items,) of their factors."""
        factors = self.model.item_factors
        return 1 / np.sqrt(np.einsum("ik,ik->i", factors, factors) + np.float32(1e-12))

    @lazy
    def features(self) -> Features:
        """(items,) each."""
        pace, counts, ages, weights, _ = self.trends
        shares = (counts + 0.1) / (counts.sum(axis=1, keepdims=True) + 1)
        found = {
            "popular": _logarithmic(shares[-1], 1e-6, 0.1),
            "often taken again": _linear(weights, 0.8, 2),
        }
        if pace.half_life:
            for multiple, own in zip(PACES[:-1], shares, strict=False):
                found[f"trending now/{multiple}"] = _logarithmic(own, 1e-5, 0.1)
            found["the item's age"] = _logarithmic(ages / pace.half_life, 0.1, 100)
        return found


class Histories(NamedTuple):
    """What is known of some users."""

    history: Rows
    log: Rows
    tastes: Array
    """(users, factors): the first stage's vectors."""
    segments: Array


class CandidateFeatures(NamedTuple):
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


def describe(
    facts: ItemFacts, users: Histories, new: Rows, repeats: Rows
) -> tuple[CandidateFeatures, CandidateFeatures]:
    """Both kinds of candidates at once, so that each history is read once."""
    model, pace = facts.model, facts.trends.pace
    rows = softened(users.history.where(users.history.values != 0), model.typical_weight)
    timeline, owners = Timeline.of(rows), rows.owners
    is_last = timeline.later == 0
    of_users = {
        "": np.ones(rows.users, np.float32),
        "/history": _logarithmic(rows.lengths, 1, 1000),
    }
    if pace.half_life and rows.times is not None:
        idle = np.full(rows.users, _YEARS, np.float32)
        idle[owners[is_last]] = pace.now - rows.times[is_last]
        of_users["/idle"] = _logarithmic(idle, _MINUTE, _YEARS)

    views = (rows.values, model.following(rows, timeline), rows.values * is_last)
    shares = [one / (np.bincount(owners, np.abs(one))[owners] + 1e-30) for one in views]
    history = _Runs(np.array(rows.starts)[None], np.array(rows.items))
    both = _Runs(
        np.array([new.starts, repeats.starts + len(new.items)]), np.r_[new.items, repeats.items]
    )
    scores, found = _of_pairs(facts, history, np.array(shares, np.float32), both, users.tastes)
    if facts.trends.extras.shape[0]:
        lifts = facts.trends.lifts(users.segments[np.r_[new.owners, repeats.owners]], both.items)
        found["trending in the user's segment"] = _logarithmic(lifts, 0.05, 20)
    first, second = slice(len(new.items)), slice(len(new.items), None)
    scores[second] += model.repeat_weight * repeats.positive
    found[f"{FIRST_STAGE}/score"] = _logarithmic(scores + 0.01, 0.01, 3)
    of_new, of_repeats = (
        {name: one[own] for name, one in found.items()} for own in (first, second)
    )
    if len(repeats.items):
        of_repeats |= _of_repeats(users.log, repeats, facts)
    return (
        CandidateFeatures(new, scores[first], of_users, of_new),
        CandidateFeatures(repeats, scores[second], of_users, of_repeats),
    )


def _of_pairs(
    facts: ItemFacts, history: "_Runs", shares: Array, offered: "_Runs", tastes: Array
) -> tuple[Array, Features]:
    """The first stage's scores, and how each candidate goes with the user's items.

    `shares` weighs those in three views: all alike, the recent ones most, and the last alone.
    """
    model, pairs = facts.model, len(offered.items)
    own, others = (one._replace(items=facts.numbers.take(one.items)) for one in (history, offered))
    links, steps, cosines = np.zeros((3, 2, pairs), np.float32)
    totals, products = np.zeros((len(model.known), 2), np.float32), np.zeros(pairs, np.float32)
    _link_sums(own, shares[:2], others, model.links, totals, links)
    _link_sums(own, shares[1:], others, model.steps, totals, steps)
    factors, profile = (
        (model.item_factors, facts.inverse_lengths),
        np.empty((2, tastes.shape[1]), np.float32),
    )
    _factor_sums(own, shares[1:], others, tastes, *factors, profile, products, cosines)
    found = {
        f"{FIRST_STAGE}/links": _logarithmic(links[0] + 0.002, 0.002, 3),
        f"{FIRST_STAGE}/recent links": _logarithmic(links[1] + 0.002, 0.002, 3),
        f"{FIRST_STAGE}/factors": _logarithmic(products + 0.01, 0.01, 2),
        **_by_view(FIRST_STAGE, _linear(cosines, -0.1, 1)),
        **_by_view("often taken next", _logarithmic(steps + 5e-4, 5e-4, 0.5)),
    }
    # Effects only add up, and a next step means more where the two items are also alike.
    both = (found[f"{FIRST_STAGE}/last"] - 1) * (found["often taken next/last"] - 1)
    found["often taken next/and alike"] = 1 + np.sqrt(both)
    for name, values in facts.attributes.items():
        profile = np.zeros((values.targets.max(initial=0) + 1, 2), np.float32)
        _value_sums(history, shares[1:], offered, values, profile, cosines)
        found |= _by_view(f"taste in {name}", _linear(cosines, 0, 1))
    return links[1] + products, found


def rows_of(wanted: Rows, among: Rows) -> Array:
    """For each wanted row, the first row of `among` that has its user and its item, or -1."""
    own, other = (one.owners.astype(np.int64) << 32 | one.items for one in (wanted, among))
    places = np.searchsorted(other, own)
    return np.where(np.append(other, -1)[places] == own, places, -1)


def _of_repeats(log: Rows, candidates: Rows, facts: ItemFacts) -> Features:
    """How often and how lately each user has taken these items. An order is one instant's rows."""
    owners, timeline, pace = log.owners, Timeline.of(log), facts.trends.pace
    # Each row of an order counts its share of it, so a running sum counts the orders.
    running = np.r_[0, np.cumsum(1 / timeline.tied[timeline.order])]
    before = running[log.starts]
    orders_ago = np.rint(running[log.starts[owners] + timeline.later] - before[owners])
    orders = np.rint(np.diff(before)).repeat(candidates.lengths)
    opens = log.first_of_repeats()
    firsts, runs = np.flatnonzero(opens), rows_of(candidates, log.where(opens))

    def over_rows(operation: np.ufunc, values: Array) -> Array:
        return operation.reduceat(values, firsts)[runs]

    taken = over_rows(np.add, log.positive.astype(np.float32))
    faded = over_rows(np.add, log.positive * np.exp2(-orders_ago / _ORDERS_HALF_LIFE))
    most = (1 - np.exp2(-orders / _ORDERS_HALF_LIFE)) / (1 - 2 ** (-1 / _ORDERS_HALF_LIFE))
    weights = candidates.values / facts.model.typical_weight
    found = {
        "taken before/times": _logarithmic(taken + 0.5, 0.5, 50),
        "taken before/share": _logarithmic(taken / orders + 0.01, 0.01, 2),
        "taken before/recent share": _logarithmic(faded / most + 0.01, 0.01, 2),
        "taken before/weight": _logarithmic(weights, 0.1, 100),
        "a repeat is due/orders ago": _logarithmic(1 + over_rows(np.minimum, orders_ago), 1, 100),
    }
    if pace.half_life and log.times is not None:
        last, first = (over_rows(end, log.times) for end in (np.maximum, np.minimum))
        since, gaps = pace.now - last, (last - first) / np.maximum(taken - 1, 1)
        found["a repeat is due/since"] = _logarithmic(since, 3600, _YEARS)
        found["a repeat is due/gaps"] = _logarithmic(since / (gaps + 1), 0.05, 20) * (gaps > 0)
    return found


def _by_view(reason: str, places: Array) -> Features:
    return {f"{reason}/recent": places[0], f"{reason}/last": places[1]}


def _linear(values: Array, low: float, high: float) -> Array:
    places = values.astype(np.float32, copy=False) * np.float32((KNOTS - 1) / (high - low))
    places += np.float32(1 - low * (KNOTS - 1) / (high - low))
    return places.clip(1, KNOTS, out=places)


def _logarithmic(values: Array, low: float, high: float) -> Array:
    return _linear(np.log(np.maximum(values, low, dtype=np.float32)), np.log(low), np.log(high))


class _Runs(NamedTuple):
    """Each user's items, of one or more kinds. An item is -1 where the model lacks it."""

    starts: Array
    """(kinds, users + 1)."""
    items: Array


# Each kernel works out two views at once: `weights` is (2, rows), and the result (2, candidates).
# Unsigned places spare numba its test for those that count from the end.


@kernel
def _link_sums(
    history: _Runs, weights: Array, offered: _Runs, links: Links, totals: Array, sums: Array
) -> None:
    """Only the candidates' totals are read, so only those are cleared."""
    for user in range(history.starts.shape[1] - 1):
        for starts in offered.starts:
            for pair in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
                item = np.uint32(max(offered.items[pair], 0))
                totals[item, 0] = totals[item, 1] = 0
        for row in range(history.starts[0, user], history.starts[0, user + 1]):
            source, a, b = history.items[row], weights[0, row], weights[1, row]
            if source >= 0 and a != 0:
                start, stop = np.uint64(links.starts[source]), np.uint64(links.starts[source + 1])
                for link in range(start, stop):
                    target, weight = links.targets[link], links.weights[link]
                    totals[target, 0] += a * weight
                    totals[target, 1] += b * weight
        for starts in offered.starts:
            for pair in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
                if offered.items[pair] >= 0:
                    item = np.uint32(offered.items[pair])
                    sums[0, pair], sums[1, pair] = totals[item, 0], totals[item, 1]


@kernel
def _factor_sums(
    history: _Runs,
    weights: Array,
    offered: _Runs,
    tastes: Array,
    factors: Array,
    inverse_lengths: Array,
    profile: Array,
    products: Array,
    cosines: Array,
) -> None:
    """Each candidate's product with the user's tastes, and its mean cosine with their items."""
    first, second = profile[0], profile[1]
    for user in range(len(tastes)):  # a row that `enumerate` gives is not vectorised
        own = tastes[user]
        for k in range(len(own)):
            first[k] = second[k] = 0
        for row in range(history.starts[0, user], history.starts[0, user + 1]):
            item = np.uint32(max(history.items[row], 0))
            vector, scale = (
                factors[item],
                inverse_lengths[item] * np.float32(history.items[row] >= 0),
            )
            a, b = weights[0, row] * scale, weights[1, row] * scale
            for k in range(len(vector)):
                first[k] += a * vector[k]
                second[k] += b * vector[k]
        for starts in offered.starts:
            for pair in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
                item, known = (
                    np.uint32(max(offered.items[pair], 0)),
                    np.float32(offered.items[pair] >= 0),
                )
                vector, scale = factors[item], inverse_lengths[item] * known
                product = a = b = np.float32(0)
                for k in range(len(vector)):
                    product += vector[k] * own[k]
                    a += vector[k] * first[k]
                    b += vector[k] * second[k]
                products[pair] = product * known
                cosines[0, pair], cosines[1, pair] = a * scale, b * scale


@kernel
def _value_sums(
    history: _Runs, weights: Array, offered: _Runs, values: Links, profile: Array, sums: Array
) -> None:
    """The mean cosine of the items' values. `profile` is (values, 2), and all 0 between users."""
    for user in range(history.starts.shape[1] - 1):
        first, last = history.starts[0, user], history.starts[0, user + 1]
        for row in range(first, last):
            item = history.items[row]
            for entry in range(values.starts[item], values.starts[item + 1]):
                profile[values.targets[entry], 0] += weights[0, row] * values.weights[entry]
                profile[values.targets[entry], 1] += weights[1, row] * values.weights[entry]
        for starts in offered.starts:
            for pair in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
                other, a, b = np.uint64(offered.items[pair]), np.float32(0), np.float32(0)
                at, end = np.uint64(values.starts[other]), values.starts[other + np.uint64(1)]
                while at < np.uint64(end):
                    a += values.weights[at] * profile[values.targets[at], 0]
                    b += values.weights[at] * profile[values.targets[at], 1]
                    at += np.uint64(1)
                sums[0, pair], sums[1, pair] = a, b
        for item in history.items[first:last]:
            for value in values.targets[values.starts[item] : values.starts[item + 1]]:
                profile[value, 0] = profile[value, 1] = 0
