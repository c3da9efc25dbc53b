"""RecNet's scorer, loss and diversity term against slow statements of them."""

import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import expit
from scipy.stats import entropy

from adaptdiv_spark.models.papers import recnet, recnet_training
from adaptdiv_spark.models.papers.recnet import RecNet, RecNetModel
from adaptdiv_spark.models.papers.recnet_training import EPSILON, LossSettings, Network
from adaptdiv_spark.testing.model_contract import click_data

RANDOM = np.random.default_rng(0)
NETWORK = Network(
    *(RANDOM.normal(size=shape).astype(np.float32) for shape in [(5, 3), (7, 3), (4, 3), 4, 4])
)


def slow_score(user, item):
    product = NETWORK.user_vectors[user] * NETWORK.item_vectors[item]
    return NETWORK.output @ np.maximum(NETWORK.hidden @ product + NETWORK.biases, 0)


def slow_divergence(lists):
    shares = abs(lists) + EPSILON  # scipy's entropy scales them to a sum of 1
    return np.mean([entropy(*pair) for one in shares for pair in itertools.permutations(one, 2)])


@pytest.mark.parametrize("activations", [1, 60, 10_000])
def test_scores_are_the_networks_however_many_are_made_at_once(activations, monkeypatch):
    monkeypatch.setattr(recnet, "_ACTIVATIONS_AT_ONCE", activations)
    model = RecNetModel(np.ones(7, bool), keys=None, fold_in=None, **NETWORK._asdict())
    expected = [[slow_score(user, item) for item in range(7)] for user in range(5)]
    np.testing.assert_allclose(model.score(NETWORK.user_vectors), expected, atol=1e-5)


def test_the_loss_is_the_sum_of_its_four_terms():
    pairs, expected = np.array([[0, 1, 2], [3, 6, 0], [4, 2, 5]]), []
    for user, better, worse in pairs:
        own, (above, below) = NETWORK.user_vectors[user], NETWORK.item_vectors[[better, worse]]
        top = sorted(range(7), key=lambda item: -slow_score(user, item))[:3]
        expected.append(
            -np.log(expit(slow_score(user, better) - slow_score(user, worse)))
            - np.log(expit(own @ (above - below)))
            + 0.1 * (own @ own + above @ above + below @ below)
            - 0.7 * slow_divergence(NETWORK.item_vectors[None, top])
        )
    loss = jax.jit(recnet_training.loss, static_argnums=2)(
        NETWORK, pairs, LossSettings(0.1, -0.7, 3)
    )
    assert float(loss) == pytest.approx(np.mean(expected), rel=1e-5)


def test_the_divergences_gradient_matches_finite_differences():
    lists = np.random.default_rng(1).normal(size=(2, 4, 3))
    expected = approx_fprime(lists.ravel(), lambda flat: slow_divergence(flat.reshape(2, 4, 3)))
    gradient = jax.jit(jax.grad(recnet_training.divergence))(lists)
    np.testing.assert_allclose(gradient.ravel(), expected, rtol=1e-3, atol=1e-5)


def test_a_negative_beta_spreads_the_top_lists():
    data, divergences = click_data(), []
    for beta in (-1, 0, 1):
        model = RecNet(beta=beta, epochs=3).fit(data)
        scores = model.score(model.encode(data.everyone)[:6])
        top = np.argsort(np.where(model.known, -scores, np.inf))[:, :10]
        divergences.append(slow_divergence(model.item_vectors[top]))
    assert divergences[0] > divergences[1] > divergences[2]
