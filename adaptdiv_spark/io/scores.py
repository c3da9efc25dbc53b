"""Somebody else's scores: whether higher is better, and which of them only bar an item."""

import re

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.cells import words_of
from adaptdiv_spark.io.tables import CandidateTable
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.users.rows import Rows

_HIGHER = re.compile(r"(score|rating|pred|prob|sim|relevance|affinity|confidence).*")
_PLACES = re.compile(r"rank(s|ing)?|rnk|rn|pos|position|place|order|ordinal|slot|rownum(ber)?")
_COSTS = re.compile(r"dist|distances?|loss|cost|error|dissimilarity|l2|euclidean")
_SMALLEST_MASK = 999
_MASK_GAP = 100


def check_direction(name: str, key: str, table: CandidateTable) -> None:
    """Refuse a column whose name says that lower is better, unless the config says which."""
    words = words_of(table.score)
    places = not _named_as_scores(table) and any(map(_PLACES.fullmatch, words))
    if table.lower_is_better is None and (places or any(map(_COSTS.fullmatch, words))):
        raise InputError(_ask_direction(name, key, table))


def doubt_direction(scored: Rows, name: str, key: str, table: CandidateTable, tally: Tally) -> None:
    """Count the users whose scores are 1 to n, or 0 to n - 1: ranks under another name."""
    if table.lower_is_better is not None or _named_as_scores(table):
        return
    lengths = scored.lengths[scored.lengths > 0]
    lowest, highest, total = (
        _of_each_user(combine, scored, scored.values) for combine in (np.fmin, np.fmax, np.add)
    )
    ranked = np.isin(lowest, (0, 1)) & (highest - lowest == lengths - 1)
    ranked &= (2 * total == (lowest + highest) * lengths) & (lengths > 2)
    several = int(np.sum(lengths > 2))
    tally.doubt("ranks", int(ranked.sum()), several, _ask_direction(name, key, table))


def masked(scored: Rows) -> Array:
    """(rows,) bool: placeholders such as -9999 or -1e9 that lie far below the user's other scores.

    Far is a hundred times the size of the others, and a hundred times their range.
    """
    values = scored.values
    if values.min(initial=0) > -_SMALLEST_MASK:
        return np.zeros(len(values), bool)

    def spread(combine: np.ufunc, each: Array) -> Array:
        return np.repeat(_of_each_user(combine, scored, each), scored.lengths[scored.lengths > 0])

    depth = np.maximum(-spread(np.fmin, values), 1)
    at_bottom = values <= -0.999 * depth  # a mask may have been added to the score
    others = np.where(at_bottom, np.nan, values)
    low, high = spread(np.fmin, others), spread(np.fmax, others)
    is_round = (np.abs(np.log10(depth) - np.log10(depth).round()) < 1e-3) | (depth >= 2**15)
    far = depth > _MASK_GAP * np.maximum(high - low, np.abs(low))
    return at_bottom & is_round & far & (depth >= _SMALLEST_MASK)


def _of_each_user(combine: np.ufunc, rows: Rows, values: Array) -> Array:
    """For the users who have rows."""
    return combine.reduceat(values, rows.starts[:-1][rows.lengths > 0])


def _named_as_scores(table: CandidateTable) -> bool:
    return any(map(_HIGHER.fullmatch, words_of(table.score)))


def _ask_direction(name: str, key: str, table: CandidateTable) -> str:
    setting = table.alias(f"{key}.lower_is_better")
    return (
        f"{name}: column {table.score!r} looks like ranks or distances. Set {setting} "
        "to true if the lowest is the best, or else to false."
    )
