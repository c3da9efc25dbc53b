"""A folder is not its files; and the formats and codecs that it may hold."""

import json
import os
import shutil
import zlib
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import orc

from adaptdiv_spark.io import formats
from adaptdiv_spark.io.formats import _by_python, parse_json
from adaptdiv_spark.io.tally import Tally
from tests.reading.conftest import assert_stops, write

TEXT = b"user,item\nu,10\nv,10\nv,11\n"
ROWS = pa.table({"user": ["u", "v", "v"], "item": [10, 10, 11]})
LISTS = {"u": ["11", "12"], "v": ["12", "13"]}
FOLDER = {"path": "log"}


def hadoop_blocks(codec):
    parts = [(text, pa.compress(text, codec, asbytes=True)) for text in (TEXT[:12], TEXT[12:])]
    return b"".join(len(a).to_bytes(4) + len(b).to_bytes(4) + b for a, b in parts)


PACKED = {
    "log.csv.zst": pa.compress(TEXT[:12], "zstd", True) + pa.compress(TEXT[12:], "zstd", True),
    "log.csv.deflate": zlib.compress(TEXT),
    "log.csv.snappy": hadoop_blocks("snappy"),
    "log.csv.lz4": hadoop_blocks("lz4_raw"),
    "frame.csv.lz4": pa.compress(TEXT, "lz4", True),
}


@pytest.mark.parametrize("name", PACKED)
def test_a_codec_is_read_and_a_cut_file_stops(run, name):
    write({name: PACKED[name], f"cut-{name}": PACKED[name][:-3]})
    assert run({}, interactions={"path": name}).lists == LISTS
    assert_stops(run({}, interactions={"path": f"cut-{name}"}), f"cut-{name}")


@pytest.mark.parametrize("name", ["log.csv.gz", "log.csv.bz2", "log.jsonl.zst"])
def test_a_compressed_file_that_is_longer_than_its_head(run, name):
    with pa.output_stream(name) as file:
        file.write(b'{"user": "u", "item": 10}\n' * 30_000 if "json" in name else TEXT * 10_000)
    assert run({}, interactions={"path": name}).rows["interactions"]["kept"] == 30_000


@pytest.mark.parametrize("codec", ["snappy", "lz4", "deflate"])
def test_text_that_spark_compressed_is_read(spark, run, tmp_path, codec):
    rows = spark.range(100_000, numPartitions=1).selectExpr("id % 7 user", "10 + id % 3 item")
    rows.write.csv(str(tmp_path / "log"), header=True, compression=codec)
    assert run({}, interactions=FOLDER).rows["interactions"]["kept"] == 100_000


def test_orc_and_a_colon_in_a_name(run):
    orc.write_table(ROWS, Path("10:30.orc").absolute())
    assert run({}, interactions={"path": "10:30.orc"}).lists == LISTS


@pytest.mark.parametrize(
    ("start", "name"), [(b"Obj\x01", "Avro"), (b"\xfd7zXZ", "xz"), (b"a,\x00\x01", "binary")]
)
def test_another_binary_format_is_named(run, start, name):
    write({"log": start + b"\x00more"})
    assert_stops(run({}, interactions=FOLDER), "log", name)


def test_unfinished_files_are_skipped(run):
    others = ["b.csv._COPYING_", "c.csv.tmp", "a.csv~", ".d.csv", "_temporary/0/e.csv"]
    write({"log/a.csv": TEXT} | {f"log/{name}": "user,item\nw,1" for name in others})
    assert run({}, interactions=FOLDER).lists == LISTS


def test_a_part_that_cannot_be_read_stops(run):
    write({"log/a.csv": TEXT, "parts/a.parquet": ROWS, "parts/b.parquet": b""})
    Path("log/b.csv").symlink_to("gone.csv")
    assert_stops(run({}, interactions=FOLDER), "b.csv")
    assert_stops(run({}, interactions={"path": "parts"}), "b.parquet")


@pytest.mark.skipif(os.geteuid() == 0, reason="no folder is closed to root")
def test_a_closed_folder_stops(run):
    write({"log/a.csv": TEXT, "log/closed/b.csv": TEXT})
    Path("log/closed").chmod(0)
    done = run({}, interactions=FOLDER)
    Path("log/closed").chmod(0o700)
    assert_stops(done, "closed")


def test_folders_keep_ids_as_they_are(run, session):
    users = ["007", "7", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"]
    write({f"log/user={user}/p.parquet": ROWS.select(["item"])[:1] for user in users})
    done = run({}, interactions=FOLDER)
    assert sorted(done.lists) == ["007", "7", "a/b"]
    assert done.rows["interactions"]["left_out"] == {"no user id": 1}


def test_parquet_files_need_agree_only_in_the_columns_in_use(run, session):
    first = ROWS[:1].append_column("stars", [[4]]).append_column("note", [[1]])
    second = pa.table({"note": ["x"] * 2, "Stars": [4.5, 5], "user": ["v"] * 2})
    write({"log/a.parquet": first, "log/b.parquet": second.append_column("item", [[10, 11]])})
    keys = FOLDER | {"value": "stars", "positive_from": 4}
    assert run({}, interactions=keys).lists == LISTS
    write({"log/b.parquet": second.append_column("item", [[10.0, 11.0]])})
    assert_stops(run({}, interactions=keys), "b.parquet", "'item'")


def test_nanosecond_times_pass_through_a_query(session, run):
    times = pa.array([1_700_000_000_123_456_789] * 3, pa.timestamp("ns"))
    write({"log.parquet": ROWS.append_column("at", times)})
    keys = {"path": "log.parquet", "time": "at", "query": "SELECT * FROM source"}
    done = run({}, interactions=keys)
    assert (done.lists, done.record["newest_row"][:19]) == (LISTS, "2023-11-14T22:13:20")


def test_a_streaming_sink_is_read_by_its_log(run):
    def batch(*names):
        added = (json.dumps({"path": f"file:///elsewhere/log/{name}"}) for name in names)
        return "\n".join(["v1", *added])

    write({"log/d=1/a b.parquet": ROWS[:1], "log/d=2/b.parquet": ROWS[1:]})
    write({"log/d=2/failed.parquet": ROWS, "log/_spark_metadata/0": batch("d=1/old.parquet")})
    write({"log/_spark_metadata/1.compact": batch("d=1/a%20b.parquet")})
    write({"log/_spark_metadata/2": batch("d=2/b.parquet")})
    for path, rows in (("log", 3), ("log/*/*.parquet", 3), ("log/d=2", 2)):
        assert run({}, interactions={"path": path}).rows["interactions"]["read"] == rows
    shutil.rmtree("log/d=1")
    assert_stops(run({}, interactions=FOLDER), "a b.parquet", "_spark_metadata")


def test_json_objects_on_one_line_are_all_read(run):
    objects = [json.dumps(row) for row in ROWS.to_pylist()]
    write({"log.jsonl": f"{objects[0]}\ufeff{objects[1]}\n{objects[2]}"})
    assert run({}, interactions={"path": "log.jsonl"}).lists == LISTS


@pytest.mark.parametrize(
    "odd",
    [
        '{"user": 9007199254740993123456, "v": 1}',
        '{"user": 12.0, "v": 2.5}',
        '{"user": "007", "v": true}',
        '{"USER": 5, "v": null}',
        '{"other": {"user": 1.0}}',
        '{"user": [1]}',
        '{"user": 1',
        "null",
        "[1]",
        "",
    ],
)
@pytest.mark.parametrize(
    "usual", ['{"user": 7, "v": 1.0}', '{"user": 7.0}', '{"user": "é", "v": 1}']
)
def test_the_quick_json_reader_agrees_with_the_plain_one(usual, odd):
    schema = pa.schema({"user": pa.string(), "v": pa.string()})
    chunk, quick, plain = (f"{usual}\n" * 30 + f"{odd}\n{usual}\n").encode(), Tally(), Tally()
    [rows] = parse_json([chunk], schema, schema.names, quick)
    assert rows == _by_python(chunk, schema, plain)
    assert quick == plain
    assert len(rows) + quick.left_out.total() == 31 + bool(odd)


@pytest.mark.parametrize(("ending", "codec"), [("snappy", "snappy"), ("lz4", "lz4_raw")])
def test_a_block_of_hadoops_may_have_several_chunks(run, ending, codec):
    parts = [TEXT[:12], TEXT[12:] + b"\n" * 1000, b" " * 300 + b"\n"]
    chunks = [pa.Codec(codec).compress(part, asbytes=True) for part in parts]
    block = b"".join(len(chunk).to_bytes(4) + chunk for chunk in chunks)
    size, keys = sum(map(len, parts)), {"path": f"log.csv.{ending}"}
    write({keys["path"]: size.to_bytes(4) + block})
    assert run({}, interactions=keys).lists == LISTS
    for wrong in (size - 1, size + 1):
        write({keys["path"]: wrong.to_bytes(4) + block})
        assert_stops(run({}, interactions=keys), "cut short")


def test_sparks_own_files_keep_long_lines_and_instants(spark, run):
    """A line longer than Hadoop's buffer makes a block of several chunks."""
    note = "repeat(sha2(user, 512), 5000) AS note"
    frame = spark.createDataFrame(ROWS.to_pandas()).coalesce(1)
    for codec in ("snappy", "lz4"):
        frame.selectExpr("*", note).write.json(str(Path(codec).absolute()), compression=codec)
        assert run({}, interactions={"path": codec}).lists == LISTS
    frame.selectExpr("*", "timestamp_seconds(86400) AS at").write.parquet(str(Path("p").absolute()))
    done = run({}, interactions={"path": "p", "time": "at", "time_zone": "Asia/Tokyo"})
    assert datetime.fromisoformat(done.record["newest_row"]).timestamp() == 86400


@pytest.mark.parametrize("codec", ["uncompressed", "zlib", "snappy", "lz4", "zstd"])
def test_orc_that_records_no_zone_is_in_the_tables(run, codec):
    rows = ROWS.append_column("at", [[datetime(2024, 1, 1, 12)] * 3])
    for number in range(20):  # so that the footers are worth compressing
        rows = rows.append_column(f"column_{number}", [[1] * 3])
    orc.write_table(rows, "log.orc", compression=codec)
    keys = {"path": "log.orc", "time": "at", "time_zone": "Asia/Tokyo"}
    newest = datetime.fromisoformat(run({}, interactions=keys).record["newest_row"])
    assert newest == datetime(2024, 1, 1, 3, tzinfo=UTC)  # Arrow records no zone


def test_orc_from_a_jvm_in_another_zone(spark, run):
    if not hasattr(spark, "_jsparkSession") or not spark.sparkContext.master.startswith("local["):
        pytest.skip("the writer's zone is set in the driver's JVM")
    zones = spark._jvm.java.util.TimeZone
    usual, frame = zones.getDefault(), spark.createDataFrame(ROWS.to_pandas()).coalesce(1)
    zones.setDefault(zones.getTimeZone("America/New_York"))
    try:
        timed = frame.selectExpr("*", "timestamp_seconds(1700000000) AS at")
        timed.write.orc(str(Path("log").absolute()))
    finally:
        zones.setDefault(usual)
    done = run({}, interactions=FOLDER | {"time": "at", "time_zone": "Asia/Tokyo"})
    assert datetime.fromisoformat(done.record["newest_row"]).timestamp() == 1700000000


def test_only_what_databricks_committed_is_read(run):
    def part(write_id, number=0):
        return f"part-0000{number}-tid-{write_id}-0a-1-1-c000.snappy.parquet"

    stray = pa.table({"user": ["stray"], "item": [10]})
    write({f"log/{name}": stray for name in (part(1), part(2), part(3, 1))})
    write({f"log/_started_{write_id}": "" for write_id in (2, 3)} | {f"log/{part(3)}": ROWS})
    write({"log/_committed_3": json.dumps({"added": [part(3)], "removed": [part(1)]})})
    for path in ("log", "log/*.parquet"):
        assert run({}, interactions={"path": path}).lists == LISTS


def test_a_json_key_is_found_wherever_it_first_occurs(run, monkeypatch):
    monkeypatch.setattr(formats, "MOST_SAMPLES", 1)
    lines = [json.dumps({"item": item}) for item in range(10, 400)]
    write({"items/a.jsonl": "\n".join(lines[2:]), "items/b.jsonl": lines[0]})
    write({"items/c.jsonl": json.dumps({"item": 11, "Recalled": True})})
    rules = {"eligible": "NOT coalesce(recalled, false) AND item < 14"}
    done = run({"log": "user,item u,10 v,10 v,11"}, items={"path": "items"}, rules=rules)
    assert {user: sorted(own) for user, own in done.lists.items()} == dict.fromkeys(
        "uv", ["12", "13"]
    )
