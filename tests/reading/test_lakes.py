import json
import shutil
import struct
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adaptdiv_spark import load_config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.io import file_scan
from tests.reading.conftest import assert_stops, write

deltalake = pytest.importorskip("deltalake")
sql = pytest.importorskip("pyiceberg.catalog.sql")

ROWS = pa.table({"user": ["007", "a b/%", "a b/%", "gone"], "item": [10, 10, 11, 15]})
LISTS = {"007": ["11", "12"], "a b/%": ["12", "13"]}
LOG = {"path": "log"}


def delta(**options):
    deltalake.write_deltalake("log", ROWS, **options)
    deltalake.DeltaTable("log").delete("item = 15")


def commit(*actions):
    number = deltalake.DeltaTable("log").version() + 1
    write({f"log/_delta_log/{number:020}.json": "\n".join(map(json.dumps, actions))})


def iceberg(partitioned=False):
    catalog = sql.SqlCatalog("test", uri="sqlite:///:memory:", warehouse=Path.cwd().as_uri())
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.log", ROWS.schema, Path("log").absolute().as_uri())
    if partitioned:
        table.update_spec().add_identity("user").commit()
    table.append(ROWS)
    table.delete("item = 15")
    return table


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
@pytest.mark.parametrize("partitions", [None, ["user"]])
def test_delta_is_read_at_its_current_version(run, mapping, partitions):
    delta(partition_by=partitions, configuration={"delta.columnMapping.mode": mapping})
    done = run({}, interactions=LOG)
    assert (done.lists, done.record["snapshots"]) == (LISTS, {"interactions": "1"})


@pytest.mark.parametrize("partitioned", [False, True])
def test_iceberg_is_read_at_its_current_snapshot_even_after_a_move(run, partitioned):
    table = iceberg(partitioned)
    shutil.move("log", "moved")
    done = run({}, interactions={"path": "moved"})
    assert done.lists == LISTS
    assert done.record["snapshots"] == {"interactions": str(table.current_snapshot().snapshot_id)}


def test_lake_tables_on_every_engine(run, session):
    iceberg()
    deltalake.write_deltalake("items", pa.table({"item": range(10, 16)}))
    deltalake.DeltaTable("items").delete("item = 12")
    done = run({}, interactions=LOG, items={"path": "items"})
    assert done.lists == {"007": ["11", "13"], "a b/%": ["13", "14"]}


def test_iceberg_columns_are_followed_through_renames(run):
    table = iceberg()
    table.update_schema().rename_column("user", "customer").commit()
    table.update_schema().union_by_name(pa.schema({"user": pa.string()})).commit()
    assert run({}, interactions=LOG | {"user": "customer"}).lists == LISTS
    assert_stops(run({}, interactions=LOG), "3 left out (no user id)")


def test_a_snapshot_stays_fixed_for_the_run(adaptdiv):
    delta()
    config = load_config({"interactions": LOG})
    with Job(None, config) as job:
        opened = job.open("interactions", config.interactions)
        deltalake.write_deltalake("log", ROWS[:1], mode="overwrite")
        assert len(opened.collect(job.engine, ["user"])[0]) == 3
        job.check_inputs_unchanged()


@pytest.mark.parametrize("path", ["log/*/*.parquet", "log/user=007", "l*", "."])
def test_a_delta_folder_is_never_read_as_plain_files(run, path):
    delta(partition_by=["user"])
    assert_stops(run({}, interactions={"path": path}), "is a table of Delta")


@pytest.mark.parametrize("path", ["log/data", "log/data/*.parquet"])
def test_an_iceberg_folder_is_never_read_as_plain_files(run, path):
    iceberg()
    assert_stops(run({}, interactions={"path": path}), "is a table of Iceberg")


def test_a_hudi_folder_is_refused(run):
    write({"log/a.parquet": ROWS, "log/.hoodie/hoodie.properties": ""})
    assert_stops(run({}, interactions=LOG), "Hudi", "catalog_table")


def delete_row(file, row, partition):
    """Commit a deletion vector: a Roaring bitmap of one row, in Z85."""
    bitmap = struct.pack("<IQIIIHHIH2x", 1681511377, 1, 0, 12346, 1, 0, 0, 16, row)
    letters = (
        "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    )
    words = struct.unpack(">9I", bitmap)
    inline = "".join(
        letters[word // 85**power % 85] for word in words for power in range(4, -1, -1)
    )
    action = {"path": quote(str(file.relative_to("log"))), "dataChange": True}
    action["partitionValues"] = partition
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": 34, "cardinality": 1}
    stats = json.dumps({"numRecords": pq.read_metadata(file).num_rows})
    added = {"size": file.stat().st_size, "modificationTime": 0, "stats": stats}
    commit({"remove": action}, {"add": action | added | {"deletionVector": vector}})


def test_rows_in_a_deletion_vector_are_gone(run, session, monkeypatch):
    monkeypatch.setattr(file_scan, "_SMALLEST_SPLIT_BYTES", 1)
    deltalake.write_deltalake(
        "log",
        ROWS.take([0, 1, 3, 2]).append_column("shop", [["a b/%"] * 4]),
        partition_by=["shop"],
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=1),
    )
    [file] = Path("log").glob("shop=*/*.parquet")
    delete_row(file, 2, {"shop": "a b/%"})
    assert run({}, interactions=LOG).lists == LISTS


def test_rows_in_icebergs_delete_files_are_gone(run):
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
    from pyiceberg.typedef import Record

    table = iceberg()
    [task] = table.scan().plan_files()
    write({"log/data/deletes.parquet": pa.table({"file_path": [task.file.file_path], "pos": [0]})})
    deletes = DataFile.from_args(
        content=DataFileContent.POSITION_DELETES,
        file_path=f"{table.location()}/data/deletes.parquet",
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=1,
    )
    deletes.spec_id = 0
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
    assert run({}, interactions=LOG).lists == {"a b/%": LISTS["a b/%"]}


def test_files_imported_into_iceberg_are_followed_through_renames(run):
    table = iceberg()
    write({"old.parquet": pa.table({"user": ["new"], "item": [10]})})
    table.add_files([Path("old.parquet").absolute().as_uri()])
    table.update_schema().rename_column("user", "customer").commit()
    assert run({}, interactions=LOG | {"user": "customer"}).lists == LISTS | {"new": ["11", "12"]}


def test_the_leftovers_of_a_dropped_iceberg_table_are_not_read(run):
    iceberg().append(ROWS)
    for early in Path("log/metadata").glob("0000[012]*.json"):
        early.unlink()
    table = iceberg()
    assert_stops(run({}, interactions=LOG), ".metadata.json")
    assert run({}, interactions={"path": table.metadata_location}).lists == LISTS


def test_delta_finds_a_column_that_a_file_has_in_another_case(run):
    delta()
    [file] = map(Path, deltalake.DeltaTable("log").file_uris())
    write({file: ROWS[:3].rename_columns(["USER", "item"])})
    action = {"path": file.name, "dataChange": True, "partitionValues": {}, "modificationTime": 0}
    commit({"add": action | {"size": file.stat().st_size}})
    assert run({}, interactions=LOG).lists == LISTS


def test_an_empty_lake_table_is_an_empty_table(run):
    iceberg()
    deltalake.write_deltalake("blocked", ROWS)
    deltalake.DeltaTable("blocked").delete()
    assert run({}, interactions=LOG, rules={"blocked": {"path": "blocked"}}).lists == LISTS
    assert_stops(run({}, interactions={"path": "blocked"}), "blocked has no rows")


def test_rival_metadata_needs_the_file_named(run):
    current = Path(iceberg().metadata_location.removeprefix("file://"))
    shutil.copy(current, current.with_name(f"{current.name[:5]}-rival.metadata.json"))
    assert_stops(run({}, interactions=LOG), ".metadata.json")
    assert run({}, interactions={"path": str(current)}).lists == LISTS


def test_a_damaged_table_stops(run):
    delta()
    [file] = deltalake.DeltaTable("log").file_uris()
    Path(file).unlink()
    assert_stops(run({}, interactions=LOG), Path(file).name)
    write({"log/_delta_log/00000000000000000002.json": "{half"})
    assert_stops(run({}, interactions=LOG), "Cannot read the table log")
