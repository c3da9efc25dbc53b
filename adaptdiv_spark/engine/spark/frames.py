"""What only Spark has: SQL, catalog tables, and the bytes of Hadoop's file systems."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from adaptdiv_spark.engine.interface import Batches, BlockTable, Feed
from adaptdiv_spark.engine.spark import ml_als, types
from adaptdiv_spark.engine.spark.blocks import SparkBlocks
from adaptdiv_spark.engine.spark.catalog import OutputTable
from adaptdiv_spark.engine.spark.failures import SPARK_ERRORS, spark_errors
from adaptdiv_spark.engine.spark.tasks import task
from adaptdiv_spark.engine.spark.types import literal, quoted
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.redaction import without_literals

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark.engine import SparkEngine

_QUERY_SETTINGS = {"spark.sql.session.timeZone": "UTC", "spark.sql.ansi.enabled": "true"}
"""SQL runs under these on every session, so that it means the same on each."""


class Frame(NamedTuple):
    """A DataFrame, for code that does not import pyspark."""

    rows: DataFrame
    name: str = "Spark"
    """For messages."""

    @property
    def schema(self) -> pa.Schema:
        """Without any column that Arrow cannot hold."""
        with spark_errors(self.name):
            return types.arrow_schema(self.rows.schema)

    def select(self, columns: Sequence[str]) -> "Frame":
        return self._replace(rows=self.rows.select([quoted(name) for name in columns]))


class Frames:
    def __init__(self, engine: "SparkEngine") -> None:
        self._engine, self._spark = engine, engine.spark
        self._own_settings: dict[str, str] = {}
        """The session's values of those `_QUERY_SETTINGS` that differ, once there is a query."""
        self._applied = False

    @property
    def changes_settings(self) -> bool:
        return bool(self._own_settings)

    def given(self, rows: DataFrame, name: str) -> Frame:
        return Frame(rows, name)

    def count(self, frame: Frame) -> int:
        with spark_errors(frame.name), self.query_settings():
            return frame.rows.count()

    def table(self, name: str) -> tuple[Frame, str | None]:
        """A catalog table and, for Delta and Iceberg, the snapshot to which it is fixed."""
        with spark_errors(name):
            if snapshot := OutputTable(self._engine, name).snapshot():
                rows = self._spark.sql(f"SELECT * FROM {name} VERSION AS OF {snapshot}")
                return Frame(rows, name), snapshot
            return Frame(self._spark.table(name), name), None

    def lake_folder(self, kind: str, path: str) -> tuple[Frame, str] | None:
        """A Delta or Iceberg folder at its snapshot. None if the session has no connector."""
        reader = self._spark.read.format(kind)
        try:
            if kind == "delta":
                history = self._spark.sql(f"DESCRIBE HISTORY delta.{quoted(path)} LIMIT 1")
                option, snapshot = "versionAsOf", history.collect()[0]["version"]
            else:
                branches = reader.load(f"{path}#refs").where("name = 'main'")
                option, snapshot = "snapshot-id", branches.collect()[0]["snapshot_id"]
        except (*SPARK_ERRORS, IndexError):
            return None
        with spark_errors(path):
            return Frame(reader.option(option, snapshot).load(path), path), str(snapshot)

    def input_files(self, frame: Frame) -> list[str]:
        """Nothing where the session will not say."""
        with suppress(*SPARK_ERRORS):
            return [unquote(uri) for uri in frame.rows.inputFiles()]
        return []

    def of_feed(self, feed: Feed, schema: pa.Schema, name: str = "Spark") -> Frame:
        """The tables that the feed's work yields, which have this schema."""
        fetch, schema = self._engine.share(feed.work), types.carried_schema(schema)

        def rows(batches: Batches) -> Iterator[pa.RecordBatch]:
            for table in fetch()(batches):
                yield from types.carried(table, schema).to_batches(2**16)

        made = self._engine.rows_of(feed).mapInArrow(task(rows), types.spark_schema(schema))
        return Frame(made, name)

    def of_blocks(self, table: BlockTable) -> DataFrame:
        assert isinstance(table.blocks, SparkBlocks)
        rows, schema = table.rows, table.schema

        def batches(_: int, block: Any, shared: Any) -> Iterator[pa.RecordBatch]:
            yield from (batch.cast(schema) for batch in rows(block, shared).to_batches(2**16))

        return table.blocks.to_frame(batches, table.shared, types.spark_schema(schema))

    def query(self, sources: Sequence[Frame], text: str, key: str) -> Frame:
        """The result of SQL that reads the sources' rows from `source`."""
        view = f"adaptdiv_{uuid.uuid4().hex}"
        with self._sql(text, key):
            # Dropping a view uncaches the very frame that it shows, which may be the caller's.
            _union([source.rows for source in sources]).where("true").createTempView(view)
            self._engine.resources.callback(self._drop_view, view)
            statement = text.strip().rstrip(";")
            result = Frame(
                self._spark.sql(
                    f"WITH source AS (SELECT * FROM {view}) SELECT * FROM ({statement}\n)"
                ),
                key,
            )
            result.rows.schema  # noqa: B018 (Connect checks the query only when asked for this)
        return result

    def evaluate(self, table: pa.Table, expression: str, key: str) -> pa.Array:
        """The value of a SQL expression for each row of the table."""
        table = table.append_column("adaptdiv_row", [np.arange(len(table))])
        with self._sql(expression, key):
            rows = self.of_feed(Feed(1, lambda _: [table]), table.schema).rows
            values = Frame(rows.select("adaptdiv_row", F.expr(expression).alias("value")), key)
            schema, batches = values.schema, self._engine.collect(Feed(values, list))
        found = pa.Table.from_batches(batches) if batches else schema.empty_table()
        return found.sort_by("adaptdiv_row")["value"].combine_chunks()

    def whole_files(self, paths: Sequence[str]) -> Frame:
        """A row for each file: `path`, and its stored `bytes`."""
        files = self._reader().format("binaryFile").load([literal(path) for path in paths])
        return Frame(
            files.select(
                F.col("_metadata.file_path").alias("path"), F.col("content").alias("bytes")
            )
        )

    def lines(self, paths: Sequence[str], split: bool) -> Frame:
        """A row for each line: `path`, its split's `start`, whether that is the `whole` file, and
        the line's `bytes`. Without `split`, a file's splits come to one task, in order."""

        def read(some: Sequence[str]) -> DataFrame:
            lines = self._reader().text([literal(path) for path in some], lineSep="\n")
            length, size = F.col("_metadata.file_block_length"), F.col("_metadata.file_size")
            return lines.select(
                F.col("_metadata.file_path").alias("path"),
                (F.col("_metadata.file_block_start") if split else F.lit(0)).alias("start"),
                ((length == size) if split else F.lit(True)).alias("whole"),
                F.col("value").cast("binary").alias("bytes"),
            )

        return Frame(read(paths) if split else _union([read([p]).coalesce(1) for p in paths]))

    def columnar(self, form: str, paths: Sequence[str], columns: Sequence[str]) -> Frame:
        """Columns of Parquet or ORC files that have one schema, and each row's `adaptdiv_path`."""
        with spark_errors(paths[0]):
            rows = self._reader().format(form).load([literal(path) for path in paths])
            path = F.col("_metadata.file_path").alias("adaptdiv_path")
            return Frame(rows.select(*map(quoted, columns), path), paths[0])

    def output_table(self, name: str) -> OutputTable:
        return OutputTable(self._engine, name)

    def fit_als(self, ratings: BlockTable, items: int, blocks: int, **settings: Any) -> Any:
        """(items, factors) by `pyspark.ml`, from a table of `user`, `item` and `rating`."""
        with spark_errors():
            return ml_als.fit_item_factors(
                self._engine, self.of_blocks(ratings), items, blocks, **settings
            )

    @contextmanager
    def query_settings(self) -> Iterator[None]:
        """Set the session for SQL, and set it back. It does nothing until there is a query."""
        with ExitStack() as restore:
            if not self._applied:
                self._applied = True
                restore.callback(setattr, self, "_applied", False)
                for name, own in self._own_settings.items():
                    self._spark.conf.set(name, _QUERY_SETTINGS[name])
                    restore.callback(self._set_back, name, own)
            yield

    @contextmanager
    def _sql(self, text: str, key: str) -> Iterator[None]:
        settings = {name: str(self._spark.conf.get(name)) for name in _QUERY_SETTINGS}
        self._own_settings = {
            name: own
            for name, own in settings.items()
            if own.removeprefix("Etc/") != _QUERY_SETTINGS[name]
        }
        try:
            with spark_errors(key), self.query_settings():
                yield
        except InputError as error:
            message = re.sub(r"^Spark:", f"{key}:", str(error))
            raise InputError(without_literals(message, text)) from None

    def _set_back(self, name: str, own: str) -> None:
        """A setting that only had its default is unset again."""
        self._spark.conf.unset(name)
        if self._spark.conf.get(name) != own:
            self._spark.conf.set(name, own)

    def _drop_view(self, name: str) -> None:
        with suppress(*SPARK_ERRORS):
            self._spark.catalog.dropTempView(name)

    def _reader(self) -> Any:
        """Spark must not read the names of folders as columns: it would turn `007` into 7."""
        return self._spark.read.option("recursiveFileLookup", True)


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda left, right: left.union(right), frames)
