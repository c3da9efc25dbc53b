"""Scans: the ways to get a table's rows to Python.

A scan has a *carrier*, a DataFrame that spreads the work over tasks, and decodes what the carrier
brings to a task. The next step then runs in the same task, with no trip back to the JVM.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from adaptdiv_spark.reading import delimited, local_files
from adaptdiv_spark.reading.columns import find_columns
from adaptdiv_spark.reading.delimited import Layout
from adaptdiv_spark.reading.tally import Tally

Batches = Iterable[pa.RecordBatch]

CORRUPT = "_corrupt_record"
"""The column in which Spark's JSON reader puts a line that it cannot parse."""
_BYTES_A_TASK = 2**30
_SMALLEST_SPLIT_BYTES = 2**22


class Decoder(ABC):
    """The half of a scan that is sent to the executors."""

    @abstractmethod
    def decode(self, batches: Batches, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        """Tables with the given columns, from what the carrier brought."""


class Scan(ABC):
    schema: pa.Schema
    rows: int
    """Exact or estimated."""

    @abstractmethod
    def start(self, spark: SparkSession, columns: Sequence[str]) -> tuple[DataFrame, Decoder]:
        """The carrier and its decoder."""

    def on_driver(self, spark: SparkSession, columns: Sequence[str]) -> tuple[Batches, Decoder]:
        carrier, decoder = self.start(spark, columns)
        return carrier.toArrow().to_batches(), decoder

    def unsplit(self) -> Self:
        """The same scan, reading each file in one piece."""
        return self


@dataclass
class FrameScan(Scan):
    """Any DataFrame."""

    frame: DataFrame
    schema: pa.Schema
    rows: int

    def start(self, spark: SparkSession, columns: Sequence[str]) -> tuple[DataFrame, Decoder]:
        names = [*columns, CORRUPT] if CORRUPT in self.frame.columns else columns
        return self.frame.select([quoted(name) for name in names]), _FrameDecoder()


class _FrameDecoder(Decoder):
    def decode(self, batches: Batches, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        for rows in gathered(map(pa.table, batches), 2**17):
            if CORRUPT in rows.column_names:
                lines = rows[CORRUPT].drop_null().cast(pa.binary())
                examples = [line.decode(errors="replace") for line in lines[:10].to_pylist()]
                tally.malformed("Each line must be one JSON object, in UTF-8", len(lines), examples)
                rows = rows.filter(rows[CORRUPT].is_null())
            yield rows.select(list(columns))


class TextFile(NamedTuple):
    uri: str
    local: str | None
    size: int
    compressed: bool
    layout: Layout
    folder_columns: dict[str, str]
    """From folders named `column=value`."""

    def parse(
        self,
        chunks: Iterable[bytes],
        columns: Sequence[str],
        tally: Tally,
        opens: bool,
        closes: bool,
    ) -> Iterator[pa.Table]:
        """Each file has its own header, so files may order and spell their columns differently."""
        layout = self.layout
        inside = {
            f"{layout.key}.{name}": name for name in columns if name not in self.folder_columns
        }
        own = list(find_columns(inside, layout.columns, layout.file).values())
        for rows in delimited.parse(
            chunks, layout, own or layout.columns[:1], tally, opens, closes
        ):
            found = dict(zip(inside.values(), rows.columns, strict=False))
            for name in set(columns) - set(found):
                found[name] = pa.repeat(self.folder_columns[name], len(rows))
            yield pa.table(found).select(list(columns))


class FileSplit(NamedTuple):
    """Part of a local file: bytes of a text file, or rows of a Parquet file."""

    file: int
    start: int
    end: int


class _LocalScan(Scan, Decoder):
    """The carrier brings only numbers. Each stands for a stretch, which the task reads itself."""

    @abstractmethod
    def stretches(self, tasks: int) -> list[FileSplit]:
        """About equal parts, at least one for each task if the files allow it."""

    @abstractmethod
    def read(
        self, stretch: FileSplit, columns: Sequence[str], tally: Tally
    ) -> Iterator[pa.Table]: ...

    def start(self, spark: SparkSession, columns: Sequence[str]) -> tuple[DataFrame, Decoder]:
        cores = spark.sparkContext.defaultParallelism
        tasks = cores * (1 + self.rows * 64 // (cores * _BYTES_A_TASK))
        self._stretches = self.stretches(tasks)
        count = len(self._stretches)
        return spark.range(0, count, 1, max(1, min(tasks, count))), self

    def on_driver(self, spark: SparkSession, columns: Sequence[str]) -> tuple[Batches, Decoder]:
        self._stretches = self.stretches(1)
        return [pa.record_batch({"id": np.arange(len(self._stretches))})], self

    def decode(self, batches: Batches, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        for batch in batches:
            for number in batch["id"].to_pylist():
                yield from self.read(self._stretches[number], columns, tally)


@dataclass
class LocalParquetScan(_LocalScan):
    paths: list[str]
    lengths: list[int]
    schema: pa.Schema
    rows: int

    def stretches(self, tasks: int) -> list[FileSplit]:
        return _cut(self.lengths, [True] * len(self.paths), max(1, -(-self.rows // tasks)))

    def read(self, stretch: FileSplit, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        for rows in local_files.row_groups(self.paths[stretch.file], *stretch[1:], columns):
            yield rows.cast(pa.schema([self.schema.field(name) for name in rows.column_names]))


@dataclass
class LocalTextScan(_LocalScan):
    files: list[TextFile]
    schema: pa.Schema
    rows: int
    split: bool = True

    def stretches(self, tasks: int) -> list[FileSplit]:
        sizes = [file.size for file in self.files]
        divisible = [self.split and self._seekable(file) for file in self.files]
        return _cut(sizes, divisible, max(_SMALLEST_SPLIT_BYTES, -(-sum(sizes) // tasks)))

    def read(self, stretch: FileSplit, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        file = self.files[stretch.file]
        assert file.local
        if self._seekable(file):
            chunks = local_files.whole_lines(file.local, stretch.start, stretch.end)
        else:
            chunks = local_files.unpacked_lines(file.local, file.layout.splits_at_newlines)
        return file.parse(chunks, columns, tally, stretch.start == 0, stretch.end == file.size)

    def unsplit(self) -> Self:
        return replace(self, split=False)

    @staticmethod
    def _seekable(file: TextFile) -> bool:
        return file.layout.splits_at_newlines and not file.compressed


@dataclass
class SparkTextScan(Scan, Decoder):
    """Spark brings the lines as raw bytes. Its own CSV reader would garble some silently."""

    files: list[TextFile]
    schema: pa.Schema
    rows: int
    split: bool = True

    def start(self, spark: SparkSession, columns: Sequence[str]) -> tuple[DataFrame, Decoder]:
        self.split &= all(file.layout.splits_at_newlines for file in self.files)
        reader = spark.read.option("recursiveFileLookup", True)
        lines = reader.text([literal(file.uri) for file in self.files], wholetext=not self.split)
        carrier = lines.select(
            F.col("value").cast("binary").alias("line"),
            F.col("_metadata.file_path").alias("path"),
            F.col("_metadata.file_block_start").alias("start"),
            (F.col("_metadata.file_block_length") == F.col("_metadata.file_size")).alias("whole"),
        )
        return carrier, self

    def decode(self, batches: Batches, columns: Sequence[str], tally: Tally) -> Iterator[pa.Table]:
        files = {file.uri.split(":", 1)[1].lstrip("/"): file for file in self.files}
        for (path, start, whole), runs in groupby(_runs_of_lines(batches), lambda run: run[0]):
            file = files[unquote("".join(urlsplit(path)[1:3])).lstrip("/")]
            chunks = (self._joined(lines) for lines in gathered((run[1] for run in runs), 2**17))
            yield from file.parse(chunks, columns, tally, start == 0, whole)

    def unsplit(self) -> Self:
        return replace(self, split=False)

    def _joined(self, rows: pa.Table) -> bytes:
        lines = pa.ListArray.from_arrays([0, len(rows)], rows["line"].combine_chunks())
        return pc.binary_join(lines, b"\n")[0].as_py() + b"\n" * self.split


def gathered(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The same rows in tables of at least so many, but for the last."""
    waiting, count = [], 0
    for table in tables:
        waiting.append(table)
        count += len(table)
        if count >= rows:
            whole, waiting, count = pa.concat_tables(waiting), [], 0
            yield whole
    if count:
        yield pa.concat_tables(waiting)


def quoted(column: str) -> str:
    """A column name as Spark must be given it, so that a dot or a space stays part of it."""
    return "`" + column.replace("`", "``") + "`"


def literal(uri: str) -> str:
    """A path as Spark must be given it, so that no character of it is read as a glob."""
    return "".join("\\" + letter if letter in "\\*?[]{}" else letter for letter in uri)


def _cut(sizes: Sequence[int], divisible: Sequence[bool], longest: int) -> list[FileSplit]:
    return [
        FileSplit(file, start, min(size, start + step))
        for file, size in enumerate(sizes)
        if size and (step := longest if divisible[file] else size)
        for start in range(0, size, step)
    ]


def _runs_of_lines(batches: Batches) -> Iterator[tuple[tuple[str, int, bool], pa.Table]]:
    """Cut batches where they pass from one split of a file to the next."""
    for batch in batches:
        ends = [pc.run_end_encode(batch[name]).run_ends.to_numpy() for name in ("path", "start")]
        first = 0
        for end in np.union1d(*ends):
            split = tuple(batch[name][first].as_py() for name in ("path", "start", "whole"))
            yield split, pa.table({"line": batch["line"][first:end]})
            first = end
