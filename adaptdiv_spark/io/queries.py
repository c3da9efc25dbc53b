"""A table's `query`: run by DuckDB on the `process` engine where it translates, else by Spark."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from adaptdiv_spark.engine.interface import Batches, Engine
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io import sql
from adaptdiv_spark.io.file_scan import FileScan
from adaptdiv_spark.io.formats import LineFormat
from adaptdiv_spark.io.scans import FrameScan, Reading, Scan, TableScan, read_all
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.io.times import with_zone
from adaptdiv_spark.redaction import without_literals


def checked_lines(engine: Engine, scan: Scan, query: str) -> tuple[Scan, Tally]:
    """Lines cannot be counted on their way through SQL, so a pass of its own checks them first."""
    if not (isinstance(scan, FileScan) and isinstance(scan.format, LineFormat)):
        return scan, Tally()
    tally = read_all(engine, scan, _columns_read(scan, query), keep=False)[1]
    return checked_lines(engine, scan.unsplit(), query) if tally.torn else (scan, tally)


def queried(engine: Engine, source: Scan, query: str, key: str, zone: str) -> Scan:
    """The result of SQL that reads the scan's rows from `source`, on the clock of `zone`."""
    if engine.name == "process" and sql.translates(query):
        return QueryScan(source, query, key, zone)
    frames = engine.frames(key)
    if isinstance(source, FrameScan):
        sources = [source.frame]
    else:
        columns = _columns_read(source, query)
        schema = source.schema.empty_table().select(columns).schema
        zoned = partial(with_zone, zone=zone)
        sources = [
            frames.of_feed(reading.feed(lambda tables, _: map(zoned, tables)), schema)
            for reading in source.start(engine, columns)
        ]
    return FrameScan.of(engine, frames.query(sources, query, key, zone))


@dataclass
class QueryScan(Scan):
    """A query on DuckDB. It runs only when it is read, as `auto` may yet move the job to Spark."""

    source: Scan
    query: str
    key: str
    zone: str

    def __post_init__(self) -> None:
        self.rows, self._columns = self.source.rows, _columns_read(self.source, self.query)
        self._no_rows = with_zone(self.source.schema.empty_table().select(self._columns), "UTC")
        self._result: Scan | None = None if not sql.is_row_by_row(self.query) else self
        with self._connected(self._no_rows) as duck:
            self._text = sql.translate(sql.parse(self.query), duck)
            self.schema = duck.sql(self._text).limit(0).to_arrow_table().schema

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        if (result := self.computed(engine)) is not self:
            return result.start(engine, columns)

        def tables(reading: Reading, batches: Batches, _: Tally) -> Iterator[pa.Table]:
            with self._connected(self._no_rows) as duck:
                for rows in reading.tables(batches, Tally()):  # they have been counted
                    duck.register("source", with_zone(rows, self.zone))
                    yield duck.sql(self._text).to_arrow_table().select(list(columns))

        readings = self.source.start(engine, self._columns)
        return [Reading(reading.source, partial(tables, reading)) for reading in readings]

    def computed(self, engine: Engine) -> Scan:
        """The result of a query across rows, such as `DISTINCT`. Any other is left to the tasks."""
        if self._result is None and engine.name != "process":
            self._result = queried(engine, self.source, self.query, self.key, self.zone)
        elif self._result is None:
            self._result = TableScan(self._across_rows(engine))
        return self._result

    def _across_rows(self, engine: Engine) -> pa.Table:
        """The source streams through DuckDB, which holds only what the query needs of it."""
        errors: list[AdaptdivError] = []

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for source, tables in self.source.start(engine, self._columns):
                    for rows in tables([pa.record_batch({"id": range(source)})], Tally()):  # type: ignore[arg-type]
                        yield from with_zone(rows, self.zone).cast(schema).to_batches()
            except AdaptdivError as error:  # DuckDB would reword it
                errors.append(error)

        schema = self._no_rows.schema
        stream = pa.RecordBatchReader.from_batches(schema, batches())
        is_read_once = sum(node.key == "table" for node in sql.parse(self.query).walk()) == 1
        with self._connected(stream if is_read_once else stream.read_all()) as duck:
            result = duck.sql(self._text).to_arrow_table()
        if errors:
            raise errors[0]
        return result

    @contextmanager
    def _connected(self, rows: pa.Table | pa.RecordBatchReader) -> Iterator[Any]:
        try:
            with sql.connected(rows, self.zone) as duck:
                yield duck
        except sql.Failure as error:
            present = ", ".join(self.source.schema.names[:30])
            cause = without_literals(str(error), self.query)
            if isinstance(error, sql.Untranslatable):
                cause += ' If the query is right, it needs engine = "spark".'
            raise InputError(f"{self.key}, on the columns {present}: {cause}") from None


def _columns_read(source: Scan, query: str) -> list[str]:
    names = source.schema.names
    return list(
        dict.fromkeys([n for n in names if "*" in query or n.lower() in query.lower()] or names)
    )
