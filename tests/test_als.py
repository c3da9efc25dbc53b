"""The block trainer against the stated objective, and against `pyspark.ml`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.ml.recommendation import ALS

import adaptdiv_spark as adaptdiv
from adaptdiv_spark.models import als
from adaptdiv_spark.models.als import Als
from adaptdiv_spark.models.least_squares import (
    ItemTerms,
    equation_bytes,
    equations,
    solve_equations,
    solve_users,
)
from adaptdiv_spark.synthetic import Shop
from adaptdiv_spark.testing.model_contract import InMemory, clicks, users_of
from adaptdiv_spark.users.history import Users
from tests import formulas
from tests.shop import write_shop
from tests.world import rows_of

TOLERANCE = 2e-4
"""The largest difference in a score, as a share of the largest score."""


def random_histories(random, users=60, items=40):
    def history():
        chosen = random.choice(items, random.integers(1, 25), replace=False)
        return {int(item): float(random.choice([-2, 1, 1, 5, 300])) for item in chosen}

    return [history() for _ in range(users)]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=TOLERANCE * np.abs(expected).max(), rtol=0)


@settings(max_examples=10)
@given(
    seed=st.integers(0, 2**32),
    alpha=st.sampled_from([0, 1, 3]),
    factors=st.sampled_from([32, 5, 70]),
)
def test_both_half_steps_solve_the_stated_equations(seed, alpha, factors):
    random = np.random.default_rng(seed)
    histories = [*random_histories(random), {3: -1.0}, {}]
    trainer = Als(alpha=alpha, regularization=0.1)
    model = trainer.model_of(random.normal(size=(40, factors)), np.ones(40, bool))
    users, items = Users(None, rows_of(histories)), model.item_factors.astype(float)

    expected = np.array([formulas.als_factors(items, history, 0.1, alpha) for history in histories])
    found = model.encode(users).astype(float)
    assert_close(model.score(found), expected @ items.T)

    by_item = [{u: h[item] for u, h in enumerate(histories) if item in h} for item in range(40)]
    ridges = 0.1 * np.array([sum(r > 0 for r in column.values()) for column in by_item])
    terms = model.terms(users.history)
    solutions = solve_users(terms, terms.own_factors(model.item_factors), model.strengths)
    places = terms.items.astype(np.int32)
    sums = equations(ItemTerms.of(terms), places, 40, solutions, factors)
    solved = solve_equations(sums, found.T @ found, ridges)
    stated = np.array([formulas.als_factors(found, c, 0.1, alpha) for c in by_item])
    assert_close(found @ solved.T, found @ stated.T)


@pytest.mark.parametrize("exact_items", [0, 10])
@pytest.mark.parametrize("factors", [3, 40])
def test_steps_along_slopes_lower_the_loss_and_end_at_the_exact_solution(
    exact_items, factors, monkeypatch
):
    monkeypatch.setattr(als, "EQUATION_BYTES", exact_items * equation_bytes(factors))
    weights = np.subtract(*clicks(300))
    weights = weights[:, (weights > 0).any(axis=0)]
    data, likes = InMemory(users_of(weights), weights.shape[1]), weights > 0

    def fit(iterations):
        model = Als(factors=factors, iterations=iterations).fit(data)
        return model.encode(data.everyone).astype(float), model.item_factors.astype(float)

    def loss(users, items):
        sizes = likes.sum(axis=1) @ users**2 + likes.sum(axis=0) @ items**2
        return np.sum((1 + 3 * abs(weights)) * (likes - users @ items.T) ** 2) + 0.3 * sizes.sum()

    assert (np.diff([loss(*fit(iterations)) for iterations in range(1, 7)]) < 0).all()
    users, items = fit(150)
    columns = [{u: r for u, r in enumerate(column) if r} for column in weights.T]
    stated = np.array([formulas.als_factors(users, column, 0.3, 3) for column in columns])
    np.testing.assert_allclose(users @ items.T, users @ stated.T, atol=0.02)


def test_a_half_step_equals_that_of_pyspark_ml(spark):
    histories = random_histories(np.random.default_rng(0))
    rows = [
        (user, item, r) for user, history in enumerate(histories) for item, r in history.items()
    ]
    spark_als = ALS(
        implicitPrefs=True, rank=32, maxIter=1, numUserBlocks=1, numItemBlocks=1, seed=1
    )
    # Its last half-step solves the users from the item factors that it returns.
    fitted = spark_als.fit(
        spark.createDataFrame(pd.DataFrame(rows, columns=["user", "item", "rating"]))
    )
    users, items = (
        np.stack(side.toPandas().sort_values("id")["features"])
        for side in (fitted.userFactors, fitted.itemFactors)
    )
    model = Als(alpha=1, regularization=0.1).model_of(items, np.ones(40, bool))
    assert_close(model.score(model.encode(Users(None, rows_of(histories)))), users @ items.T)


def test_both_trainers_are_as_accurate_on_held_out_rows(spark, tmp_path):
    later = Shop.generate(items=240).later_log(1500, rows_each=20).to_pandas()
    held_out = set(zip(later["userId"], later["offerId"], strict=True))
    precision = {}
    for trainer in ("blocks", "spark_ml"):
        candidates = {"als": {"trainer": trainer, "iterations": 6}, "exclude": "all"}
        config = write_shop(tmp_path, users=1500, candidates=candidates, rerank={"method": "none"})
        with adaptdiv.recommend(spark, config) as result:
            lists = result.lists.where("source = 'model'").toPandas()
        precision[trainer] = np.mean(
            [p in held_out for p in zip(lists["user"], lists["item"], strict=True)]
        )
    assert precision["blocks"] == pytest.approx(precision["spark_ml"], rel=0.03)


@pytest.mark.slow
def test_pyspark_ml_survives_100_iterations_and_leaves_no_checkpoints(spark, tmp_path):
    keys = {"trainer": "spark_ml", "iterations": 100, "factors": 5}
    trained = adaptdiv.train(spark, write_shop(tmp_path, candidates={"als": keys}))
    assert np.isfinite(trained.model.item_factors).all()
    assert trained.model.item_factors.any()
    assert spark.sparkContext.getCheckpointDir() is None
    assert not list(tmp_path.glob("out/_checkpoints*"))
