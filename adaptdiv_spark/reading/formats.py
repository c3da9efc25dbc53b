"""The formats of files. Each finds a table's columns from a few files, and then reads any."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.engine.storage import Storage
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading import cells, delimited, json_lines
from adaptdiv_spark.reading.columns import find_columns, folded
from adaptdiv_spark.reading.compression import (
    CHUNK_BYTES,
    Stored,
    is_packed,
    lines_between,
    unpacked,
    whole_lines,
)
from adaptdiv_spark.reading.delimited import HEAD_BYTES, Layout, find_layout
from adaptdiv_spark.reading.listing import DataFile
from adaptdiv_spark.reading.scans import decoded
from adaptdiv_spark.reading.tally import Tally

_CHUNK_ROWS = 2**17
_SAMPLE_BYTES = 2**15
_SIGNATURES = {
    rb"PAR1[\x00-\x1f]": 'Parquet. Set {key}.format = "parquet"',
    rb"ORC[\x00-\x1f]": 'ORC. Set {key}.format = "orc"',
    rb"\x1f\x8b": "gzip. End its name in .gz",
    rb"\x28\xb5\x2f\xfd": "zstd. End its name in .zst",
    rb"BZh\d1AY&SY": "bzip2. End its name in .bz2",
    rb"\x04\x22\x4d\x18": "LZ4. End its name in .lz4",
    rb"\xfd7zXZ": "xz. Unpack it",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\x00 ]": "an archive. Unpack it",
    rb"\xff\x06\x00\x00sNaPpY": "framed Snappy. Unpack it",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip. Save the table as CSV",
    rb"Obj\x01": "Avro. Write it as Parquet, or name it as a catalog_table",
    rb"ARROW1|FEA1|\xff\xff\xff\xff": "Arrow or Feather. Write it as Parquet",
    rb"SQLite format 3": "an SQLite database. Export the table as CSV",
    rb"\x80[\x02-\x05]|\x93NUMPY|\x89HDF": "a pickle, NumPy or HDF5 file. Write it as Parquet",
}


class FileSplit(NamedTuple):
    """The lines, or the row groups, that begin in a range of a file's bytes."""

    file: DataFile
    start: int
    end: int


class Format(ABC):
    """It is sent to the tasks."""

    schema: pa.Schema
    """Without the columns that folders give."""

    @abstractmethod
    def can_split(self, file: DataFile) -> bool: ...

    @abstractmethod
    def read(
        self, stored: Stored, split: FileSplit, columns: Sequence[str], tally: Tally
    ) -> Iterator[pa.Table]:
        """Tables with these columns of `schema`."""

    @abstractmethod
    def rows_a_byte(self, stored: Stored, file: DataFile, place: int) -> float:
        """Near this place in the file."""


class LineFormat(Format):
    splits_at_newlines = True

    @abstractmethod
    def parse(
        self,
        file: DataFile,
        head: bytes,
        chunks: Iterable[bytes],
        columns: Sequence[str],
        tally: Tally,
        ends: tuple[bool, bool],
    ) -> Iterator[pa.Table]:
        """From chunks of whole lines. `ends` says whether they open the file, and close it."""

    def can_split(self, file: DataFile) -> bool:
        return self.splits_at_newlines and not is_packed(file.entry.path)

    def read(
        self, stored: Stored, split: FileSplit, columns: Sequence[str], tally: Tally
    ) -> Iterator[pa.Table]:
        file, start, end = split
        head = head_of(stored, file)
        if self.can_split(file):
            chunks: Iterable[bytes] = lines_between(stored, start, end)
        else:
            chunks = unpacked(stored, file.entry.path)
            chunks = whole_lines(chunks) if self.splits_at_newlines else [b"".join(chunks)]
        return self.parse(file, head, chunks, columns, tally, (not start, end == file.entry.size))

    def rows_a_byte(self, stored: Stored, file: DataFile, place: int) -> float:
        """A compressed file can be sampled only near its start."""
        if not is_packed(file.entry.path):
            stored.seek(max(place - _SAMPLE_BYTES // 2, 0))
            text = stored.read(_SAMPLE_BYTES) or b""
            return text.count(b"\n") / max(len(text), 1)
        lines = 0
        for chunk in unpacked(stored, file.entry.path, _SAMPLE_BYTES):
            lines += chunk.count(b"\n")
            if stored.tell() > CHUNK_BYTES:
                break
        return lines / max(stored.tell(), 1)


@dataclass
class TextFormat(LineFormat):
    """Each file has its own header, so files may order and spell their columns differently."""

    key: str
    table: Table
    wanted: Sequence[str]
    first: Layout
    schema: pa.Schema

    @classmethod
    def of(
        cls,
        storage: Storage,
        sample: Sequence[DataFile],
        key: str,
        table: Table,
        wanted: Sequence[str],
    ) -> "TextFormat":
        for file in sample:
            with opened(storage, file) as stored:
                layout = _layout(head_of(stored, file), file, key, table, wanted)
            if layout.columns:
                schema = pa.schema([(name, pa.string()) for name in layout.columns if name])
                return cls(key, table, wanted, layout, schema)
        raise InputError(f"{table.path} is empty. Check {key}.path.")

    @property
    def splits_at_newlines(self) -> bool:  # type: ignore[override]
        return self.first.splits_at_newlines

    def parse(
        self,
        file: DataFile,
        head: bytes,
        chunks: Iterable[bytes],
        columns: Sequence[str],
        tally: Tally,
        ends: tuple[bool, bool],
    ) -> Iterator[pa.Table]:
        layout = _layout(head, file, self.key, self.table, self.wanted)
        if layout.columns:
            keys = {f"{self.key}.{name}": name for name in columns}
            own = list(find_columns(keys, layout.columns, file.name).values())
            for rows in delimited.parse(chunks, layout, own, tally, *ends):
                yield rows.rename_columns(list(columns))


@dataclass
class JsonFormat(LineFormat):
    schema: pa.Schema

    @classmethod
    def of(
        cls, storage: Storage, sample: Sequence[DataFile], key: str, _: Table, wanted: Sequence[str]
    ) -> "JsonFormat":
        heads = []
        for file in sample:
            with opened(storage, file) as stored:
                heads.append(next(whole_lines(unpacked(stored, file.entry.path)), b""))
        return cls(json_lines.schema_of(heads, sample[0].name, wanted))

    def parse(
        self,
        file: DataFile,
        head: bytes,
        chunks: Iterable[bytes],
        columns: Sequence[str],
        tally: Tally,
        ends: tuple[bool, bool],
    ) -> Iterator[pa.Table]:
        return json_lines.parse(chunks, self.schema, columns, tally)


@dataclass
class ColumnarFormat(Format):
    """Files may differ in the columns that are not read, and in the width of a type."""

    schema: pa.Schema
    fills_missing: bool
    """Whether a column that a file lacks is null there, and no error."""
    ids: Sequence[str] = ()
    """The columns of ids. A float there may have lost digits, so it is never cast."""
    name = ""
    by_ids = False
    """Whether columns are known by their ids in the file, which Spark does not pass on."""

    @classmethod
    def of(
        cls, storage: Storage, sample: Sequence[DataFile], key: str, table: Table, _: Sequence[str]
    ) -> "ColumnarFormat":
        kinds: dict[str, pa.DataType] = {}
        ids = [] if table.query else table.id_columns()
        for file in sample:
            with opened(storage, file) as stored:
                for column in (own := cls.schema_of(stored)):
                    kind = decoded(column.type)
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
            column = rows[own] if own else self.absent(name, file, len(rows))
            try:
                written = decoded(column.type)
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
        return _parquet(stored).schema_arrow

    def batches(self, stored: Stored, split: FileSplit, columns: Sequence[str]) -> Iterator[Any]:
        file = _parquet(stored)
        own = self.stored_names(columns, file.schema_arrow)
        for group in _groups_of(split, file.num_row_groups):
            yield from file.iter_batches(_CHUNK_ROWS, [group], own, use_threads=False)

    def rows_a_byte(self, stored: Stored, file: DataFile, place: int) -> float:
        return _parquet(stored).metadata.num_rows / file.entry.size


class OrcFormat(ColumnarFormat):
    name = "orc"

    @staticmethod
    def schema_of(stored: Stored) -> pa.Schema:
        return _orc(stored).schema

    def batches(self, stored: Stored, split: FileSplit, columns: Sequence[str]) -> Iterator[Any]:
        file = _orc(stored)
        own = self.stored_names(columns, file.schema)
        return (file.read_stripe(stripe, own) for stripe in _groups_of(split, file.nstripes))

    def rows_a_byte(self, stored: Stored, file: DataFile, place: int) -> float:
        return _orc(stored).nrows / file.entry.size


FORMATS: dict[str, Any] = {
    "text": TextFormat,
    "json": JsonFormat,
    "parquet": ParquetFormat,
    "orc": OrcFormat,
}
"""Each has `of(storage, sample, key, table, wanted)`."""


@contextmanager
def opened(storage: Storage, file: DataFile) -> Iterator[Stored]:
    with naming_damage(file), storage.open(file.entry) as stored:
        yield stored


@contextmanager
def naming_damage(file: DataFile) -> Iterator[None]:
    """The storage raises its own errors, so any other comes from what the file holds."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {file.name}: {str(error).rstrip('.')}. Restore it, or check its format."
        ) from None


def head_of(stored: Stored, file: DataFile) -> bytes:
    """The first unpacked bytes. The file is left at its start."""
    head = b""
    for chunk in unpacked(stored, file.entry.path, HEAD_BYTES):
        if len(head := head + chunk) >= HEAD_BYTES:
            break
    stored.seek(0)
    return head[:HEAD_BYTES]


def spelt_as(present: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Those of the columns that are present, in that spelling."""
    spellings = {folded(name): name for name in present} | {name: name for name in present}
    return [own for name in columns if (own := spellings.get(name) or spellings.get(folded(name)))]


def _layout(head: bytes, file: DataFile, key: str, table: Table, wanted: Sequence[str]) -> Layout:
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"{file.name} is not text, but {advice.format(key=key)}.")
    if head[:1024].count(0) > 1 and table.encoding == "utf-8":
        raise InputError(
            f"{file.name} holds zero bytes, so is a binary file or not UTF-8. Write the table as "
            f'CSV or Parquet or, if it is UTF-16 text, set {key}.encoding = "utf-16".'
        )
    return find_layout(head, file.name, key, table, wanted)


def _groups_of(split: FileSplit, groups: int) -> list[int]:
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


def _parquet(stored: Stored) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(stored, page_checksum_verification=True, coerce_int96_timestamp_unit="us")


def _orc(stored: Stored) -> Any:
    from pyarrow import orc

    return orc.ORCFile(stored)
