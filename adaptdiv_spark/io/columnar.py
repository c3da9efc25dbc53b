"""The formats that store typed columns in groups of rows: Parquet and ORC."""

import io
import zlib
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.formats import (
    FileSplit,
    Format,
    Stored,
    opened,
    read_varint,
    sample_of,
    spelt_as,
    unpacked_size,
)
from adaptdiv_spark.io.listing import DataFile
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.io.times import with_zone

_CHUNK_ROWS = 2**17


@dataclass
class ColumnarFormat(Format):
    """Files may differ in the columns that are not read, and in the width of a type."""

    schema: pa.Schema
    fills_missing: bool
    """Whether a column that a file lacks is null there, and no error."""
    ids: Sequence[str] = ()
    """The columns of ids. A float there may have lost digits, so it is never cast."""
    name = ""
    is_lake = False
    """If so, Spark's reader will not do: it gives neither the ids of columns nor places of rows."""

    @classmethod
    def of(
        cls, storage: Storage, files: Sequence[DataFile], key: str, table: Table, _: Sequence[str]
    ) -> "ColumnarFormat":
        kinds: dict[str, pa.DataType] = {}
        ids = [] if table.query else table.id_columns()
        for file in sample_of(files):
            with opened(storage, file) as stored:
                for column in (own := cls.schema_of(stored)):
                    kind = cells.plain_type(column.type)
                    name = next(iter(spelt_as(list(kinds), [column.name])), column.name)
                    name = column.name if name in own.names else name
                    before = kinds.get(name, kind)
                    if spelt_as([name], ids) and cells.is_id(before) != cells.is_id(kind):
                        kinds[name] = before if cells.is_id(before) else kind
                    else:
                        kinds[name] = _wider(before, kind)
        return cls(pa.schema(kinds), bool(table.query), spelt_as(list(kinds), ids))

    @staticmethod
    @abstractmethod
    def schema_of(stored: Stored) -> pa.Schema: ...

    @abstractmethod
    def batches(self, stored: Stored, split: FileSplit, columns: Sequence[str]) -> Iterator[Any]:
        """With those of the columns that the file has."""

    def can_split(self, file: DataFile) -> bool:
        return True

    def read(
        self, stored: Stored, split: FileSplit, columns: Sequence[str], tally: Tally
    ) -> Iterator[pa.Table]:
        for batch in self.batches(stored, split, columns):
            yield self.conformed(pa.table(batch), split.file, columns)

    def stored_name(self, name: str, stored: pa.Schema) -> str | None:
        """What a file with this schema calls the table's column."""
        return next(iter(spelt_as(stored.names, [name])), None)

    def stored_names(self, columns: Sequence[str], stored: pa.Schema) -> list[str]:
        """At least one, so that rows can be counted."""
        found = [own for name in columns if (own := self.stored_name(name, stored))]
        return found or stored.names[:1]

    def absent(self, name: str, file: DataFile, rows: int) -> pa.Array:
        """The column for a file that lacks it."""
        if not self.fills_missing:
            raise InputError(f"{file.name} has no column {name!r}. Add it, or move the file.")
        return pa.nulls(rows)

    def conformed(self, rows: pa.Table, file: DataFile, columns: Sequence[str]) -> pa.Table:
        """A file's rows with the table's columns and types."""
        found = {}
        for name in columns:
            kind, own = self.schema.field(name).type, self.stored_name(name, rows.schema)
            column = cells.plain(rows[own]) if own else self.absent(name, file, len(rows))
            try:
                written = column.type
                fits = _family(written) == _family(kind)
                if written != pa.null() and not (
                    fits and (name not in self.ids or cells.is_id(written))
                ):
                    raise pa.ArrowInvalid
                found[name] = column.cast(kind, safe=not pa.types.is_temporal(kind))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise InputError(
                    f"{file.name}: column {name!r} holds {column.type}, but {kind} in other files. "
                    "Write them with one type."
                ) from None
        return pa.table(found)


class ParquetFormat(ColumnarFormat):
    name = "parquet"

    @staticmethod
    def schema_of(stored: Stored) -> pa.Schema:
        """Spark writes instants as INT96, which is in UTC though it does not say so."""
        file = open_parquet(stored)
        old = {column.path for column in file.schema if column.physical_type == "INT96"}
        return _in_utc(file.schema_arrow, old)

    def batches(self, stored: Stored, split: FileSplit, columns: Sequence[str]) -> Iterator[Any]:
        file = open_parquet(stored)
        own = self.stored_names(columns, file.schema_arrow)
        for group in groups_of(split, file.num_row_groups):
            yield from file.iter_batches(_CHUNK_ROWS, [group], own, use_threads=False)

    def rows_a_byte(self, stored: Stored, file: DataFile, place: int) -> float:
        return open_parquet(stored).metadata.num_rows / file.entry.size


class OrcFormat(ColumnarFormat):
    name = "orc"

    @staticmethod
    def schema_of(stored: Stored) -> pa.Schema:
        file = _orc(stored)
        return _in_utc(file.schema, file.schema.names if _orc_zone(stored, file) else ())

    def batches(self, stored: Stored, split: FileSplit, columns: Sequence[str]) -> Iterator[Any]:
        file = _orc(stored)
        own = self.stored_names(columns, file.schema)
        zone = _orc_zone(stored, file)
        for stripe in groups_of(split, file.nstripes):
            rows = pa.table(file.read_stripe(stripe, own))
            yield with_zone(rows, zone) if zone else rows

    def rows_a_byte(self, stored: Stored, file: DataFile, place: int) -> float:
        return _orc(stored).nrows / file.entry.size


def groups_of(split: FileSplit, groups: int) -> list[int]:
    size = split.file.entry.size
    return [group for group in range(groups) if split.start <= group * size // groups < split.end]


def _wider(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The first, where no type holds both."""
    if first == second or pa.null() not in (first, second) and _family(first) != _family(second):
        return first
    try:
        both = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return first


def _family(kind: pa.DataType) -> Any:
    """Types of one family differ only in width or unit."""
    if kind == pa.null():
        return kind
    for belongs in (cells.is_text, pa.types.is_boolean, cells.is_number, pa.types.is_timestamp):
        if belongs(kind):
            return belongs
    return pa.types.is_nested if pa.types.is_nested(kind) else kind


def open_parquet(stored: Stored) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(stored, page_checksum_verification=True, coerce_int96_timestamp_unit="us")


def _orc(stored: Stored) -> Any:
    from pyarrow import orc

    return orc.ORCFile(stored)


def _in_utc(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    """The schema in which those of these columns that are timestamps are instants."""
    return pa.schema(
        field.with_type(pa.timestamp(field.type.unit, "UTC"))
        if field.name in names and pa.types.is_timestamp(field.type)
        else field
        for field in schema
    )


def _orc_zone(stored: Stored, file: Any) -> str | None:
    """The zone of the file's writer. Arrow gives times on its clock, but not its name.

    Field 3 of the file's footer places a stripe, and field 3 of the stripe's footer is the zone.
    """
    if not file.nstripes or not any(map(pa.types.is_timestamp, file.schema.types)):
        return None

    def footer(start: int, length: int) -> dict[int, Any]:
        stored.seek(start)
        return _protobuf_fields(_orc_unpacked(stored.read(length) or b"", file.compression))

    end = file.file_length - 1 - file.file_postscript_length
    stripe = _protobuf_fields(footer(end - file.file_footer_length, file.file_footer_length)[3])
    start = sum(stripe.get(field, 0) for field in (1, 2, 3))  # offset, index and data
    zone = footer(start, stripe[4]).get(3, b"GMT").decode()
    return None if zone == "GMT" else zone  # what Arrow records for times that have no zone


def _orc_unpacked(packed: bytes, compression: str) -> bytes:
    """Each chunk starts with twice its length, plus 1 if it is stored as it is."""
    if compression == "UNCOMPRESSED" or not packed:
        return packed
    length, is_plain = divmod(int.from_bytes(packed[:3], "little"), 2)
    chunk, codec = packed[3 : 3 + length], compression.lower().replace("lz4", "lz4_raw")
    if not is_plain and codec == "zlib":
        chunk = zlib.decompress(chunk, wbits=-15)
    elif not is_plain and codec == "zstd":
        chunk = pa.CompressedInputStream(pa.BufferReader(chunk), codec).read()
    elif not is_plain:
        chunk = pa.Codec(codec).decompress(chunk, unpacked_size(codec, chunk), asbytes=True)
    return chunk + _orc_unpacked(packed[3 + length :], compression)


def _protobuf_fields(message: bytes) -> dict[int, Any]:
    """The last value of each field. ORC's footers hold only numbers and runs of bytes."""
    stream, fields = io.BytesIO(message), dict[int, Any]()
    while key := read_varint(stream):
        number = read_varint(stream)
        fields[key >> 3] = stream.read(number) if key & 7 == 2 else number
    return fields
