"""What a search found on the validation part."""

from dataclasses import dataclass
from typing import Any

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tune import Tune
from adaptdiv_spark.tuning.frontier import frontier
from adaptdiv_spark.tuning.grid import family_of
from adaptdiv_spark.tuning.picks import pick
from adaptdiv_spark.tuning.search import Setting, Trials


@dataclass(frozen=True)
class Outcome:
    trials: Trials
    baseline: Array
    """(2,) the scores of the candidates' own order."""
    signs: Array
    """(2,) times a score, the metric itself."""
    users: int
    """The size of the sample."""
    tested_users: int
    """The number that it was drawn from."""

    def frontiers(self) -> dict[str, Array]:
        """By family, its frontier's rows of `trials`."""
        families = self.trials.by_family().items()
        return {family: rows[frontier(self.trials.scores[rows])] for family, rows in families}

    def picks(self, tune: Tune) -> dict[str, int]:
        """By family, a row of `trials`. The pick among all families comes first."""
        scores, errors, baseline = self.trials.scores, self.trials.errors, self.baseline[0]
        winner = pick(scores, errors, baseline, tune)
        picks = {family_of(self.trials.settings[winner].rerank): winner}
        for family, rows in self.trials.by_family().items():
            picks.setdefault(family, int(rows[pick(scores[rows], errors[rows], baseline, tune)]))
        return picks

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
            "candidates": named(self.baseline),
            "picks": {family: point(row) for family, row in self.picks(tune).items()},
            "frontiers": {name: list(map(point, rows)) for name, rows in self.frontiers().items()},
        }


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
