"""Ids that do not meet, and ids that are none."""

import pyarrow as pa
import pytest

from adaptdiv_spark import recommend
from adaptdiv_spark.io.tally import respelt
from tests.reading.conftest import assert_stops

LOG = "user,item 1,10 2,10 2,11 3,11 3,12 4,12 4,11"
BLOCKED = {"blocked": {"path": "blocked.csv"}}
SCORES = {"model": "file", "file": {"path": "scores.csv"}}


@pytest.mark.parametrize(
    ("written", "known"),
    [
        ("12.0", "12"),
        ("12", "0012"),
        ("sku-A", "SKU-a"),
        ("'12", "12"),
        ("1,234", "1234"),
        ("cafe\u0301", "caf\u00e9"),
        ("0" * 31 + "a", "00000000-0000-0000-0000-00000000000A"),
    ],
)
def test_one_id_in_two_spellings(written, known):
    found, pair = respelt(pa.array(["other", written]), pa.array(["120", known]))
    assert (found.tolist(), pair) == ([False, True], (written, known))


def test_a_table_that_tells_spellings_apart_has_no_misspelt_partner():
    assert respelt(pa.array(["Ab", "07"]), pa.array(["ab", "AB", "7", "007"])).pair is None


@pytest.mark.parametrize(
    ("blocked", "words"),
    [
        ("1,11.0 1,12.0", ["'11.0'", "'11'"]),
        ("1,11 " * 200 + "2,012", ["'012'", "'12'"]),
        ("1,11 02,12", ["user ids", "'02'", "'2'"]),
        ("1,sku-11", ["No item id", "sku-11"]),
        ("ann,11", ["No user id", "ann"]),
    ],
)
def test_a_block_list_that_would_not_block_stops(run, blocked, words):
    done = run({"log": LOG, "blocked": f"user,item {blocked}"}, rules=BLOCKED)
    assert_stops(done, "blocked.csv", *words)


def test_ids_that_are_simply_absent_are_counted(run, session):
    tables = {
        "log": f"{LOG} 4,gone",
        "blocked": "user,item 1,11 1,old left,12 new,11",
        "users": "user 1 new",
    }
    done = run(tables, rules=BLOCKED, users={"path": "users.csv"})
    assert {user: set(items) for user, items in done.lists.items()} == {
        "1": {"12", "13"},
        "new": {"10", "12"},
    }
    assert {key: rows.get("unmatched") for key, rows in done.rows.items()} == {
        "items": None,
        "interactions": {"items": 1},
        "rules.blocked": {"users": 1, "items": 1},
        "users": {"users": 1},
    }


def test_misspelt_users_are_found_in_any_block(run, session):
    log = "user,item " + " ".join(f"u{n},{10 + n % 3}" for n in range(60_000))
    done = run({"log": log, "users": "user u1 U2 U3"}, users={"path": "users.csv"})
    assert_stops(done, "users.csv", "'U", "'u")


@pytest.mark.parametrize("sections", [{}, {"items": None}])
@pytest.mark.parametrize(("more", "shown"), [("5,10.0 5,11.0", "'10.0'"), ("2.0,12", "'2.0'")])
def test_a_log_with_some_ids_as_floats_stops(run, sections, more, shown):
    assert_stops(run({"log": f"{LOG} {more}"}, **sections), "log.csv", shown)


@pytest.mark.parametrize(
    ("table", "rows"),
    [("log", f"{LOG} 4.4E+10,10"), ("log", f"{LOG} 1,4.4E+10"), ("items", "item 10 4.4E+10")],
)
def test_an_id_that_a_spreadsheet_rounded_stops(run, table, rows):
    assert_stops(run({"log": LOG, table: rows}), f"{table}.csv", "4.4E+10")


def test_a_log_with_all_ids_as_floats_needs_no_mending(run):
    done = run({"log": "user,item 1.0,10.0 2.0,10.0 2.0,11.0"}, items=None)
    assert done.lists == {"1.0": ["11.0"]}


def test_candidates_outside_the_catalogue_are_counted_unless_misspelt(run):
    done = run({"log": LOG, "scores": "user,item,score 1,13,1 1,14,2 1,99,3"}, candidates=SCORES)
    assert done.lists["1"] == ["14", "13"]
    assert done.rows["candidates.file"]["left_out"] == {"outside the catalogue": 1}
    done = run({"log": LOG, "scores": "user,item,score 1,13,1 1,014,2"}, candidates=SCORES)
    assert_stops(done, "scores.csv", "'014'", "'14'")


@pytest.mark.parametrize("score", ["-3.4028235e+38", "0"])
def test_padding_is_never_published(run, score):
    scores = f"user,item,score 1,11,0.9 1,-1,{score} 2,null,{score}"
    done = run({"log": LOG, "scores": scores}, candidates=SCORES, items=None, rerank={"count": 5})
    assert {item for items in done.lists.values() for item in items} == {"10", "11", "12"}


@pytest.mark.parametrize("nobody", ["NA", "-1", "guest", "0"])
def test_a_placeholder_with_many_rows_is_no_user(run, nobody):
    tables = {"log": LOG + f" {nobody},10 {nobody},13" * 12}
    assert_stops(run(tables), "log.csv", repr(nobody), "interactions.missing")
    assert sorted(run(tables, interactions={"missing": [nobody]}).lists) == list("1234")
    assert nobody in run(tables, interactions={"missing": []}).lists


def test_a_log_whose_items_have_one_user_each_stops_unless_it_is_tiny(run):
    invoices = "user,item " + " ".join(f"u{n // 3},{700 + n // 3}" for n in range(12))
    assert_stops(run({"log": invoices}, items=None), "log.csv", "interactions.item")
    assert run({"log": "user,item u,a v,b w,c"}, items=None).lists["u"] == ["b", "c"]


def test_candidates_need_not_match_a_log_that_is_absent():
    scores = pa.table({"user": [1] * 150, "item": range(150), "score": range(150)})
    log, config = scores.select(["user", "item"])[:0], {"rerank": {"method": "none", "count": 2}}
    blocked = pa.table({"user": [1], "item": [149]})
    with recommend(None, config, interactions=log, candidates=scores, blocked=blocked) as done:
        assert pa.table(done.lists)["item"].to_pylist() == [148, 147]
