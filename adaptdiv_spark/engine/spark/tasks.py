"""What passes between the driver and Spark's Python tasks: values, and errors.

A value is pickled, and travels either through the JVM as rows of small chunks, or past it in
files. So no JVM ever holds a whole large value. Nothing pickled outlives its job.
"""

import gc
import hashlib
import json
import mmap
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from zipimport import zipimporter

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.errors import AnalysisException, ParseException, PySparkException
from threadpoolctl import threadpool_limits

from adaptdiv_spark.engine.interface import Batches
from adaptdiv_spark.engine.machine import keep_freed_memory
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io.storage import ArrowStorage, Storage

SPARK_ERRORS: Any = (PySparkException, ConnectionError)
with suppress(ImportError):  # pyspark-client, which has only Connect, comes without Py4J
    from py4j.protocol import Py4JError

    SPARK_ERRORS += (Py4JError,)

CHUNKS = "number int, key string, place long, last boolean, chunk binary"
"""The rows of `to_chunks`. `place` counts a task's rows, and `last` ends a value."""
Keyed = Iterable[tuple[int, str, Any]]
"""Values, each with a block's number and a name."""

_BYTES_A_CHUNK = 2**20
_BYTES_A_FILE = 2**25
_SMALLEST_FILED_ARRAY = 2**10
_SMALLEST_FILED_PICKLE = 2**16
_SMALLEST_MAPPED_FILE = 2**20
_ALIGNMENT = 64

_RAISED = "adaptdiv raised: "
"""Marks one of our own errors in the text that Spark makes of a task's failure."""
_BAD_DATA = re.compile(
    r"\[(FAILED_READ_FILE\.(CANNOT|PARQUET)|CANNOT_(PARSE|READ_FILE|MERGE|INFER)|CAST_|MALFORMED"
    r"|DIVIDE_BY|INVALID_(PARAM|ARRAY|FORMAT|DATE)|ARITHMETIC_|NUMERIC_|USER_RAISED).*"
)
_MEMORY_ADVICE = {
    "maxResultSize": "Raise spark.driver.maxResultSize.",
    "OutOfMemoryError": "Raise spark.executor.memory or, in local mode, spark.driver.memory.",
    "MemoryError|exited unexpectedly": "If Python ran out of memory, raise "
    "spark.executor.memoryOverhead or run fewer tasks at once.",
}


def task(function: Callable[[Any], Iterable[Any]]) -> Callable[[Any], Iterator[Any]]:
    """Mark a function that runs on an executor."""

    def in_worker(rows: Iterable[Any]) -> Iterator[Any]:
        _prepare_worker(len(sys.modules))
        try:
            yield from function(rows)
            for _ in rows:  # Spark reuses a worker only if it has read all its input
                pass
        except AdaptdivError as error:
            raise RuntimeError(_RAISED + json.dumps([error.exit_status, str(error)])) from None
        # Before the next task, each cached importer would list all of pyspark.zip again.
        for path, importer in list(sys.path_importer_cache.items()):
            if isinstance(importer, zipimporter):
                del sys.path_importer_cache[path]

    return in_worker


@lru_cache(1)
def _prepare_worker(modules: int) -> None:
    """Runs again after new imports. Spark has a task on each core, so each gets one thread."""
    keep_freed_memory()
    threadpool_limits(1)
    pa.set_cpu_count(1)
    gc.freeze()  # a worker collects garbage after every task, and need not search the modules


def to_chunks(values: Keyed) -> Iterator[pa.RecordBatch]:
    place = 0
    for number, key, value in values:
        data = pickle.dumps(value, protocol=5)
        for first in range(0, len(data), _BYTES_A_CHUNK):
            end, place = first + _BYTES_A_CHUNK, place + 1
            row = {"key": [key], "place": [place], "last": [end >= len(data)]}
            numbers = pa.array([number], pa.int32())
            yield pa.record_batch({"number": numbers, **row, "chunk": [data[first:end]]})


def from_chunks(batches: Batches) -> Iterator[tuple[int, str, Any]]:
    """The reverse of `to_chunks`. A value's rows must come together and in order."""
    chunks = []
    for batch in batches:
        for row, last in enumerate(batch["last"].to_pylist()):
            chunks.append(batch["chunk"][row].as_buffer())
            if last:
                value, chunks = pickle.loads(b"".join(chunks)), []
                yield batch["number"][row].as_py(), batch["key"][row].as_py(), value


class Stored(NamedTuple):
    """A value whose large parts are in files. What is left is small enough for Spark to carry."""

    outline: bytes
    """The value's pickle without its arrays. It is empty if it was large, and went to a file."""
    files: list["_File"]

    @classmethod
    def of(cls, value: Any, storage: Storage, folder: str, private: bool) -> "Stored":
        """In a folder that is not `private`, a file is used only if it still has its digest."""
        outline, arrays = _apart(value)
        if len(outline) >= _SMALLEST_FILED_PICKLE:
            outline, arrays = b"", [*arrays, memoryview(outline)]
        groups: list[list[memoryview]] = []
        room = 0
        for array in arrays:
            if len(array) > room:
                groups.append([])
                room = _BYTES_A_FILE
            groups[-1].append(array)
            room -= len(array)
        return cls(outline, [_File.of(group, storage, folder, private) for group in groups])

    def load(self) -> Any:
        arrays = [array for file in self.files for array in file.arrays()]
        return pickle.loads(self.outline or arrays.pop(), buffers=arrays)


def size_of(value: Any) -> int:
    """The bytes of its pickle. No array is copied."""
    outline, arrays = _apart(value)
    return len(outline) + sum(map(len, arrays))


class _File(NamedTuple):
    path: str
    sizes: list[int]
    digest: bytes | None

    @classmethod
    def of(cls, arrays: list[memoryview], storage: Storage, folder: str, private: bool) -> "_File":
        parts = [part for raw in arrays for part in (raw, bytes(-len(raw) % _ALIGNMENT))]
        path, data = f"{folder}/{uuid.uuid4().hex}", b"".join(parts) if arrays[1:] else arrays[0]
        storage.write(path, data)
        return cls(path, list(map(len, arrays)), None if private else hashlib.sha256(data).digest())

    def arrays(self) -> Iterator[memoryview]:
        data, first = memoryview(self._contents()), 0
        for size in self.sizes:
            yield data[first : first + size]
            first += size + -size % _ALIGNMENT

    def _contents(self) -> bytearray | mmap.mmap:
        """Writable, as the arrays were. Tasks that map a file share one copy of it in memory."""
        with suppress(FileNotFoundError, InputError):
            if not self.digest:
                with Path(self.path).open("rb") as file:
                    if sum(self.sizes) < _SMALLEST_MAPPED_FILE:
                        return bytearray(file.read())
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            data = bytearray(ArrowStorage().read(self.path))
            if hashlib.sha256(data).digest() == self.digest:
                return data
        raise AdaptdivError(
            f"The scratch file {self.path} is gone or has changed. Use a result only inside "
            "its `with` block, and set output.path to a folder that all executors share."
        )


def _apart(value: Any) -> tuple[bytes, list[memoryview]]:
    arrays: list[memoryview] = []

    def stays_in_outline(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _SMALLEST_FILED_ARRAY):
            arrays.append(buffer.raw())
        return small

    return cloudpickle.dumps(value, protocol=5, buffer_callback=stays_in_outline), arrays


@contextmanager
def spark_errors(subject: str = "Spark") -> Iterator[None]:
    """Turn Spark's failures into our own errors, which have one line and no stack trace.

    A bad file, column or expression raises `InputError`, and any other failure status 1. An
    exception in our Python on an executor is a bug, and keeps its trace.
    """
    try:
        yield
    except SPARK_ERRORS as error:
        text = str(error)
        if ours := re.search(re.escape(_RAISED) + r"(\[\d, .*\"\])", text):
            status, message = json.loads(ours[1])
            raise (InputError if status == 2 else AdaptdivError)(message) from None
        for sign, advice in _MEMORY_ADVICE.items():
            if re.search(sign, text):
                raise AdaptdivError(f"{subject} failed: {cause_of(error)}. {advice}") from error
        if re.search(r'File ".*adaptdiv_spark', text):
            raise
        found = _BAD_DATA.search(text)
        if found or isinstance(error, AnalysisException | ParseException):
            cause = found[0] if found else text.strip().splitlines()[0]
            raise InputError(f"{subject}: {cause.split(' SQLSTATE')[0]}") from None
        raise AdaptdivError(f"{subject} failed: {cause_of(error)}.") from error


def cause_of(error: Exception) -> str:
    """The innermost reason that a failure of Spark gives, in one line."""
    reasons = re.findall(r"^(?:Caused by: |: )?[\w.$]*(?:Exception|Error): (.+)", str(error), re.M)
    return (reasons or str(error).strip().splitlines()[:1] or [repr(error)])[-1].rstrip(". ")


def quietly(free: Callable[[], Any]) -> None:
    """Freeing fails once the session has ended, and must not hide why it did."""
    with suppress(AdaptdivError, AttributeError, *SPARK_ERRORS):
        free()
