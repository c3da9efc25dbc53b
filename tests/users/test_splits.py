import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdiv_spark.arrays import starts_of
from adaptdiv_spark.dataset.splitting import first_of_each_user, kept_count
from adaptdiv_spark.users.grouping import Part
from adaptdiv_spark.users.profiles import SECONDS_A_WEEK, LogStatistics
from adaptdiv_spark.users.rows import Rows

rows = st.tuples(st.integers(0, 5), st.integers(0, 3), st.booleans())
logs = st.lists(st.lists(rows, max_size=40), min_size=1, max_size=5)


def part_of(users):
    """From each user's (item, time, positive) rows."""
    items, times, positive = np.array(sum(users, []), int).reshape(-1, 3).T
    starts = starts_of(np.array([len(user) for user in users]))
    columns = (items.astype(np.int32), positive.astype(np.float32), positive > 0, times * 1.0)
    return Part(pa.array(list("abcdef")), Rows(starts, *columns))


def split(users, share, timed=True, seed=0):
    """Each user's kept and held rows, sorted."""
    keys = np.arange(len(users), dtype=np.uint64)
    kept = iter(first_of_each_user(keys, part_of(users), share, seed, timed))
    marked = [[(row, next(kept)) for row in user] for user in users]
    return [[sorted(r for r, k in user if k == side) for side in (True, False)] for user in marked]


@settings(max_examples=60)
@given(logs, st.integers(1, 9))
def test_each_user_keeps_their_first_rows_rounded_down(users, tenths):
    for user, (kept, held) in zip(users, split(users, tenths / 10), strict=True):
        assert len(kept) == len(user) * (10 - tenths) // 10
        assert all(early[1] <= late[1] for early in kept for late in held)


@settings(max_examples=30)
@given(logs, st.booleans())
def test_the_order_of_the_rows_has_no_say(users, timed):
    assert split(users, 0.3, timed) == split([user[::-1] for user in users], 0.3, timed)


def test_ties_in_time_fall_evenly_and_by_the_seed():
    users = [[(item, 0, True) for item in range(6)]] * 600
    held = [item for _, rows in split(users, 0.5) for item, *_ in rows]
    assert np.all(np.abs(np.bincount(held) - 300) < 50)
    assert split(users, 0.5) != split(users, 0.5, seed=1)


def test_a_random_split_ignores_time():
    users = [[(item, item, True) for item in range(6)]] * 100
    assert {item for _, rows in split(users, 0.1, timed=False) for item, *_ in rows} == {*range(6)}


def test_floating_point_costs_no_row():
    assert kept_count(np.array([10, 9, 1]), 0.9).tolist() == [1, 0, 0]


def test_statistics_count_users_by_rows_and_by_week():
    week = SECONDS_A_WEEK
    users = [[(0, 0, True), (1, 5, True), (2, 3 * week, True)], [], [(0, 0, False)], [(0, 9, True)]]
    found = [
        dict(zip(h.values, h.counts, strict=True)) for h in LogStatistics.of(part_of(users).rows)
    ]
    assert found == [{1: 2, 3: 1}, {0: 1, 1: 1, 3: 1}, {0: 3, 3: 1}, {0: 2, 3: 1}]
