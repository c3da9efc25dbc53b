import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adaptdiv_spark.models.baselines import RandomModel
from adaptdiv_spark.rerank.pools import Pool, best_of_rows, best_of_scores
from adaptdiv_spark.rerank.sources import ITEMS_AT_ONCE, ModelSource, PlacedModel
from adaptdiv_spark.users.history import Users
from tests.world import rows_of


@given(
    seed=st.integers(0, 2**32),
    columns=st.sampled_from([1, 7, 64, 65, 500, 3755, 20_001]),
    depth=st.sampled_from([1, 10, 200, 1000]),
    decimals=st.sampled_from([0, 1, 6]),
    barred=st.sampled_from([0, 0.3, 0.99, 1]),
)
def test_the_cut_is_a_stable_sort_without_barred_items(seed, columns, depth, decimals, barred):
    random = np.random.default_rng(seed)
    scores = np.round(random.normal(size=(3, columns)), decimals).astype(np.float32)  # has -0.0
    scores[random.random(scores.shape) < barred] = -np.inf
    open_ = [{i: s for i, s in enumerate(row.tolist()) if s > -np.inf} for row in scores]
    users, items = np.arange(3), np.arange(columns, dtype=np.int32)
    merged = Pool.empty(users, depth)
    for first in reversed(range(0, columns, 400)):
        some = slice(first, first + 400)
        found = best_of_scores(users, scores[:, some].copy(), items[some], depth, merged.floors())
        merged.merge(users, found)
    rows = rows_of(open_)
    rows = rows.with_values(rows.values.astype(float))
    shuffled = rows.with_values(rows.values.astype(np.float32)).sorted_by(
        random.random(len(rows.items))
    )
    for pool in (
        merged,
        best_of_scores(users, scores, items, depth),
        best_of_rows(users, rows, depth),
        best_of_rows(users, shuffled, depth),
    ):
        for user, offered in enumerate(open_):
            expected = sorted(offered, key=lambda item: (-offered[item], item))[:depth]
            size = pool.sizes[user]
            assert pool.items[user, :size].tolist() == expected
            assert pool.scores[user, :size].tolist() == [offered[item] for item in expected]


@pytest.mark.parametrize("only_some", [False, True])
def test_a_catalogue_of_several_strips_is_cut_as_one(only_some):
    random, count = np.random.default_rng(0), 2 * ITEMS_AT_ONCE + 5
    model, numbers = RandomModel(np.ones(count, bool), 0), np.arange(count, dtype=np.int32)
    eligible, barred, shown = random.random(count) < 0.7, *(random.random((2, 3, count)) < 0.3)
    barred_rows, history = (
        rows_of([dict.fromkeys(np.flatnonzero(row), 1) for row in flags])
        for flags in (barred, shown)
    )
    users = Users(np.arange(3, dtype=np.uint64), history)
    placed = PlacedModel(model, numbers, numbers)
    source = ModelSource(placed, users, eligible, history if only_some else None)

    offered = eligible & ~barred & (shown | (not only_some))
    scores = np.where(offered, model.score(model.encode(users)), -np.inf)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :50]
    np.testing.assert_array_equal(source.pool(np.arange(3), barred_rows, 50).items, expected)
