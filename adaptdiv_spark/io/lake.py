"""Delta and Iceberg tables: the current snapshot, as Parquet files that tasks read themselves."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from adaptdiv_spark.errors import AdaptdivError, InputError, require_extra
from adaptdiv_spark.io.columnar import ParquetFormat
from adaptdiv_spark.io.file_scan import FileScan
from adaptdiv_spark.io.listing import ICEBERG_METADATA, DataFile
from adaptdiv_spark.io.storage import Entry, Storage, scheme_of

_FIELD_ID = b"PARQUET:field_id"
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_DELTA_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
_USE_A_CONNECTOR = "or run on a Spark session that has the table's connector"


@dataclass
class LakeFormat(ParquetFormat):
    """The table's schema rules: a column may have been renamed, added or widened since a file was
    written. Its fields carry their ids, or their names in the files."""

    by_ids = True

    def stored_name(self, name: str, stored: pa.Schema) -> str | None:
        wanted = self.schema.field(name).metadata or {}
        by_id = {(field.metadata or {}).get(_FIELD_ID): field.name for field in stored}
        if _FIELD_ID in wanted and set(by_id) != {None}:
            return by_id.get(wanted[_FIELD_ID])
        own = wanted.get(_PHYSICAL_NAME, name.encode()).decode()
        return own if own in stored.names else None

    def absent(self, name: str, file: DataFile, rows: int) -> pa.Array:
        value = pa.scalar(file.folder_columns.get(name), self.schema.field(name).type)
        return pa.repeat(value, rows)

    def conformed(self, rows: pa.Table, file: DataFile, columns: Sequence[str]) -> pa.Table:
        for name in columns:
            if own := self.stored_name(name, rows.schema):
                written, now = (
                    _inner_names(k) for k in (rows[own].type, self.schema.field(name).type)
                )
                if not set(now) <= set(written):
                    raise InputError(
                        f"{file.name}: the fields inside the column {name!r} have been renamed or "
                        f"added since it was written. Rewrite the table, {_USE_A_CONNECTOR}."
                    )
        return super().conformed(rows, file, columns)


def snapshot_scan(storage: Storage, kind: str, path: str) -> tuple[FileScan, str]:
    """The scan of a "delta" or "iceberg" table as it is now, and the name of that version."""
    resolve, library = {"delta": (_delta, "deltalake"), "iceberg": (_iceberg, "pyiceberg")}[kind]
    require_extra(kind, [library], f"{path}, a {kind.title()} table,")
    with _naming_damage(path):
        version, schema, files, rows = resolve(storage, path)
    if not files:
        raise InputError(f"{path} is empty at its current version. Check the table.")
    files.sort(key=lambda file: file.entry.path)
    return FileScan(files, LakeFormat(schema, fills_missing=True), schema, rows), str(version)


def _delta(storage: Storage, path: str) -> tuple[int, pa.Schema, list[DataFile], int]:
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
    if "deletionVectors" in features and any(part.num_rows for part in table.deletion_vectors()):
        raise InputError(
            f"{path} has deletion vectors, so its files hold deleted rows. Apply them with REORG "
            f"TABLE ... APPLY (PURGE), {_USE_A_CONNECTOR}."
        )
    mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    fields = []
    for field, own in zip(pa.schema(table.schema().to_arrow()), table.schema().fields, strict=True):
        known_by = {
            "none": {},
            "name": {_PHYSICAL_NAME: own.metadata.get(_PHYSICAL_NAME.decode())},
            "id": {_FIELD_ID: str(own.metadata.get("delta.columnMapping.id"))},
        }
        fields.append(pa.field(field.name, field.type, metadata=known_by[mapping]))
    added = pa.table(table.get_add_actions(flatten=False))
    used = {"path", "size_bytes", "num_records", "partition"}.intersection(added.column_names)
    files, rows = [], 0
    for action in added.select(sorted(used)).to_pylist():
        place = unquote(action["path"])
        place = place if scheme_of(place) or place.startswith("/") else f"{root}/{place}"
        entry = Entry(storage.absolute(place), action["size_bytes"], 0)
        files.append(DataFile(entry, entry.path, action.get("partition") or {}))
        rows += action.get("num_records") or entry.size // 10  # statistics are optional
    return table.version(), pa.schema(fields), files, rows


def _iceberg(storage: Storage, path: str) -> tuple[int | None, pa.Schema, list[DataFile], int]:
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable
    from pyiceberg.transforms import IdentityTransform

    current = storage.absolute(path)
    if not ICEBERG_METADATA.fullmatch(current.rpartition("/")[2]):
        current = _current_metadata(storage, path, f"{current}/metadata")
    metadata = FromInputFile.table_metadata(_IcebergFile(storage, current))  # type: ignore[arg-type]
    files_io = _IcebergFiles(storage, metadata.location, current.rsplit("/", 2)[0])
    table = StaticTable(("table",), metadata, current, files_io, NoopCatalog("none"))  # type: ignore[arg-type]
    fields = table.schema().fields
    if defaulted := [field.name for field in fields if field.initial_default is not None]:
        raise InputError(
            f"{path}: the column {defaulted[0]!r} has a default value for older rows, which cannot "
            f"be honoured here. Copy the table, {_USE_A_CONNECTOR}."
        )
    files, rows = [], 0
    names = {field.field_id: field.name for field in fields}
    for task in table.scan().plan_files():
        file = task.file
        if task.delete_files or file.file_format != "PARQUET":
            has = "delete files" if task.delete_files else f"{file.file_format.name} files"
            raise InputError(
                f"{path} has {has}, which cannot be honoured here. Compact it to plain Parquet "
                f"with rewrite_data_files, {_USE_A_CONNECTOR}."
            )
        partition = {
            names[field.source_id]: file.partition[place]
            for place, field in enumerate(table.specs()[file.spec_id].fields)
            if isinstance(field.transform, IdentityTransform) and field.source_id in names
        }
        entry = Entry(files_io.placed(file.file_path), file.file_size_in_bytes, 0)
        files.append(DataFile(entry, entry.path, partition))
        rows += file.record_count
    return metadata.current_snapshot_id, schema_to_pyarrow(table.schema()), files, rows


def _current_metadata(storage: Storage, path: str, folder: str) -> str:
    """Only a catalog knows it for certain, so the folder must leave no doubt."""
    numbered = [
        (int(found[1]), entry)
        for entry in storage.entries(folder)
        if (found := ICEBERG_METADATA.fullmatch(entry.name))
    ]
    highest, current = max(numbered)
    rivals = [entry for number, entry in numbered if number == highest]
    # A table that was dropped and made anew counts from 0 again.
    restarted = sum(number == min(numbered)[0] for number, _ in numbered) > 1
    if len(rivals) > 1 or restarted:
        raise InputError(
            f"{path} has rival metadata files, so only its catalog knows the current one. Give "
            "that .metadata.json file as the path, or name the table as a catalog_table."
        )
    return current.path


@dataclass
class _IcebergFile:
    """What pyiceberg needs of an `InputFile`."""

    storage: Storage
    location: str

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self.storage.read(self.location))


@dataclass
class _IcebergFiles:
    """What pyiceberg needs of a `FileIO`. A table that was copied is read where it is now."""

    storage: Storage
    written_at: str
    root: str

    def placed(self, location: str) -> str:
        below = location.removeprefix(self.written_at.rstrip("/") + "/")
        return self.storage.absolute(location) if below == location else f"{self.root}/{below}"

    def new_input(self, location: str) -> _IcebergFile:
        return _IcebergFile(self.storage, self.placed(location))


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


def _inner_names(kind: Any) -> list[str]:
    if pa.types.is_struct(kind):
        return [name for field in kind for name in (field.name, *_inner_names(field.type))]
    return _inner_names(kind.value_type) if hasattr(kind, "value_field") else []
