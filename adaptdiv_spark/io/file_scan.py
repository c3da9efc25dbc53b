"""A table in files. The driver opens a few of them, and tasks read the rest."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import starts_of
from adaptdiv_spark.engine.interface import Batches, Engine
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.columnar import ColumnarFormat, OrcFormat, ParquetFormat
from adaptdiv_spark.io.formats import (
    MOST_SAMPLES,
    FileSplit,
    Format,
    JsonFormat,
    LineFormat,
    Lines,
    TextFormat,
    ending_of,
    head_of,
    is_packed,
    naming_damage,
    opened,
)
from adaptdiv_spark.io.listing import DataFile, data_files
from adaptdiv_spark.io.scans import Reading, Scan, gathered, task_numbers
from adaptdiv_spark.io.storage import ArrowStorage, Storage
from adaptdiv_spark.io.tables import Table
from adaptdiv_spark.io.tally import Tally

FORMATS: dict[str, Any] = {
    "text": TextFormat,
    "json": JsonFormat,
    "parquet": ParquetFormat,
    "orc": OrcFormat,
}
"""Each has `of(storage, files, key, table, wanted)`."""

_ENDINGS = {".parquet": "parquet", ".pq": "parquet", ".orc": "orc"} | dict.fromkeys(
    [".json", ".jsonl", ".ndjson"], "json"
)
_FOOTED = ("parquet", "orc")
"""Their files have a footer, even without rows."""
_SMALLEST_SPLIT_BYTES = 2**21
_LARGEST_SPLIT_BYTES = 2**27
LARGEST_SMALL_FILE = 2**23
"""Spark brings a smaller file whole, so that the driver need not look into it."""
_BYTES_TO_OPEN_A_FILE = 2**16
"""Opening a file costs about as much as reading so many bytes."""


@dataclass
class FileScan(Scan):
    files: list[DataFile]
    format: Format
    schema: pa.Schema
    rows: int
    split: bool = True

    @classmethod
    def of(cls, storage: Storage, key: str, table: Table, wanted: Sequence[str]) -> Self:
        """The files at the table's path. `wanted` are column names by which to know a header."""
        assert table.path
        listed = data_files(storage, table.path)
        for file in listed:
            if not file.entry.size and (table.format or _format_of(file.entry.path)) in _FOOTED:
                raise InputError(f"{file.name} is empty, so was cut short. Restore or remove it.")
        if not (files := [file for file in listed if file.entry.size]):
            found = "is empty" if listed or storage.exists(table.path) else "does not exist"
            raise InputError(f"{table.path} {found}. Check {key}.path.")
        names = {table.format or _format_of(file.entry.path) for file in files}
        if len(names) > 1:
            raise InputError(
                f"{table.path} mixes {' and '.join(sorted(names))} files. Narrow {key}.path "
                "with a glob, such as folder/*.csv."
            )
        form = FORMATS[names.pop()].of(storage, files, key, table, wanted)
        in_folders = dict.fromkeys(name for file in files for name in file.folder_columns)
        further = [(name, pa.string()) for name in in_folders if name not in form.schema.names]
        return cls(files, form, pa.schema([*form.schema, *further]), _rows(storage, files, form))

    def start(self, engine: Engine, columns: Sequence[str]) -> list[Reading]:
        if not engine.storage.opens_in_tasks(self.files[0].entry.path):
            return _through_spark(self, engine, columns)
        shares = self._shares(engine.cores)

        def tables(batches: Batches, tally: Tally) -> Iterator[pa.Table]:
            for split in (split for number in task_numbers(batches) for split in shares[number]):
                with opened(ArrowStorage(), split.file) as stored:
                    read = self.format.read(stored, split, self.stored_columns(columns), tally)
                    yield from self.completed(read, split.file, columns)

        return [Reading(len(shares), lambda *given: gathered(tables(*given), 2**15))]

    def unsplit(self) -> Self:
        return replace(self, split=False)

    def stored_columns(self, columns: Sequence[str]) -> list[str]:
        """Those to read from the files. At least one, so that rows can be counted."""
        names = self.format.schema.names
        return [name for name in columns if name in names] or names[:1]

    def completed(
        self, tables: Iterable[pa.Table], file: DataFile, columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        """A file's tables, with the columns that its folders give."""
        for rows in tables:
            for name in set(columns).difference(rows.column_names):
                value = pa.scalar(file.folder_columns.get(name), pa.string())
                rows = rows.append_column(
                    name, pa.repeat(value, len(rows)).cast(self.schema.field(name).type)
                )
            yield rows.select(list(columns))

    def _shares(self, cores: int) -> list[list[FileSplit]]:
        """About equal parts of the files, and as many as keep the cores evenly busy."""
        total = sum(file.entry.size + _BYTES_TO_OPEN_A_FILE for file in self.files)
        count = cores * (1 + total // (cores * _LARGEST_SPLIT_BYTES))
        step, filled = max(_SMALLEST_SPLIT_BYTES, -(-total // count)), 0
        shares: dict[int, list[FileSplit]] = {}
        for file in self.files:
            size = file.entry.size
            length = step if self.split and self.format.can_split(file) else size
            for start in range(0, size, length):
                split = FileSplit(file, start, min(size, start + length))
                shares.setdefault((filled + (split.end - start) // 2) // step, []).append(split)
                filled += split.end - start
            filled += _BYTES_TO_OPEN_A_FILE
        return list(shares.values())


def _format_of(path: str) -> str:
    return _ENDINGS.get(ending_of(PurePosixPath(path).stem if is_packed(path) else path), "text")


def _rows(storage: Storage, files: Sequence[DataFile], form: Format) -> int:
    """From places spread over all the bytes: a log's first lines are seldom typical."""
    starts = starts_of(np.array([file.entry.size for file in files]))
    count = min(MOST_SAMPLES, len(files) + starts[-1] // _SMALLEST_SPLIT_BYTES)
    places = starts[-1] * (2 * np.arange(count) + 1) // (2 * count)
    densities: dict[tuple[int, int], float] = {}
    sampled = []
    for holder, place in zip(np.searchsorted(starts, places, "right") - 1, places, strict=True):
        file = files[holder]
        spot = (holder, int(place - starts[holder]) if form.can_split(file) else 0)
        if spot not in densities:
            with opened(storage, file) as stored:
                densities[spot] = form.rows_a_byte(stored, file, spot[1])
        sampled.append(densities[spot])
    return round(starts[-1] * np.mean(sampled))


def _through_spark(scan: FileScan, engine: Engine, columns: Sequence[str]) -> list[Reading]:
    """For files that a task cannot open itself. Spark brings their bytes to our formats.

    A large file comes by lines, or by Spark's reader of columns, if Spark can read it. Spark's CSV
    reader is not used: it merges ids that are not UTF-8, and hides short rows.
    """
    form, frames = scan.format, engine.frames(scan.files[0].name)
    whole, heads, by_schema = [], {}, defaultdict(list)
    for file in scan.files:
        path = file.entry.path
        if file.entry.size <= LARGEST_SMALL_FILE:
            whole.append(path)
            continue
        with opened(engine.storage, file) as stored:
            if (
                isinstance(form, ColumnarFormat)
                and not form.is_lake
                and _spark_reads(own := form.schema_of(stored))
            ):
                by_schema[own].append(path)
            elif (
                isinstance(form, LineFormat)
                and form.splits_at_newlines
                and ending_of(path) not in (".zst", ".zstd")
            ):
                heads[path] = head_of(stored, file)
            else:
                whole.append(path)

    readings = []
    if whole:
        readings.append(Reading(frames.whole_files(whole), partial(_of_files, scan, columns)))
    if heads:
        lines = frames.lines(list(heads), scan.split)
        readings.append(Reading(lines, partial(_of_lines, scan, columns, heads)))
    for schema, paths in by_schema.items():
        assert isinstance(form, ColumnarFormat)
        rows = frames.columnar(
            form.name, paths, form.stored_names(scan.stored_columns(columns), schema)
        )
        readings.append(Reading(rows, partial(_of_columns, scan, columns)))
    return readings


def _spark_reads(schema: pa.Schema) -> bool:
    """It refuses a whole Parquet file for one column of nanoseconds, or of times of day."""
    return not any(
        getattr(kind, "unit", "") == "ns" or pa.types.is_time(kind) for kind in schema.types
    )


def _of_files(
    scan: FileScan, columns: Sequence[str], batches: Batches, tally: Tally
) -> Iterator[pa.Table]:
    files = _by_path(scan)
    for batch in batches:
        for path, content in zip(batch["path"].to_pylist(), batch["bytes"], strict=True):
            file, stored = files[_plain(unquote(path))], io.BytesIO(content.as_buffer())
            with naming_damage(file):
                split = FileSplit(file, 0, file.entry.size)
                read = scan.format.read(stored, split, scan.stored_columns(columns), tally)
                yield from scan.completed(read, file, columns)


def _of_lines(
    scan: FileScan, columns: Sequence[str], heads: dict[str, bytes], batches: Batches, tally: Tally
) -> Iterator[pa.Table]:
    assert isinstance(scan.format, LineFormat)
    files, stored_columns = _by_path(scan), scan.stored_columns(columns)
    for (path, start, whole), runs in groupby(
        _runs(batches, "path", "start", "whole"), lambda run: run[0]
    ):
        file = files[_plain(unquote(path))]
        chunks = map(_joined, gathered((rows for _, rows in runs), 2**16))
        lines = Lines(file, heads[file.entry.path], chunks, (start == 0, whole))
        read = scan.format.parse(lines, stored_columns, tally)
        yield from scan.completed(read, file, columns)


def _of_columns(
    scan: FileScan, columns: Sequence[str], batches: Batches, _: Tally
) -> Iterator[pa.Table]:
    assert isinstance(scan.format, ColumnarFormat)
    files, stored_columns = _by_path(scan), scan.stored_columns(columns)
    for (path,), runs in groupby(_runs(batches, "adaptdiv_path"), lambda run: run[0]):
        file = files[_plain(unquote(path))]
        tables = gathered(rows for _, rows in runs)
        read = (scan.format.conformed(rows, file, stored_columns) for rows in tables)
        yield from scan.completed(read, file, columns)


def _runs(batches: Batches, *keys: str) -> Iterator[tuple[tuple[Any, ...], pa.Table]]:
    """Cut batches wherever one of these columns changes, and give their values with each part."""
    for batch in batches:
        ends = [pc.run_end_encode(batch[key]).run_ends.to_numpy() for key in keys]
        first = 0
        for end in np.unique(np.concatenate(ends)):
            values = tuple(batch[key][first].as_py() for key in keys)
            yield values, pa.table(batch[first:end]).drop_columns(list(keys))
            first = end


def _joined(rows: pa.Table) -> bytes:
    lines = pa.ListArray.from_arrays([0, len(rows)], rows["bytes"].combine_chunks())
    return pc.binary_join(lines, b"\n")[0].as_py() + b"\n"


def _by_path(scan: FileScan) -> dict[str, DataFile]:
    return {_plain(file.entry.path): file for file in scan.files}


def _plain(uri: str) -> str:
    """Spark writes `file:/a` and `file:///a` as it pleases."""
    return uri.partition(":")[2].lstrip("/")
