"""What a format of files is, and the two that have a row on each line: text and JSON.

Those two may be compressed, as their ending says. They are read in chunks of whole lines.
"""

import io
import json
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import delimited
from adaptdiv_spark.io.cells import find_column, folded
from adaptdiv_spark.io.delimited import HEAD_BYTES, Layout, find_layout
from adaptdiv_spark.io.listing import DataFile
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.kernel import kernel

Stored = io.RawIOBase | io.BytesIO

CHUNK_BYTES = 2**22
_LINE_BYTES = 2**14
MOST_SAMPLES = 16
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


_JSON_PROBLEM = "Each line must hold whole JSON objects, in UTF-8"
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_TYPED = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_SAMPLE_OBJECTS = 200
_JSON_SAMPLE_BYTES = 2**16
_BLANKS = re.compile(r"[\s\ufeff]*")


class FileSplit(NamedTuple):
    """The lines, or the row groups, that begin in a range of a file's bytes."""

    file: DataFile
    start: int
    end: int


class Lines(NamedTuple):
    """Consecutive lines of a file, unpacked."""

    file: DataFile
    head: bytes
    """The file's first bytes, which hold its header."""
    chunks: Iterable[bytes]
    """Each is whole lines."""
    ends: tuple[bool, bool]
    """Whether they open the file, and whether they close it."""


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
    def parse(self, lines: Lines, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        """Tables with these columns of `schema`."""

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
        return self.parse(
            Lines(file, head, chunks, (not start, end == file.entry.size)), columns, tally
        )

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
        files: Sequence[DataFile],
        key: str,
        table: Table,
        wanted: Sequence[str],
    ) -> "TextFormat":
        for file in sample_of(files):
            with opened(storage, file) as stored:
                layout = _layout(head_of(stored, file), file, key, table, wanted)
            if layout.columns:
                schema = pa.schema([(name, pa.string()) for name in layout.columns if name])
                return cls(key, table, wanted, layout, schema)
        raise InputError(f"{table.path} is empty. Check {key}.path.")

    @property
    def splits_at_newlines(self) -> bool:  # type: ignore[override]
        return self.first.splits_at_newlines

    def parse(self, lines: Lines, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        file, head, chunks, ends = lines
        layout = _layout(head, file, self.key, self.table, self.wanted)
        if layout.columns:
            setting = f"the key of [{self.key}] that names it"
            own = [find_column(name, layout.columns, file.name, setting) for name in columns]
            for rows in delimited.parse(chunks, layout, own, tally, *ends):
                yield rows.rename_columns(list(columns))


@dataclass
class JsonFormat(LineFormat):
    """JSON Lines. Numbers and flags come as text, so that no id is rounded."""

    schema: pa.Schema

    @classmethod
    def of(
        cls, storage: Storage, files: Sequence[DataFile], key: str, _: Table, wanted: Sequence[str]
    ) -> "JsonFormat":
        """From the first lines of some files. A wanted key that they lack is sought in all."""
        lines = []
        for file in sample_of(files):
            with opened(storage, file) as stored:
                head = next(whole_lines(unpacked(stored, file.entry.path)), b"")
            lines += head.split(b"\n", _SAMPLE_OBJECTS)[:_SAMPLE_OBJECTS]
            lines += _lines_with_keys(head, wanted)
        if not _objects(lines, Tally()):
            raise InputError(
                f"{files[0].name} is not JSON Lines. Write one UTF-8 JSON object a line."
            )
        seen = b"\n".join(lines)
        lacking = {name for name in wanted if not any(_lines_with_keys(seen, [name]))}
        for file in files:
            if not lacking:
                break
            with opened(storage, file) as stored:
                for chunk in whole_lines(unpacked(stored, file.entry.path)):
                    found = {
                        name: line for name in lacking for line in _lines_with_keys(chunk, [name])
                    }
                    lines += found.values()
                    lacking -= found.keys()
        return cls(pa.schema(_type_of(_objects(lines, Tally()))))

    def parse(self, lines: Lines, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        return parse_json(lines.chunks, self.schema, columns, tally)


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


def sample_of(files: Sequence[DataFile]) -> list[DataFile]:
    """The few that the driver opens, from the first to the last."""
    return [
        files[n]
        for n in np.unique(np.linspace(0, len(files) - 1, MOST_SAMPLES).round().astype(int))
    ]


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
        setting = table.alias(f"{key}.encoding")
        raise InputError(
            f"{file.name} holds zero bytes, so is a binary file or not UTF-8. Write the table as "
            f'CSV or Parquet or, if it is UTF-16 text, set {setting} to "utf-16".'
        )
    return find_layout(head, file.name, key, table, wanted)


def _lines_with_keys(chunk: bytes, names: Iterable[str]) -> Iterator[bytes]:
    """For each key, the first line that has a value for it or, failing that, a null."""
    lowered = chunk.lower()
    for name in names:
        spellings = {
            json.dumps(name, ensure_ascii=plain).encode().lower() for plain in (True, False)
        }
        key = rb"(?:%s)\s*:\s*" % b"|".join(map(re.escape, spellings))
        if found := re.search(key + rb"(?!null|\[\])\S", lowered) or re.search(key, lowered):
            start = chunk.rfind(b"\n", 0, found.start()) + 1
            yield chunk[start : chunk.find(b"\n", start) + 1 or None]


def parse_json(
    chunks: Iterable[bytes], schema: pa.Schema, columns: Sequence[str], tally: Tally
) -> Iterator[pa.Table]:
    """Parse chunks of whole lines. A key that an object lacks is null."""
    wanted = pa.schema([schema.field(name) for name in columns])
    for chunk in chunks:
        rows = _by_arrow(chunk, wanted)
        yield _by_python(chunk, wanted, tally) if rows is None else rows


def _by_arrow(chunk: bytes, wanted: pa.Schema) -> pa.Table | None:
    """The quick way, for flat columns whose cells are all of one type. Else None."""
    try:
        first = [json.loads(line) for line in chunk[:_JSON_SAMPLE_BYTES].splitlines()[:-1][:20]]
        kinds = ({type(found.get(name)) for found in first} - {type(None)} for name in wanted.names)
        typed = pa.schema(
            (name, _TYPED[float if float in own else own.pop()])
            for name, own in zip(wanted.names, kinds, strict=True)
        )
        rows = pyarrow.json.read_json(
            pa.BufferReader(chunk),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk) + 1),
            pyarrow.json.ParseOptions(typed, unexpected_field_behavior="ignore"),
        )
        rows.validate(full=True)
    except (ValueError, KeyError, AttributeError, RecursionError, pa.ArrowException):
        return None
    lines = np.count_nonzero(np.frombuffer(chunk, np.uint8)[:-1] == ord("\n")) + 1
    if len(rows) != lines or any(map(pa.types.is_nested, wanted.types)):
        return None
    if all(column.null_count for column in rows.columns) and re.search(rb"(?m)^\s*null", chunk):
        return None  # some versions of Arrow take such a line for a row
    for place, (name, column) in enumerate(zip(wanted.names, rows.columns, strict=True)):
        key = f'"{name}"'.encode()
        if column.null_count and chunk.lower().count(key.lower()) != chunk.count(key):
            return None  # some objects have the key in another case
        # A whole float may be an id, which must stay as it is written.
        if column.type == pa.float64() and pc.any(pc.equal(pc.floor(column), column)).as_py():
            written = re.findall(re.escape(key) + rb"\s*:\s*([-\d.eE+]+)", chunk)
            if column.null_count or len(written) != len(rows):
                return None
            rows = rows.set_column(place, name, pa.array(written, pa.string()))
    return rows.cast(wanted)


def _by_python(chunk: bytes, wanted: pa.Schema, tally: Tally) -> pa.Table:
    objects, columns = _objects(chunk.splitlines(), tally), {}
    spellings = {key for found in objects for key in found}
    for field in wanted:
        values = [found.get(field.name) for found in objects]
        for key in spellings - {field.name}:
            if folded(key) == folded(field.name) and key not in wanted.names:
                values = [found.get(key, own) for found, own in zip(objects, values, strict=True)]
        columns[field.name] = values
    misfits = {
        row
        for field in wanted
        if field.type == pa.string()
        for row, value in enumerate(columns[field.name])
        if value and isinstance(value, list | dict)
    }
    problem = "A key must not hold an array or object where other lines have a plain value"
    tally.malformed(
        problem, len(misfits), [json.dumps(objects[row]) for row in sorted(misfits)[:3]]
    )
    fitting = [row for row in range(len(objects)) if row not in misfits]
    arrays = [[_as(field.type, columns[field.name][row]) for row in fitting] for field in wanted]
    try:
        return pa.table(arrays, schema=wanted)
    except UnicodeError as error:
        raise InputError(f"A JSON text holds half of a character: {error}. Mend it.") from None


def _objects(lines: Iterable[bytes], tally: Tally) -> list[dict[str, Any]]:
    """Files that were joined end to end have two objects on a line."""
    objects, malformed = [], []
    for line in lines:
        try:
            text, place, found = line.decode(), 0, []
            while (blanks := _BLANKS.match(text, place)) and blanks.end() < len(text):
                one, place = _DECODER.raw_decode(text, blanks.end())
                if not isinstance(one, dict):
                    raise ValueError
                found.append(one)
            objects += found
        except (ValueError, RecursionError):
            # Each object counts, or one line that is allowed could hide many.
            malformed += [line[:200].decode(errors="replace")] * (1 + line.count(b"}{"))
    tally.malformed(_JSON_PROBLEM, len(malformed), malformed)
    return objects


def _type_of(values: list[Any]) -> pa.DataType:
    if lists := [value for value in values if isinstance(value, list)]:
        return pa.list_(_type_of([element for value in lists for element in value]))
    if objects := [value for value in values if value and isinstance(value, dict)]:
        keys = dict.fromkeys(key for value in objects for key in value)
        return pa.struct([(key, _type_of([value.get(key) for value in objects])) for key in keys])
    return pa.string()


def _as(kind: pa.DataType, value: Any) -> Any:
    if value is None or value in ([], {}) and kind == pa.string():
        return None
    if pa.types.is_list(kind):
        return [
            _as(kind.value_type, one) for one in (value if isinstance(value, list) else [value])
        ]
    if pa.types.is_struct(kind):
        fields = value if isinstance(value, dict) else {}
        return {field.name: _as(field.type, fields.get(field.name)) for field in kind}
    return value if isinstance(value, str) else json.dumps(value)


def is_packed(path: str) -> bool:
    return ending_of(path) in _UNPACKERS


def ending_of(path: str) -> str:
    return PurePosixPath(path.lower()).suffix


def unpacked(file: Stored, path: str, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """A whole file. Damage raises `OSError`."""
    if unpack := _UNPACKERS.get(ending_of(path)):
        return unpack(file, chunk_bytes)
    return iter(partial(file.read, chunk_bytes), b"")


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut after line feeds."""
    waiting: list[bytes] = []
    for chunk in chunks:
        if cut := chunk.rfind(b"\n") + 1:
            yield b"".join([*waiting, chunk[:cut]])
            waiting = []
        waiting.append(chunk[cut:])
    if rest := b"".join(waiting):
        yield rest


def lines_between(file: Stored, start: int, end: int) -> Iterator[bytes]:
    """The lines that begin after byte `start` and no later than `end`; from 0, the first too."""
    first = _next_line(file, start) if start else 0
    while first <= end and (last := _next_line(file, min(first + CHUNK_BYTES, end))) > first:
        file.seek(first)
        yield file.read(last - first) or b""
        first = last


def _next_line(file: Stored, place: int) -> int:
    """Where the first line begins that begins after `place`, or where the file ends."""
    file.seek(place)
    while part := file.read(_LINE_BYTES):
        if (found := part.find(b"\n")) >= 0:
            return place + found + 1
        place += len(part)
    return place


def _stream(codec: str, file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    # Buffered, as Arrow asks for a few kilobytes at a time and each read may be a request.
    stored = pa.BufferedInputStream(pa.PythonFile(_Borrowed(file), "r"), chunk_bytes)
    stream = pa.CompressedInputStream(stored, codec)
    while chunk := stream.read(chunk_bytes):
        yield chunk


class _Borrowed(io.RawIOBase):
    """Arrow closes the file that it is given, but ours is read again after its first lines."""

    def __init__(self, file: Stored) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, most: int = -1) -> bytes | None:
        return self._file.read(most)


def _deflate(file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    try:
        while chunk := stream.unconsumed_tail or file.read(chunk_bytes):
            yield stream.decompress(chunk, chunk_bytes)
        yield stream.flush()
    except zlib.error as error:
        raise OSError(str(error)) from None
    if not stream.eof or stream.unused_data:
        raise OSError("the compressed stream does not end where the file does")


def _hadoop_blocks(codec: str, file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    """Spark's snappy and lz4. A block gives its unpacked size, then chunks that add up to it."""
    damage = OSError(f"these are not Hadoop's blocks of {codec}, or the last is cut short")

    def length() -> int:
        written = file.read(4) or b""
        if len(written) < 4 or (size := int.from_bytes(written)) >= 2**27:
            raise damage
        return size

    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    while file.tell() < end:
        left = length()
        while left:
            packed = file.read(length()) or b""
            if not 0 < (size := unpacked_size(codec, packed)) <= left:
                raise damage
            left -= size
            yield pa.Codec(codec).decompress(packed, size, asbytes=True)


def unpacked_size(codec: str, packed: bytes) -> int:
    """Of `snappy` or `lz4_raw` data. Arrow must be told it, and pads its result if told more."""
    if codec == "snappy":
        return read_varint(io.BytesIO(packed))
    return _lz4_size(np.frombuffer(packed, np.uint8))


def read_varint(stream: io.BytesIO) -> int:
    """Seven bits a byte, lowest first, as Snappy and Protocol Buffers write numbers."""
    number = shift = 0
    while byte := stream.read(1):
        number, shift = number | (byte[0] & 127) << shift, shift + 7
        if byte[0] < 128:
            break
    return number


@kernel
def _lz4_size(packed: Array) -> int:
    """Each sequence has a count of literal bytes, those bytes, and a match of 4 bytes or more."""
    at = size = 0
    while at < len(packed):
        token = int(np.int64(packed[at]))
        at += 1
        for is_match in (False, True):
            count = token & 15 if is_match else token >> 4
            goes_on = count == 15
            while goes_on and at < len(packed):
                goes_on = packed[at] == 255
                count, at = count + int(np.int64(packed[at])), at + 1
            size += count + 4 * is_match
            at += 0 if is_match else count + 2
            if at > len(packed):  # the last sequence has no match
                break
    return size


def _lz4(file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    """The `lz4` program writes frames, and Hadoop blocks of its own."""
    is_frame = file.read(4) == b"\x04\x22\x4d\x18"
    file.seek(0)
    if is_frame:
        return _stream("lz4", file, chunk_bytes)
    return _hadoop_blocks("lz4_raw", file, chunk_bytes)


_UNPACKERS: dict[str, Callable[[Stored, int], Iterator[bytes]]] = {
    ".gz": partial(_stream, "gzip"),
    ".bz2": partial(_stream, "bz2"),
    ".zst": partial(_stream, "zstd"),
    ".zstd": partial(_stream, "zstd"),
    ".deflate": _deflate,
    ".snappy": partial(_hadoop_blocks, "snappy"),
    ".lz4": _lz4,
}
