import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdiv_spark.evaluation.picks import Findings, Setting, Trials, frontier, pick
from adaptdiv_spark.evaluation.setting_search import (
    exposures_of,
    grids_of,
    search,
    with_exposure,
)
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.rerank.settings import Rerank
from benchmarks.studies.search import hypervolume

points = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=25)


@settings(max_examples=50)
@given(points)
def test_the_frontier_and_its_area_are_as_stated(points):
    def beaten(point):
        return any(a >= point[0] and b >= point[1] for a, b in set(points) - {point})

    scores = np.array(points, float)
    best = sorted({point for point in points if not beaten(point)}, reverse=True)
    assert frontier(scores).tolist() == [points.index(point) for point in best]
    squares = {(x, y) for a, b in points for x in range(1, a) for y in range(2, b)}
    assert hypervolume(scores, np.array([1, 2])) == len(squares)


@pytest.mark.parametrize(
    ("keys", "row"),
    [
        ({}, 2),
        ({"max_loss": 0.1}, 3),
        ({"pick": "most_accurate"}, 1),
        ({"pick": "weighted_mean"}, 4),
        ({"pick": "weighted_mean", "accuracy_weight": 0.7}, 3),
        ({"pick": "weighted_mean", "accuracy_weight": 0.05}, 5),
        ({"pick": "harmonic_mean"}, 4),
    ],
)
def test_each_rule_picks_its_setting(keys, row):
    scores = np.array(
        [[0.5, 0.2], [0.51, 0.21], [0.495, 0.3], [0.46, 0.5], [0.42, 0.56], [0.1, 0.6]]
    )
    max_loss = keys.pop("max_loss", 0.01)
    assert pick(scores, np.zeros(6), scores[0], Tune(**keys), max_loss) == row


@pytest.mark.parametrize(("caution", "row"), [(0, 3), (1, 2), (2, 1), (5, 0)])
def test_the_budget_leaves_room_for_each_settings_own_error(caution, row):
    scores = np.array([[0.5, 0.2], [0.499, 0.3], [0.503, 0.4], [0.496, 0.5]])
    errors = np.array([0, 0.001, 0.006, 0.006])
    assert pick(scores, errors, scores[0], Tune(caution=caution), 0.01) == row


def test_a_budget_that_nothing_meets_picks_the_most_accurate():
    assert (
        pick(np.array([[0.1, 0.9], [0.3, 0.1]]), np.zeros(2), np.array([0.5, 0.1]), Tune(), 0.01)
        == 1
    )


def test_a_loss_that_buys_nothing_gives_way_to_no_change():
    scores = np.array([[0.5, 0.8], [0.497, 0.804], [0.4, 0.9]])
    assert pick(scores, np.zeros(3), scores[0], Tune(), 0.01) == 0
    scores[1, 1] = 0.82
    assert pick(scores, np.zeros(3), scores[0], Tune(), 0.01) == 1


@pytest.mark.parametrize(
    ("adapted", "family"),
    [
        ([0.499, 0.33, 0.002], "mmr plain"),  # plain MMR has 0.497 there, which is within error
        ([0.503, 0.33, 0.002], "mmr quadrant"),
        ([0.52, 0.301, 0.002], "mmr plain"),  # hardly more diverse
    ],
)
def test_the_simpler_family_wins_unless_another_is_clearly_better(adapted, family):
    settings = [Setting(Rerank(adaptation=name)) for name in ["quadrant"] * 2 + ["none"] * 3]
    same = [0.5, 0.2, 0]
    figures = np.array([same, adapted, same, [0.5, 0.3, 0.002], [0.49, 0.4, 0.002]])
    outcome = Findings(Trials(settings, figures), figures[0, :2], np.ones(2), 100, 100)
    assert next(iter(outcome.picks(Tune(), 0.01))) == family


@pytest.mark.parametrize(
    ("own", "row"),
    [
        ([0.47, 0.4, 0.005], 2),  # measured above the budget, but within its error
        ([0.45, 0.4, 0.005], 1),
        ([0.49, 0.299, 0.005], 2),
        ([0.49, 0.25, 0.005], 1),
    ],
)
def test_the_configs_own_budget_stays_unless_it_is_broken_or_beaten(own, row):
    reranks = [Rerank(relevance_weight=1), Rerank(relevance_weight=0.5), Rerank(max_loss=0.05)]
    figures = np.array([[0.5, 0.2, 0], [0.49, 0.3, 0.005], own])
    trials = Trials(list(map(Setting, reranks)), figures)
    findings = Findings(trials, figures[0, :2], np.ones(2), 100, 100)
    assert (findings.best(Tune(), 0.05), findings.best(Tune(), 0.01)) == (row, 0)


def test_the_grid_is_the_papers():
    plain, quadrant, _ = grids_of(Tune(methods=["xquad_product"]), Rerank(count=5), Exposure())
    assert (len(plain.points), len(np.unique(quadrant.points, axis=0))) == (21, 21 * 1_771)
    for row in range(0, len(quadrant.points), 997):
        rerank = Rerank(**quadrant.rerank(row).model_dump())
        assert (rerank.objective, rerank.count) == ("xquad_product", 5)
        assert sum(rerank.quadrant_weights) == pytest.approx(1)


def landscape(tried):
    """Each quadrant gives up accuracy at its own rate, and exposure control costs some more."""
    rows = [
        (s.rerank.relevance_weight, s.exposure.strength or 0, *s.rerank.quadrant_weights)
        for s in tried
    ]
    relevance, strength, weights = np.split(np.array(rows), [1, 2], axis=1)
    push = (1 - relevance) * weights / ((1 - relevance) * weights + relevance + 1e-9)
    scores = np.c_[1 - push**2 @ [0.3, 0.2, 0.1, 0.03], push @ [0.2, 0.1, 0.3, 0.2]]
    return np.c_[scores + strength * [-0.1, 0.1], np.zeros(len(rows))]


def test_a_twentieth_of_the_grid_reaches_its_hypervolume():
    grids = grids_of(Tune(methods=["mmr"], adaptations=["quadrant"]), Rerank(), Exposure())
    whole, found = (search(grids, landscape, budget, seed=0) for budget in (np.inf, 1_800))
    assert len(set(found.settings)) == len(found.settings) == 1_800
    worst = whole.scores.min(axis=0)
    assert hypervolume(found.scores, worst) >= 0.99 * hypervolume(whole.scores, worst)
    np.testing.assert_allclose(found.figures, landscape(found.settings))


def test_under_a_cap_only_capped_settings_can_be_picked():
    tune = Tune(step=0.25, diversity="coverage")
    free = search(grids_of(tune, Rerank(), Exposure()), landscape, 150, seed=0)
    capped = with_exposure(free, exposures_of(tune, Exposure(max_share=0.1)), landscape)
    assert {setting.exposure.max_share for setting in capped.settings} == {0.1}
    open_ = with_exposure(free, exposures_of(tune, Exposure()), landscape)
    assert len({setting.exposure.strength for setting in open_.settings}) == 8
