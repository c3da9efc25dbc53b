from dataclasses import replace

import numpy as np
import pytest

from adaptdiv_spark.users.history import cancel_disliked, decay, merge_repeats
from adaptdiv_spark.users.rows import Rows


def log_of(*users):
    """From a list of (item, weight, positive, time) for each user."""
    items, weights, positive, times = zip(*(row for user in users for row in user), strict=True)
    starts = np.cumsum([0, *map(len, users)])
    columns = np.int32(items), np.float32(weights), np.array(positive, bool), np.float64(times)
    return Rows(starts, *columns)


LOG = log_of(
    [(0, 5, 1, 10), (0, -2, 0, 30), (0, 5, 1, 20), (1, -2, 0, 5), (1, -2, 0, 6)],
    [],
    [(1, 5, 1, 7), (1, -2, 0, 7)],
)


def test_repeats_add_up_but_negative_weights_never_cancel_a_positive_row():
    history = merge_repeats(LOG, "sum")
    assert history.starts.tolist() == [0, 2, 2, 3]
    assert history.items.tolist() == [0, 1, 1]
    assert history.values.tolist() == [10, -4, 5]
    assert history.positive.tolist() == [True, False, True]
    assert history.times.tolist() == [30, 6, 7]


def test_last_keeps_the_latest_row_and_of_one_instant_the_heaviest():
    history = merge_repeats(LOG, "last")
    assert history.values.tolist() == [-2, -2, 5]
    assert history.positive.tolist() == [False, False, True]


def test_a_dislike_cancels_what_came_before_it_or_at_the_same_time():
    returned = [(0, 5, 1, 1), (0, -1, 0, 2)]
    bought_again = [(1, 5, 1, 1), (1, -1, 0, 2), (1, 3, 1, 3)]
    same_day_then_shown = [(2, -1, 0, 1), (2, 5, 1, 1), (2, 2, 0, 9)]
    log = log_of([*returned, *bought_again, *same_day_then_shown], [(2, 5, 1, 0)])

    timed = merge_repeats(cancel_disliked(log, log.values < 0), "sum")
    untimed = merge_repeats(cancel_disliked(replace(log, times=None), log.values < 0), "sum")

    assert timed.values.tolist() == [-1, 3, -1, 5]
    assert timed.positive.tolist() == [False, True, False, True]
    assert untimed.values.tolist() == [-1, -1, -1, 5]


@pytest.mark.parametrize(("unit", "ages"), [("days", [3, 0, 1, 1, 0]), ("items", [3, 0, 1, 1, 0])])
def test_weights_halve_with_age(unit, ages):
    days = [[0, 3, 2, 2], [50]]
    history = log_of(*([(i, 8, 1, day * 86_400) for i, day in enumerate(user)] for user in days))
    assert decay(history, 1, unit).values.tolist() == [8 / 2**age for age in ages]


def test_age_in_items_ignores_the_gaps_between_them():
    history = log_of([(0, 8, 1, 0), (1, 8, 1, 1), (2, 8, 1, 1e9)])
    assert decay(history, 1, "items").values.tolist() == [2, 4, 8]
