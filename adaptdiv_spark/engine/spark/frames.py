"""What only Spark has: SQL, catalog tables, and the bytes of Hadoop's file systems."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from pyspark.sql.types import StructField, StructType

from adaptdiv_spark.engine.interface import Batches, BlockTable, Feed
from adaptdiv_spark.engine.spark.blocks import SparkBlocks
from adaptdiv_spark.engine.spark.catalog import OutputTable, literal, pinned, pinned_folder, quoted
from adaptdiv_spark.engine.spark.tasks import SPARK_ERRORS, quietly, spark_errors, task
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.redaction import without_literals

if TYPE_CHECKING:
    from adaptdiv_spark.engine.spark import SparkEngine

# From Spark 4.2 on, a timestamp has no Arrow type until it is told its zone.
_ZONE: Any = {"timezone": "UTC"} if "timezone" in (to_arrow_type.__kwdefaults__ or {}) else {}


class Frame(NamedTuple):
    """A DataFrame, for code that does not import pyspark."""

    rows: DataFrame
    name: str = "Spark"
    """For messages."""

    @property
    def schema(self) -> pa.Schema:
        """Without any column that Arrow cannot hold."""
        columns = []
        with spark_errors(self.name):
            for column in self.rows.schema:
                with suppress(TypeError):
                    columns.append((column.name, to_arrow_type(column.dataType, **_ZONE)))
        return pa.schema(columns)

    def select(self, columns: Sequence[str]) -> "Frame":
        return self._replace(rows=self.rows.select([quoted(name) for name in columns]))


class Frames:
    def __init__(self, engine: "SparkEngine") -> None:
        self._engine, self._spark = engine, engine.spark
        self._zone: str | None = None
        """That of the job's queries, once there is one."""
        self._applied = False
        self.changes_settings = False

    def given(self, rows: DataFrame, name: str) -> Frame:
        return Frame(rows, name)

    def count(self, frame: Frame) -> int:
        with spark_errors(frame.name), self.query_settings():
            return frame.rows.count()

    def table(self, name: str) -> tuple[Frame, str | None]:
        """A catalog table and, for Delta and Iceberg, the snapshot to which it is fixed."""
        with spark_errors(name):
            rows, snapshot = pinned(self._spark, name)
        return Frame(rows, name), snapshot

    def lake_folder(self, kind: str, path: str) -> tuple[Frame, str] | None:
        """A Delta or Iceberg folder at its snapshot. None if the session has no connector."""
        with spark_errors(path):
            found = pinned_folder(self._spark, kind, path)
        return found and (Frame(found[0], path), found[1])

    def input_files(self, frame: Frame) -> list[str]:
        """Nothing where the session will not say."""
        with suppress(*SPARK_ERRORS):
            return [unquote(uri) for uri in frame.rows.inputFiles()]
        return []

    def of_feed(self, feed: Feed, schema: pa.Schema, name: str = "Spark") -> Frame:
        """The tables that the feed's work yields, which have this schema."""
        fetch = self._engine.share(feed.work)
        schema = pa.schema([(column.name, _carried_type(column.type)) for column in schema])

        def rows(batches: Batches) -> Iterator[pa.RecordBatch]:
            for table in fetch()(batches):  # the cast cuts nanoseconds to microseconds
                yield from table.select(schema.names).cast(schema, safe=False).to_batches(2**16)

        columns = [StructField(column.name, from_arrow_type(column.type)) for column in schema]
        return Frame(self._engine.rows_of(feed).mapInArrow(task(rows), StructType(columns)), name)

    def of_blocks(self, table: BlockTable) -> DataFrame:
        assert isinstance(table.blocks, SparkBlocks)
        rows = table.rows
        tables = table.blocks.map(lambda _, block, shared: [rows(block, shared)], table.shared)
        return self.of_feed(tables, table.schema).rows

    def query(self, sources: Sequence[Frame], text: str, key: str, zone: str = "UTC") -> Frame:
        """The result of SQL that reads the sources' rows from `source`, in this time zone."""
        if self._zone not in (None, zone):
            raise InputError(
                f"{key} is for the time zone {zone} and another query for {self._zone}, but Spark "
                "runs them under one. Give both tables the same time_zone."
            )
        self._zone, self.changes_settings = zone, bool(self._changes(zone))
        view = f"adaptdiv_{uuid.uuid4().hex}"
        with self._sql(text, key, zone):
            # Dropping a view uncaches the very frame that it shows, which may be the caller's.
            _union([source.rows for source in sources]).where("true").createTempView(view)
            self._engine.resources.callback(quietly, lambda: self._spark.catalog.dropTempView(view))
            own = text.strip().rstrip(";")
            rows = self._spark.sql(f"WITH source AS (SELECT * FROM {view}) SELECT * FROM ({own}\n)")
            rows.schema  # noqa: B018 (Connect checks the query only when asked for this)
        return Frame(rows, key)

    def evaluate(self, table: pa.Table, expression: str, key: str) -> pa.Array:
        """The value of a SQL expression for each row of the table."""
        table = table.append_column("adaptdiv_row", [np.arange(len(table))])
        with self._sql(expression, key, "UTC"):
            rows = self.of_feed(Feed(1, lambda _: [table]), table.schema).rows
            values = Frame(rows.select("adaptdiv_row", F.expr(expression).alias("value")), key)
            schema, batches = values.schema, self._engine.collect(Feed(values, list))
        found = pa.Table.from_batches(batches) if batches else schema.empty_table()
        return found.sort_by("adaptdiv_row")["value"].combine_chunks()

    def whole_files(self, paths: Sequence[str]) -> Frame:
        """A row for each file: `path`, and its stored `bytes`."""
        files = self._reader().format("binaryFile").load([literal(path) for path in paths])
        return Frame(files.selectExpr("_metadata.file_path AS path", "content AS bytes"))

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
        from pyspark.ml.recommendation import ALS

        if self._engine.connect and self._spark.version < "4":
            raise InputError(
                "Spark Connect has pyspark.ml from version 4 on. Remove candidates.als.trainer."
            )
        # A fixed number of blocks makes the result repeat.
        als = ALS(implicitPrefs=True, numUserBlocks=blocks, numItemBlocks=blocks, **settings)
        with spark_errors(), nullcontext() if self._engine.connect else self._checkpointing():
            fitted = Frame(als.fit(self.of_blocks(ratings)).itemFactors)
            found = pa.Table.from_batches(self._engine.collect(Feed(fitted, list)))
        factors = np.zeros((items, als.getRank()), np.float32)
        flat = found["features"].combine_chunks().flatten().to_numpy()
        factors[found["id"].to_numpy()] = flat.reshape(-1, als.getRank())
        return factors

    @contextmanager
    def settings(self, values: dict[str, str]) -> Iterator[None]:
        """Change the session until the `with` block ends."""
        conf = self._spark.conf
        own = {name: str(conf.get(name)) for name in values}
        try:
            for name, value in values.items():
                conf.set(name, value)
            yield
        finally:
            for name, value in own.items():
                conf.unset(name)  # so that one which only had its default is not left set
                if conf.get(name) != value:
                    conf.set(name, value)

    @contextmanager
    def query_settings(self, zone: str | None = None) -> Iterator[None]:
        """Set the session for SQL, and set it back. It does nothing until there is a query."""
        with ExitStack() as restore:
            if (zone := zone or self._zone) and not self._applied:
                self._applied = True
                restore.callback(setattr, self, "_applied", False)
                restore.enter_context(self.settings(self._changes(zone)))
            yield

    @contextmanager
    def _sql(self, text: str, key: str, zone: str) -> Iterator[None]:
        try:
            with spark_errors(key), self.query_settings(zone):
                yield
        except InputError as error:
            message = re.sub(r"^Spark:", f"{key}:", str(error))
            raise InputError(without_literals(message, text)) from None

    def _changes(self, zone: str) -> dict[str, str]:
        """What must be set so that SQL means the same here as on every other session."""
        wanted = {"spark.sql.session.timeZone": zone, "spark.sql.ansi.enabled": "true"}
        own = {name: str(self._spark.conf.get(name)).removeprefix("Etc/") for name in wanted}
        return {name: value for name, value in wanted.items() if value != own[name]}

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """Lend the session a checkpoint folder, without which a long run overflows the stack.

        PySpark has no public call to unset it, nor to free the factors that a model caches.
        """
        context: Any = self._spark.sparkContext
        cached_before, lent = set(context._jsc.getPersistentRDDs()), not context.getCheckpointDir()
        if lent:
            context.setCheckpointDir(self._engine.scratch)
        try:
            yield
        finally:
            if lent:
                getattr(context._jsc.sc(), "checkpointDir_$eq")(context._jvm.scala.Option.empty())
            for number, cached in context._jsc.getPersistentRDDs().items():
                if number not in cached_before and cached.name() in ("userFactors", "itemFactors"):
                    cached.unpersist()

    def _reader(self) -> Any:
        """Spark must not read the names of folders as columns: it would turn `007` into 7."""
        return self._spark.read.option("recursiveFileLookup", True)


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda left, right: left.union(right), frames)


def _carried_type(kind: pa.DataType) -> pa.DataType:
    """The nearest type that every Spark takes from Arrow."""
    if pa.types.is_dictionary(kind):
        return _carried_type(kind.value_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC")
    if pa.types.is_unsigned_integer(kind):
        return pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    if pa.types.is_map(kind):
        return pa.map_(_carried_type(kind.key_type), _carried_type(kind.item_type))
    if hasattr(kind, "value_field"):
        return pa.list_(_carried_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _carried_type(field.type)) for field in kind])
    if pa.types.is_time(kind) or kind in (pa.large_string(), pa.string_view(), pa.null()):
        return pa.string()
    if pa.types.is_fixed_size_binary(kind) or kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    if pa.types.is_duration(kind):
        return pa.duration("us")
    return {pa.float16(): pa.float32(), pa.date64(): pa.date32()}.get(kind, kind)
