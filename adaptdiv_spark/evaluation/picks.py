"""The rules that pick one setting. Each takes `scores`, as `frontier` does, and gives a row.

Pareto frontiers. `scores` is (settings, 2): accuracy and diversity, and higher is better.
"""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.evaluation.settings import Tune


def frontier(scores: Array) -> Array:
    """The settings that no other beats, the most accurate first. Of equal ones, the earliest."""
    order = np.lexsort((-scores[:, 1], -scores[:, 0]))
    diversity = scores[order, 1]
    return order[diversity > np.maximum.accumulate(np.r_[-np.inf, diversity])[:-1]]


def hypervolume(scores: Array, reference: Array) -> float:
    """The area above `reference` that some setting beats."""
    accuracy, diversity = np.maximum(scores[frontier(scores)] - reference, 0).T
    return float(accuracy @ np.diff(diversity, prepend=0))


LEAST_GAIN = 0.01
"""A smaller share of the candidates' diversity is worth no risk to accuracy."""

_ROUNDING = 1e-12


def pick(scores: Array, errors: Array, baseline: Array, tune: Tune) -> int:
    """By the config's rule. Row 0 changes least, and `baseline` scores the candidates' order."""
    if tune.pick == "budget":
        cautious, least_accuracy = _budget(scores, errors, baseline[0], tune)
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


def can_keep_budget(scores: Array, errors: Array, baseline: float, tune: Tune) -> bool:
    cautious, least_accuracy = _budget(scores, errors, baseline, tune)
    return bool(cautious[:, 0].max() >= least_accuracy - _ROUNDING)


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


def _budget(scores: Array, errors: Array, baseline: float, tune: Tune) -> tuple[Array, float]:
    """The scores with room for error, as some settings are lucky, and the accuracy to keep."""
    cautious = np.c_[scores[:, 0] - tune.caution * errors, scores[:, 1]]
    return cautious, baseline * (1 - tune.max_loss)
