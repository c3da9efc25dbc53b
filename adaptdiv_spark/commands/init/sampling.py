"""The first rows of a table, and the keys that say how it is written."""

import codecs
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from adaptdiv_spark.commands.init import names
from adaptdiv_spark.commands.init.keys import Key, values_of
from adaptdiv_spark.config import load_config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.cells import folded
from adaptdiv_spark.io.delimited import SEPARATORS, cells_of
from adaptdiv_spark.io.file_scan import FileScan
from adaptdiv_spark.io.formats import TextFormat, head_of, opened
from adaptdiv_spark.io.opening import OpenTable, open_table
from adaptdiv_spark.io.scans import gathered
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally

_ROWS = 100_000
_LINES = 30
_DATUM = re.compile(r"[-+]?\d[\d.,:/TZ +-]*")


class Sample(NamedTuple):
    path: str
    form: list[Key]
    rows: pa.Table
    """Without a header, its columns are `column1`, `column2` and so on."""
    has_header: bool


def sample_of(
    key: str, path: str, encoding: str | None, flagged: Collection[str], ids: Collection[str] = ()
) -> Sample:
    """`flagged` are the columns that the user named, and `ids` cells that no header would have."""
    form = [Key("path", path), *([Key("encoding", encoding)] if encoding else [])]
    with Job(None, load_config({"interactions": values_of(form)})) as job:

        def open_with(*further: Key, header: Collection[str] = ()) -> OpenTable:
            table = Table(**values_of([*form, *further]))
            return open_table(job.engine, key, table, names=list(header))

        try:
            return _sample(job.engine, path, form, open_with, flagged, ids)
        except InputError as error:
            flag = re.sub(rf"(?i)set {key}\.encoding( =)?", "Pass --encoding", str(error))
            raise InputError(flag) from None


def _sample(
    engine: Engine,
    path: str,
    form: list[Key],
    open_with: Callable[..., OpenTable],
    flagged: Collection[str],
    ids: Collection[str],
) -> Sample:
    table = open_with()
    scan = table.scan
    if not (isinstance(scan, FileScan) and isinstance(scan.format, TextFormat)):
        return Sample(path, form[:1], _first_rows(engine, table), True)
    with opened(engine.storage, scan.files[0]) as stored:
        decoder = codecs.getincrementaldecoder(table.table.encoding)()
        text = decoder.decode(head_of(stored, scan.files[0])).removeprefix("\ufeff")
    lines = [line for line in re.split(r"[\r\n]+", text) if line.strip()][:_LINES]
    separator = max(SEPARATORS, key=lambda one: _agreement(lines, one))
    rows = [[cell.strip() for cell in cells_of(line, separator, quoted=True)] for line in lines]
    width = max(widths := [len(row) for row in rows], key=lambda n: (widths.count(n), n))
    given = {folded(name) for name in flagged if not name.isdecimal()}

    def is_usual(cell: str) -> bool:
        usual = (*names.USERS, *names.ITEMS, "id", *names.TITLES)
        return folded(cell) in given or bool(names.named(usual, [cell]))

    # Lines above the header are titles. A row that has a number and a usual name is still a row.
    for row in rows:
        data = any(_DATUM.fullmatch(cell) or cell in ids for cell in row)
        if len(row) > 1 and sum(map(is_usual, row)) > data:
            header = filter(None, row)
            return Sample(path, form, _first_rows(engine, open_with(header=header)), True)
        if len(row) == width and all(row[:2]):
            break
    if not (data or any(name.isdecimal() for name in flagged)):
        return Sample(path, form, _first_rows(engine, open_with(header=filter(None, row))), True)
    form = [*form, Key("separator", separator)]
    places = Key("columns", [f"column{place + 1}" for place in range(width)])
    return Sample(path, form, _first_rows(engine, open_with(form[-1], places)), False)


def _agreement(lines: list[str], separator: str) -> tuple[int, bool]:
    """How many lines the separator cuts into the same number of fields."""
    widths = [len(cells_of(line, separator, quoted=True)) for line in lines]
    most = max((widths.count(width) for width in widths if width > 1), default=0)
    return most, separator != ","  # commas occur inside fields too


def _first_rows(engine: Engine, table: OpenTable) -> pa.Table:
    columns = list(dict.fromkeys(table.scan.schema.names))

    def first(tables: Iterator[pa.Table], tally: Tally) -> list[tuple[pa.Table, Tally]]:
        return [(rows[:_ROWS], tally) for rows in islice(gathered(tables, _ROWS), 1)]

    for reading in table.scan.unsplit().start(engine, columns):
        feed = reading.feed(first)
        feed = feed._replace(source=1) if isinstance(feed.source, int) else feed
        for rows, tally in engine.collect(feed):
            if tally.left_out["malformed"] > len(rows):
                table.check(tally + Tally(kept=len(rows)))
            return rows
    raise InputError(f"{table.name} has no rows to draft a config from.")
