"""What a search found on the validation part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.evaluation.picks import LEAST_GAIN, frontier, is_clearly_better, pick
from adaptdiv_spark.evaluation.setting_search import Setting, Trials, family_of
from adaptdiv_spark.evaluation.settings import Tune

_SIMPLEST_FIRST = ("none", "quadrant", "fuzzy")


class ModelTrial(NamedTuple):
    """One model at one point of its grid, by its candidates' own order."""

    model: str
    keys: dict[str, Any]
    """What differs from the config."""
    accuracy: float
    standard_error: float
    """Of the difference from the config's own model."""


@dataclass(frozen=True)
class Outcome:
    trials: Trials
    baseline: Array
    """(2,) the scores of the candidates' own order."""
    signs: Array
    """(2,) +1, or -1 where lower is better. score * sign is the metric."""
    users: int
    """The size of the sample."""
    tested_users: int
    """The number that it was drawn from."""
    models: Sequence[ModelTrial] = ()
    """The chosen one first. Empty where there was no choice."""

    def frontiers(self) -> dict[str, Array]:
        """By family, its frontier's rows of `trials`."""
        families = self.trials.by_family().items()
        return {family: rows[frontier(self.trials.scores[rows])] for family, rows in families}

    def picks(self, tune: Tune) -> dict[str, int]:
        """By family, a row of `trials`. The pick among all families comes first."""
        families = self.trials.by_family()
        picks = {family: self._pick(rows, tune) for family, rows in families.items()}
        if tune.pick == "budget":
            winner = self._simplest_good(picks, tune)
        else:
            winner = self._pick(np.concatenate(list(families.values())), tune)
        first = {family_of(self.trials.settings[winner].rerank): winner}
        return first | picks | first

    def record(self, tune: Tune) -> dict[str, Any]:
        """Ready for JSON."""

        def named(scores: Array) -> dict[str, float]:
            values = (scores * self.signs).tolist()
            return dict(zip((tune.accuracy, tune.diversity), values, strict=True))

        def point(row: int) -> dict[str, Any]:
            error = {"standard_error": float(self.trials.errors[row])}
            return keys_of(self.trials.settings[row]) | named(self.trials.scores[row]) | error

        return {
            "users": self.users,
            "users_with_a_relevant_item": self.tested_users,
            "settings": len(self.trials.settings),
            "models": [trial._asdict() for trial in self.models],
            "candidates": named(self.baseline),
            "picks": {family: point(row) for family, row in self.picks(tune).items()},
            "frontiers": {name: list(map(point, rows)) for name, rows in self.frontiers().items()},
        }

    def _pick(self, rows: Array, tune: Tune) -> int:
        scores, errors = self.trials.scores[rows], self.trials.errors[rows]
        return int(rows[pick(scores, errors, self.baseline, tune)])

    def _simplest_good(self, picks: dict[str, int], tune: Tune) -> int:
        """A later family wins only with more diversity, at a clearly lower cost."""
        scores, errors, families = self.trials.scores, self.trials.errors, self.trials.by_family()
        adaptations = {f: self.trials.settings[row].rerank.adaptation for f, row in picks.items()}
        winner, *others = sorted(picks, key=lambda f: _SIMPLEST_FIRST.index(adaptations[f]))
        for family in others:
            row, simpler = picks[family], scores[families[winner]]
            gain = scores[row, 1] - scores[picks[winner], 1]
            if gain >= LEAST_GAIN * abs(self.baseline[1]) and is_clearly_better(
                scores[row], errors[row], simpler, tune.caution
            ):
                winner = family
        return picks[winner]


def keys_of(setting: Setting) -> dict[str, Any]:
    """The searched keys that have an effect."""
    rerank = setting.rerank
    optional = {
        "quadrant_weights": rerank.adaptation != "none" and list(rerank.quadrant_weights),
        "novelty_weight": rerank.novelty_weight,
        "length_discount": rerank.length_discount,
        "strength": setting.exposure.strength,
    }
    return {"relevance_weight": rerank.relevance_weight} | {k: v for k, v in optional.items() if v}
