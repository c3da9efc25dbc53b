"""Files that a task cannot open itself. Spark brings their bytes, and our own formats read them.

Spark's CSV reader is not used: it merges ids that are not UTF-8, and hides short rows.
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.engine.interface import Batches, Engine
from adaptdiv_spark.io.columnar import ColumnarFormat
from adaptdiv_spark.io.compression import ending_of
from adaptdiv_spark.io.file_scan import FileScan
from adaptdiv_spark.io.formats import FileSplit, LineFormat, head_of, naming_damage, opened
from adaptdiv_spark.io.listing import DataFile
from adaptdiv_spark.io.scans import Reading, gathered
from adaptdiv_spark.io.tally import Tally

LARGEST_SMALL_FILE = 2**23
"""A smaller file comes in one piece, so that the driver need not look into it."""


def readings_of(scan: FileScan, engine: Engine, columns: Sequence[str]) -> list[Reading]:
    """A large file comes by lines, or by Spark's reader of columns, if Spark can read it."""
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
                and not form.by_ids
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
        head, ends = heads[file.entry.path], (start == 0, whole)
        read = scan.format.parse(file, head, chunks, stored_columns, tally, ends)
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
