"""Dislikes, times and somebody else's scores, from the file to the published lists."""

import json
import random

import pyarrow as pa
import pytest

import adaptdiv_spark
from tests.reading.conftest import assert_stops, write

VOTES = "user,item,vote u,10,1 u,11,-1 v,11,1 w,11,1 w,12,1"
SCORES = {"model": "file", "file": {"path": "scores.csv"}}
LOG = "user,item u,15 v,15"


def test_a_dislike_never_comes_back_but_an_impression_does(run, session):
    assert run({"log": VOTES}, interactions={"value": "vote"}).lists["u"] == ["12", "13"]
    shown = run({"log": VOTES.replace("-1", "0")}, interactions={"value": "vote"})
    assert shown.lists["u"] == ["11", "12"]


def test_exclude_can_say_that_minus_one_is_an_impression(run):
    done = run({"log": VOTES}, interactions={"value": "vote"}, candidates={"exclude": "positive"})
    assert done.lists["u"] == ["11", "12"]


@pytest.mark.parametrize(
    ("bought", "returned", "keys"),
    [
        ("buy", "return", {"event_weights": {"buy": 5, "return": -1}}),
        (2, -2, {"value_scale": "log"}),
    ],
)
def test_a_return_cancels_the_purchase_even_where_items_may_be_bought_again(
    run, bought, returned, keys
):
    rows = [f"{user},10,{bought},1 {user},10,{returned},2" for user in "uv"]
    log = " ".join(["user,item,what,at", *rows, f"w,14,{bought},1 x,13,{bought}, x,13,{returned},"])
    keys = {"value": "what", "time": "at", **keys}
    done = run({"log": log}, interactions=keys, candidates={"exclude": "none"})
    assert {items[0] for items in done.lists.values()} == {"14"}
    assert "10" not in done.lists["u"] + done.lists["v"]
    assert done.rows["interactions"] == {"read": 7, "kept": 7, "left_out": {}, "dislikes": 3}


def test_no_disliked_item_is_ever_served(run):
    chance = random.Random(4)
    for repeats in ("sum", "last"):
        rows = [
            (f"u{chance.randrange(40)}", str(chance.randint(10, 15)), chance.choice([1, 1, -1]))
            for _ in range(150)
        ]
        log = " ".join(f"{u},{i},{vote},{chance.randrange(5)}" for u, i, vote in rows)
        keys = {"value": "vote", "time": "at", "repeats": repeats, "other_weight": 1}
        lists = run(
            {"log": f"user,item,vote,at {log}"}, interactions=keys, rerank={"count": 6}
        ).lists
        met = {(user, item) for user, item, _ in rows}
        served = {(user, item) for user, items in lists.items() for item in items}
        assert served == {(u, str(i)) for u, _ in met for i in range(10, 16)} - met


def test_a_row_from_the_future_makes_no_log_fresh(run):
    log = "user,item,at u,10,2024-01-01 v,10,2200-01-01"
    assert run({"log": log}, interactions={"time": "at"}, gates={"max_age_hours": 26}).status == 3


def test_a_log_that_lies_in_the_future_needs_as_of(run):
    log = "user,item,at u,10,2199-01-01 v,10,2200-01-01"
    assert_stops(run({"log": log}, interactions={"time": "at"}), "set interactions.as_of")
    assert run({"log": log}, interactions={"time": "at", "as_of": "2201-01-01"}).status == 0


@pytest.mark.parametrize("cell", ["20240101093000", "1e30", "09:30:00"])
def test_a_time_that_cannot_be_read_for_sure_stops(run, cell):
    done = run({"log": f"user,item,at u,10,{cell}"}, interactions={"time": "at"})
    assert_stops(done, "log.csv", cell, "time_format")


@pytest.mark.parametrize("column", ["rank", "itemPosition", "cosine_distance", "n"])
def test_ranks_and_distances_need_their_direction(run, column):
    tables = {"log": LOG, "scores": f"user,item,{column} u,12,1 u,10,2 u,13,3"}
    file = {"path": "scores.csv", "score": column}
    assert_stops(run(tables, candidates=SCORES | {"file": file}), "scores.csv", "lower_is_better")
    for lower, best in ((True, ["12", "10"]), (False, ["13", "10"])):
        candidates = SCORES | {"file": file | {"lower_is_better": lower}}
        assert run(tables, candidates=candidates).lists["u"] == best


@pytest.mark.parametrize("mask", ["-3.4028235e+38", "-inf", "-1e9", "-999999999.5", "-9999"])
def test_a_masked_score_changes_nothing(run, mask):
    scores = " ".join(f"{user},10,0.9 {user},11,0.8 {user},12,0.1" for user in "uv")
    done = run(
        {"log": LOG, "scores": f"user,item,score {scores} v,14,{mask}"},
        candidates=SCORES,
        attributes={"kind": {"column": "kind"}},
        rerank={"method": "mmr", "relevance_weight": 0.8, "adaptation": "none"},
    )
    assert done.lists["v"] == done.lists["u"]
    assert done.rows["candidates.file"]["left_out"] == {"masked score": 1}


def test_scores_that_are_merely_low_are_no_masks(run):
    scores = "user,item,score u,10,-9000 u,11,-9500 u,12,-10000 v,10,0 v,11,-1 v,12,-4321"
    done = run({"log": LOG, "scores": scores}, candidates=SCORES)
    assert done.rows["candidates.file"]["kept"] == 6


NESTED = [
    {"user": "u", "recommendations": [{"item": 13, "rating": 0.5}, {"item": 12, "rating": 0.9}]},
    {"user": "v", "recommendations": []},
]


@pytest.mark.parametrize("name", ["scores.jsonl", "scores.parquet"])
def test_the_output_of_recommend_for_all_users_is_read_as_it_is(run, name):
    lines = "".join(json.dumps(row) + "\n" for row in NESTED)
    write({"scores.jsonl": lines, "scores.parquet": pa.Table.from_pylist(NESTED)})
    done = run({"log": LOG}, candidates={"model": "file", "file": {"path": name}})
    assert done.lists["u"] == ["12", "13"]
    assert done.rows["candidates.file"]["left_out"] == {"no candidates": 1}


def test_nested_candidates_in_a_dataframe(session):
    candidates, log = pa.Table.from_pylist(NESTED), pa.table({"user": ["u"], "item": [15]})
    if session:
        schema = "user string, recommendations array<struct<item: int, rating: float>>"
        candidates = session.createDataFrame(NESTED, schema)
    config = {"rerank": {"method": "none", "count": 1}}
    with adaptdiv_spark.recommend(session, config, interactions=log, candidates=candidates) as done:
        lists = done.lists.toPandas() if session else pa.table(done.lists).to_pandas()
    assert lists["item"].tolist() == [12]
