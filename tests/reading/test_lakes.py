import json
import shutil
import struct
from pathlib import Path

import pyarrow as pa
import pytest

from adaptdiv_spark import load_config
from adaptdiv_spark.dataset.job import Job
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


def test_deletion_vectors_are_refused_where_there_are_any(run):
    delta(configuration={"delta.enableDeletionVectors": "true"})
    assert run({}, interactions=LOG).lists == LISTS

    # A Roaring bitmap that holds row 0, in Z85.
    bitmap = struct.pack("<IQIIIHHIH2x", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 0)
    letters = (
        "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    )
    words = struct.unpack(">9I", bitmap)
    inline = "".join(
        letters[word // 85**power % 85] for word in words for power in range(4, -1, -1)
    )
    [file] = map(Path, deltalake.DeltaTable("log").file_uris())
    action = {"path": file.name, "dataChange": True, "partitionValues": {}}
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": 34, "cardinality": 1}
    added = {"size": file.stat().st_size, "modificationTime": 0, "stats": '{"numRecords": 3}'}
    commit({"remove": action}, {"add": action | added | {"deletionVector": vector}})
    assert_stops(run({}, interactions=LOG), "log has deletion vectors")


def test_icebergs_delete_files_are_refused(run):
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
    from pyiceberg.typedef import Record

    table = iceberg()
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
    assert_stops(run({}, interactions=LOG), "log has delete files")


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
