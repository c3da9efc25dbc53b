import statistics

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdiv_spark.rerank.settings import Rerank
from adaptdiv_spark.users.profiles import Histogram
from tests import formulas
from tests.world import World


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_entropy_equals_scipys(seed):
    world = World.random(seed)
    expected = [
        [
            scipy.stats.entropy(list(formulas.shares(a, p).values()) or [1], base=2)
            for a in world.attributes
        ]
        for p in world.profiles
    ]
    np.testing.assert_allclose(world.reranker(Rerank()).entropy, expected, atol=1e-6)


@pytest.mark.parametrize(
    "keys", [{}, {"adaptation": "fuzzy"}, {"adaptation": "fuzzy", "fuzzy_scale": "minmax"}]
)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), min_profile=st.sampled_from([1, 5, 9, 50]))
def test_weights_equal_the_formulas(keys, seed, min_profile):
    world, rerank = World.random(seed), Rerank(min_profile=min_profile, **keys)
    expected = [formulas.user_weights(a, world.profiles, rerank) for a in world.attributes]
    np.testing.assert_allclose(world.reranker(rerank).weights(rerank).T, expected)


@given(st.lists(st.lists(st.integers(0, 9), max_size=9), min_size=1, max_size=5))
def test_the_median_is_exact_however_users_are_pooled(blocks):
    first, *rest = (Histogram.of(np.array(block, float)) for block in blocks)
    everyone = [value for block in blocks for value in block]
    assert sum(rest, first).median() == (statistics.median(everyone) if everyone else None)
