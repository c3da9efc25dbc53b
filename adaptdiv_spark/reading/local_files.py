"""Reads stretches of local files with Arrow, which spares each row a trip through the JVM."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from adaptdiv_spark.errors import InputError

_CHUNK_BYTES = 2**22
_CHUNK_ROWS = 2**17


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn a damaged or unreadable file into an error that names it."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Restore the file, or check its format."
        ) from None


def whole_lines(path: str, start: int, end: int) -> Iterator[bytes]:
    """The lines that begin after byte `start` and no later than `end`; from 0, the first too."""
    with reading(path), Path(path).open("rb") as file:
        if start:
            file.seek(start)
            file.readline()
        while (first := file.tell()) <= end:
            file.seek(min(first + _CHUNK_BYTES, end))
            last = file.tell() + len(file.readline())
            file.seek(first)
            if not (chunk := file.read(last - first)):
                return
            yield chunk


def unpacked_lines(path: str, splits_at_newlines: bool) -> Iterator[bytes]:
    """A whole file, decompressed if its ending says so, in chunks of whole lines."""
    with reading(path), pa.input_stream(path) as stream:
        rest = b""
        while chunk := stream.read(_CHUNK_BYTES if splits_at_newlines else None):
            chunk = rest + chunk
            cut = chunk.rfind(b"\n") + 1 if splits_at_newlines else len(chunk)
            rest = chunk[cut:]
            if cut:
                yield chunk[:cut]
        if rest:
            yield rest


def row_groups(path: str, start: int, end: int, columns: Sequence[str]) -> Iterator[pa.Table]:
    """The row groups of a Parquet file whose first row is from `start` to before `end`."""
    with reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        first = 0
        for group in range(file.num_row_groups):
            if start <= first < end:
                for batch in file.iter_batches(_CHUNK_ROWS, [group], columns, use_threads=False):
                    yield pa.table(batch)
            first += file.metadata.row_group(group).num_rows
