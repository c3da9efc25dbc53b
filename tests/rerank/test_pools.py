import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from adaptdiv_spark.candidates.pools import Pool, Ranking, best_of_rows, best_of_scores
from adaptdiv_spark.candidates.sources import (
    ITEMS_AT_ONCE,
    ModelSource,
    PlacedModel,
    PopularSource,
    RowSource,
)
from adaptdiv_spark.models.als import Als
from adaptdiv_spark.models.baselines import RandomModel
from adaptdiv_spark.models.blend import BlendModel
from adaptdiv_spark.models.graph import GraphModel
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows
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


def random_rows(random, users, items, each):
    chosen = (np.sort(random.choice(items, random.integers(1, each), replace=False)) for _ in users)
    return rows_of([dict.fromkeys(row.tolist(), 1) for row in chosen])


def random_models(random, count):
    """With item vectors of very different lengths, and links of both signs."""
    known = random.random(count) < 0.95
    factors = random.normal(size=(count, 5)) * random.lognormal(-4, 1, (count, 1)) * known[:, None]
    als = Als().model_of(factors, known)
    targets = random.integers(count, size=(count, 1)) + np.arange(0, 30 * 97, 97)
    weights = np.r_[random.normal(0.3, 0.3, targets.size), np.ones(count)].astype(np.float32)
    neighbours = np.r_[targets.ravel() % count, np.arange(count)].astype(np.uint32)
    starts = np.r_[np.arange(count) * 30, 30 * count + np.arange(count + 1)]
    graph = GraphModel(known, starts, neighbours, weights, 1.0, 2.0, 0.4)
    return {
        "als": als,
        "graph": graph,
        "blend": BlendModel(**vars(graph) | vars(als), als_weight=3),
    }


@pytest.mark.parametrize("name", ["als", "graph", "blend"])
@pytest.mark.parametrize("allowed_share", [1, 0.6, 0.002, 0])
def test_the_search_finds_what_scoring_every_item_finds(name, allowed_share):
    random, count, everyone = np.random.default_rng(1), 5 * ITEMS_AT_ONCE, np.arange(40)
    model, numbers = random_models(random, count)[name], np.arange(count, dtype=np.int32)
    eligible, mask = random.random(count) < 0.9, random.random(count) < allowed_share
    users = Users(everyone.astype(np.uint64), random_rows(random, everyone, count, 30))
    users = users.take(np.flatnonzero(model.serves(users)))
    scores, everyone = model.score(model.encode(users)), np.arange(len(users.keys))
    best = scores >= np.partition(scores, -20, axis=1)[:, [-20]]
    barred = best & (random.random(scores.shape) < 0.5) & (scores != 0)
    offered = model.known & eligible & mask & ~barred & ((scores > 0) | (name != "graph"))

    source = ModelSource(PlacedModel(model, numbers, numbers), users, eligible, None)
    pool = source.pool(everyone, Rows.of_pattern(sparse.csr_matrix(barred)), 60, mask)
    for user, size in enumerate(pool.sizes):
        expected, items = -np.sort(-scores[user, offered[user]])[:60], pool.items[user, :size]
        np.testing.assert_allclose(pool.scores[user, :size], expected, atol=1e-5)
        np.testing.assert_allclose(scores[user, items], expected, atol=1e-5)
        assert offered[user, items].all()
        assert len(set(items)) == size


@pytest.mark.parametrize("masked", [False, True])
def test_given_and_popular_scores_are_cut_without_barred_items(masked):
    random, count, everyone = np.random.default_rng(2), 90, np.arange(30)
    popularity, eligible = random.integers(9, size=count), random.random(count) < 0.8
    mask = random.random(count) < 0.5 if masked else None
    given, barred = (random_rows(random, everyone, count, 80) for _ in range(2))
    ranked = np.array(sorted(np.flatnonzero(eligible), key=lambda item: -popularity[item]))
    free = (barred.pattern(count).toarray() == 0) & (mask if masked else True)
    for source, offered in (
        (
            PopularSource(Ranking.of(popularity, eligible), eligible, np.full(30, -1, np.int32)),
            free,
        ),
        (
            RowSource(given.with_values(popularity[given.items]), eligible),
            free & (given.pattern(count).toarray() > 0),
        ),
    ):
        pool = source.pool(everyone, barred, 12, mask)
        for user, size in enumerate(pool.sizes):
            assert pool.items[user, :size].tolist() == ranked[offered[user, ranked]][:12].tolist()


def test_a_segment_is_cut_by_its_own_scores():
    random, count, everyone = np.random.default_rng(3), 60, np.arange(30)
    scores, eligible = random.random(count).astype(np.float32), random.random(count) < 0.8
    extras = sparse.random(3, count, 0.3, "csr", np.float32, random)
    segments, barred = (everyone % 4 - 1).astype(np.int32), random_rows(random, everyone, count, 55)
    source = PopularSource(Ranking.of(scores, eligible, extras), eligible, segments)
    pool = source.pool(everyone, barred, 12)
    own = scores + np.vstack([extras.toarray(), 0 * scores])[segments]
    for user, free in enumerate(eligible & (barred.pattern(count).toarray() == 0)):
        expected = [item for item in np.argsort(-own[user]) if free[item]][:12]
        assert pool.items[user, : pool.sizes[user]].tolist() == expected
