"""Delimited text: where its header is, and its rows as Arrow tables of strings.

Arrow parses the rows. Its parser silently makes one field of all rows between two stray quotes, so
`follow_quotes` looks for those first.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.cells import bytes_of, folded
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.kernel import kernel

_QUOTE, _LINE_FEED, _RETURN, _SPACE = b'"\n\r '


class Quotes(NamedTuple):
    """Places are offsets of bytes, or -1."""

    whole_rows: int
    """The bytes before the row whose quote is still open at the end; all of them if none is."""
    stray: int
    """The first opening quote that no CSV writer would have put there."""
    breaks: int
    """The line breaks inside quoted fields."""
    breaks_between_rows: int
    """Those of fields whose every line would be a full row if quotes were ordinary text."""
    first_like_rows: int
    """The opening quote of the first such field."""


def follow_quotes(text: bytes, delimiter: str, holds_ids: Array) -> Quotes:
    """`text` is whole lines, and starts outside quotes. `holds_ids` is (columns,) bool.

    A quote is stray if text follows its partner, and the two enclose a line break or part of an id.
    """
    found = np.array([len(text), -1, 0, 0, -1])
    _follow(np.frombuffer(text, np.uint8), ord(delimiter), holds_ids, found)
    return Quotes(*found.tolist())


@kernel
def _follow(text: Array, delimiter: int, holds_ids: Array, found: Array) -> None:
    width, size = len(holds_ids), len(text)
    at = row = column = 0
    while at < size:
        if text[at] == _QUOTE:
            opening, breaks, like_rows, unquoted_column = at, 0, True, column
            at += 1
            while True:
                if at >= size:
                    found[0] = row
                    return
                letter = text[at]
                at += 1
                if letter == _QUOTE:
                    if at == size or text[at] != _QUOTE:
                        break
                    at += 1
                elif letter == delimiter:
                    unquoted_column += 1
                elif letter in (_LINE_FEED, _RETURN) and text[at - 2] not in (_LINE_FEED, _RETURN):
                    like_rows &= unquoted_column == width - 1
                    breaks, unquoted_column = breaks + 1, 0
            while at < size and text[at] == _SPACE and delimiter != _SPACE:
                at += 1
            ends = at == size or text[at] == delimiter or text[at] in (_LINE_FEED, _RETURN)
            if not ends and (breaks or (column < width and holds_ids[column])):
                found[1] = opening
                return
            found[2] += breaks
            if breaks and like_rows and unquoted_column == column:
                found[3] += breaks
                found[4] = opening if found[4] < 0 else found[4]
        while at < size and text[at] != delimiter and text[at] not in (_LINE_FEED, _RETURN):
            at += 1
        if at < size and text[at] == delimiter:
            column += 1
        else:
            row, column = at + 1, 0
        at += 1


SEPARATORS = ("::", ",", ";", "\t", "|")
HEAD_BYTES = 2**16
_HEADER_WITHIN_LINES = 30
_LONGEST_QUOTED_FIELD = 2**27
_UNIT_SEPARATOR = "\x1f"  # stands in for a separator of several characters, which Arrow lacks
_NAME_OF_IDS = re.compile(r"(([A-Za-z]+[_ -])*(id|Id|ID)|[A-Z]?[a-z]{4,}I[dD])(:token)?")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|$)")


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

    The lines above it are titles, unless the last of them is as full as a row.
    """
    try:
        text = codecs.getincrementaldecoder(table.encoding)().decode(head).removeprefix("\ufeff")
    except UnicodeError as error:
        raise _not_decodable(file, key, table, error) from None
    lines = list(io.StringIO(text, newline=None))
    if lines and "\0" in lines[0]:
        raise _not_decodable(file, key, table, UnicodeError())
    wanted = {folded(name) for name in table.columns or names}

    def fit(option: tuple[int, str]) -> tuple[int, ...]:
        cells = cells_of(lines[option[0]], option[1], quoted=True)
        named = len(wanted.intersection(map(folded, cells)))
        if table.columns:
            return named == len(wanted), -option[0], len(cells) == len(table.columns), len(cells)
        return named, -option[0], len(cells)

    numbers = [number for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]) if line.strip()]
    # A later line can beat the first only by a name. This matters in a folder of small files.
    numbers[1:] = [n for n in numbers[1:] if any(map(lines[n].casefold().__contains__, wanted))]
    separators = [table.separator] if table.separator else SEPARATORS
    options = [(number, separator) for number in numbers for separator in separators]
    if not options:
        return Layout(file, key, table, ",", True, tuple(table.columns or ()), 0)
    number, separator = best = max(options, key=fit)
    header = [cell.strip() for cell in cells_of(lines[number], separator, quoted=True)]
    skip = number + 1 if not table.columns or fit(best)[0] else 0
    if skip > 1 and _is_full_row(lines[number - 1], separator, header):
        if not table.columns:
            raise InputError(
                f"{file} has the row {lines[number - 1].strip()[:120]!r} above its header. Put the "
                "header first. If that row is a title, put an empty line below it."
            )
        number = skip = 0
    if table.columns and not skip:
        _refuse_unnamed_header(
            cells_of(lines[numbers[0]], separator, quoted=True), file, key, table
        )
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
        text = _plain_utf8(chunk, layout)
        while skip and text:
            text, skip = text[len(_line_at(text, 0)) :], skip - 1
        text, unclosed = unclosed + text, b""
        if has_quotes := layout.quoted and b'"' in text:
            quotes = follow_quotes(text, layout.delimiter, _holds_ids(layout))
            if quotes.stray >= 0 and not opens_file:
                tally.torn = True  # the chunks may have begun inside a quoted field
                return
            if quotes.stray >= 0:
                raise _bad_quote("is closed in the middle of a field", text, quotes.stray, layout)
            if quotes.breaks and layout.table.quoted is None:
                doubt = _bad_quote("seems to enclose rows", text, quotes.first_like_rows, layout)
                message = f"{doubt} If that is one field, set {layout.key}.quoted = true."
                tally.doubt("quotes", quotes.breaks_between_rows, quotes.breaks, message)
            text, unclosed = text[: quotes.whole_rows], text[quotes.whole_rows :]
        if text:
            yield _rows(text, layout, columns, has_quotes, tally)
        if len(unclosed) > _LONGEST_QUOTED_FIELD:
            break
    if unclosed and not (opens_file and closes_file):
        tally.torn = True
    elif unclosed:
        raise _bad_quote("is never closed", unclosed, 0, layout)


def _rows(
    text: bytes, layout: Layout, columns: Sequence[str], has_quotes: bool, tally: Tally
) -> pa.Table:
    misfits: list[str] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row.text)
        return "skip"

    # One cell alone cannot tell a header from a row, so a second column is read too.
    read = [*columns, *(name for name in layout.columns if name and name not in columns)]
    read = read[: max(len(columns), 2)]
    places = [str(layout.columns.index(name)) for name in read]
    rows = pyarrow.csv.read_csv(
        pa.BufferReader(text if text.endswith(b"\n") else text + b"\n"),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=len(text) + 2,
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
    ).rename_columns(read)
    if misfits:
        rows = pa.concat_tables([rows, _mend(misfits, layout, rows.schema, tally)])
    cells = [column.chunk(0) for column in rows.combine_chunks().columns if len(column)]
    if not cells:
        return rows.select(list(columns))
    if has_quotes and layout.delimiter != layout.separator:
        cells = [pc.replace_substring(own, layout.delimiter, layout.separator) for own in cells]
    cells = [_trimmed(own) for own in cells]
    headers = _repeated_headers(dict(zip(read, cells, strict=True)), layout)
    rows = pa.table([_with_nulls(own, layout) for own in cells[: len(columns)]], list(columns))
    tally.leave_out("repeated header", len(headers))
    return rows.take(np.delete(np.arange(len(rows)), headers)) if len(headers) else rows


def _mend(misfits: list[str], layout: Layout, schema: pa.Schema, tally: Tally) -> pa.Table:
    """Keep the rows that differ from the header only in empty fields after its last name."""
    width = max((place for place, name in enumerate(layout.columns, 1) if name), default=1)
    mended, malformed = [], []
    for line in misfits:
        cells = cells_of(line, layout.delimiter, layout.quoted)
        whole = len(line) <= csv.field_size_limit()
        if whole and len(cells) >= width and not "".join(cells[width:]).strip():
            mended.append(cells)
        elif "".join(cells).strip(" \t\x1a"):
            # Each line counts, or a pair of quotes could hide many rows in one that is allowed.
            malformed += re.split(r"[\r\n]+", line.replace(layout.delimiter, layout.separator))
            if len(cells) > 1 and set(map(folded, cells)) >= set(map(folded, schema.names)):
                raise _other_header(cells, layout)
    tally.malformed(f"Rows of {layout.file} must have {width} fields", len(malformed), malformed)
    places = [layout.columns.index(name) for name in schema.names]
    return pa.table([[cells[place] for cells in mended] for place in places], schema=schema)


def _trimmed(cells: pa.StringArray) -> pa.StringArray:
    has_blanks = bytes_of(cells)[1].min(initial=255) <= ord(" ")
    return pc.ascii_trim_whitespace(cells) if has_blanks else cells


def _with_nulls(cells: pa.StringArray, layout: Layout) -> pa.StringArray:
    bounds = bytes_of(cells)[0]
    if not layout.table.missing and not (bounds[1:] == bounds[:-1]).any():
        return cells
    return pc.if_else(pc.is_in(cells, pa.array(["", *layout.table.missing])), None, cells)


def _repeated_headers(columns: dict[str, pa.StringArray], layout: Layout) -> Array:
    """The rows that hold only names of columns: files that were joined end to end have them."""
    names = [name for name in layout.columns if name]
    starts_name = np.zeros(256, bool)
    starts_name[[case.encode()[0] for name in names for case in (name.lower(), name.upper())]] = 1
    rows = None
    # Looking at first letters spares nearly every row the comparison. Short cells come first.
    for cells in sorted(columns.values(), key=lambda cells: cells.nbytes):
        bounds, letters = bytes_of(cells)
        firsts = bounds[:-1] if rows is None else bounds[rows]
        if not len(letters):
            return np.empty(0, np.int64)
        passing = np.flatnonzero(starts_name.take(letters.take(firsts, mode="clip")))
        rows = passing if rows is None else rows[passing]
        if not len(rows):
            return rows
    assert rows is not None
    lowered = pc.utf8_lower(pa.array(names))
    for cells in columns.values():
        named = pc.is_in(pc.utf8_lower(cells.take(rows)), lowered)
        rows = rows[named.to_numpy(zero_copy_only=False)]
    for header in zip(*(cells.take(rows).to_pylist() for cells in columns.values()), strict=True):
        if list(map(folded, header)) != list(map(folded, columns)):
            raise _other_header(header, layout)
    return rows


def _other_header(cells: Sequence[str], layout: Layout) -> InputError:
    return InputError(
        f"{layout.file} has a second header, with {', '.join(map(repr, cells[:10]))}, whose "
        "columns are not those of the first. Keep the files that were joined apart, in one "
        "folder: each is then read by its own header."
    )


def _holds_ids(layout: Layout) -> Array:
    ids = set(map(folded, layout.table.id_columns()))
    return np.array([folded(name) in ids for name in layout.columns])


def _bad_quote(fault: str, text: bytes, place: int, layout: Layout) -> InputError:
    start = max(text.rfind(end, 0, max(place, 0)) for end in (b"\n", b"\r")) + 1
    line = _line_at(text, start).decode().strip().replace(layout.delimiter, layout.separator)
    return InputError(
        f"{layout.file} has a quote that {fault}, in the row {line[:120]!r}. Mend it or, if quotes "
        f"are ordinary text in this file, set {layout.key}.quoted = false."
    )


def _line_at(text: bytes, start: int) -> bytes:
    line = _LINE.match(text, start)
    assert line
    return line[0]


def _refuse_unnamed_header(first: list[str], file: str, key: str, table: Table) -> None:
    """`columns` would turn a header such as `userId,movieId` into a user and an item."""
    named = set(map(folded, table.id_columns()))
    pairs = zip(table.columns or (), first, strict=False)
    ids = [cell.strip() for name, cell in pairs if folded(name) in named]
    if ids and all(map(_NAME_OF_IDS.fullmatch, ids)):
        raise InputError(
            f"{file} starts with a header, which has {', '.join(map(repr, ids))}. Remove "
            f"{key}.columns, and use the header's own names."
        )


def _is_full_row(line: str, separator: str, header: Sequence[str]) -> bool:
    cells = cells_of(line, separator, quoted=True)
    filled = sum(bool(cell.strip()) for cell in cells)
    return (
        len(cells) == len(header) and filled > max(1, len(cells) / 2) and not line.startswith("#")
    )


def _plain_utf8(chunk: bytes, layout: Layout) -> bytes:
    """The chunk with a delimiter of one byte, and no byte order mark at the start of a line."""
    if layout.table.encoding != "utf-8" or not chunk.isascii():
        text = _decode(chunk, layout)
        if layout.table.encoding != "utf-8" or "\ufeff" in text:
            chunk = re.sub("(?<![^\r\n])\ufeff", "", text).encode()
    if layout.delimiter != layout.separator:
        if layout.delimiter.encode() in chunk:
            raise InputError(
                f"{layout.file} holds the control character {layout.delimiter!r}, which cannot be "
                f"read beside the separator {layout.separator!r}. Remove it."
            )
        chunk = chunk.replace(layout.separator.encode(), layout.delimiter.encode())
    return chunk


def _decode(text: bytes, layout: Layout) -> str:
    try:
        return text.decode(layout.table.encoding)
    except UnicodeError as error:
        raise _not_decodable(layout.file, layout.key, layout.table, error) from None


def _not_decodable(file: str, key: str, table: Table, error: UnicodeError) -> InputError:
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f" near {error.object[max(0, error.start - 20) : error.end + 20]!r}"
    setting = table.alias(f"{key}.encoding")
    return InputError(
        f"{file} is not {table.encoding.upper()} text{near}. Set {setting} to what it is, "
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


def cells_of(line: str, separator: str, quoted: bool) -> list[str]:
    cells = next(_reader([line[: csv.field_size_limit()]], separator, quoted, strict=False), [])
    return [cell.replace(_delimiter(separator), separator) for cell in cells]


def _quotes_enclose_fields(lines: list[str], separator: str) -> bool:
    """Whether the lines have quotes, and all of them are where a CSV writer would put them."""
    rows = _reader(lines, separator, quoted=True, strict=True)
    try:
        return list(rows) != list(_reader(lines, separator, quoted=False, strict=False))
    except csv.Error as error:
        return "end of data" in str(error) and sum(map(len, lines)) > HEAD_BYTES // 2
