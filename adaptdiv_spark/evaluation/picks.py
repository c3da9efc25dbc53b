"""The settings that `tune` has tried, and the rules that pick one of them.

`scores` is (settings, 2): accuracy and diversity, such that higher is better.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.rerank.settings import Rerank

LEAST_GAIN = 0.01
"""A smaller share of the candidates' diversity is worth no risk to accuracy."""
_SIMPLEST_FIRST = ("none", "quadrant", "fuzzy")
_ROUNDING = 1e-12


class Setting(NamedTuple):
    """With `rerank.max_loss`, each run finds its own λ. Other settings have a fixed one."""

    rerank: Rerank
    exposure: Exposure = Exposure()

    @property
    def family(self) -> str:
        """Its method and adaptation, such as `mmr quadrant`."""
        adaptation = self.rerank.adaptation
        return f"{self.rerank.objective} {'plain' if adaptation == 'none' else adaptation}"

    @property
    def searched_keys(self) -> dict[str, Any]:
        """Those that have an effect."""
        rerank = self.rerank
        optional = {
            "quadrant_weights": rerank.adaptation != "none" and list(rerank.quadrant_weights),
            "novelty_weight": rerank.novelty_weight,
            "length_discount": rerank.length_discount,
            "strength": self.exposure.strength,
        }
        weight = rerank.model_dump(include={"max_loss", "relevance_weight"}, exclude_none=True)
        return weight | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True)
class Trials:
    settings: list[Setting]
    figures: Array
    """(settings, 3): the two `scores`, and `errors`."""

    @property
    def scores(self) -> Array:
        return self.figures[:, :2]

    @property
    def errors(self) -> Array:
        """The standard error of each setting's change in accuracy from the candidates' order."""
        return self.figures[:, 2]

    def __add__(self, other: "Trials") -> "Trials":
        return Trials(self.settings + other.settings, np.vstack([self.figures, other.figures]))

    def by_family(self) -> dict[str, Array]:
        """The rows with a fixed λ of each method and adaptation. The first changes least."""
        names = np.array(["" if one.rerank.max_loss else one.family for one in self.settings])
        return {
            name: np.flatnonzero(names == name) for name in dict.fromkeys(names.tolist()) if name
        }


class ModelTrial(NamedTuple):
    """One model at one point of its grid, by its candidates' own order."""

    model: str
    keys: dict[str, Any]
    """What differs from the config."""
    accuracy: float
    standard_error: float
    """Of the difference from the config's own model."""


@dataclass(frozen=True)
class Findings:
    """What a search found on the validation part."""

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

    def picks(self, tune: Tune, max_loss: float) -> dict[str, int]:
        """By family, a row of `trials`. The pick among all families comes first."""

        def among(rows: Array) -> int:
            scores, errors = self.trials.scores[rows], self.trials.errors[rows]
            return int(rows[pick(scores, errors, self.baseline, tune, max_loss)])

        families = self.trials.by_family()
        picks = {family: among(rows) for family, rows in families.items()}
        if tune.pick == "budget":
            winner = self._unless_own(self._simplest_good(picks, tune), tune, max_loss)
        else:
            winner = among(np.concatenate(list(families.values())))
        first = {self.trials.settings[winner].family: winner}
        return first | picks | first

    def best(self, tune: Tune, max_loss: float) -> int:
        """The row of the pick among all families."""
        return next(iter(self.picks(tune, max_loss).values()))

    def record(self, tune: Tune, max_loss: float) -> dict[str, Any]:
        """Ready for JSON."""

        def named(scores: Array) -> dict[str, float]:
            values = (scores * self.signs).tolist()
            return dict(zip((tune.accuracy, tune.diversity), values, strict=True))

        def point(row: int) -> dict[str, Any]:
            error = {"standard_error": float(self.trials.errors[row])}
            return self.trials.settings[row].searched_keys | named(self.trials.scores[row]) | error

        return {
            "users": self.users,
            "users_with_a_relevant_item": self.tested_users,
            "settings": len(self.trials.settings),
            "models": [trial._asdict() for trial in self.models],
            "candidates": named(self.baseline),
            "picks": {family: point(row) for family, row in self.picks(tune, max_loss).items()},
            "frontiers": {name: list(map(point, rows)) for name, rows in self.frontiers().items()},
        }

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

    def _unless_own(self, searched: int, tune: Tune, max_loss: float) -> int:
        """The config's own re-ranking at this budget stays, where it has one, as its expected loss
        is far steadier than a measured one. It goes if the searched setting is more diverse, or
        if it clearly loses more than the budget."""
        scores, errors = self.trials.scores, self.trials.errors
        for row, setting in enumerate(self.trials.settings):
            if setting.rerank.max_loss == max_loss:
                at_best = scores[row, 0] + tune.caution * errors[row]
                is_beaten = scores[searched, 1] - scores[row, 1] >= LEAST_GAIN * abs(
                    self.baseline[1]
                )
                if at_best >= self.baseline[0] * (1 - max_loss) and not is_beaten:
                    return row
        return searched


def frontier(scores: Array) -> Array:
    """The settings that no other beats, the most accurate first. Of equal ones, the earliest."""
    order = np.lexsort((-scores[:, 1], -scores[:, 0]))
    diversity = scores[order, 1]
    return order[diversity > np.maximum.accumulate(np.r_[-np.inf, diversity])[:-1]]


def pick(scores: Array, errors: Array, baseline: Array, tune: Tune, max_loss: float) -> int:
    """By the config's rule. Row 0 changes least, and `baseline` scores the candidates' order."""
    if tune.pick == "budget":
        # Some of many settings are lucky, so each gets room for its error.
        cautious = np.c_[scores[:, 0] - tune.caution * errors, scores[:, 1]]
        least_accuracy = baseline[0] * (1 - max_loss)
        row = most_diverse_above(cautious, least_accuracy)
        buys_nothing = scores[row, 1] - scores[0, 1] < LEAST_GAIN * abs(baseline[1])
        return 0 if buys_nothing and cautious[0, 0] >= least_accuracy - _ROUNDING else row
    if tune.pick == "harmonic_mean":
        return best_harmonic_mean(scores)
    return best_weighted_mean(scores, 1 if tune.pick == "most_accurate" else tune.accuracy_weight)


def is_clearly_better(point: Array, error: float, simpler: Array, caution: float) -> bool:
    """Whether the `simpler` scores fall short of the point's accuracy, at the point's diversity.

    Between two of them a setting would lie on the line, and beyond them all there is none.
    """
    accuracy, diversity = simpler[frontier(simpler)].T
    rival = np.interp(point[1], diversity, accuracy, right=-np.inf)
    return bool(point[0] - caution * error > rival + _ROUNDING)


def most_diverse_above(scores: Array, least_accuracy: float) -> int:
    """The most accurate setting stands in where none is accurate enough."""
    best = frontier(scores)
    enough = best[scores[best, 0] >= least_accuracy - _ROUNDING]
    return int(enough[-1] if len(enough) else best[0])


def best_weighted_mean(scores: Array, accuracy_weight: float) -> int:
    """Both metrics are first scaled to [0, 1] over the frontier, as their units differ."""
    best = frontier(scores)
    scaled = scores[best] / np.maximum(np.ptp(scores[best], axis=0), 1e-12)
    return int(best[np.argmax(scaled @ [accuracy_weight, 1 - accuracy_weight])])


def best_harmonic_mean(scores: Array) -> int:
    """Of the metrics as they are, as Sidana et al. take it."""
    best = frontier(scores)
    return int(best[np.argmax(scores[best].prod(axis=1) / (scores[best].sum(axis=1) + 1e-300))])
