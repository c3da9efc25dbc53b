"""The simpler models against slow statements of their formulas."""

import numpy as np
import pytest
from implicit.bpr import BayesianPersonalizedRanking
from scipy import sparse
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from adaptdiv_spark.models.als import Als
from adaptdiv_spark.models.ease import Ease
from adaptdiv_spark.models.feedback import draw_pairs
from adaptdiv_spark.models.papers.item_to_item import BprSlim, ItemKnn
from adaptdiv_spark.models.papers.user_vectors import Bpr, Fm, LightFm, UserVectorModel, descend
from adaptdiv_spark.testing.model_contract import (
    COLD,
    ITEMS,
    InMemory,
    click_data,
    clicks,
    users_of,
)

WEIGHTS, SHOWN = clicks()
LIKES = (WEIGHTS > 0).astype(float)
KEYS = click_data().item_keys
WARM = np.delete(np.arange(ITEMS), COLD)


def scores_of(trainer, users):
    model = trainer.fit(click_data())
    return model.score(model.encode(users))


def test_als_solves_each_users_equation():
    model = Als(factors=5, alpha=2, regularization=0.1).fit(click_data())
    weights = (WEIGHTS - SHOWN)[:10]
    factors = model.item_factors.astype(float)
    for row, solved in zip(weights, model.encode(users_of(weights)), strict=True):
        left = factors.T @ np.diag(1 + 2 * abs(row)) @ factors + 0.1 * sum(row > 0) * np.eye(5)
        right = factors.T @ ((1 + 2 * row) * (row > 0))
        np.testing.assert_allclose(solved, np.linalg.solve(left, right), atol=1e-4)


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    weights = WEIGHTS - SHOWN
    scores = scores_of(Ease(regularization=20), users_of(weights))
    for item in WARM[::7]:
        others = np.arange(ITEMS) != item
        ridge = Ridge(20, fit_intercept=False).fit(LIKES[:, others], LIKES[:, item])
        np.testing.assert_allclose(scores[:, item], ridge.predict(weights[:, others]), atol=1e-5)


def test_item_knn_keeps_each_items_largest_cosines():
    cosines = 1 - cdist(LIKES.T[WARM], LIKES.T[WARM], "cosine") - np.eye(len(WARM))
    votes = scores_of(ItemKnn(neighbours=5), users_of(np.eye(ITEMS)[WARM]))[:, WARM]
    assert ((votes > 1e-6).sum(axis=1) == 5).all()
    np.testing.assert_allclose(votes[votes > 0], cosines[votes > 0], atol=1e-6)
    np.testing.assert_allclose(np.sort(votes)[:, -5:], np.sort(cosines)[:, -5:], atol=1e-6)
    scores = scores_of(ItemKnn(neighbours=5), users_of(WEIGHTS, SHOWN))
    np.testing.assert_allclose(scores[:, WARM], WEIGHTS[:, WARM] @ votes, atol=1e-5)


def test_bpr_slim_takes_the_stated_steps():
    likes = users_of(LIKES[:10]).history
    pairs = draw_pairs(users_of(LIKES[:10]), KEYS, 0, 0)
    expected = np.zeros((ITEMS, ITEMS))
    for user, better, worse in pairs:
        history = np.flatnonzero(LIKES[user])
        root = np.sqrt(len(history))
        margin = sum(expected[k, better] - expected[k, worse] for k in history) / root
        slope = 1 / (1 + np.exp(margin)) / root
        for k in history:
            if k != better:
                expected[k, better] += 0.5 * (slope - 0.1 * expected[k, better])
            expected[k, worse] += 0.5 * (-slope - 0.1 * expected[k, worse])
    weights_into = np.zeros((ITEMS, ITEMS), np.float32)
    BprSlim(learning_rate=0.5, regularization=0.1).descend(weights_into, likes, pairs)
    np.testing.assert_allclose(weights_into.T, expected, atol=1e-5)


@pytest.mark.parametrize("hinge", [False, True])
def test_a_pairwise_step_goes_down_the_stated_loss(hinge):
    def loss(numbers):
        user, better, worse = numbers[:4], numbers[4:9], numbers[9:]  # an item's bias comes last
        margin = np.r_[user, 1] @ (better - worse)
        rounded = 0.5 - margin if margin < 0 else max(1 - margin, 0) ** 2 / 2
        return (rounded if hinge else np.log1p(np.exp(-margin))) + 0.2 * numbers @ numbers / 2

    for numbers in np.random.default_rng(0).normal(0, 0.6, (40, 14)):
        user, items = numbers[None, :4].astype("f"), numbers[4:].reshape(2, 5).astype("f")
        vectors, biases = items[:, :4].copy(), items[:, 4].copy()
        pair = np.array([[0, 0, 1]], np.int32)
        descend(user, vectors, biases, pair, np.float32(0.1), np.float32(0.2), hinge)
        found = np.r_[user[0], np.c_[vectors, biases].ravel()]
        np.testing.assert_allclose(found, numbers - 0.1 * approx_fprime(numbers, loss), atol=1e-5)


def test_bpr_scores_as_implicits_does():
    theirs = BayesianPersonalizedRanking(
        4, 0.05, 0.015, iterations=100, num_threads=1, random_state=0
    )
    theirs.fit(sparse.csr_matrix(LIKES[:, WARM]), show_progress=False)
    ours = scores_of(Bpr(factors=4), users_of(WEIGHTS, SHOWN))[:, WARM]
    assert (
        np.corrcoef(ours.ravel(), (theirs.user_factors @ theirs.item_factors.T).ravel())[0, 1] > 0.9
    )


@pytest.mark.parametrize("shown_share", [0, 0.5, 1])
def test_pairs_set_a_liked_item_against_one_that_is_not(shown_share):
    users, better, worse = draw_pairs(users_of(WEIGHTS, SHOWN), KEYS, shown_share, 0).T
    assert LIKES[users, better].all()
    assert not LIKES[users, worse].any()
    passed_over = SHOWN & (WEIGHTS == 0)
    has_some = passed_over.any(axis=1)[users]
    assert not has_some.all()
    assert passed_over[users, worse][has_some].mean() == pytest.approx(shown_share, abs=0.1)


def test_one_epoch_draws_every_item_about_equally_often():
    likes = np.zeros((30_000, ITEMS))
    likes[:, 0] = 1
    drawn = np.bincount(draw_pairs(users_of(likes), KEYS, 0, 0)[:, 2])[1:]
    assert drawn.std() < 0.15 * drawn.mean()


@pytest.mark.parametrize(
    "trainer", [Fm(shown_share=1), LightFm(loss="logistic", shown_share=1)], ids=["fm", "lightfm"]
)
def test_the_logistic_loss_learns_from_impressions(trainer):
    weights = np.tile([1, 0, 0], (100, 1))
    weights[0] = [0, 1, 1]
    users = users_of(weights, np.array([False, True, False]))
    model = trainer.fit(InMemory(users, 3))
    clicked, passed_over, never_shown = model.score(model.encode(users))[1]
    assert clicked > never_shown > passed_over


def test_stored_users_keep_their_vector_and_new_ones_get_the_regressions():
    random = np.random.default_rng(0)
    item_vectors, biases = random.normal(size=(ITEMS, 4)), random.normal(size=ITEMS)
    means = LIKES @ item_vectors / LIKES.sum(axis=1, keepdims=True)
    user_vectors = means @ random.normal(size=(4, 4)) + 1
    users, known = users_of(WEIGHTS, SHOWN), np.ones(ITEMS, bool)
    model = UserVectorModel.with_biases(known, users, user_vectors, item_vectors, biases)
    expected = user_vectors @ item_vectors.T + biases
    np.testing.assert_allclose(model.score(model.encode(users)), expected, atol=1e-4)
    strangers = users_of(WEIGHTS, SHOWN, salt=1)
    np.testing.assert_allclose(model.score(model.encode(strangers)), expected, atol=0.02)
