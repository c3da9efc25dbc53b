"""What every Python task shares: one thread, and objects carried in binary cells."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from adaptdiv_spark.arrays import starts_of

Rows = TypeVar("Rows")
Result = TypeVar("Result")


def task(function: Callable[[Rows], Result]) -> Callable[[Rows], Result]:
    """Mark a function that runs on an executor. Spark already runs one task on each core."""

    @functools.wraps(function)
    def on_one_thread(rows: Rows) -> Result:
        _use_one_thread()
        return function(rows)

    return on_one_thread


def to_cells(values: Sequence[Any]) -> pa.BinaryArray:
    """Objects as a binary column. Cells live only inside a job: nothing pickled is ever saved."""
    cells = [pickle.dumps(value, protocol=5) for value in values]
    offsets = starts_of(np.array([len(cell) for cell in cells])).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(cells))]
    return pa.Array.from_buffers(pa.binary(), len(cells), buffers)


def from_cell(cell: pa.BinaryScalar) -> Any:
    return pickle.loads(cell.as_buffer())


@functools.cache
def _use_one_thread() -> None:
    threadpool_limits(1)
    pa.set_cpu_count(1)
