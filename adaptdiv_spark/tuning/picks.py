"""The rules that pick one setting. Each takes `scores`, as `frontier` does, and gives a row."""

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.tune import Tune
from adaptdiv_spark.tuning.frontier import frontier

_ROUNDING = 1e-12


def pick(scores: Array, errors: Array, baseline: float, tune: Tune) -> int:
    """By the config's rule. `baseline` is the accuracy of the candidates' own order."""
    if tune.pick == "budget":
        return most_diverse_above(*_budget(scores, errors, baseline, tune))
    if tune.pick == "harmonic_mean":
        return best_harmonic_mean(scores)
    return best_weighted_mean(scores, 1 if tune.pick == "most_accurate" else tune.accuracy_weight)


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
