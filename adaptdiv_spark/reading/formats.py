"""What a format of files is, and the two that have a row on each line: text and JSON."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.engine.storage import Storage
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading import delimited, json_lines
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
from adaptdiv_spark.reading.tally import Tally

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
