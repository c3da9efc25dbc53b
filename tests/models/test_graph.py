"""`graph` and `blend` against plain statements of what they compute."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from adaptdiv_spark.candidates.sources import PlacedModel
from adaptdiv_spark.models import graph, links
from adaptdiv_spark.models.blend import Blend
from adaptdiv_spark.models.graph import Graph, LogShape, Pairing, Timeline, count_pairs
from adaptdiv_spark.models.links import Links
from adaptdiv_spark.testing.model_contract import InMemory, click_data, scores_of, users_of


def dense(found, columns):
    cells = (found.weights, found.targets.astype(int), found.starts)
    return sparse.csr_matrix(cells, (len(found.starts) - 1, columns)).toarray()


def random_log(seed, users=25, items=12, instants=6):
    random = np.random.default_rng(seed)
    weights = random.choice([0, 0, 0, -1, 1, 1, 4], (users, items))
    weights[0] = 1
    return weights, random.integers(instants, size=weights.shape)


def ages_of(times):
    return np.array([np.sum(times > time) + (np.sum(times == time) - 1) / 2 for time in times])


def walks(users=400, items=60, length=6):
    """(weights, times): each user goes round a ring of items, from a random start."""
    weights, times = np.zeros((2, users, items))
    for user, start in enumerate(np.random.default_rng(0).integers(items, size=users)):
        steps = (start + np.arange(length)) % items
        weights[user, steps], times[user, steps] = 1, np.arange(length)
    return weights, times


@settings(max_examples=30)
@given(seed=st.integers(0, 2**32), cap=st.integers(0, 10))
def test_sums_and_products_keep_each_rows_strongest(seed, cap):
    # Whole numbers tie and cancel.
    left, right = np.random.default_rng(seed).choice([0, 0, -2, -1, 1, 2], (2, 9, 9))
    one, other = (Links.of(sparse.csr_matrix(matrix)) for matrix in (left, right))
    caps, square = np.full(9, cap, np.int32), (left @ right) * (1 - np.eye(9))
    np.testing.assert_array_equal(dense(links.product(one, other, 9), 9), left @ right)
    for found, whole in (
        (dense(links.added(one, other, caps), 9), left + right),
        (dense(links.product(one, other, 9, caps), 9), square),
    ):
        assert ((found == whole) | (found == 0)).all()
        expected = -np.sort(-abs(whole)) * (np.arange(9) < cap)
        np.testing.assert_array_equal(-np.sort(-abs(found)), expected)


def test_a_timeline_counts_later_and_tied_rows():
    weights, times = random_log(0, items=200, instants=90)
    history = users_of(weights, times=times).history
    timeline = Timeline.of(history)
    for first, last in zip(history.starts[:-1], history.starts[1:], strict=True):
        own = history.times[first:last]
        assert history.times[timeline.order[first:last]].tolist() == sorted(own, reverse=True)
        np.testing.assert_array_equal(timeline.ages[first:last], ages_of(own))


@pytest.mark.parametrize(("instants", "backward"), [(1, 0.3), (4, 0.3), (99, 0.3), (99, 0)])
def test_pairs_count_by_their_distance_in_time(instants, backward):
    weights, times = random_log(1, instants=instants)
    expected = np.zeros((12, 12))
    for row, when in zip(weights, times, strict=True):
        items = np.flatnonzero(row > 0)
        ages = dict(zip(items, ages_of(when[items]), strict=True))
        for source, target in ((j, i) for j in items for i in items if i != j):
            if gap := ages[source] - ages[target]:
                expected[source, target] += 0.8 ** (abs(gap) - 1) * (1 if gap > 0 else backward)
            else:
                tied = np.sum(when[items] == when[source])
                expected[source, target] += (1 + backward) / 2 * np.sqrt(2 / tied)
    data, scales = InMemory(users_of(weights, times=times), 12), np.arange(1, 13, dtype=np.float32)
    pairing = Pairing(data.item_keys, scales, np.full(12, 12, np.int32), 0.8, backward)
    found = dense(data.sum(count_pairs, pairing).counts, 12)
    np.testing.assert_allclose(found, expected * scales, rtol=1e-5)


def test_links_and_scores_follow_the_stated_formula():
    weights, times = random_log(2)
    users, tags = users_of(weights, times=times), np.random.default_rng(0).random((12, 4)) < 0.5
    data = InMemory(users, 12, sparse.csr_matrix(tags, dtype=np.float32))
    model = Graph(recency=1.5).fit(data)

    pairing = Pairing(data.item_keys, np.ones(12, np.float32), np.full(12, 12, np.int32), 0.8, 0.25)
    counts, popularity = dense(data.sum(count_pairs, pairing).counts, 12), (weights > 0).sum(axis=0)
    vectors = tags * np.log1p(12 / tags.sum(axis=0))
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    direct = counts * (1 + 1.5 * vectors @ vectors.T)
    direct /= np.outer((popularity + 10) ** 0.8, (popularity + 10) ** 0.3)
    paths = direct @ direct * (1 - np.eye(12))
    stated = direct + 0.3 * paths * (direct.max(axis=1) / paths.max(axis=1))[:, None]
    stated /= np.average(stated.max(axis=1), weights=popularity)
    np.testing.assert_allclose(dense(model.links, 12)[:12], stated, rtol=1e-3)

    typical = np.exp(np.log(weights[weights > 0]).mean())
    for row, when, found in zip(weights, times, scores_of(model, users), strict=True):
        items = np.flatnonzero(row)
        strengths = np.sign(row[items]) * np.log2(1 + abs(row[items]) / typical)
        follows = strengths * (1 + ages_of(when[items]) / 3) ** -1.5
        expected = follows @ stated[items] / abs(follows).sum()
        later = (when[items] > when[items, None]).sum(axis=1)
        expected[items] += 0.4 * np.maximum(strengths, 0) * (1 + later) ** -0.2
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("trainer", [Graph(), Blend(factors=8)], ids=["graph", "blend"])
def test_the_next_step_comes_first_and_is_explained_by_the_latest(trainer):
    weights, times = walks()
    users = users_of(weights, times=times)
    model, latest = trainer.fit(InMemory(users, 60)), times.argmax(axis=1)
    best = np.where(weights == 0, scores_of(model, users), -np.inf).argmax(axis=1)
    assert np.mean(best == (latest + 1) % 60) > 0.95
    placed = PlacedModel(model, *np.tile(np.arange(60, dtype=np.int32), (2, 1)))
    [reasons] = placed.reasons(users.take(np.array([0])), best[:1], count=2)
    assert reasons.tolist() == [latest[0], (latest[0] - 1) % 60]


def test_recency_follows_how_much_order_tells():
    weights, times = walks()
    shuffled = np.random.default_rng(0).random(times.shape)
    shapes = [
        LogShape.of(InMemory(users_of(weights, times=when), 60)) for when in (times, shuffled)
    ]
    assert [shape.recency for shape in shapes] == [2, 0.5]


def test_rows_of_one_instant_give_the_same_scores_however_items_are_numbered():
    weights, times = random_log(3, users=40, items=150, instants=2)
    order = np.random.default_rng(0).permutation(150)
    data, renumbered = (
        InMemory(users_of(weights[:, items], times=times[:, items]), 150)
        for items in (slice(None), order)
    )
    renumbered.item_keys = data.item_keys[order]
    one, other = (scores_of(Graph(neighbours=9).fit(d), d.everyone) for d in (data, renumbered))
    np.testing.assert_allclose(one[:, order], other, atol=1e-4)


@pytest.mark.parametrize("trainer", [Graph(), Blend(factors=8)], ids=["graph", "blend"])
def test_one_bot_changes_few_picks(trainer):
    weights, times = walks(1500, 3000, 8)
    users, picks = users_of(weights, times=times), []
    bot = (np.full((1, 3000), 1e6), np.random.default_rng(1).permutation(3000)[None])
    for log in (users, users_of(np.r_[weights, bot[0]], times=np.r_[times, bot[1]])):
        scores = scores_of(trainer.fit(InMemory(log, 3000)), users)
        picks.append(np.where(weights == 0, scores, -np.inf).argmax(axis=1))
    distances = [
        np.minimum(steps := (pick - times.argmax(axis=1)) % 3000, 3000 - steps) for pick in picks
    ]
    near_before, near_after = (np.mean(distance < 16) for distance in distances)
    assert near_after > near_before - 0.01 > 0.9


def test_links_past_the_budget_are_taken_from_rare_items(monkeypatch):
    caps = graph.link_caps(np.r_[np.full(1000, 5000), np.ones(4_999_000, int)], 200, 2**24)
    assert caps.sum() <= 2**24
    assert (caps[0], caps[-1]) == (200, 3)
    monkeypatch.setattr(graph, "MAX_LINKS", 300)
    assert 60 <= len(Graph().fit_links(click_data()).targets) <= 300


def test_ease_joins_only_a_log_without_order():
    weights, times = walks()
    for when, joins in ((None, True), (0 * times, True), (times, False)):
        data = InMemory(users_of(weights, times=when), 60)
        with_ease, without = (Blend(ease_items=n, factors=2).fit(data).weights for n in (60, 0))
        assert np.array_equal(with_ease, without) != joins
