import json
import os
import shutil
from pathlib import Path

import pytest
from chispa import assert_df_equality
from pandas.testing import assert_frame_equal
from pyspark.sql import functions as F

from adaptdiv_spark import AdaptdivError, GateError, InputError, api, rollback
from adaptdiv_spark.io.storage import ArrowStorage
from adaptdiv_spark.publishing.publish import publish
from tests.shop import latest_run, published, record_of, shop_tables, write_config, write_shop


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_a_whole_folder_that_latest_names(publish_to, finished, place):
    run = publish_to(place.path, profiles=True)

    assert (place.folder / "LATEST").read_text() == run.id + "\n"
    names = {path.name for path in latest_run(place.folder).glob("[!.]*")}
    files = {"run.json", "report.html", "sample.npy", "counts.arrow", "earlier.json", "serving.npz"}
    assert names - {"prices.json"} == {"recommendations", "profiles", "model", *files}
    assert run.id in (latest_run(place.folder) / "report.html").read_text()
    assert record_of(place.folder) == json.loads(json.dumps(run.record))
    expected = (
        finished.result.list_table()
        .collect()
        .to_pandas()
        .sort_values(["user", "rank"], ignore_index=True)
    )
    assert_frame_equal(published(place.folder), expected)


@pytest.mark.parametrize("failing", ["_IN_PROGRESS", "_SUCCESS", "run.json", "LATEST"])
def test_a_failed_write_leaves_latest_and_a_rerun_works(publish_to, tmp_path, monkeypatch, failing):
    method = "write" if failing.startswith("_") else "replace"
    first, write = publish_to(tmp_path), getattr(ArrowStorage, method)

    def into_a_file(files, path, text):
        blocked = Path(path).name.startswith(failing)
        write(files, f"{first.folder}/run.json/below" if blocked else path, text)

    with monkeypatch.context() as patch:
        patch.setattr(ArrowStorage, method, into_a_file)
        with pytest.raises(AdaptdivError, match="Cannot use"):
            publish_to(tmp_path)

    assert latest_run(tmp_path).name == first.id
    assert len(list(tmp_path.glob("runs/*"))) == (2 if failing == "LATEST" else 1)
    assert publish_to(tmp_path).record["previous"] == first.id


def test_a_result_is_published_once(publish_to, finished, tmp_path):
    publish_to(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="only once"):
        publish(finished.result)
    assert contents(tmp_path) == before


def test_input_that_changes_during_a_run_stops_the_publish(publish_to, finished, tmp_path):
    publish_to(tmp_path)
    before, log = contents(tmp_path), Path(finished.config["interactions"]["path"])
    state = log.stat()
    os.utime(log, (state.st_atime, state.st_mtime + 5))
    try:
        with pytest.raises(InputError, match="log.csv changed during the run"):
            publish_to(tmp_path)
    finally:
        os.utime(log, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moment", ["run.json", "LATEST"])
def test_of_two_runs_at_once_the_last_to_publish_wins(publish_to, tmp_path, monkeypatch, moment):
    write, overtakers = ArrowStorage.replace, []

    def overtaken(files, path, text):
        if Path(path).name.startswith(moment):
            monkeypatch.undo()
            overtakers.append(publish_to(tmp_path, keep_runs=1))
        write(files, path, text)

    monkeypatch.setattr(ArrowStorage, "replace", overtaken)
    slow = publish_to(tmp_path, keep_runs=1)

    assert slow.id < overtakers[0].id
    assert [path.name for path in tmp_path.glob("runs/*")] == [slow.id]
    assert len(published(tmp_path)) == slow.record["recommendations"]


@pytest.mark.parametrize("command", ["run", "train", "check"])
@pytest.mark.parametrize("path", ["log.csv", "log.csv/out", "nowhere://out", "viewfs://remote/x"])
def test_an_output_that_cannot_be_written_is_refused_first(
    spark, adaptdiv, tmp_path, command, path
):
    config = write_config(tmp_path, write_shop(tmp_path, output={"path": path}))
    log = (tmp_path / "log.csv").read_bytes()

    refused = adaptdiv(command, config)

    assert refused.status == 2
    assert "Set output.path" in refused.err
    assert len(refused.err.splitlines()) == 1
    assert (tmp_path / "log.csv").read_bytes() == log


def test_every_command_works_on_another_file_system(
    adaptdiv, spark, tmp_path, remote_root, publish_to, finished
):
    home, out = remote_root / "shop", remote_root / "shop" / "out"
    home.mkdir()
    config = write_config(tmp_path, write_shop(home, output={"keep_runs": 2}))
    config.write_text(config.read_text().replace(str(home), "viewfs://remote/data/shop"))
    publish_to(tmp_path / "local")

    assert adaptdiv("run", config).status == 0
    assert_frame_equal(published(out), published(tmp_path / "local"))
    first = latest_run(out)
    assert adaptdiv("train", config).status == 0
    assert adaptdiv("recommend", config).status == 0
    assert not record_of(out)["trained"]
    assert "/out/models/" in record_of(out)["model"]["folder"]
    assert adaptdiv("rollback", config).status == 0
    assert latest_run(out) == first


def test_a_catalog_table_follows_latest_and_no_refused_run(spark, publish_to, finished, place):
    def shown_run():
        [run] = {Path(file).parents[1].name for file in spark.table("lists").inputFiles()}
        return run

    output = {"path": place.path, "catalog_table": "lists"}
    try:
        first = publish_to(**output)
        assert shown_run() == first.id
        second = publish_to(**output)
        assert shown_run() == second.id
        with pytest.raises(GateError):
            publish_to(**output, gates={"max_age_hours": 1})
        assert shown_run() == second.id
        rollback(spark, finished.config | {"output": output})
        assert shown_run() == first.id
        assert_df_equality(
            spark.table("lists"), finished.result.lists, ignore_row_order=True, ignore_nullable=True
        )
    finally:
        spark.sql("DROP TABLE IF EXISTS lists")
    assert len(published(place.folder)) == first.record["recommendations"]


def test_catalog_tables_as_input_and_a_table_that_must_not_be_replaced(spark, publish_to, tmp_path):
    config, (log, catalogue) = write_shop(tmp_path), shop_tables()
    spark.sql("CREATE DATABASE shop")
    try:
        for key, rows in (("interactions", log), ("items", catalogue)):
            frame = spark.createDataFrame(rows.to_pandas())
            frame = frame.withColumn("offerId", F.col("offerId").cast("long"))
            frame.write.saveAsTable(f"shop.{key}")
            config[key] |= {"path": None, "catalog_table": f"shop.{key}"}
        for name, cause in (("shop.items", "did not make it"), ("none.lists", "no database none")):
            with pytest.raises(InputError, match=cause):
                api.run(spark, config | {"output": config["output"] | {"catalog_table": name}})
        assert spark.table("shop.items").count() == len(catalogue)

        config["output"]["catalog_table"] = "shop.lists"
        run = api.run(spark, config)
        assert "catalog is in memory" in run.record["notes"][0]
        with pytest.raises(InputError, match="'item': 'bigint'.*'item': 'string'"):
            publish_to(**config["output"])
        assert latest_run(tmp_path / "out").name == run.id

        publish_to(tmp_path / "from_files")
        shown = spark.table("shop.lists").toPandas().astype({"item": str})
        shown = shown.sort_values(["user", "rank"], ignore_index=True)
        assert_frame_equal(shown, published(tmp_path / "from_files"))
    finally:
        spark.sql("DROP DATABASE shop CASCADE")


def test_the_callers_session_is_left_as_it_was(spark, tmp_path):
    def state():
        return {
            "conf": spark.sql("SET").collect(),
            "views": [table.name for table in spark.catalog.listTables()],
            "checkpoints": spark.sparkContext.getCheckpointDir(),
            "cached": sorted(spark.sparkContext._jsc.getPersistentRDDs()),
            "own frame": log.storageLevel,
        }

    config = write_shop(
        tmp_path,
        interactions={"query": "SELECT * FROM source"},
        candidates={"als": {"iterations": 1, "factors": 4, "trainer": "spark_ml"}},
        rules={"eligible": "category <> 'Drone'"},
    )
    log = spark.createDataFrame(shop_tables()[0].to_pandas()).cache()
    spark.range(1).createTempView("source")
    try:
        log.count()
        before = state()
        api.run(spark, config, interactions=log)
        assert state() == before
    finally:
        spark.catalog.dropTempView("source")
        log.unpersist()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["LATEST", "runs"]


def test_files_that_are_only_added_do_not_stop_the_publish(session, tmp_path):
    hours, earlier = tmp_path / "hours", tmp_path / "out" / "runs" / "*" / "recommendations"
    config = write_shop(tmp_path, interactions={"path": str(hours)})
    (hours / "hour=1").mkdir(parents=True)
    (tmp_path / "log.csv").rename(hours / "hour=1" / "log.csv")
    api.run(None, config)
    first = published(tmp_path / "out")

    with api.recommend(session, config | {"rules": {"blocked": {"path": str(earlier)}}}) as result:
        shutil.copytree(hours / "hour=1", hours / "hour=2")
        shutil.copy(hours / "hour=1" / "log.csv", hours / "hour=1" / "more.csv")
        run = publish(result)

    assert latest_run(tmp_path / "out").name == run.id
    assert published(tmp_path / "out").merge(first, on=["user", "item"]).empty


def test_the_record_names_the_saved_model_that_was_used(adaptdiv, tmp_path):
    als = {"model": "als", "als": {"factors": 4, "iterations": 1}}
    config = write_config(tmp_path, write_shop(tmp_path, candidates=als))
    assert adaptdiv("train", config).status == 0
    unnamed = write_shop(tmp_path) | {"candidates": {}}

    assert adaptdiv("recommend", write_config(tmp_path, unnamed)).status == 0

    record, [folder] = record_of(tmp_path / "out"), tmp_path.glob("out/models/*")
    model, candidates = record["model"], record["config"]["candidates"]
    assert (model["name"], model["settings"]["factors"]) == ("als", 4)
    assert (candidates["model"], candidates["als"]["factors"]) == ("als", 4)
    assert model["folder"] == str(folder)
    user = published(tmp_path / "out").query("source == 'model'")["user"].iloc[0]
    assert adaptdiv("explain", config, "--user", user).status == 0


def test_no_file_or_message_holds_a_key_from_a_query(adaptdiv, spark, tmp_path):
    query = "SELECT hex(aes_encrypt(userId, 'madeUpKey1234567', 'ECB')) AS userId, offerId, "
    query += "utcDate, wasClicked FROM source"
    config = write_shop(tmp_path, interactions={"query": query}, candidates={"model": "popularity"})
    config = write_config(tmp_path, config)

    results = [adaptdiv(command, config) for command in ("run", "recommend", "rollback")]

    assert [result.status for result in results] == [0, 0, 0]
    assert not any("madeUpKey" in result.out + result.err for result in results)
    assert not any(b"madeUpKey" in data for data in contents(tmp_path / "out").values())


def test_runs_are_cleaned_up_and_restored_on_every_engine(session, publish_to, finished, tmp_path):
    _, second, third = (publish_to(tmp_path, keep_runs=2) for _ in range(3))
    config = finished.config | {"output": {"path": str(tmp_path)}}

    assert rollback(session, config).id == latest_run(tmp_path).name == second.id

    assert {path.name for path in tmp_path.glob("runs/*")} == {second.id, third.id}
    with pytest.raises(InputError, match="is not a whole run"):
        rollback(session, config)
