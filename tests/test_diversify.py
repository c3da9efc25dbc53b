"""The one-line call: scores in, lists out, in the caller's kind of table."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from chispa import assert_df_equality
from pandas.testing import assert_frame_equal

import adaptdiv_spark as adaptdiv
from adaptdiv_spark.synthetic import Shop

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROOT = Path(__file__).parents[1]
GENRE = {"genre": {"column": "genre"}}
FILMS = pd.DataFrame({"item": list("ABCDE"), "genre": list("xxyzw")})
SCORES = pd.DataFrame({"user": 7, "item": list("ABCD"), "score": [1.0, 0.9, 0.8, 0.0]})


def shop(users=200, items=60, offered=20):
    random = np.random.default_rng(0)
    chosen = random.random((users, items)).argsort(axis=1)

    def table(columns):
        return pd.DataFrame(
            {"user": np.arange(users).repeat(columns.shape[1]), "item": columns.ravel()}
        )

    scores = table(chosen[:, :offered]).assign(score=random.random(users * offered))
    history = table(chosen[:, offered - 2 : offered + 10]).sample(frac=0.7, random_state=0)
    return (
        scores,
        pd.DataFrame({"item": range(items), "genre": random.choice(list("abcd"), items)}),
        history,
    )


@pytest.mark.parametrize(("weight", "expected"), [(0.5, "ACB"), (0.2, "ACD"), (1, "ABC")])
def test_without_a_history_it_is_plain_mmr(weight, expected):
    sections = {"rerank": {"relevance_weight": weight}, "exposure": {"strength": 0}}
    lists = adaptdiv.diversify(SCORES, FILMS, GENRE, count=3, **sections)
    scores = SCORES.set_index("item")["score"][list(expected)].tolist()
    assert lists.to_dict("list") == {
        "user": [7] * 3,
        "item": list(expected),
        "rank": [1, 2, 3],
        "score": scores,
    }


def test_lists_hold_only_candidates_and_no_item_of_the_history():
    history = pd.DataFrame({"user": [7, 8], "item": ["A", "E"]})
    lists = adaptdiv.diversify(SCORES, FILMS, GENRE, history)
    assert (set(lists["user"]), sorted(lists["item"])) == ({7}, ["B", "C", "D"])


def test_a_history_sets_each_users_variety():
    scores, films, history = shop()
    keys = {"rerank": {"quadrant_weights": [0, 1, 0, 1]}, "exposure": {"strength": 0}}
    lists = adaptdiv.diversify(scores, films, GENRE, history, 4, **keys)

    unseen = scores.merge(history, how="left", indicator=True).query("_merge == 'left_only'")
    own_order = (
        unseen.sort_values("score", ascending=False)
        .groupby("user")["item"]
        .agg(lambda i: list(i)[:4])
    )
    changed = lists.groupby("user")["item"].agg(list) != own_order
    genres = history.merge(films).groupby("user")["genre"]
    entropy = genres.agg(lambda g: -(lambda p: p @ np.log2(p))(g.value_counts(normalize=True)))
    entropy = entropy[genres.size() >= 5].round(6)
    assert not changed[entropy.index[entropy < entropy.median()]].any()
    assert changed[entropy.index[entropy >= entropy.median()]].mean() > 0.5


def test_arrow_other_names_and_any_order_give_the_same_lists():
    scores, films, history = shop()
    expected = adaptdiv.diversify(scores, films, GENRE, history)
    names = {"user": "customer", "item": "sku", "score": "p"}
    tables = [
        pa.table(t.sample(frac=1, random_state=1).rename(columns=names))
        for t in (scores, films, history)
    ]
    found = adaptdiv.diversify(*tables[:2], GENRE, tables[2], **names)
    assert_frame_equal(found.to_pandas(), expected)
    assert expected["user"].is_monotonic_increasing


@pytest.mark.contract
def test_the_output_of_recommend_for_all_users_gives_a_dataframe(spark):
    from pyspark.sql import functions as F

    scores, films, _ = shop(users=20)
    pair = F.struct(
        F.col("item").cast("int").alias("item"), F.col("score").cast("float").alias("rating")
    )
    nested = (
        spark.createDataFrame(scores)
        .groupBy("user")
        .agg(F.collect_list(pair).alias("recommendations"))
    )

    lists = adaptdiv.diversify(nested, films, GENRE)

    expected = adaptdiv.diversify(
        scores.astype({"item": "int32", "score": "float32"}), films, GENRE
    )
    assert_df_equality(lists, spark.createDataFrame(expected, lists.schema), ignore_row_order=True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((SCORES, FILMS), "attributes="),
        ((SCORES.drop(columns="score"), FILMS, GENRE), "no column 'score'"),
        ((SCORES, FILMS.assign(item=range(5)), GENRE), "No item id"),
        (("scores.csv", FILMS, GENRE), "Pass a pandas, Arrow or Spark table"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(adaptdiv.InputError, match=words):
        adaptdiv.diversify(*arguments)


@pytest.mark.parametrize("weight", [0.35, 0.8])
def test_scores_that_nearly_tie_at_the_top_are_still_varied(weight):
    """A classifier's probabilities do. The least price then moves many lists at once."""
    items = Shop.generate().catalogue.to_pandas().rename(columns={"offerId": "item"})
    random, shape = np.random.default_rng(0), (20_000, 200)
    offered = random.geometric(0.15, shape).cumsum(axis=1).ravel()
    scores = pd.DataFrame(
        {
            "user": np.arange(shape[0]).repeat(shape[1]),
            "item": items["item"].to_numpy()[offered],
            "score": 1 / (1 + np.exp(5 - 12 * random.random(offered.size))),
        }
    )
    attributes = {n: {"column": n, "separator": "|"} for n in ("category", "brand", "keywords")}
    brands = items.set_index("item")["brand"]

    def brands_a_list(**rerank):
        lists = adaptdiv.diversify(scores, items, attributes, rerank=rerank)
        return lists["item"].map(brands).groupby(lists["user"]).nunique().mean()

    assert brands_a_list(relevance_weight=weight) > brands_a_list(method="none") + 0.1


def test_ranks_are_refused_until_the_call_says_that_lower_is_better():
    ranks = SCORES.assign(rank=[4, 3, 2, 1])
    with pytest.raises(adaptdiv.InputError, match="^`candidates`: .* Set `lower_is_better` to"):
        adaptdiv.diversify(ranks, FILMS, GENRE, score="rank")
    lists = adaptdiv.diversify(ranks, FILMS, GENRE, count=2, score="rank", lower_is_better=True)
    assert list(lists["item"]) == ["D", "C"]


def test_an_error_names_the_argument_to_change():
    with pytest.raises(adaptdiv.InputError) as raised:
        adaptdiv.diversify(SCORES, FILMS, GENRE, SCORES[["item"]])
    assert str(raised.value) == (
        "`history` has no column 'user'. Its columns are 'item'. Set `user` to one of them."
    )


def warnings_of(*arguments, **keys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adaptdiv.diversify(*arguments, **keys)
    assert {warning.filename for warning in caught} <= {__file__}
    return " ".join(str(warning.message) for warning in caught)


def test_it_warns_of_what_is_left_out_and_else_is_silent():
    scores, films, _ = shop(users=10)
    assert warnings_of(scores, films, GENRE) == ""
    outside = scores["item"].lt(5).sum()
    assert f"`candidates`: {outside} outside the catalogue" in warnings_of(scores, films[5:], GENRE)
    scores.loc[scores["user"] < 3, "score"] = None
    said = warnings_of(scores, films, GENRE)
    assert ("60 no score" in said, "7 got one" in said) == (True, True)


@pytest.mark.parametrize(
    "cells",
    [
        ["Action|War", "War|Action|Drama", "Comedy", "Horror"],
        ["['Action', 'War']", "['War', 'Action']", "['Comedy']", "['Horror']"],
        [[100, 3, -2], [98, 5, 1], [7, 99, -8], [-9, 10, 101]],
        [[1.0, 0, 0, 9], [1.0, 0, 0, 9], [0, 1.0, 0, 9], [0, 0, 1.0, 9]],
    ],
)
def test_a_column_whose_form_is_plain_needs_no_keys(cells):
    lists = adaptdiv.diversify(SCORES, FILMS[:4].assign(genre=cells), GENRE, count=2)
    assert list(lists["item"]) == ["A", "C"]


@pytest.mark.parametrize(
    ("cell", "cause"), [("film", "every item that has a value"), ("part{} film{}", "only 0 of")]
)
def test_an_attribute_that_cannot_vary_stops_or_with_few_items_warns(cell, cause):
    scores, films, _ = shop(users=10)
    films["genre"] = [cell.format(item % 3, item) for item in films["item"]]
    with pytest.raises(adaptdiv.InputError, match=f'{cause}.*kind = "text"'):
        adaptdiv.diversify(scores, films, GENRE)
    assert cause in warnings_of(scores, films[:10], GENRE)
    if "part" in cell:
        assert warnings_of(scores, films, {"genre": {"column": "genre", "kind": "text"}}) == ""


def test_calls_from_several_threads_leave_the_callers_blas_threads():
    """In a process of its own, where nothing else has limited them."""
    program = """
import adaptdiv_spark, concurrent.futures, threadpoolctl
from tests.test_diversify import GENRE, shop
scores, films, _ = shop(users=10)
call = lambda _: adaptdiv_spark.diversify(scores, films, GENRE)
call(0)
before = threadpoolctl.threadpool_info()
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    list(pool.map(call, range(12)))
assert threadpoolctl.threadpool_info() == before
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize("variable", ["PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"])
def test_tables_in_memory_need_no_spark_whatever_the_environment(monkeypatch, variable):
    monkeypatch.setenv(variable, "unusable")
    monkeypatch.setitem(sys.modules, "adaptdiv_spark.engine.spark.session", None)
    monkeypatch.setitem(sys.modules, "adaptdiv_spark.engine.spark.engine", None)
    assert list(adaptdiv.diversify(SCORES, FILMS, GENRE, count=2)["item"]) == ["A", "C"]
