"""Opens a table of the config: chooses its scan, and applies its `query`.

On the `process` engine DuckDB runs a query that translates. Spark runs any other.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

import pyarrow as pa

from adaptdiv_spark.engine.choosing import is_spark_frame
from adaptdiv_spark.engine.interface import Batches, Engine
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io import cells, expressions, sql
from adaptdiv_spark.io.file_scan import FileScan
from adaptdiv_spark.io.formats import LineFormat, TextFormat
from adaptdiv_spark.io.listing import lake_kind
from adaptdiv_spark.io.scans import (
    FrameScan,
    PandasScan,
    Reading,
    Scan,
    TableScan,
    UnnestedScan,
    read_all,
)
from adaptdiv_spark.io.storage import Entry, Storage
from adaptdiv_spark.io.tables import CandidateTable, Table
from adaptdiv_spark.io.tally import Tally
from adaptdiv_spark.io.times import with_zone
from adaptdiv_spark.redaction import without_literals


def _checked_lines(engine: Engine, scan: Scan, query: str) -> tuple[Scan, Tally]:
    """Lines cannot be counted on their way through SQL, so a pass of its own checks them first."""
    if not (isinstance(scan, FileScan) and isinstance(scan.format, LineFormat)):
        return scan, Tally()
    tally = read_all(engine, scan, _columns_read(scan, query), keep=False)[1]
    return _checked_lines(engine, scan.unsplit(), query) if tally.torn else (scan, tally)


def _queried(engine: Engine, source: Scan, query: str, key: str, zone: str) -> Scan:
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
        self._result: Scan | None = self if sql.is_row_by_row(self.query) else None
        with self._connected(self._no_rows) as duck:
            self._text = sql.translate(sql.parse(self.query), duck)
            self.schema = duck.sql(self._text).to_arrow_table().schema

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
            self._result = _queried(engine, self.source, self.query, self.key, self.zone)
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


MAX_DRIVER_ROWS = 50_000_000


@dataclass
class OpenTable:
    """A table whose columns are known and whose rows are still unread."""

    name: str
    key: str
    table: Table
    scan: Scan
    decimal: str | None
    """As `cells.numbers` takes it."""
    files: list[Entry] = field(default_factory=list)
    """Those that must not change while the job runs."""
    snapshot: str | None = None
    """The version of a Delta or Iceberg table that is read."""
    before_query: Tally = field(default_factory=Tally)
    """The rows left out before the query saw them."""

    def setting(self, name: str) -> str:
        """What the caller knows one of the table's keys by, for messages."""
        return self.table.alias(f"{self.key}.{name}")

    def find(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """The table's own spelling of each column, by the whole config key that names it."""
        is_text = isinstance(getattr(self.scan, "format", None), TextFormat)
        advice = f" If the file has no header, name its columns in {self.key}.columns." * is_text
        present = self.scan.schema.names
        return {
            key: cells.find_column(name, present, self.name, self.table.alias(key), advice)
            for key, name in wanted.items()
        }

    def roles(self) -> dict[str, str]:
        """The column of each of `user`, `item`, `value` and so on, checked for its type."""
        named = self.table.named_columns()
        found = self.find({f"{self.key}.{role}": name for role, name in named.items()})
        roles = dict(zip(named, found.values(), strict=True))
        if "item" in roles and roles["item"] == roles.get("user"):
            raise InputError(f"{self.setting('user')} and {self.setting('item')} name one column.")
        for role, column in roles.items():
            kind = self.scan.schema.field(column).type
            is_wrong = role in ("user", "item") and not cells.is_id(kind)
            if self.scan.rows and (is_wrong or pa.types.is_nested(kind)):
                how = (
                    f"with {self.key}.query" if self.table.alias(self.key) == self.key else "first"
                )
                raise InputError(
                    f"{self.name}: column {column!r} holds {kind}, which cannot be the {role}. Ids "
                    f"are text or integers. Cast or explode the column {how}."
                )
        return roles

    def collect(self, engine: Engine, columns: Sequence[str]) -> tuple[pa.Table, Tally]:
        """The columns on the driver. This is for tables of items."""
        scan = self.scan.computed(engine) if isinstance(self.scan, QueryScan) else self.scan
        if scan.rows > MAX_DRIVER_ROWS and not isinstance(scan, QueryScan):
            raise InputError(
                f"{self.name} has about {scan.rows:,} rows; a table of items may have "
                f"{MAX_DRIVER_ROWS:,}. Reduce it with {self.key}.query, as by SELECT DISTINCT."
            )
        columns = list(self.find({name: name for name in columns}))  # refuses a name used twice
        parts, tally = read_all(engine, scan.unsplit(), columns, keep=True)
        self.check(tally)
        rows = pa.concat_tables(parts) if parts else scan.schema.empty_table().select(columns)
        return rows, tally + self.before_query

    def check(self, tally: Tally) -> None:
        tally.check(self.name, self.key, self.table.malformed_share)

    def has_changed(self, storage: Storage) -> bool:
        """Whether a file that was read has gone or been written since. New files do no harm."""
        return bool(self.files) and storage.nearby(partial(_any_changed, self.files))


def open_table(
    engine: Engine,
    key: str,
    table: Table,
    given: Any = None,
    names: Sequence[str] = (),
    *,
    now: datetime | None = None,
    aliases: Mapping[str, str] | None = None,
) -> OpenTable:
    """`given`, a pandas, Arrow or Spark table, stands in for the path. `names` are columns wanted
    beyond the table's own keys. `now` is the present for the table's query.

    `aliases` are for a caller that wrote no config. They map config keys to what it knows them by,
    as in {"interactions": "`history`", "interactions.user": "`user`"}. Errors then use those.
    """
    table = table.known_as(aliases := aliases or {})
    if given is not None:
        name = aliases.get(key, f"The DataFrame for {key}")
        opened = OpenTable(name, key, table, _given_scan(engine, given, name), table.decimal)
    elif table.catalog_table:
        opened = _catalog_table(engine, key, table, table.catalog_table)
    elif table.path:
        opened = _files(engine, key, table, table.path, names)
    else:
        raise InputError(f"The config does not say where [{key}] is. Set {key}.path.")
    if table.query:
        query = expressions.with_times(table.query, now, table.time_zone)
        scan, tally = _checked_lines(engine, opened.scan, query)
        opened.check(tally)
        opened.before_query = Tally(left_out=tally.left_out)
        opened.scan = _queried(engine, scan, query, f"{key}.query", table.time_zone)
    if isinstance(table, CandidateTable):
        opened.scan = UnnestedScan.if_nested(opened.scan, table)
    return opened


def _given_scan(engine: Engine, given: Any, name: str) -> Scan:
    if is_spark_frame(given):
        return FrameScan.of(engine, engine.frames(name).given(given, name))
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(given, pandas.DataFrame):
        return PandasScan(given, name)
    try:
        return TableScan(pa.table(given))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read: {error.args[-1]}. Pass a pandas, Arrow or Spark table, with "
            "one type in each column."
        ) from None


def _catalog_table(engine: Engine, key: str, table: Table, name: str) -> OpenTable:
    frames = engine.frames(f"{key}.catalog_table")
    frame, snapshot = frames.table(name)
    paths = [] if snapshot else frames.input_files(frame)
    files = engine.storage.nearby(lambda storage: list(_present(paths, storage))) if paths else []
    return OpenTable(name, key, table, FrameScan.of(engine, frame), table.decimal, files, snapshot)


def _files(engine: Engine, key: str, table: Table, path: str, names: Sequence[str]) -> OpenTable:
    wanted = [*table.named_columns().values(), *names]
    if query := table.query:  # its own names are those of the result, unless it passes all on
        passed_on = [name for name in wanted if "*" in query and name not in query]
        wanted = [*expressions.names_in(query), *passed_on]
    nearby_path = engine.storage.path_for_nearby(path)
    placed = table.model_copy(update={"path": nearby_path})
    if kind := engine.storage.nearby(partial(lake_kind, path=nearby_path)):
        return _lake_table(engine, key, table, path, kind)
    scan = engine.storage.nearby(lambda storage: FileScan.of(storage, key, placed, wanted))
    # Semicolons come from places where a point groups thousands.
    unclear = isinstance(scan.format, TextFormat) and scan.format.first.separator == ";"
    decimal = table.decimal or ("?" if unclear else None)
    return OpenTable(path, key, table, scan, decimal, [file.entry for file in scan.files])


def _lake_table(engine: Engine, key: str, table: Table, path: str, kind: str) -> OpenTable:
    """A snapshot's files never change, so none is watched."""
    from adaptdiv_spark.io.lake import snapshot_scan

    storage = engine.storage
    scan: Scan
    if engine.name != "process" and (
        found := engine.frames(key).lake_folder(kind, storage.absolute(path))
    ):
        scan, snapshot = FrameScan.of(engine, found[0]), found[1]
    else:
        resolve = partial(snapshot_scan, kind=kind, path=storage.path_for_nearby(path))
        scan, snapshot = storage.nearby(resolve)
    return OpenTable(path, key, table, scan, table.decimal, snapshot=snapshot)


def _present(paths: Iterable[str], storage: Storage) -> Iterator[Entry]:
    """By one listing of each folder. Nothing for a path that only Spark's own readers may use."""
    wanted = set(map(storage.absolute, paths))
    for folder in sorted({path.rpartition("/")[0] for path in wanted}):
        try:
            yield from (entry for entry in storage.entries(folder) if entry.path in wanted)
        except InputError:
            continue


def _any_changed(files: Sequence[Entry], storage: Storage) -> bool:
    if len(files) == 1:  # its folder may be large, or closed to listing
        now = storage.entry(files[0].path)
        return now is None or not now.is_same_version(files[0])
    return set(files) != set(_present((file.path for file in files), storage))
