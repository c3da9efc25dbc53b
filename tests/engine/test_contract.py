"""What every engine must do alike. The `process` engine's results are the reference."""

import json
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import adaptdiv_spark as api
from tests.shop import latest_run, published, record_of, shop_tables, write_config, write_shop

ROOT = Path(__file__).parents[2]


def as_pandas(table):
    frame = table if isinstance(table, pd.DataFrame) else table.toPandas()
    return frame.sort_values(["user", "rank"], ignore_index=True)


def assert_lists_are_those_of_process(session, config, folder):
    for name, keys in (("reference", {"engine": "process"}), ("own", {})):
        api.run(session, config | keys | {"output": {"path": str(folder / name)}})
    assert record_of(folder / "reference")["engine"] == "process"
    assert record_of(folder / "own")["engine"] == ("spark" if session else "process")
    assert_frame_equal(published(folder / "own"), published(folder / "reference"), check_exact=True)


def test_lists_on_movielens_small_are_equal(session, real_data, tmp_path):
    text = (ROOT / "conf/movielens-small.toml").read_text()
    text = text.replace('"data/', f'"{real_data("ml-latest-small").parent}/')
    assert_lists_are_those_of_process(session, tomllib.loads(text), tmp_path)


def test_lists_of_several_blocks_are_equal_under_the_defaults(session, tmp_path):
    config = write_shop(tmp_path, users=5_000) | {"candidates": {}}
    assert_lists_are_those_of_process(session, config, tmp_path)
    assert len(list(latest_run(tmp_path / "own").glob("recommendations/part-*"))) == 4


def test_every_command_works(session, adaptdiv, tmp_path):
    write_shop(tmp_path)
    assert adaptdiv("init", "log.csv", "offers.csv").status == 0
    quick = {"step": 0.5, "methods": ["mmr"], "adaptations": ["none"]}
    config = write_config(tmp_path, write_shop(tmp_path, tune=quick))

    for command in ("check", "run", "train", "recommend", "rollback", "evaluate", "tune"):
        done = adaptdiv(command, config)
        assert (command, done.status, done.err * done.status) == (command, 0, "")
    assert adaptdiv("explain", config, "--user", published("out")["user"][0]).status == 0
    assert sorted(path.name for path in Path("out").glob("[!L]*")) == [
        "evaluations",
        "models",
        "runs",
        "tunings",
    ]


def test_pandas_and_arrow_tables_give_the_lists_of_the_files(session, tmp_path):
    config, (log, catalogue) = write_shop(tmp_path), shop_tables()
    api.run(None, config)

    with api.recommend(session, config, interactions=log.to_pandas(), items=catalogue) as result:
        assert_frame_equal(as_pandas(result.lists), published(tmp_path / "out"))
    with pytest.raises(api.AdaptdivError, match="released"):
        result.lists  # noqa: B018


def test_arrow_in_gives_arrow_out_without_a_session(tmp_path):
    with api.recommend(None, write_shop(tmp_path), interactions=shop_tables()[0]) as result:
        assert result.lists.column_names == ["user", "item", "rank", "score", "source"]


@pytest.mark.contract
def test_a_query_means_the_same_in_any_time_zone(spark, tmp_path):
    """Nanoseconds too, which Spark's own reader refuses."""
    at = [datetime(2024, 1, 1, hour, tzinfo=UTC) for hour in (1, 23)]
    log = {
        "user": ["early", "late"],
        "item": ["a", "a"],
        "at": pa.array(at, pa.timestamp("ns", "UTC")),
    }
    pq.write_table(pa.table(log), tmp_path / "log.parquet")
    query = "SELECT * FROM source WHERE at >= '2024-01-01 18:00:00'"
    config = {
        "interactions": {"path": str(tmp_path / "log.parquet"), "time": "at", "query": query},
        "candidates": {"model": "popularity", "exclude": "none"},
        "rerank": {"method": "none", "count": 1},
        "output": {"path": str(tmp_path / "out")},
    }
    own = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/Los_Angeles")
    try:
        with api.recommend(spark, config) as result:
            assert spark.conf.get("spark.sql.session.timeZone") == "America/Los_Angeles"
            assert as_pandas(result.lists)["user"].tolist() == ["late"]
    finally:
        spark.conf.set("spark.sql.session.timeZone", own)


@pytest.mark.contract
def test_spark_frames_and_catalog_tables_in_and_out(spark, tmp_path):
    config, (log, catalogue) = write_shop(tmp_path), shop_tables()
    api.run(None, config)
    config["items"] = {"catalog_table": "offers", "item": "offerId"}
    config["output"] = {"path": str(tmp_path / "own"), "catalog_table": "lists"}
    timed = spark.createDataFrame(log.to_pandas()).selectExpr(
        "userId", "offerId", "wasClicked", "timestamp_seconds(utcDate) AS utcDate"
    )
    spark.createDataFrame(catalogue.to_pandas()).write.saveAsTable("offers")
    try:
        for _ in range(2):
            api.run(None, config, interactions=timed)
        assert_frame_equal(as_pandas(spark.table("lists")), published(tmp_path / "out"))
        assert latest_run(tmp_path / "own").name in spark.table("lists").inputFiles()[0]
    finally:
        for table in ("offers", "lists"):
            spark.sql(f"DROP TABLE IF EXISTS {table}")


@pytest.mark.contract
def test_a_failed_query_shows_no_text_of_it(spark, adaptdiv, tmp_path):
    query = "SELECT *, aes_encrypt(array(1), 'madeUpKey1234567') FROM source"
    refused = adaptdiv(
        "run", write_config(tmp_path, write_shop(tmp_path, interactions={"query": query}))
    )
    assert (refused.status, "interactions.query" in refused.err) == (2, True)
    assert "madeUpKey" not in refused.err


@pytest.mark.contract
def test_a_session_that_refuses_persist_uses_scratch_files(spark, tmp_path, monkeypatch):
    """Serverless compute cannot be run here, so its refusal is put in."""
    from pyspark.errors import AnalysisException

    from adaptdiv_spark.engine.spark.session import is_connect

    def refuse(*_):
        raise AnalysisException("PERSIST TABLE is not supported on serverless compute.")

    monkeypatch.setattr(type(spark.range(1)), "persist", refuse)
    if not is_connect(spark):
        pytest.skip("local mode never asks to persist")
    config = write_shop(tmp_path, users=2_500)
    assert_lists_are_those_of_process(spark, config, tmp_path)
    assert not list(tmp_path.glob("*/_scratch*"))

    with api.recommend(spark, config) as result:
        files = [file for file in tmp_path.glob("out/_scratch*/**/*") if file.is_file()]
        assert files
        assert not any(b"numpy" in file.read_bytes() for file in files)  # as a pickle would have
        for file in files:
            file.write_bytes(bytes(file.stat().st_size))
        with pytest.raises(api.AdaptdivError, match="scratch file .* has changed"):
            api.publish(result)


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"interactions": {"query": "SELECT *, xxhash64(1) h FROM source"}}, "interactions.query"),
        ({"interactions": {"path": "hdfs:///log"}}, "interactions.path, on hdfs:,"),
        ({"output": {"catalog_table": "lists"}}, "output.catalog_table"),
        ({"candidates": {"als": {"trainer": "spark_ml"}}}, "candidates.als.trainer"),
        ({"rules": {"eligible": "soundex(brand) = 'B653'"}}, "rules.eligible"),
    ],
)
def test_process_names_what_needs_spark(tmp_path, sections, key):
    with pytest.raises(api.InputError, match=f"^{key} needs Spark"):
        api.run(None, write_shop(tmp_path, **sections) | {"engine": "process"})


def test_auto_moves_to_spark_if_the_log_would_not_fit(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("adaptdiv_spark.dataset.engine_choice.BYTES_A_ROW", 2**40)
    assert api.run(None, write_shop(tmp_path)).record["engine"] == "spark"


def test_no_record_holds_a_query(spark, tmp_path):
    query = "SELECT * FROM source WHERE userId != 'madeUpKey1234567'"
    config = write_shop(tmp_path, interactions={"query": query})
    run = api.run(spark, config)
    assert "madeUpKey" not in json.dumps(record_of(tmp_path / "out"))
    assert api.explain(spark, config, published(tmp_path / "out")["user"][0]).run == run.id
