"""What every Python task shares: one thread, and objects carried as blobs in binary columns."""

import functools
import json
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from adaptdiv_spark.engine.interface import Batches
from adaptdiv_spark.engine.machine import keep_freed_memory
from adaptdiv_spark.errors import AdaptdivError, InputError

RAISED = "adaptdiv raised: "
"""Marks one of our own errors in the text that Spark makes of a task's failure."""

_LARGEST_BLOB = 2**31 - 2**20


def task(function: Callable[[Batches], Batches]) -> Callable[[Batches], Iterator[pa.RecordBatch]]:
    """Mark a function that runs on an executor. Spark already runs one task on each core."""

    def on_one_thread(batches: Batches) -> Iterator[pa.RecordBatch]:
        _prepare_worker()
        try:
            yield from function(batches)
            for _ in batches:  # Spark reuses a worker only if it has read all its input
                pass
        except AdaptdivError as error:
            raise RuntimeError(RAISED + json.dumps([error.exit_status, str(error)])) from None

    return on_one_thread


def blob_schema(names: Iterable[str]) -> str:
    return ", ".join(["number int", *(f"`{name}` binary" for name in names)])


def blob_row(number: int, values: dict[str, Any]) -> pa.RecordBatch:
    """One row of `blob_schema`. Blobs live only inside a job: nothing pickled is ever saved."""
    blobs = {name: binary(pickle.dumps(value, protocol=5)) for name, value in values.items()}
    return pa.record_batch({"number": pa.array([number], pa.int32()), **blobs})


def blob_rows(batches: Batches) -> Iterator[tuple[int, dict[str, Any]]]:
    """The reverse of `blob_row`."""
    for batch in batches:
        names = batch.schema.names[1:]
        for row, number in enumerate(batch["number"].to_pylist()):
            yield number, {name: pickle.loads(batch[name][row].as_buffer()) for name in names}


def binary(data: bytes | memoryview) -> pa.BinaryArray:
    """A column of one value, without a copy."""
    if len(data) > _LARGEST_BLOB:
        raise InputError(
            f"One block of users needs {len(data) / 2**30:.1f} GB in one piece, and Spark carries "
            "at most 2 GB. Leave out the user with the most rows, or make the lists shorter."
        )
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), 1, buffers)


@functools.cache
def _prepare_worker() -> None:
    keep_freed_memory()
    threadpool_limits(1)
    pa.set_cpu_count(1)
