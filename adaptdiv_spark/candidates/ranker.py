"""The candidates of `ranked`, and the probability of each.

    log odds = log(first stage's score) - 2.5 + the sum of the features' effects

With no effects, the order is that of the first stage. Items that are new to the user and repeats
have effects of their own, and no feature depends on which other items are candidates. So one model
serves under every `exclude` and every rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.features import Described, Features, Histories, ItemFacts, Profiles
from adaptdiv_spark.candidates.pools import Pool, Ranking, best_of_rows, united, without
from adaptdiv_spark.candidates.sources import (
    ModelSource,
    PlacedModel,
    PopularSource,
    Source,
    segments_or_none,
)
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.lazy import lazy
from adaptdiv_spark.models.feedback import bounded
from adaptdiv_spark.models.ranked import KNOTS, RankedModel
from adaptdiv_spark.models.trending import Trends
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

TRENDING_SHARE = 0.3
"""Beside so many candidates of the first stage, this share more come from `trending`."""
_STARTING_LOG_ODDS = -2.5
_SMALL_SCORE = 0.02
_LEAST_FACTOR = 1.2
"""A smaller effect on the odds is not given as a reason."""


def starting_log_odds(scores: Array) -> Array:
    """From the first stage's scores: about their logarithm, but it still rises below 0."""
    return np.arcsinh(scores / np.float32(2 * _SMALL_SCORE)) + np.float32(
        _STARTING_LOG_ODDS + np.log(_SMALL_SCORE)
    )


@dataclass(frozen=True)
class Ranker:
    """The item side of `ranked`."""

    facts: ItemFacts
    eligible: Array
    trending: Ranking
    sources: tuple[str, ...]

    @classmethod
    def of(
        cls,
        placed: PlacedModel,
        trends: Trends,
        attributes: Mapping[str, tuple[sparse.csr_matrix, Any]],
        eligible: Array,
        sources: tuple[str, ...],
    ) -> "Ranker":
        """Each attribute comes as its (items, values) matrix and the values' names."""
        facts = ItemFacts(placed, trends, {name: holds for name, (holds, _) in attributes.items()})
        return cls(facts, eligible, Ranking.of(trends.counts[0], eligible, trends.extras), sources)

    @lazy
    def effects(self) -> list[dict[str, Array]]:
        """For new items and for repeats, each feature's effect at the knots."""
        model = self.facts.model
        assert isinstance(model, RankedModel)
        return [dict(zip(model.features, kind, strict=True)) for kind in model.effects]

    def probabilities(self, described: Described, repeats: bool) -> Rows:
        """The candidates, with these as their values."""
        candidates, effects = described.candidates, self.effects[repeats]
        by_user = _summed(described.of_users, effects, np.zeros(candidates.users, np.float32))
        log_odds = starting_log_odds(described.scores) + by_user.repeat(candidates.lengths)
        log_odds += self._of_items[repeats].take(candidates.items)
        return candidates.with_values(expit(_summed(described.of_pairs, effects, log_odds)))

    def reasons(self, described: Described, repeats: bool) -> list[dict[str, float]]:
        """For each candidate, the factors by which its features raise the odds of a usual one."""
        totals = {"follows the user's items": np.zeros(len(described.scores), np.float32)}
        for name, places in described.features(self.facts).items():
            if reason := name.partition("/")[0]:
                own = totals.setdefault(reason, np.zeros_like(places))
                _summed({name: places}, self.effects[repeats], own)
        totals["follows the user's items"] += starting_log_odds(described.scores)
        totals["follows the user's items"] -= starting_log_odds(np.float32([0.1]))
        names, found = list(totals), []
        for factors in np.exp(list(totals.values())).T:
            main = [place for place in np.argsort(-factors)[:3] if factors[place] >= _LEAST_FACTOR]
            found.append({names[place]: float(factors[place]) for place in main})
        return found

    @lazy
    def _of_items(self) -> list[Array]:
        items = len(self.eligible)
        return [_summed(self.facts.features, e, np.zeros(items, np.float32)) for e in self.effects]


class CandidateRows(NamedTuple):
    """Those of some users. In `new`, a value is the item's place among those of its source."""

    new: Rows
    repeats: Rows


class RankedSource(Source):
    def __init__(
        self,
        ranker: Ranker,
        users: Users,
        log: Rows | None,
        segments: Array | None,
        only_history: bool = False,
    ) -> None:
        """Without the log's own rows, the history stands in for them."""
        self._ranker, self._segments, self._only_history = ranker, segments, only_history
        self._history = bounded(users.history)
        self._log = log if log and len(log.items) else self._history
        self._first_stage = ModelSource(ranker.facts.placed, users, ranker.eligible, None)
        self._trending = PopularSource(
            ranker.trending, ranker.eligible, segments_or_none(segments, len(users.keys))
        )
        self.serves = self._first_stage.serves

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        profiles, pool = self.profiles(users), Pool.empty(users, depth)
        for repeats, rows in enumerate(self.candidates(users, barred, depth, mask)):
            if len(rows.items):
                scored = self._ranker.probabilities(
                    profiles.describe(rows, bool(repeats)), bool(repeats)
                )
                found = best_of_rows(users, scored, depth)
                if pool.sizes.any():
                    pool.merge(np.arange(len(users)), found)
                else:
                    pool = found
        return pool

    def candidates(
        self, users: Array, barred: Rows, depth: int, mask: Array | None
    ) -> CandidateRows:
        """Each source's best among the items that are new to a user, and all of their own."""
        ranker, history, items = self._ranker, self._history.take(users), len(self._ranker.eligible)
        repeats = without(
            history, barred, ranker.eligible if mask is None else ranker.eligible & mask
        )
        if self._only_history:
            return CandidateRows(Rows.empty(len(users)), repeats)
        if len(repeats.items):
            barred = Rows.of_pattern(barred.pattern(items) + repeats.pattern(items))
        first = trending = Pool.empty(users, 1)
        if "blend" in ranker.sources:
            first = self._first_stage.pool(users, barred, depth, mask)
        if "trending" in ranker.sources:
            share = TRENDING_SHARE if "blend" in ranker.sources else 1
            trending = self._trending.pool(users, barred, int(np.ceil(share * depth)), mask)
            # Nothing is known of a user whose history links to nothing: the fill serves them.
            linked = self._first_stage.encoded(users).linked
            trending.sizes[:] = np.count_nonzero(trending.scores > 0, axis=1) * linked
        return CandidateRows(united(first, trending, items), repeats)

    def profiles(self, users: Array) -> Profiles:
        segments = None if self._segments is None else self._segments[users]
        tastes = np.ascontiguousarray(self._first_stage.encoded(users).vectors, np.float32)
        own = Histories(self._history.take(users), self._log.take(users), segments, tastes)
        return Profiles(self._ranker.facts, own)

    def reasons(self, items: Array) -> list[dict[str, float]]:
        """For a source of one user: `Ranker.reasons` for each of these items."""
        if not self.serves.all():
            return [{} for _ in items]
        history, profiles, found = self._history, self.profiles(np.arange(1)), {}
        new = Rows.of_padded(np.setdiff1d(items, history.items).astype(np.int32)[None])
        for rows, repeats in ((new, False), (history.where(np.isin(history.items, items)), True)):
            if len(rows.items):
                reasons = self._ranker.reasons(profiles.describe(rows, repeats), repeats)
                found |= dict(zip(rows.items, reasons, strict=True))
        return [found[item] for item in items]


def _summed(features: Features, effects: dict[str, Array], totals: Array) -> Array:
    """Add the features' effects to the totals. One that the model never saw has none."""
    for name, places in features.items():
        if name in effects:
            _add_effect(places, np.array(effects[name]), totals)
    return totals


@kernel
def _add_effect(places: Array, effect: Array, totals: Array) -> None:
    for row in range(len(places)):
        knot = min(np.uint32(places[row]), np.uint32(KNOTS - 1))
        low, high = effect[knot], effect[knot + np.uint32(1)]
        totals[row] += low + (places[row] - np.float32(knot)) * (high - low)
