"""The candidates of `ranked`, and the probability of each.

    log odds = log(first stage's score) - 2.5 + the sum of the features' effects

With no effects, the order is that of the first stage. Items that are new to the user and repeats
have effects of their own, and no feature depends on which other items are candidates. So one model
serves under every `exclude` and every rule.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates.features import (
    FIRST_STAGE,
    CandidateFeatures,
    Features,
    Histories,
    ItemFacts,
    describe,
)
from adaptdiv_spark.candidates.pools import Pool, Ranking, best_of_rows, united, without
from adaptdiv_spark.candidates.settings import Candidates
from adaptdiv_spark.candidates.sources import ModelSource, PlacedModel, PopularSource, Source
from adaptdiv_spark.kernel import kernel
from adaptdiv_spark.models.feedback import bounded
from adaptdiv_spark.models.graph import rarity_vectors
from adaptdiv_spark.models.ranked import KNOTS, RankedModel
from adaptdiv_spark.models.trending import Trends
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

NEW, REPEAT = KINDS = range(2)
TRENDING_SHARE = 0.3
"""Beside so many candidates of the first stage, this share more come from `trending`."""
_STARTING_LOG_ODDS = -2.5
_SMALL_SCORE = 0.02
_USUAL_SCORE = 0.2
_LEAST_FACTOR = 1.2
"""A smaller effect on the odds is not given as a reason."""


def starting_log_odds(scores: Array) -> Array:
    """From the first stage's scores: about their logarithm, but it still rises below 0."""
    offset = np.float32(_STARTING_LOG_ODDS + np.log(_SMALL_SCORE))
    return np.arcsinh(scores / np.float32(2 * _SMALL_SCORE)) + offset


class Ranker:
    """The item side of `ranked`, which all blocks share."""

    def __init__(
        self,
        placed: PlacedModel,
        trends: Trends,
        attributes: Mapping[str, tuple[sparse.csr_matrix, Any]],
        eligible: Array,
        settings: Candidates,
    ) -> None:
        """Each attribute comes as its (items, values) matrix and the values' names."""
        assert isinstance(model := placed.model, RankedModel)
        self.placed, self.eligible = placed, eligible
        self.sources, self.count = settings.ranked.sources, settings.count
        values = {name: rarity_vectors(holds) for name, (holds, _) in attributes.items()}
        self.facts = ItemFacts(model, placed.numbers.astype(np.int32), trends, values)
        self.trending = Ranking.of(trends.counts[0], eligible, trends.extras)
        self._effects = [dict(zip(model.features, kind, strict=True)) for kind in model.effects]
        self._of_items = [self._summed(self.facts.features, kind) for kind in KINDS]

    def probabilities(self, described: CandidateFeatures, kind: int) -> Rows:
        """The candidates, with these as their values."""
        candidates = described.candidates
        log_odds = self._summed(described.of_pairs, kind) + starting_log_odds(described.scores)
        log_odds += self._summed(described.of_users, kind).repeat(candidates.lengths)
        log_odds += self._of_items[kind].take(candidates.items)
        return candidates.with_values(1 / (1 + np.exp(-log_odds)))

    def reasons(self, described: CandidateFeatures, kind: int) -> list[dict[str, float]]:
        """For each candidate, the factors by which its features raise the odds of a usual one."""
        totals = {FIRST_STAGE: np.log(np.maximum(described.scores, _SMALL_SCORE) / _USUAL_SCORE)}
        for name, places in described.features(self.facts).items():
            if reason := name.partition("/")[0]:
                totals[reason] = totals.get(reason, 0) + self._summed({name: places}, kind)
        names, found = list(totals), []
        for factors in np.exp(list(totals.values())).T:
            main = [place for place in np.argsort(-factors)[:3] if factors[place] >= _LEAST_FACTOR]
            found.append({names[place]: float(factors[place]) for place in main})
        return found

    def _summed(self, features: Features, kind: int) -> Array:
        """The sum of the features' effects. One that the model never saw has none."""
        totals = np.zeros_like(next(iter(features.values())))
        for name, places in features.items():
            if name in self._effects[kind]:
                _add_effect(places, np.array(self._effects[kind][name]), totals)
        return totals


class RankedSource(Source):
    def __init__(
        self,
        ranker: Ranker,
        users: Users,
        log: Rows | None,
        segments: Array,
        only_history: bool = False,
    ) -> None:
        """Without the log's own rows, the history stands in for them."""
        self.ranker, self._segments, self._only_history = ranker, segments, only_history
        self._history = bounded(users.history)
        self._log = log if log and len(log.items) else self._history
        self._first_stage = ModelSource(ranker.placed, users, ranker.eligible, None)
        self._trending = PopularSource(ranker.trending, ranker.eligible, segments)
        self.serves = self._first_stage.serves

    def pool(self, users: Array, barred: Rows, depth: int, mask: Array | None = None) -> Pool:
        # The ranker's best few can lie deep among the first stage's, but less so among few items.
        scored_depth = max(depth, self.ranker.count // (1 if mask is None else 3))
        described = self.describe(users, self.candidates(users, barred, scored_depth, mask))
        scored = (self.ranker.probabilities(one, kind) for kind, one in described.items())
        pool, *others = [best_of_rows(users, rows, depth) for rows in scored] or [
            Pool.empty(users, depth)
        ]
        for other in others:
            pool.merge(np.arange(len(users)), other)
        return pool

    def candidates(self, users: Array, barred: Rows, depth: int, mask: Array | None) -> list[Rows]:
        """By kind: each source's best among the items that are new to a user, and all their own.

        A new item's value is its place among those of its source.
        """
        ranker, items = self.ranker, len(self.ranker.eligible)
        offered = ranker.eligible if mask is None else ranker.eligible & mask
        repeats = without(self._history.take(users), barred, offered)
        if self._only_history:
            return [Rows.empty(len(users)), repeats]
        if len(repeats.items):
            barred = Rows.of_pattern(barred.pattern(items) + repeats.pattern(items))
        first = trending = Pool.empty(users, 1)
        if "blend" in ranker.sources:
            first = self._first_stage.pool(users, barred, depth, mask)
        if "trending" in ranker.sources:
            share = TRENDING_SHARE if "blend" in ranker.sources else 1
            trending = self._trending.pool(users, barred, int(np.ceil(share * depth)), mask)
            # Nothing is known of a user whose history links to nothing: the fill serves them.
            linked = self._first_stage.encoded.linked[self._first_stage.rows[users]]
            trending.sizes[:] = np.count_nonzero(trending.scores > 0, axis=1) * linked
        return [united(first, trending, items), repeats]

    def describe(self, users: Array, candidates: list[Rows]) -> dict[int, CandidateFeatures]:
        """By kind, for the kinds that have any."""
        tastes = self._first_stage.encoded.vectors[self._first_stage.rows[users]]
        own = (self._history.take(users), self._log.take(users), tastes, self._segments[users])
        found = describe(self.ranker.facts, Histories(*own), *candidates)
        return {kind: one for kind, one in enumerate(found) if len(one.scores)}

    def reasons(self, items: Array) -> list[dict[str, float]]:
        """For a source of one user: `Ranker.reasons` for each of these items."""
        history, found = self._history, dict[int, dict[str, float]]()
        new = Rows.of_padded(np.setdiff1d(items, history.items).astype(np.int32)[None])
        candidates = [new, history.where(np.isin(history.items, items))]
        for kind, described in (
            self.describe(np.arange(1), candidates).items() if self.serves[0] else ()
        ):
            found |= zip(candidates[kind].items, self.ranker.reasons(described, kind), strict=True)
        return [found.get(item, {}) for item in items]


@kernel
def _add_effect(places: Array, effect: Array, totals: Array) -> None:
    """Linear interpolation between knots, as a sum of ramps, which needs no look-ups."""
    for row in range(len(places)):
        place, total = places[row], effect[0]
        for knot in range(KNOTS):
            ramp = place - np.float32(knot)
            ramp = ramp if ramp > 0 else np.float32(0)
            total += (ramp if ramp < 1 else np.float32(1)) * (effect[knot + 1] - effect[knot])
        totals[row] += total
