"""Delimited text: where its header is, and its rows as Arrow tables of strings."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.reading.columns import folded
from adaptdiv_spark.reading.tally import Tally

SEPARATORS = ("::", ",", ";", "\t", "|")
HEAD_BYTES = 2**16
_HEADER_WITHIN_LINES = 30
_LONGEST_QUOTED_FIELD = 2**27
_UNIT_SEPARATOR = "\x1f"  # stands in for a separator of several characters, which Arrow lacks


@dataclass(frozen=True)
class Layout:
    """How one file is written."""

    file: str
    key: str
    """The table's section of the config, for messages."""
    table: Table
    separator: str
    quoted: bool
    columns: tuple[str, ...]
    skip: int
    """The lines before the first row: titles and the header."""

    @property
    def delimiter(self) -> str:
        return _delimiter(self.separator)

    @property
    def splits_at_newlines(self) -> bool:
        return "\n\n".encode(self.table.encoding).endswith(b"\n\n")


def find_layout(head: bytes, file: str, key: str, table: Table, names: Iterable[str]) -> Layout:
    """The header is the early line that, under one of the separators, yields most of `names`.

    Nothing is guessed from the rows, so no row can be mistaken for a title and dropped.
    """
    try:
        text = codecs.getincrementaldecoder(table.encoding)().decode(head).removeprefix("\ufeff")
    except UnicodeError as error:
        raise _not_decodable(file, key, table, error) from None
    lines = list(io.StringIO(text.replace("\0", ""), newline=None))
    wanted = {folded(name) for name in table.columns or names}

    def fit(option: tuple[int, str]) -> tuple[int, ...]:
        cells = _cells(lines[option[0]], option[1], quoted=True)
        named = len(wanted.intersection(map(folded, cells)))
        if table.columns:
            return named == len(wanted), -option[0], len(cells) == len(table.columns), len(cells)
        return named, -option[0], len(cells)

    numbers = [number for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]) if line.strip()]
    separators = [table.separator] if table.separator else SEPARATORS
    options = [(number, separator) for number in numbers for separator in separators]
    if not options:
        return Layout(file, key, table, ",", True, tuple(table.columns or ()), 0)
    number, separator = best = max(options, key=fit)
    header = [cell.strip() for cell in _cells(lines[number], separator, quoted=True)]
    skip = number + 1 if not table.columns or fit(best)[0] else 0
    quoted = table.quoted
    if quoted is None:
        quoted = separator not in ("\t", "::") or _quotes_enclose_fields(lines[number:], separator)
    return Layout(file, key, table, separator, quoted, tuple(table.columns or header), skip)


def parse(
    chunks: Iterable[bytes],
    layout: Layout,
    columns: Sequence[str],
    tally: Tally,
    opens_file: bool,
    closes_file: bool,
) -> Iterator[pa.Table]:
    """Parse consecutive chunks of whole lines. Cells are trimmed, and an empty one is null."""
    unclosed, skip = b"", layout.skip * opens_file
    for chunk in chunks:
        text = unclosed + _plain_utf8(chunk, layout)
        rows = _parse_closed(text, layout, columns, skip, tally)
        if rows is not None:
            unclosed, skip = b"", 0
            yield rows
        elif len(unclosed := text) > _LONGEST_QUOTED_FIELD:
            break
    if unclosed and not (opens_file and closes_file):
        tally.torn = True
    elif unclosed:
        line = unclosed[unclosed.rfind(b"\n", 0, unclosed.rfind(b'"')) + 1 :].splitlines()[0]
        raise InputError(
            f"{layout.file} has a quote that is never closed, at or before "
            f"{line[:120].decode(errors='replace')!r}. Close it or, if quotes are ordinary text in "
            f"this file, set {layout.key}.quoted = false."
        )


def _parse_closed(
    text: bytes, layout: Layout, columns: Sequence[str], skip: int, tally: Tally
) -> pa.Table | None:
    """The rows of `text`, or None if it ends inside a quoted field."""
    has_quotes = layout.quoted and b'"' in text
    # A last row that is too long: the parser reports it unless an open quote swallows it.
    sentinel = "\x1e" + layout.delimiter * len(layout.columns)
    if has_quotes:
        text += f"\n{sentinel}\n".encode()
    if not text.isascii():
        _decode(text, layout, "utf-8")
    misfits: list[str] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row.text)
        return "skip"

    places = [str(layout.columns.index(name)) for name in columns]
    rows = pyarrow.csv.read_csv(
        pa.BufferReader(text if text.endswith(b"\n") else text + b"\n"),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=len(text) + 2,
            skip_rows=skip,
            column_names=[str(place) for place in range(len(layout.columns))],
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            include_columns=places,
            column_types=dict.fromkeys(places, pa.string()),
            check_utf8=False,
        ),
    ).rename_columns(list(columns))
    if has_quotes and not (misfits and misfits.pop() == sentinel):
        return None
    if misfits:
        rows = pa.concat_tables([rows, _mend(misfits, layout, rows.schema, tally)])
    return _tidy(rows, layout, tally)


def _mend(misfits: list[str], layout: Layout, schema: pa.Schema, tally: Tally) -> pa.Table:
    """Keep the rows that differ from the header only in empty fields after its last name."""
    width = max(place for place, name in enumerate(layout.columns, 1) if name)
    mended, malformed = [], []
    for line in misfits:
        cells = _cells(line, layout.delimiter, layout.quoted)
        if len(cells) >= width and not "".join(cells[width:]).strip():
            mended.append(cells)
        elif "".join(cells).strip(" \t\x1a"):
            malformed.append(line.replace(layout.delimiter, layout.separator))
    tally.malformed(f"Rows of {layout.file} must have {width} fields", len(malformed), malformed)
    places = [layout.columns.index(name) for name in schema.names]
    return pa.table([[cells[place] for cells in mended] for place in places], schema=schema)


def _tidy(rows: pa.Table, layout: Layout, tally: Tally) -> pa.Table:
    cleaned = {}
    for name in rows.column_names:
        cells = pc.ascii_trim_whitespace(rows[name])
        for placeholder in ("", *layout.table.missing):
            empty = pc.equal(cells, placeholder)
            if pc.any(empty).as_py():
                cells = pc.if_else(empty, None, cells)
        cleaned[name] = cells
    rows = pa.table(cleaned)
    # Files that were joined end to end repeat their header.
    first, *others = rows.column_names
    is_header = pc.equal(rows[first], first)
    if layout.skip and pc.any(is_header).as_py():
        for name in others:
            is_header = pc.and_(is_header, pc.equal(rows[name], name))
        tally.leave_out("repeated header", pc.sum(is_header).as_py())
        rows = rows.filter(pc.invert(is_header.fill_null(False)))
    return rows


def _plain_utf8(chunk: bytes, layout: Layout) -> bytes:
    if layout.table.encoding != "utf-8":
        chunk = _decode(chunk, layout, layout.table.encoding).encode()
    if layout.delimiter != layout.separator:
        chunk = chunk.replace(layout.separator.encode(), layout.delimiter.encode())
    return chunk


def _decode(text: bytes, layout: Layout, encoding: str) -> str:
    try:
        return text.decode(encoding)
    except UnicodeError as error:
        raise _not_decodable(layout.file, layout.key, layout.table, error) from None


def _not_decodable(file: str, key: str, table: Table, error: UnicodeError) -> InputError:
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f" near {error.object[max(0, error.start - 20) : error.end + 20]!r}"
    return InputError(
        f"{file} is not {table.encoding.upper()} text{near}. Set {key}.encoding to what it is, "
        'such as "cp1252", "latin-1" or "utf-16".'
    )


def _delimiter(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else _UNIT_SEPARATOR


def _reader(
    lines: Iterable[str], separator: str, quoted: bool, strict: bool
) -> Iterator[list[str]]:
    delimiter = _delimiter(separator)
    return csv.reader(
        (line.replace(separator, delimiter) for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=strict,
    )


def _cells(line: str, separator: str, quoted: bool) -> list[str]:
    return next(_reader([line[: csv.field_size_limit()]], separator, quoted, strict=False), [])


def _quotes_enclose_fields(lines: list[str], separator: str) -> bool:
    """Whether the lines have quotes, and all of them are where a CSV writer would put them."""
    rows = _reader(lines, separator, quoted=True, strict=True)
    try:
        return list(rows) != list(_reader(lines, separator, quoted=False, strict=False))
    except csv.Error as error:
        return "end of data" in str(error) and sum(map(len, lines)) > HEAD_BYTES // 2
