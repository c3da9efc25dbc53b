"""RankALS against its loss, written out over every user and pair of items."""

import itertools

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.optimize import approx_fprime

from adaptdiv_spark.models.papers.rank_als import DistanceForm, RankAls
from adaptdiv_spark.testing.model_contract import InMemory, unit_vectors, users_of

USERS, ITEMS, FACTORS = 20, 9, 3
WEIGHTS = np.random.default_rng(0).choice([0, 0, 0, 1, 3], (USERS, ITEMS))
WEIGHTS[np.arange(USERS), np.arange(USERS) % ITEMS] = 1
EMBEDDINGS = unit_vectors(ITEMS).astype(float)
DISTANCES = 1 - EMBEDDINGS @ EMBEDDINGS.T
LAPLACIAN = np.diag(DISTANCES.sum(axis=1)) - DISTANCES
DATA = InMemory(users_of(WEIGHTS), ITEMS, embeddings=EMBEDDINGS)

TERMS = list(itertools.product(["dq", "lap_dq", "plap_dq"], ["min", "max"]))
SETTINGS = [
    ("none", "max", 0),
    *((*term, 0.9) for term in TERMS),
    ("dq", "max", 20),
    ("lap_dq", "min", 20),
    ("plap_dq", "min", 20),
]


def trainer_of(regularizer, direction, strength, **settings):
    term = {"regularizer": regularizer, "direction": direction, "strength": strength}
    return RankAls(factors=FACTORS, regularization=0.05, **term, **settings)


def fit(trainer, data=DATA):
    model = trainer.fit(data)
    return model.encode(DATA.everyone).astype(float), model.item_factors.astype(float)


def term_of(regularizer, users, items):
    items = items - items.mean(axis=0)
    if regularizer == "plap_dq":
        return np.trace(users @ items.T @ LAPLACIAN @ items @ users.T) / USERS
    return np.trace(items.T @ (DISTANCES if regularizer == "dq" else LAPLACIAN) @ items)


def loss_of(trainer, users, items):
    errors = users @ items.T - (WEIGHTS > 0)
    shares = WEIGHTS / WEIGHTS.sum(axis=1, keepdims=True)
    loss = sum(
        shares[u, i] * (errors[u, i] - errors[u, j]) ** 2 / (USERS * ITEMS)
        for u, i, j in np.ndindex(USERS, ITEMS, ITEMS)
    )
    loss += trainer.regularization * (np.sum(users**2) / USERS + np.sum(items**2) / ITEMS)
    if trainer.regularizer == "none":
        return loss
    bound = DistanceForm.of(EMBEDDINGS, trainer.regularizer != "dq").bound
    scale = (1 if trainer.regularizer == "plap_dq" else trainer.regularization) / (ITEMS * bound)
    sign = {"min": 1, "max": -1}[trainer.direction]
    return loss + sign * trainer.strength * scale * term_of(trainer.regularizer, users, items)


def gradient_of(function, at):
    return approx_fprime(at.ravel(), lambda x: function(x.reshape(at.shape))).reshape(at.shape)


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_the_loss_falls_at_every_step(setting):
    trainers = [trainer_of(*setting, iterations=count) for count in range(1, 9)]
    losses = [loss_of(trainer, *fit(trainer)) for trainer in trainers]
    assert (np.diff(losses) < 0).all()


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_training_ends_where_the_loss_is_flat(setting):
    trainer = trainer_of(*setting, iterations=300)
    users, items = fit(trainer)
    assert abs(users @ items.T).max() > 0.01
    assert abs(gradient_of(lambda users: loss_of(trainer, users, items), users)).max() < 1e-5
    assert abs(gradient_of(lambda items: loss_of(trainer, users, items), items)).max() < 1e-4


@pytest.mark.parametrize("regularizer", ["dq", "lap_dq", "plap_dq"])
def test_a_terms_gradient_matches_finite_differences(regularizer):
    random = np.random.default_rng(1)
    users, items = random.normal(size=(USERS, FACTORS)), random.normal(size=(ITEMS, FACTORS))
    items -= items.mean(axis=0)
    gradient = 2 * DistanceForm.of(EMBEDDINGS, regularizer != "dq").times(items)
    if regularizer == "plap_dq":
        gradient = gradient @ users.T @ users / USERS
    expected = gradient_of(lambda items: term_of(regularizer, users, items), items)
    np.testing.assert_allclose(gradient, expected, atol=1e-3)


@pytest.mark.parametrize(("matrix", "laplacian"), [(DISTANCES, False), (LAPLACIAN, True)])
def test_the_bound_covers_every_eigenvalue(matrix, laplacian):
    centring = np.eye(ITEMS) - 1 / ITEMS
    largest = abs(np.linalg.eigvalsh(centring @ matrix @ centring)).max()
    assert largest - 1e-6 <= DistanceForm.of(EMBEDDINGS, laplacian).bound < 2 * largest


@pytest.mark.parametrize("regularizer", ["dq", "lap_dq", "plap_dq"])
def test_the_direction_moves_the_term_its_way(regularizer):
    low, plain, high = (
        term_of(regularizer, *fit(trainer_of(*setting, iterations=30)))
        for setting in [(regularizer, "min", 0.5), ("none", "min", 0), (regularizer, "max", 0.5)]
    )
    assert low < plain < high


@pytest.mark.parametrize("term", [("dq", "min"), ("lap_dq", "max"), ("plap_dq", "max")], ids=str)
def test_a_strength_that_could_leave_the_loss_without_a_minimum_is_refused(term):
    with pytest.raises(ValidationError, match="strength must be below 1"):
        trainer_of(*term, 1)


def test_blocks_and_users_without_a_click_change_nothing():
    trainer = trainer_of("plap_dq", "max", 0.5)
    users, items = fit(trainer)
    more = users_of(np.r_[WEIGHTS, -np.eye(ITEMS)])
    other_users, other_items = fit(trainer, InMemory(more, ITEMS, embeddings=EMBEDDINGS, blocks=7))
    np.testing.assert_allclose(other_users @ other_items.T, users @ items.T, atol=1e-3)
