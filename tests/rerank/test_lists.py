from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from tests import formulas
from tests.world import World, random_attribute

OBJECTIVES = [
    {"method": "none"},
    {"method": "mmr"},
    {"method": "mmr", "redundancy": "max"},
    {"method": "xquad"},
    {"method": "xquad", "redundancy": "product"},
    {"method": "dpp"},
    {"method": "calibrated"},
]
seeds = st.integers(0, 2**32)


def lists_of(world, rerank):
    lists = world.reranker(rerank).lists(SettingArrays.of([rerank]))
    return [items[items >= 0].tolist() for items in lists.items[:, 0]], lists


def stated_lists(world, rerank):
    """Each user's list and how many of its items are candidates, by the formulas."""
    attributes, profiles, popularity = world.attributes, world.profiles, world.popularity
    sims = [formulas.similarities(attribute) for attribute in attributes]
    importance = np.array(world.importance or [1] * len(attributes), float)
    weights = np.array([formulas.user_weights(a, profiles, rerank) for a in attributes]).T
    bonus = rerank.novelty_weight * (1 - popularity / max(popularity.max(), 1))
    everyone = [item for profile in profiles for item in profile]
    for user, history in enumerate(world.histories):
        own = {"all": history, "positive": profiles[user], "none": []}[world.exclude]
        barred = {*own, *world.ineligible, *(world.blocked[user] if world.blocked else [])}

        def fits(item, picks, barred=barred):
            capped = [(a, cap) for a, cap in zip(attributes, world.caps or [], strict=False) if cap]
            full = any(sum(f in a[p] for p in picks) >= cap for a, cap in capped for f in a[item])
            return not (full or item in barred or item in picks)

        variety = partial(
            formulas.variety,
            rerank=rerank,
            attributes=attributes,
            sims=sims,
            weights=weights[user] * importance / importance.mean(),
            interests=[formulas.shares(a, profiles[user] or everyone) for a in attributes],
        )
        classed = [len(profile) for profile in profiles if len(profile) >= rerank.min_profile]
        shortness = (
            np.median(classed) / len(profiles[user]) if len(profiles[user]) in classed else 1
        )
        extend = partial(
            formulas.greedy,
            discount=shortness**rerank.length_discount,
            rerank=rerank,
            depth=world.depth,
            variety_of=variety,
            bonus=bonus,
            fits=fits,
        )
        from_model = extend([], world.candidates[user], scaled=rerank.scaling == "minmax")
        yield extend(from_model, dict(enumerate(popularity))), len(from_model), sims


def assert_as_stated(world, rerank):
    found, lists = lists_of(world, rerank)
    for user, (expected, from_model, sims) in enumerate(stated_lists(world, rerank)):
        assert found[user] == expected
        assert lists.from_model[user, 0] == from_model
        scores = [world.candidates[user][item] for item in expected[:from_model]]
        assert lists.scores[user, 0, :from_model].tolist() == scores
        if len(expected) > 1:
            assert lists.ild(len(sims))[user, 0] == pytest.approx(formulas.ild(expected, sims))


@pytest.mark.parametrize(("relevance_weight", "expected"), [(0.5, "ACB"), (0.2, "ACD"), (1, "ABC")])
def test_worked_example(relevance_weight, expected):
    world = World([[{"x"}, {"x"}, {"y"}, {"z"}]], [{}], [{0: 1.0, 1: 0.9, 2: 0.8, 3: 0.0}])
    rerank = Rerank(adaptation="none", count=3, relevance_weight=relevance_weight)
    assert lists_of(world, rerank)[0] == [["ABCD".index(letter) for letter in expected]]


@pytest.mark.parametrize("adaptation", ["none", "quadrant", "fuzzy"])
@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda keys: "-".join(keys.values()))
@settings(max_examples=8)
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
@settings(max_examples=4)
@given(seed=seeds, relevance_weight=st.sampled_from([0.3, 0.02, 0.8]), cap=st.integers(0, 1))
def test_late_candidates_are_never_overlooked(objective, seed, relevance_weight, cap):
    """Pools that are deeper than the window which the loop weighs at first."""
    world = World.random(seed, users=6, items=110, offered=110, depth=100, caps=[0, cap, 0])
    rerank = Rerank(**objective, count=5, relevance_weight=relevance_weight, novelty_weight=0.2)
    assert_as_stated(world, rerank)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda keys: "-".join(keys.values()))
def test_rare_values_with_far_more_holders_than_a_pool_has_items(objective):
    world = World.random(0, users=8, items=90, depth=4, caps=[0, 0, 2])
    world.attributes[2] = random_attribute(np.random.default_rng(0), 90, 100, 70)
    assert_as_stated(world, Rerank(**objective, count=3, relevance_weight=0.05))


def world_with_rules(seed, caps, exclude):
    random = np.random.default_rng(seed)
    return World.random(
        seed,
        depth=7,
        caps=caps,
        exclude=exclude,
        importance=[2, 0, 0.5],
        ineligible=set(random.integers(0, 45, 8).tolist()),
        blocked=[set(random.integers(0, 45, 6).tolist()) for _ in range(10)],
    )


rules = {
    "seed": seeds,
    "objective": st.sampled_from(OBJECTIVES),
    "caps": st.lists(st.integers(0, 2), min_size=3, max_size=3),
    "exclude": st.sampled_from(["all", "positive", "none"]),
}


@settings(max_examples=40)
@given(**rules)
def test_rules_novelty_and_importance_combine_as_stated(seed, objective, caps, exclude):
    rerank = Rerank(**objective, count=7, min_profile=3, novelty_weight=0.1, length_discount=0.5)
    assert_as_stated(world_with_rules(seed, caps, exclude), rerank)


@settings(max_examples=100)
@given(**rules)
def test_no_rule_is_broken_and_a_list_is_short_only_if_it_must_be(seed, objective, caps, exclude):
    world, rerank = world_with_rules(seed, caps, exclude), Rerank(**objective, count=7)
    prices = np.random.default_rng(seed).random((1, 45))
    priced = SettingArrays.of([rerank])._replace(prices=prices, noise=np.array([0.05]))
    for user, row in enumerate(world.reranker(rerank).lists(priced).items[:, 0]):
        own = {"all": world.histories[user], "positive": world.profiles[user], "none": []}[exclude]

        def is_allowed(items, barred=frozenset({*own, *world.ineligible, *world.blocked[user]})):
            counts = [Counter(f for item in items for f in a[item]) for a in world.attributes]
            over = any(
                0 < cap < max(c.values(), default=0) for c, cap in zip(counts, caps, strict=True)
            )
            return not over and len(set(items) - barred) == len(items)

        items = row[row >= 0].tolist()
        assert is_allowed(items)
        assert len(items) == 7 or not any(is_allowed([*items, item]) for item in range(45))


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


@pytest.mark.parametrize("scores", [[-0.1, -0.5, -0.9], [2, 2, 2]])
def test_negative_or_equal_scores_give_a_full_list(scores):
    world = World([[{"x"}] * 3], [{}], [dict(enumerate(scores))])
    found, lists = lists_of(world, Rerank(count=3))
    assert (found, lists.from_model[0, 0]) == ([[0, 1, 2]], 3)
