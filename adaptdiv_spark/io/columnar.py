"""The formats that store typed columns in groups of rows: Parquet and ORC."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.compression import Stored
from adaptdiv_spark.io.formats import FileSplit, Format, opened, spelt_as
from adaptdiv_spark.io.listing import DataFile
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally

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
