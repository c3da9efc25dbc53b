"""Small inputs on which tools of this kind have failed."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chispa import assert_df_equality

import adaptdiv_spark as adaptdiv
from tests.shop import published, write_config, write_shop

CATALOGUE = "item,kind\na,x\nb,x\nc,y\nd,y\ne,z\n"


@pytest.fixture
def run(session, tmp_path, monkeypatch):
    """Run on a log and a catalogue given as text. Gives each user's items, and the record."""
    monkeypatch.chdir(tmp_path)

    def run_on(log, count=2, catalogue=CATALOGUE, **sections):
        Path("log.csv").write_text(log)
        Path("items.csv").write_text(catalogue)
        config = {
            "interactions": {"path": "log.csv"},
            "items": {"path": "items.csv"},
            "attributes": {"kind": {"column": "kind"}},
            "candidates": {"model": "als"},
            "rerank": {"count": count},
        }
        config |= {name: config.get(name, {}) | keys for name, keys in sections.items()}
        record = adaptdiv.run(session, config).record
        return published("out").groupby("user")["item"].agg(list).to_dict(), record

    return run_on


def from_file(text, **keys):
    Path("candidates.csv").write_text("user,item,score\n" + text)
    return {"model": "file", "file": {"path": "candidates.csv", **keys}}


def test_ids_in_a_csv_stay_text(run):
    users = ["2147483648", "-1", "007", "7", "NA", "null"]
    lists, _ = run("user,item\n" + "".join(f"{user},a\n" for user in users))
    assert sorted(lists) == sorted(users)


def test_a_64_bit_id_keeps_its_type_beside_a_null(run):
    log = pa.table({"user": [9007199254740993, None], "item": pa.array([1, 2], pa.int32())})
    pq.write_table(log, "log.parquet")
    lists, record = run("", catalogue="item,kind\n1,x\n2,y\n", interactions={"path": "log.parquet"})
    assert lists == {9007199254740993: [2]}
    assert published("out").dtypes[["user", "item"]].tolist() == [np.int64, np.int32]
    assert record["rows"]["interactions"]["left_out"] == {"no user id": 1}


def test_lists_hold_exactly_the_unseen_items(run):
    seen = {"three": "abc", "four": "abcd", "five": "abcde"}
    log = "user,item\n" + "".join(f"{user},{item}\n" for user in seen for item in seen[user])
    lists, record = run(log)
    assert {user: sorted(items) for user, items in lists.items()} == {
        "three": ["d", "e"],
        "four": ["e"],
    }
    assert (record["users"]["short"], record["users"]["without_list"]) == (1, 1)


def test_a_user_without_a_click_gets_a_full_diversified_popular_list(run):
    log = "user,item,click\nu,a,1\nv,a,1\nw,a,1\nu,b,1\nv,b,1\nu,c,1\ncold,a,0\n"
    lists, _ = run(log, interactions={"value": "click"}, exposure={"strength": 0})
    assert lists["cold"] == ["a", "c"]
    assert published("out").query("user == 'cold'")["source"].tolist() == ["popular"] * 2


def test_arrow_batches_of_two_rows_give_one_list_a_user(spark):
    log = spark.createDataFrame([(1, "seen")], "user int, item string")
    offered = spark.createDataFrame(
        [(1, f"i{n}", n) for n in range(5)], "user int, item string, score int"
    )
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 2)
    try:
        config = {"rerank": {"method": "none", "count": 3}}
        with adaptdiv.recommend(spark, config, interactions=log, candidates=offered) as result:
            rows = [(1, f"i{5 - rank}", rank, 5.0 - rank, "model") for rank in (1, 2, 3)]
            schema = "user int, item string, rank int, score double, source string"
            assert_df_equality(result.lists, spark.createDataFrame(rows, schema))
    finally:
        spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")


def test_one_user_with_a_million_rows(run):
    small = "".join(f"u{number},{'abcde'[number % 5]}\n" for number in range(100))
    lists, record = run("user,item\n" + "bot,a\nbot,b\n" * 500_000 + small)
    assert {len(items) for items in lists.values()} == {2}
    assert (len(lists), record["rows"]["interactions"]["kept"]) == (101, 1_000_100)
    assert np.isfinite(published("out")["score"]).all()


def test_a_score_that_is_not_finite_is_never_ranked(run):
    offered = "u,b,NaN\nu,c,inf\nu,d,-1\n"
    with pytest.raises(adaptdiv.InputError, match="(?s)candidates.csv.*finite.*NaN"):
        run("user,item\nu,a\n", candidates=from_file(offered))
    lists, record = run("user,item\nu,a\n", 1, candidates=from_file(offered, malformed_share=0.9))
    assert lists == {"u": ["d"]}
    assert record["rows"]["candidates.file"]["left_out"] == {"malformed": 2}


def test_repeated_catalogue_rows_and_candidates_appear_once(run):
    offered = from_file("u,b,1\nu,b,9\nu,c,5\nnew,b,1\nnew,gone,7\n")
    lists, _ = run("user,item\nu,a\n", 4, CATALOGUE + "b,z\ne,z\n", candidates=offered)
    assert lists["u"][:2] == ["b", "c"]
    assert sorted(lists["u"]) == ["b", "c", "d", "e"]
    assert lists["new"][0] == "b"
    assert (
        published("out").query("user == 'u'")["source"].tolist() == ["model"] * 2 + ["popular"] * 2
    )


@pytest.mark.parametrize("written", ["12.0", "sku-12"])
def test_ids_that_match_no_catalogue_item_are_shown_from_both_sides(run, written):
    with pytest.raises(adaptdiv.InputError, match=rf"\['12'\].*\['{written}'\]"):
        run("user,item\nu,12\n", catalogue=f"item,kind\n{written},x\n")


def test_candidates_for_nobody_in_the_log_are_refused(run):
    with pytest.raises(adaptdiv.InputError, match=r"No user id.*\['7.0'\].*\['7'\]"):
        run("user,item\n7,a\n", candidates=from_file("7.0,b,1\n"))


def test_spreadsheet_day_numbers_are_not_taken_for_seconds(run):
    with pytest.raises(adaptdiv.InputError, match="45,296, so are not epoch seconds"):
        run(
            "user,item,day\nu,a,45296\n",
            interactions={"time": "day"},
            candidates={"half_life_days": 7},
        )


def test_a_totals_row_is_not_taken_for_an_item(run):
    with pytest.raises(adaptdiv.InputError, match="items.csv ends with a row 'Total'"):
        run("user,item\nu,a\n", catalogue=CATALOGUE + "Total,\n")


def test_the_users_table_says_who_is_served(run):
    Path("users.csv").write_text("user\nu\nstranger\n")
    lists, _ = run("user,item\nu,a\nv,b\n", users={"path": "users.csv"})
    assert sorted(lists) == ["stranger", "u"]


def test_history_alone_is_ranked_on_request(run):
    log = "user,item,click\nu,a,1\nu,b,0\nv,b,1\ncold,d,0\ncold,b,0\n"
    lists, _ = run(log, 3, interactions={"value": "click"}, candidates={"among": "history"})
    assert lists == {"u": ["a", "b"], "v": ["b"], "cold": ["b", "d"]}


@pytest.mark.slow
def test_lists_depend_on_neither_the_hash_seed_nor_the_cores(tmp_path):
    config = write_config(tmp_path, write_shop(tmp_path, users=8000, output={"profiles": True}))
    submit = [str(Path(sys.executable).with_name("spark-submit")), "--master"]
    root, results = Path(__file__).parents[1], []
    for seed, master in ("1", "local[1]"), ("2", "local[4]"):
        environment = {
            "PYTHONHASHSEED": seed,
            "PYSPARK_PYTHON": sys.executable,
            "PYTHONPATH": str(root),
        }
        environment |= {
            "SPARK_LOCAL_IP": "127.0.0.1",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        subprocess.run(
            [*submit, master, root / "jobs/run.py", config],
            env=os.environ | environment,
            check=True,
        )
        results.append(
            [published(tmp_path / "out", table) for table in ("recommendations", "profiles")]
        )
    for first, second in zip(*results, strict=True):
        pd.testing.assert_frame_equal(first, second, check_exact=True)
