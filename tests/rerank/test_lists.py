import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdiv_spark.rerank import greedy
from adaptdiv_spark.rerank.objectives import UNBOUNDED
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from tests.rerank.stated import OBJECTIVES, assert_as_stated, lists_of
from tests.world import World, random_attribute

seeds = st.integers(0, 2**32)


@pytest.mark.parametrize(("relevance_weight", "expected"), [(0.5, "ACB"), (0.2, "ACD"), (1, "ABC")])
def test_worked_example(relevance_weight, expected):
    world = World([[{"x"}, {"x"}, {"y"}, {"z"}]], [{}], [{0: 1.0, 1: 0.9, 2: 0.8, 3: 0.0}])
    rerank = Rerank(adaptation="none", count=3, relevance_weight=relevance_weight)
    assert lists_of(world, rerank)[0] == [["ABCD".index(letter) for letter in expected]]


@pytest.mark.parametrize("adaptation", ["none", "quadrant", "fuzzy"])
@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda keys: "-".join(keys.values()))
@settings(max_examples=5)
@given(
    seed=seeds,
    relevance_weight=st.sampled_from([0.3, 0, 0.05, 0.7, 1]),
    weights=st.sampled_from([(0.1, 0.1, 0.2, 0.6), (0, 0.5, 0.2, 0.3), (0.4, 0, 0, 0.6)]),
    fuzzy_scale=st.sampled_from(["rank", "minmax"]),
    scaling=st.sampled_from(["minmax", "none"]),
)
def test_lists_equal_the_formulas(
    objective, adaptation, seed, relevance_weight, weights, fuzzy_scale, scaling
):
    rerank = Rerank(
        **objective,
        adaptation=adaptation,
        count=5,
        min_profile=3,
        relevance_weight=relevance_weight,
        quadrant_weights=weights,
        fuzzy_scale=fuzzy_scale,
        scaling=scaling,
    )
    assert_as_stated(World.random(seed), rerank)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda keys: "-".join(keys.values()))
@pytest.mark.parametrize("novelty", [0, 0.2])
@settings(max_examples=2)
@given(seed=seeds, relevance_weight=st.sampled_from([0.3, 0.02, 0.8]), cap=st.integers(0, 1))
def test_late_candidates_are_never_overlooked(objective, novelty, seed, relevance_weight, cap):
    """Pools that are deeper than the window which the loop weighs at first."""
    world = World.random(seed, users=6, items=110, offered=110, depth=100, caps=[0, cap, 0])
    rerank = Rerank(**objective, count=5, relevance_weight=relevance_weight, novelty_weight=novelty)
    assert_as_stated(world, rerank)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda keys: "-".join(keys.values()))
def test_rare_values_with_far_more_holders_than_a_pool_has_items(objective):
    world = World.random(0, users=8, items=90, depth=4, caps=[0, 0, 2])
    world.attributes[2] = random_attribute(np.random.default_rng(0), 90, 100, 70)
    assert_as_stated(world, Rerank(**objective, count=3, relevance_weight=0.05))


@settings(max_examples=10)
@given(seed=seeds)
def test_settings_tried_together_give_the_lists_of_each_alone(seed):
    world = World.random(seed, items=110, offered=110, depth=100, caps=[2, 0, 1])
    reranks = [
        Rerank(**keys, count=6, adaptation=kind)
        for keys in OBJECTIVES
        for kind in ("fuzzy", "none")
    ]
    together = world.reranker(reranks[0]).lists(SettingArrays.of(reranks))
    for number, rerank in enumerate(reranks):
        np.testing.assert_array_equal(
            together.items[:, number], lists_of(world, rerank)[1].items[:, 0]
        )


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda keys: "-".join(keys.values()))
def test_an_objective_without_a_bound_on_its_rise_gives_the_same_lists(objective):
    """So the bound that each objective states is true, and leaving it out is safe."""
    world = World.random(1, users=40, items=300, offered=300, depth=250)
    rerank = Rerank(**objective, count=20, relevance_weight=0.1)
    unbounded = SettingArrays.of([rerank])._replace(most_rise=np.array([UNBOUNDED]))
    found = world.reranker(rerank).lists(unbounded)
    np.testing.assert_array_equal(found.items, lists_of(world, rerank)[1].items)


def test_settings_beyond_what_the_cache_holds_give_the_same_lists(monkeypatch):
    world, reranks = (
        World.random(2),
        [Rerank(relevance_weight=weight) for weight in np.linspace(0, 1, 8)],
    )
    expected = world.reranker(reranks[0]).lists(SettingArrays.of(reranks))
    monkeypatch.setattr(greedy, "CACHED_SIMILARITIES", 300)
    found = world.reranker(reranks[0]).lists(SettingArrays.of(reranks))
    np.testing.assert_array_equal(found.items, expected.items)


@pytest.mark.parametrize("scores", [[-0.1, -0.5, -0.9], [2, 2, 2]])
def test_negative_or_equal_scores_give_a_full_list(scores):
    world = World([[{"x"}] * 3], [{}], [dict(enumerate(scores))])
    found, lists = lists_of(world, Rerank(count=3))
    assert (found, lists.from_model[0, 0]) == ([[0, 1, 2]], 3)
