"""Opens a table of the config: finds its files, chooses its scan and applies its query."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException, PythonException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import StringType, StructField, StructType

from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.engine.spark import scans
from adaptdiv_spark.engine.spark.files import Files, FileState
from adaptdiv_spark.engine.spark.scans import Scan
from adaptdiv_spark.engine.spark.tasks import from_cell, task, to_cells
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.reading import cells, local_files
from adaptdiv_spark.reading.columns import find_columns, folded
from adaptdiv_spark.reading.delimited import HEAD_BYTES, find_layout
from adaptdiv_spark.reading.tally import Tally

MAX_DRIVER_ROWS = 50_000_000

_COMPRESSIONS = {".gz", ".bz2", ".zst"}
_FORMATS = {".parquet": "parquet", ".pq": "parquet"} | dict.fromkeys(
    [".json", ".jsonl", ".ndjson"], "json"
)
_DATA_ERROR = re.compile(
    r"\[(FAILED_READ_FILE|CANNOT_|CAST_|MALFORMED|DIVIDE_BY|INVALID_|ARITHMETIC_|USER_RAISED).*"
)


@dataclass
class OpenTable:
    """A table whose columns are known and whose rows are still unread."""

    name: str
    key: str
    table: Table
    scan: Scan
    decimal: str | None
    """As `cells.numbers` takes it."""
    files: list[FileState] = field(default_factory=list)
    before_query: Tally = field(default_factory=Tally)
    """The rows left out before the query saw them."""

    def find(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """The table's own spelling of each column, by the whole config key that names it."""
        return find_columns(wanted, self.scan.schema.names, self.name)

    def roles(self) -> dict[str, str]:
        """The column of each of `user`, `item`, `value` and so on, checked for its type."""
        named = self.table.named_columns()
        found = self.find({f"{self.key}.{role}": name for role, name in named.items()})
        roles = dict(zip(named, found.values(), strict=True))
        if "item" in roles and roles["item"] == roles.get("user"):
            raise InputError(f"{self.key}.user and {self.key}.item name the same column.")
        for role, column in roles.items():
            kind = self.scan.schema.field(column).type
            if pa.types.is_nested(kind) or (role in ("user", "item") and not cells.is_id(kind)):
                raise InputError(
                    f"{self.name}: column {column!r} holds {kind}, which cannot be the {role}. Ids "
                    f"are text or integers. Cast or explode the column with {self.key}.query."
                )
        return roles

    def collect(self, spark: SparkSession, columns: Sequence[str]) -> tuple[pa.Table, Tally]:
        """The columns on the driver. This is for tables of items."""
        if self.scan.rows > MAX_DRIVER_ROWS:
            raise InputError(
                f"{self.name} has about {self.scan.rows:,} rows; a table of items may have "
                f"{MAX_DRIVER_ROWS:,}. Reduce it with {self.key}.query, as by SELECT DISTINCT."
            )
        columns, tally = list(dict.fromkeys(columns)), Tally()
        with data_errors(self.name):
            batches, decoder = self.scan.unsplit().on_driver(spark, columns)
        parts = list(decoder.decode(batches, columns, tally))
        rows = pa.concat_tables(parts) if parts else self.scan.schema.empty_table().select(columns)
        tally.kept = len(rows)
        self.check(tally)
        return rows, tally + self.before_query

    def check(self, tally: Tally) -> None:
        tally.check(self.name, self.key, self.table.malformed_share)

    def has_changed(self, files: Files) -> bool:
        """Whether a file has come, gone or been written since the table was opened."""
        if self.table.path and self.files:
            return files.data_files(self.table.path) != self.files
        return any(files.data_files(file.uri) != [file] for file in self.files)


def open_table(
    spark: SparkSession,
    key: str,
    table: Table,
    frame: DataFrame | None = None,
    names: Sequence[str] = (),
) -> OpenTable:
    """`frame` stands in for the table's path. `names` are columns wanted beyond its own keys."""
    name = table.path or table.catalog_table or key
    if frame is not None:
        name = f"The DataFrame for {key}"
    elif not (table.path or table.catalog_table):
        raise InputError(f"The config does not say where [{key}] is. Set {key}.path.")
    files, states, decimal = Files(spark), [], table.decimal
    with data_errors(name):
        if frame is None and table.catalog_table:
            frame = spark.table(table.catalog_table)
            states = [
                state for uri in frame.inputFiles() for state in files.data_files(unquote(uri))
            ]
        if frame is not None:
            scan = _frame_scan(frame, table)
        else:
            wanted = [
                *table.named_columns().values(),
                *names,
                *re.findall(r"\w+", table.query or ""),
            ]
            states, scan = _file_scan(spark, files, key, table, wanted)
        opened = OpenTable(name, key, table, scan, decimal, states)
        if not decimal and any(f.layout.separator == ";" for f in getattr(scan, "files", [])):
            opened.decimal = "?"  # semicolons come from places where a point groups thousands
        if table.query:
            _apply_query(spark, opened, table.query)
    return opened


@contextlib.contextmanager
def data_errors(name: str) -> Iterator[None]:
    """Turn what Spark says of a bad file, column or expression into an error without a trace."""
    try:
        yield
    except PythonException:
        raise
    except (PySparkException, Py4JJavaError) as error:
        found = _DATA_ERROR.search(str(error))
        if not found and isinstance(error, Py4JJavaError):
            raise
        cause = found[0] if found else str(error).strip().splitlines()[0]
        raise InputError(f"{name}: {cause.split(' SQLSTATE')[0]}") from None


def _file_scan(
    spark: SparkSession, files: Files, key: str, table: Table, wanted: Sequence[str]
) -> tuple[list[FileState], Scan]:
    assert table.path
    try:
        states = files.data_files(table.path)
        filled = [state for state in states if state.size]
        if not filled:
            found = "is empty" if states or files.exists(table.path) else "does not exist"
            raise InputError(f"{table.path} {found}. Check {key}.path.")
        formats = {table.format or _format_of(state.uri) for state in filled}
        if len(formats) > 1:
            raise InputError(
                f"{table.path} mixes {' and '.join(sorted(formats))} files. Narrow {key}.path "
                "with a glob, such as folder/*.csv."
            )
        root = files.qualified(re.split(r"[*?\[{]", table.path)[0] or ".")
        if formats == {"text"}:
            return states, _text_scan(files, filled, root, key, table, wanted)
    except AdaptdivError as error:
        raise InputError(str(error)) from None

    in_folders = {folded(name) for state in filled for name in _folder_columns(state.uri, root)}
    if formats == {"parquet"} and not table.query and not in_folders & set(map(folded, wanted)):
        paths = [path for state in filled if (path := files.local(state.uri))]
        if paths and (scan := _local_parquet_scan(paths)):
            return states, scan
    reader = spark.read.options(mergeSchema=True, primitivesAsString=True)
    reader = (
        reader.option("basePath", root)
        if in_folders
        else reader.option("recursiveFileLookup", True)
    )
    frame = reader.format(formats.pop()).load([scans.literal(state.uri) for state in filled])
    if frame.columns == [scans.CORRUPT]:
        raise InputError(f"{table.path} is not JSON Lines. Write one UTF-8 JSON object a line.")
    return states, _frame_scan(frame, table)


def _frame_scan(frame: DataFrame, table: Table) -> Scan:
    kinds = []
    for column in frame.schema:
        with contextlib.suppress(TypeError):  # a column that Arrow cannot hold is just not offered
            kinds.append((column.name, to_arrow_type(column.dataType, timezone="UTC")))
    schema = pa.schema([kind for kind in kinds if kind[0] != scans.CORRUPT])
    return scans.FrameScan(frame, schema, 0 if table.query else frame.count())


def _local_parquet_scan(paths: list[str]) -> Scan | None:
    """None if the files differ in their columns: Spark knows how to merge them."""
    lengths, schemas = [], []
    for path in paths:
        with local_files.reading(path), pq.ParquetFile(path) as file:
            lengths.append(file.metadata.num_rows)
            schemas.append(file.schema_arrow)
    if any(not schema.equals(schemas[0]) for schema in schemas):
        return None
    plain = [
        (
            column.name,
            column.type.value_type if pa.types.is_dictionary(column.type) else column.type,
        )
        for column in schemas[0]
    ]
    return scans.LocalParquetScan(paths, lengths, pa.schema(plain), sum(lengths))


def _text_scan(
    files: Files, states: list[FileState], root: str, key: str, table: Table, wanted: Sequence[str]
) -> Scan:
    found = []
    for state in states:
        head, local = files.read(state.uri, HEAD_BYTES), files.local(state.uri)
        shown = table.path if table.path and len(states) == 1 else local or state.uri
        if head.startswith((b"PAR1", b"PK\x03\x04", b"\x1f\x8b")):
            raise InputError(
                f"{shown} is not text. If it is Parquet, set {key}.format; if gzip, end its name "
                "in .gz; if a workbook or a zip, save the table as CSV."
            )
        layout = find_layout(head, shown, key, table, wanted)
        compressed = PurePosixPath(state.uri).suffix in _COMPRESSIONS
        if layout.columns:
            in_folders = _folder_columns(state.uri, root)
            found.append(
                scans.TextFile(state.uri, local, state.size, compressed, layout, in_folders)
            )
    if not found:
        raise InputError(f"{table.path} is empty. Check {key}.path.")
    names = [name for name in found[0].layout.columns if name]
    names += [name for name in found[0].folder_columns if name not in names]
    kind = scans.LocalTextScan if found[0].local else scans.SparkTextScan
    schema = pa.schema([(name, pa.string()) for name in names])
    return kind(found, schema, files.estimate_lines(states))


def _apply_query(spark: SparkSession, opened: OpenTable, query: str) -> None:
    """Rows cannot be counted on their way through SQL, so a pass of its own checks them first."""
    scan = opened.scan
    if not isinstance(scan, scans.FrameScan) or scans.CORRUPT in scan.frame.columns:
        if (tally := _check_rows(spark, scan)).torn:
            tally = _check_rows(spark, scan := scan.unsplit())
        opened.check(tally)
        opened.before_query = Tally(left_out=tally.left_out)
    if isinstance(scan, scans.FrameScan):
        source = scan.frame
        if scans.CORRUPT in source.columns:
            source = source.where(source[scans.CORRUPT].isNull()).drop(scans.CORRUPT)
    else:
        source = _as_frame(spark, scan)
    # Spark uncaches the very frame that it is handed below, and that may be the caller's.
    source = source.where("true")
    # A common table expression, because a temporary view would change the caller's session.
    text = query.strip().rstrip(";").replace("{", "{{").replace("}", "}}")
    with data_errors(f"{opened.key}.query"):
        result = spark.sql(f"WITH source AS (FROM {{source}}) FROM ({text}\n)", source=source)
        opened.scan = _frame_scan(result, Table())


def _check_rows(spark: SparkSession, scan: Scan) -> Tally:
    columns = scan.schema.names[:1]
    carrier, decoder = scan.start(spark, columns)

    @task
    def count(batches: scans.Batches) -> Iterator[pa.RecordBatch]:
        tally = Tally()
        try:
            tally.kept = sum(map(len, decoder.decode(batches, columns, tally)))
        except InputError as error:
            tally.error = str(error)
        yield pa.record_batch({"tally": to_cells([tally])})

    tallies = carrier.mapInArrow(count, "tally binary").toArrow()["tally"]
    return sum(map(from_cell, tallies), Tally())


def _as_frame(spark: SparkSession, scan: Scan) -> DataFrame:
    columns = scan.schema.names
    carrier, decoder = scan.start(spark, columns)

    @task
    def rows(batches: scans.Batches) -> Iterator[pa.RecordBatch]:
        for table in decoder.decode(batches, columns, Tally()):
            yield from table.to_batches()

    return carrier.mapInArrow(
        rows, StructType([StructField(name, StringType()) for name in columns])
    )


def _format_of(uri: str) -> str:
    endings = [end for end in PurePosixPath(uri.lower()).suffixes if end not in _COMPRESSIONS]
    return _FORMATS.get(endings[-1], "text") if endings else "text"


def _folder_columns(uri: str, root: str) -> dict[str, str]:
    folders = uri.removeprefix(root.rpartition("/")[0] if "=" in root.rpartition("/")[2] else root)
    pairs = [folder.split("=", 1) for folder in folders.split("/")[:-1] if "=" in folder]
    return {unquote(name): unquote(value) for name, value in pairs}
