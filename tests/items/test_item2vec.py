"""Item2Vec on sequences whose neighbourhoods are known."""

import itertools

import numpy as np
import pytest

from adaptdiv_spark.items.kinds import Item2Vec, count_pairs
from adaptdiv_spark.users.rows import Rows


def sequences_of(items, starts):
    items = np.asarray(items, np.int32).ravel()
    return Rows(np.asarray(starts), items, np.ones(len(items)), np.ones(len(items), bool))


def keys_of(items):
    return np.arange(items, dtype=np.uint64)


def two_groups():
    """Each user meets only items below 20, or only items from 20 to 39."""
    items = (
        np.random.default_rng(0).integers(20, size=(2000, 10)) + np.arange(2000)[:, None] % 2 * 20
    )
    return sequences_of(items, np.arange(0, 20_001, 10))


def assert_groups_lie_apart(vectors):
    cosines = vectors[:40] @ vectors[:40].T
    assert min(cosines[:20, :20].min(), cosines[20:, 20:].min()) > cosines[:20, 20:].max()


def test_items_met_together_lie_together_and_unseen_items_are_zero():
    vectors = Item2Vec().fit(two_groups(), keys_of(42), seed=0)
    assert (vectors.shape, vectors.dtype) == ((42, 20), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1] * 40 + [0, 0], atol=1e-6)
    assert_groups_lie_apart(vectors)


def test_the_end_of_a_very_long_sequence_is_learnt():
    random = np.random.default_rng(0)
    items = np.r_[random.integers(40, 2000, 30_000), random.integers(20, size=5000)]
    items = np.r_[items, random.integers(20, 40, 5000)]
    assert_groups_lie_apart(
        Item2Vec().fit(sequences_of(items, [0, 0, len(items)]), keys_of(2000), seed=0)
    )


def test_an_empty_log_gives_zeros():
    assert not Item2Vec().fit(Rows.empty(2), keys_of(3), seed=0).any()


@pytest.mark.parametrize("window", [1, 3, 7])
def test_pairs_count_by_their_gap_within_a_user(window):
    random, expected = np.random.default_rng(window), np.zeros((8, 8))
    users = [random.integers(8, size=length) for length in (0, 1, 2, 30, 0, 5)]
    for items in users:
        for (place, item), (other_place, other) in itertools.permutations(enumerate(items), 2):
            nearness = max(window + 1 - abs(place - other_place), 0) / window
            expected[item, other] += nearness * (item != other)
    sequences = sequences_of(np.concatenate(users), np.cumsum([0, *map(len, users)]))
    np.testing.assert_allclose(count_pairs(sequences, 8, window).toarray(), expected, rtol=1e-5)


@pytest.mark.parametrize("items", [[0, 1], [0, 0], [0, 1, 2, 0], [0, 1, 2, 3, 2, 3, 2, 3]])
def test_a_tiny_log_gives_unit_vectors_or_none(items):
    sequences = sequences_of(items, np.arange(0, len(items) + 1, 2))
    lengths = np.linalg.norm(Item2Vec().fit(sequences, keys_of(4), seed=0), axis=1)
    assert set(lengths.round(4)) <= {0, 1}


def test_a_new_item_that_renumbers_the_others_leaves_their_cosines():
    random = np.random.default_rng(0)
    popularity = 1 / (np.arange(300) + 5)
    items = random.choice(300, 20_000, p=popularity / popularity.sum())
    starts, keys = np.arange(0, 20_001, 10), keys_of(301)
    before = Item2Vec().fit(sequences_of(items, starts), keys[1:], seed=0)
    longer = sequences_of(np.r_[items + 1, 0], np.r_[starts[:-1], 20_001])
    after = Item2Vec().fit(longer, keys, seed=0)[1:]
    cosines = before @ before.T
    assert cosines.std() > 0.2
    assert np.abs(after @ after.T - cosines).mean() < 0.005
