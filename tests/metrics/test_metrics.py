import math
from collections import Counter
from itertools import combinations
from statistics import mean

import numpy as np
import pyndeval
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from adaptdiv_spark import metrics
from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.items.attributes import lay_out
from adaptdiv_spark.metrics.formulas import coverage, gini_equity, personalization
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch
from adaptdiv_spark.metrics.results import Joint
from tests import formulas
from tests.world import attribute_of, random_attribute, rows_of

ITEMS, LENGTH = 30, 6
seeds = st.integers(0, 10_000)


def judge(lists, relevant, length, attributes=(), profiles=None, **fields):
    """One list a user. The last item is outside the attributes, as a stranger's can be."""
    padded = np.array([[items + [-1] * (length - len(items))] for items in lists], np.int32)
    laid_out = lay_out([attribute_of(sets) for sets in attributes], ITEMS, seed=0)
    popularity = np.r_[np.arange(ITEMS), 0]
    item_stats = ItemStats(length, laid_out, np.arange(ITEMS + 1) < ITEMS, popularity, **fields)
    profiles, relevant = (
        rows_of([dict.fromkeys(items, 1) for items in users])
        for users in (profiles or [[]] * len(lists), relevant)
    )
    sizes = (padded >= 0).sum(axis=2, dtype=np.int32)
    return ListBatch(item_stats, padded, sizes, np.empty(0), profiles, relevant)


def random_case(seed, **fields):
    random = np.random.default_rng(seed)
    attributes = [random_attribute(random, ITEMS, *shape) for shape in [(5, 2), (90, 6)]]
    lists, relevant, profiles = (
        [random.permutation(among)[: random.integers(0, most + 1)].tolist() for _ in range(8)]
        for among, most in ((ITEMS + 1, LENGTH), (ITEMS + 1, 12), (ITEMS, 7))
    )
    batch = judge(lists, relevant, LENGTH, attributes, profiles, **fields)
    return batch, lists, relevant, profiles, [[*sets, set()] for sets in attributes]


def assert_values(name, batch, stated):
    np.testing.assert_allclose(metrics.per_list(name, batch)[:, 0], stated, atol=1e-6)


def stated_accuracy(items, relevant, k):
    ranks = [rank for rank, item in enumerate(items[:k], 1) if item in relevant]
    precisions = sum(found / rank for found, rank in enumerate(ranks, 1))
    ideal = sum(1 / math.log2(1 + rank) for rank in range(1, min(k, len(relevant)) + 1))
    return {
        "precision": len(ranks) / k,
        "recall": len(ranks) / len(relevant),
        "ndcg": sum(1 / math.log2(1 + rank) for rank in ranks) / ideal,
        "map": precisions / min(k, len(relevant)),
        "map_hits": precisions / len(ranks) if ranks else 0,
        "mrr": 1 / ranks[0] if ranks else 0,
        "hit_rate": float(bool(ranks)),
    }


@settings(max_examples=20)
@given(seed=seeds, k=st.sampled_from([1, 3, LENGTH]))
def test_accuracy_is_as_stated(seed, k):
    batch, lists, relevant, *_ = random_case(seed)
    for name in stated_accuracy([0], [0], 1):
        stated = [
            stated_accuracy(items, wanted, k)[name] if wanted else math.nan
            for items, wanted in zip(lists, relevant, strict=True)
        ]
        assert_values(name if k == LENGTH else f"{name}@{k}", batch, stated)


def test_a_perfect_list_shorter_than_the_relevant_items_has_a_map_of_1():
    assert_values("map", judge([[0, 1]], [[0, 1, 2, 3]], 2), [1])


def test_the_ideal_of_ndcg_holds_every_relevant_item():
    found = metrics.per_list("ndcg", judge([[0, 8, 9], [0, 8, 1]], [[0, 1]] * 2, 3))
    assert found[:, 0] == pytest.approx([0.6131, 0.9197], abs=5e-5)


def alpha_dcg(items, attribute):
    met, total = Counter(), 0
    for rank, item in enumerate(items, 1):
        total += sum(0.5 ** met[value] for value in attribute[item]) / math.log2(1 + rank)
        met.update(attribute[item])
    return total


def ideal_alpha_dcg(attribute):
    picks = []
    for _ in range(LENGTH):
        left = [item for item in range(ITEMS) if item not in picks]
        picks.append(max(left, key=lambda i: (round(alpha_dcg([*picks, i], attribute), 9), i)))
    return alpha_dcg(picks, attribute)


@settings(max_examples=15)
@given(seed=seeds)
def test_diversity_and_novelty_are_as_stated(seed):
    batch, lists, _, profiles, attributes = random_case(seed)
    ideals = [ideal_alpha_dcg(attribute) for attribute in attributes]

    def s_recall(items, _):
        return mean(
            len(set().union(*(a[i] for i in items))) / len(set().union(*a)) for a in attributes
        )

    def alpha_ndcg(items, _):
        return mean(
            alpha_dcg(items, a) / ideal for a, ideal in zip(attributes, ideals, strict=True)
        )

    def epc(items, _):
        return mean(1 - item % ITEMS / (ITEMS - 1) for item in items)

    def miscalibration(items, profile):
        def q(a, value):
            return sum(1 / len(a[i]) for i in items if value in a[i]) / len(items)

        divergences = [
            sum(p * math.log(p / (0.99 * q(a, value) + 0.01 * p)) for value, p in shares.items())
            for a in attributes
            if (shares := formulas.shares(a, profile))
        ]
        return mean(divergences) if divergences else math.nan

    for formula in (s_recall, alpha_ndcg, epc, miscalibration):
        users = zip(lists, profiles, strict=True)
        stated = [formula(items, profile) if items else math.nan for items, profile in users]
        assert_values(formula.__name__, batch, stated)


@settings(max_examples=15)
@given(seed=seeds)
def test_alpha_ndcg_relevant_agrees_with_ndeval(seed):
    batch, lists, relevant, _, attributes = random_case(seed)

    def by_ndeval(items, wanted):
        run = [("user", f"{item:02}", -float(rank)) for rank, item in enumerate(items)]
        scores, name = [], f"alpha-nDCG@{LENGTH}"
        for attribute in attributes:
            if qrels := [("user", str(v), f"{i:02}", 1) for i in wanted for v in attribute[i]]:
                scores.append(pyndeval.ndeval(qrels, run, [name])["user"][name] if run else 0)
        return mean(scores) if scores else math.nan

    assert_values("alpha_ndcg_relevant", batch, list(map(by_ndeval, lists, relevant)))


@settings(max_examples=10)
@given(seed=seeds, discount=st.sampled_from([1, 0.85]))
def test_eild_is_as_stated(seed, discount):
    vectors = np.random.default_rng(seed).normal(size=(ITEMS + 1, 5)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors[ITEMS] = 0
    batch, lists, *_ = random_case(seed, vectors=vectors, eild_discount=discount)

    def eild(items):
        known = {rank: vectors[item] for rank, item in enumerate(items) if item < ITEMS}
        if len(known) < 2:
            return math.nan

        def distance_from(rank):
            others = [other for other in known if other != rank]
            weights = [discount ** (max(1, other - rank) - 1) for other in others]
            return np.average([1 - known[rank] @ known[o] for o in others], weights=weights)

        return np.average(list(map(distance_from, known)), weights=[discount**r for r in known])

    assert_values("eild", batch, list(map(eild, lists)))


@settings(max_examples=10)
@given(seed=seeds)
def test_variety_fit_is_spearmans_correlation_of_two_ilds(seed):
    batch, _, relevant, _, attributes = random_case(seed)
    sims = [formulas.similarities(attribute[:ITEMS]) for attribute in attributes]

    def ild(items):
        known = [item for item in items if item < ITEMS]
        return formulas.ild(known, sims) if len(known) > 1 else math.nan

    by_user = metrics.find("variety_fit").function(batch)[1]
    np.testing.assert_allclose(by_user, list(map(ild, relevant)))

    random = np.random.default_rng(seed)
    later = random.choice([*random.random(40), math.nan], 500)
    listed = 1 - (1 - np.nan_to_num(later)) * random.random(500) / 10
    pooled = add(Joint.of(listed[:99], later[:99]), Joint.of(listed[99:], later[99:]))
    stated = stats.spearmanr(listed, later, nan_policy="omit").statistic
    assert pooled.rank_correlation() == pytest.approx(stated, abs=0.002)


def test_exposure_of_half_the_catalogue():
    exposure = np.array([2, 2, 0, 0])
    assert gini_equity(exposure) == pytest.approx(0.6)
    assert coverage(exposure) == 0.5


def test_personalization_of_three_lists():
    exposure = judge([[0, 1], [0, 2], [3, 4]], [[]] * 3, 2).exposure()[0]
    assert personalization(exposure, 3) == pytest.approx(5 / 6)
    assert math.isnan(personalization(exposure, 1))


@given(st.lists(st.permutations(range(8)).map(lambda items: items[:3]), min_size=2, max_size=9))
@settings(max_examples=20)
def test_personalization_is_the_mean_over_pairs_of_lists(lists):
    stated = 1 - mean(len({*a} & {*b}) / 3 for a, b in combinations(lists, 2))
    exposure = np.bincount(np.ravel(lists))
    assert personalization(exposure, len(lists)) == pytest.approx(stated)


def test_the_tail_is_the_least_popular_four_fifths():
    batch = judge([[23, 24], [0, 29], [28]], [[]] * 3, 2)
    assert metrics.find("long_tail").function(batch.exposure()[0], 3, batch.item_stats) == 2 / 5
