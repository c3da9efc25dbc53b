"""Values in scratch files, where Spark cannot carry them, or would only copy them about.

A file holds only the raw bytes of a value's arrays. What says how to read them travels in Spark's
own requests, with a digest of each file. So nothing from a file is unpickled, or used if changed.
"""

import hashlib
import pickle
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from pyspark import cloudpickle

from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.io.arrow_storage import ArrowStorage
from adaptdiv_spark.io.storage import Storage

_ALIGNMENT = 64
_SMALLEST_FILED_BYTES = 2**10
_BYTES_A_FILE = 2**25
"""A file is copied whole as it is written and read, so a large value takes several."""


class Stored(NamedTuple):
    outline: bytes
    """The value's pickle, without its arrays."""
    files: list["_File"]

    @classmethod
    def of(cls, value: Any, storage: Storage, folder: str) -> "Stored":
        outline, arrays = _apart(value)
        return cls(outline, [_File.of(some, storage, folder) for some in _by_file(arrays)])

    def load(self) -> Any:
        """Where the files can be opened without Spark."""
        return pickle.loads(self.outline, buffers=[a for file in self.files for a in file.arrays()])

    def delete(self, storage: Storage) -> None:
        for file in self.files:
            storage.delete(file.path)


def size_of(value: Any) -> int:
    """The bytes of its pickle. No array is copied."""
    outline, arrays = _apart(value)
    return len(outline) + sum(map(len, arrays))


class _File(NamedTuple):
    path: str
    sizes: list[int]
    digest: bytes

    @classmethod
    def of(cls, arrays: list[memoryview], storage: Storage, folder: str) -> "_File":
        parts = [part for raw in arrays for part in (raw, bytes(-len(raw) % _ALIGNMENT))]
        path, data = f"{folder}/{uuid.uuid4().hex}", b"".join(parts) if arrays[1:] else arrays[0]
        storage.write(path, data)
        return cls(path, [len(raw) for raw in arrays], hashlib.sha256(data).digest())

    def arrays(self) -> Iterator[memoryview]:
        storage, first = ArrowStorage(), 0
        data = bytearray(storage.read(self.path) if storage.exists(self.path) else 0)
        if hashlib.sha256(data).digest() != self.digest:
            raise AdaptdivError(
                f"The scratch file {self.path} is gone or has changed. Use a result only inside "
                "its `with` block, and set output.path to a folder that all executors share."
            )
        for size in self.sizes:
            yield memoryview(data)[first : first + size]
            first += size + -size % _ALIGNMENT


def _apart(value: Any) -> tuple[bytes, list[memoryview]]:
    arrays: list[memoryview] = []

    def stays_in_outline(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _SMALLEST_FILED_BYTES):
            arrays.append(buffer.raw())
        return small

    return cloudpickle.dumps(value, protocol=5, buffer_callback=stays_in_outline), arrays


def _by_file(arrays: list[memoryview]) -> list[list[memoryview]]:
    files: list[list[memoryview]] = []
    for array in arrays:
        if not files or sum(map(len, files[-1])) + len(array) > _BYTES_A_FILE:
            files.append([])
        files[-1].append(array)
    return files
