import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from adaptdiv_spark.rerank.pools import best_of_rows, best_of_scores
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
    for pool in (
        best_of_scores(users, scores, items, depth),
        best_of_rows(users, rows_of(open_), depth),
    ):
        for user, offered in enumerate(open_):
            expected = sorted(offered, key=lambda item: (-offered[item], item))[:depth]
            size = pool.sizes[user]
            assert pool.items[user, :size].tolist() == expected
            assert pool.scores[user, :size].tolist() == [offered[item] for item in expected]
