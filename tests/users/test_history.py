import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark.io.records import LogReader
from adaptdiv_spark.io.tables import Interactions
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.users.history import decay, merge_repeats, standing_rows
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


def outcome(keys, values, times=None, earlier=0):
    """The weight of one user's one item, and whether it is disliked, after these rows."""
    settings = Interactions(value="value", time="time", **keys)
    columns = {"user": ["u"] * len(values), "item": ["a"] * len(values), "value": values}
    raw = pa.table(columns | {"time": times or range(len(values))})
    read = LogReader("log", "log", settings, None, False, (-np.inf, np.inf))(raw, Tally())
    rows = Rows(
        np.array([0, len(values)]),
        np.zeros(len(values), np.int32),
        *(read[name].to_numpy() for name in ("value", "positive", "time", "disliked")),
    )
    is_old = np.arange(len(values)) < earlier
    log, disliked = standing_rows(rows.where(~is_old), settings, rows.where(is_old))
    return merge_repeats(log, settings.repeats).values.sum(), len(disliked.items) == 1


LOGARITHM = {"value_scale": "log"}
EVENTS = {
    "event_weights": {"view": 1, "add_to_cart": 3, "buy": 5, "removeFromCart": -1, "hide": -3}
}
EQUAL = {"event_weights": {"keep": 1, "buy": 1}, "undoes": {"drop": "keep"}}


@pytest.mark.parametrize(
    ("keys", "values", "weight", "disliked"),
    [
        ({}, [1, -1], 0, True),
        ({}, [1, 1, -1, 1], 1, False),
        ({"other_weight": 0.5}, [-1, 0], 0, True),
        (LOGARITHM, [400, -1], np.log(400), False),
        (LOGARITHM | {"repeats": "last"}, [3, 400, -1], np.log(400), False),
        (LOGARITHM, [100_000, 7, -100_007], 0, True),
        (LOGARITHM, [2, -2, 3], np.log(4), False),
        (LOGARITHM, [-1], 0, True),
        (EVENTS, ["buy", "add_to_cart", "removeFromCart", "removeFromCart"], 5, False),
        (EVENTS, ["add_to_cart", "view", "add_to_cart", "removeFromCart"], 4, False),
        (EVENTS, ["add_to_cart", "removeFromCart"], 0, False),
        (EVENTS, ["buy", "hide"], -3, True),
        (EVENTS, ["buy", "hide", "view"], 1, True),
        (EVENTS, ["hide", "buy"], 5, False),
        (EVENTS | {"undoes": {}}, ["buy", "removeFromCart"], -1, True),
        (EQUAL, ["buy", "keep", "drop", "drop"], 1, False),
    ],
)
def test_what_dislikes_returns_and_undoings_leave(keys, values, weight, disliked):
    assert outcome(keys, values) == (pytest.approx(weight, rel=1e-5), disliked)


def test_within_an_instant_the_dislike_is_the_later():
    assert outcome({}, [-1, 1], times=[5, 5]) == (0, True)


def test_returns_net_as_a_stack_of_single_units_does():
    random = np.random.default_rng(0)
    for _ in range(150):
        quantities = random.choice([-4, -2, -1, 1, 2, 5], random.integers(1, 8)).tolist()
        earlier, units, disliked = random.integers(len(quantities)), [], False
        for row, quantity in enumerate(quantities):
            units = units + [row] * quantity if quantity > 0 else units[:quantity]
            disliked = not units
        weight = sum(2 * np.log1p(units.count(row)) for row in set(units) if row >= earlier)
        found = outcome(LOGARITHM | {"positive_weight": 2}, quantities, earlier=earlier)
        assert found == (pytest.approx(weight, rel=1e-5), disliked), quantities


@pytest.mark.parametrize(("unit", "ages"), [("days", [3, 0, 1, 1, 0]), ("items", [3, 0, 1, 1, 0])])
def test_weights_halve_with_age(unit, ages):
    days = [[0, 3, 2, 2], [50]]
    history = log_of(*([(i, 8, 1, day * 86_400) for i, day in enumerate(user)] for user in days))
    assert decay(history, 1, unit).values.tolist() == [8 / 2**age for age in ages]


def test_age_in_items_ignores_the_gaps_between_them():
    history = log_of([(0, 8, 1, 0), (1, 8, 1, 1), (2, 8, 1, 1e9)])
    assert decay(history, 1, "items").values.tolist() == [2, 4, 8]
