"""Delta and Iceberg tables: the current snapshot, as files that tasks read themselves."""

import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from adaptdiv_spark.errors import AdaptdivError, InputError, require_extra
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.columnar import ParquetFormat, groups_of, open_parquet
from adaptdiv_spark.io.file_scan import FileScan
from adaptdiv_spark.io.formats import FileSplit, Format, Stored
from adaptdiv_spark.io.listing import ICEBERG_METADATA, DataFile, within_table
from adaptdiv_spark.io.scans import ROWS_AT_ONCE, Scan, TableScan
from adaptdiv_spark.io.storage import ArrowStorage, Entry, Storage, scheme_of
from adaptdiv_spark.io.tally import Tally

_FIELD_ID = b"PARQUET:field_id"
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_DELTA_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
_USE_A_CONNECTOR = "or run on a Spark session that has the table's connector"


@dataclass
class DeltaFormat(ParquetFormat):
    """The table's schema rules: a column may have been renamed, added or widened since a file was
    written. Its fields carry their ids, or their names in the files.

    `deltalake` has a dataset of its own, but that refuses renamed columns and deletion vectors.
    """

    deleted: dict[str, bytes] = field(default_factory=dict)
    """By a file's path, a compressed bit for each row, which is set if the row was deleted."""
    is_lake = True

    def batches(self, stored: Stored, split: FileSplit, columns: Sequence[str]) -> Iterator[Any]:
        batches = super().batches(stored, split, columns)
        if not (bits := self.deleted.get(split.file.entry.path)):
            yield from batches
            return
        groups = open_parquet(stored).metadata
        before = min(groups_of(split, groups.num_row_groups), default=0)
        first = sum(groups.row_group(group).num_rows for group in range(before))
        kept = (
            np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8), count=groups.num_rows)
            == 0
        )
        for batch in batches:
            yield batch.filter(kept[first : first + len(batch)])
            first += len(batch)

    def stored_name(self, name: str, stored: pa.Schema) -> str | None:
        wanted = self.schema.field(name).metadata or {}
        by_id = {(one.metadata or {}).get(_FIELD_ID): one.name for one in stored}
        if _FIELD_ID in wanted and set(by_id) != {None}:
            return by_id.get(wanted[_FIELD_ID])
        return super().stored_name(wanted.get(_PHYSICAL_NAME, name.encode()).decode(), stored)

    def absent(self, name: str, file: DataFile, rows: int) -> pa.Array:
        value = pa.scalar(file.folder_columns.get(name), self.schema.field(name).type)
        return pa.repeat(value, rows)

    def conformed(self, rows: pa.Table, file: DataFile, columns: Sequence[str]) -> pa.Table:
        for name in columns:
            own, now = self.stored_name(name, rows.schema), self.schema.field(name).type
            if own and not _inner_names(now) <= _inner_names(rows[own].type):
                raise InputError(
                    f"{file.name}: the fields inside the column {name!r} have been renamed or "
                    f"added since it was written. Rewrite the table, {_USE_A_CONNECTOR}."
                )
        return super().conformed(rows, file, columns)


@dataclass
class IcebergFormat(Format):
    """pyiceberg's own scan reads each file, with its deletes, renames and default values."""

    schema: pa.Schema
    metadata: Any
    files: "_IcebergFiles"
    tasks: dict[str, Any]
    """By a file's path."""

    def can_split(self, file: DataFile) -> bool:
        return False

    def rows_a_byte(self, stored: Stored, file: DataFile, place: int) -> float:
        return self.tasks[file.entry.path].file.record_count / file.entry.size

    def read(
        self, stored: Stored, split: FileSplit, columns: Sequence[str], tally: Tally
    ) -> Iterator[pa.Table]:
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan

        task, schema = self.tasks[split.file.entry.path], self.metadata.schema().select(*columns)
        files: Any = replace(self.files, held={task.file.file_path: stored})
        with _naming_damage(split.file.name):
            rows = ArrowScan(self.metadata, files, schema, AlwaysTrue()).to_table([task])
        plain = [cells.plain(rows[name]).cast(self.schema.field(name).type) for name in columns]
        return map(pa.table, pa.table(plain, list(columns)).to_batches(ROWS_AT_ONCE))


def snapshot_scan(storage: Storage, kind: str, path: str) -> tuple[Scan, str]:
    """The scan of a "delta" or "iceberg" table as it is now, and the name of that version."""
    resolve, library = {"delta": (_delta, "deltalake"), "iceberg": (_iceberg, "pyiceberg")}[kind]
    require_extra(kind, [library], f"{path}, a {kind.title()} table,")
    with _naming_damage(path):
        version, form, files, rows = resolve(storage, path)
    if not files:
        return TableScan(form.schema.empty_table()), str(version)
    files.sort(key=lambda file: file.entry.path)
    return FileScan(files, form, form.schema, rows), str(version)


def _delta(storage: Storage, path: str) -> tuple[int | None, Format, list[DataFile], int]:
    from deltalake import DeltaTable

    root = storage.absolute(path)
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    options = {}
    if endpoint and scheme_of(root) == "s3":
        options = {"aws_endpoint": endpoint, "allow_http": str(endpoint[:5] == "http:").lower()}
    table = DeltaTable(root, storage_options=options)
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _DELTA_FEATURES):
        raise InputError(
            f"{path} uses Delta's feature {unknown[0]}, which cannot be honoured here. Copy the "
            f"table without it, {_USE_A_CONNECTOR}."
        )
    mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    fields = []
    for column, own in zip(
        pa.schema(table.schema().to_arrow()), table.schema().fields, strict=True
    ):
        known_by = {
            "none": {},
            "name": {_PHYSICAL_NAME: own.metadata.get(_PHYSICAL_NAME.decode())},
            "id": {_FIELD_ID: str(own.metadata.get("delta.columnMapping.id"))},
        }
        fields.append(pa.field(column.name, column.type, metadata=known_by[mapping]))
    added = pa.table(table.get_add_actions(flatten=False))
    used = {"path", "size_bytes", "num_records", "partition"}.intersection(added.column_names)
    files, rows = [], 0
    for action in added.select(sorted(used)).to_pylist():
        place = unquote(action["path"])
        place = place if scheme_of(place) or place.startswith("/") else f"{root}/{place}"
        entry = Entry(storage.absolute(place), action["size_bytes"], 0)
        files.append(DataFile(entry, entry.path, action.get("partition") or {}))
        rows += action.get("num_records") or entry.size // 10  # statistics are optional
    form = DeltaFormat(pa.schema(fields), fills_missing=True)
    paths = {within_table(file.entry.path): file.entry.path for file in files}
    for batch in table.deletion_vectors() if "deletionVectors" in features else ():
        for uri, kept in zip(*pa.record_batch(batch).columns, strict=True):
            deleted = ~kept.values.to_numpy(zero_copy_only=False)
            own_path = paths[within_table(unquote(uri.as_py()))]
            form.deleted[own_path] = zlib.compress(np.packbits(deleted).tobytes())
            rows -= int(deleted.sum())
    return table.version(), form, files, max(rows, 0)


def _iceberg(storage: Storage, path: str) -> tuple[int | None, Format, list[DataFile], int]:
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.table import StaticTable

    current = storage.absolute(path)
    if not ICEBERG_METADATA.fullmatch(current.rpartition("/")[2]):
        current = _current_metadata(storage, path, f"{current}/metadata")
    metadata = _metadata(storage, current)
    is_elsewhere = "write.metadata.path" in metadata.properties
    root = metadata.location if is_elsewhere else current.rsplit("/", 2)[0]
    placing = _IcebergFiles(metadata.location, storage.absolute(root), storage=storage)
    table = StaticTable(("table",), metadata, current, placing, NoopCatalog("none"))  # type: ignore[arg-type]
    tasks = {placing.placed(task.file.file_path): task for task in table.scan().plan_files()}
    files = [
        DataFile(Entry(place, task.file.file_size_in_bytes, 0), place, {})
        for place, task in tasks.items()
    ]
    columns = table.schema().as_arrow()
    schema = pa.schema((one.name, cells.plain_type(one.type)) for one in columns)
    form = IcebergFormat(schema, metadata, replace(placing, storage=ArrowStorage()), tasks)
    rows = sum(task.file.record_count for task in tasks.values())
    return metadata.current_snapshot_id, form, files, rows


def _metadata(storage: Storage, path: str) -> Any:
    from pyiceberg.serializers import FromInputFile

    return FromInputFile.table_metadata(_IcebergFile(path, io.BytesIO(storage.read(path))))  # type: ignore[arg-type]


def _current_metadata(storage: Storage, path: str, folder: str) -> str:
    """Only a catalog knows it for certain, so the folder must leave no doubt."""
    numbered = [
        (int(found[1]), entry)
        for entry in storage.entries(folder)
        if (found := ICEBERG_METADATA.fullmatch(entry.name))
    ]
    highest, current = max(numbered)
    # A table that was dropped and made anew counts from 0 again, beside the old one's files.
    newest = max(numbered, key=lambda one: one[1].modified)
    ends = [entry for number, entry in numbered if number in (min(numbered)[0], highest, newest[0])]
    tables = {_metadata(storage, entry.path).table_uuid for entry in ends}
    if len(tables) > 1 or sum(number == highest for number, _ in numbered) > 1:
        raise InputError(
            f"{path} has rival metadata files, so only its catalog knows the current one. Give "
            "that .metadata.json file as the path, or name the table as a catalog_table."
        )
    return current.path


@dataclass
class _IcebergFile:
    """What pyiceberg needs of an `InputFile`."""

    location: str
    stored: Stored

    def open(self, seekable: bool = True) -> Stored:
        return self.stored


@dataclass
class _IcebergFiles:
    """What pyiceberg needs of a `FileIO`. A table that was copied is read where it is now."""

    written_at: str
    root: str
    storage: Storage
    held: dict[str, Stored] = field(default_factory=dict)
    """Files that are open already."""

    def placed(self, location: str) -> str:
        below = location.removeprefix(self.written_at.rstrip("/") + "/")
        return self.storage.absolute(location) if below == location else f"{self.root}/{below}"

    def new_input(self, location: str) -> _IcebergFile:
        stored = self.held.get(location) or io.BytesIO(self.storage.read(self.placed(location)))
        return _IcebergFile(location, stored)


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    """The libraries raise errors of many kinds. An outage is not the table's fault."""
    try:
        yield
    except AdaptdivError:
        raise
    except Exception as error:
        cause = re.sub(r"\s+", " ", re.sub(r"\x1b\[\d+m", "", str(error)))[:300].rstrip(". ")
        is_outage = isinstance(error, OSError) and scheme_of(path) not in ("", "file")
        kind = AdaptdivError if is_outage else InputError
        raise kind(f"Cannot read the table {path}: {cause}. Check its metadata.") from None


def _inner_names(kind: Any) -> set[str]:
    if pa.types.is_struct(kind):
        return {name for one in kind for name in (one.name, *_inner_names(one.type))}
    return _inner_names(kind.value_type) if hasattr(kind, "value_field") else set()
