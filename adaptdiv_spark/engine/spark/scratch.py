"""Values in scratch files, for a session without broadcasts or without `persist`.

A file holds only the raw bytes of a value's arrays. What says how to read them travels in Spark's
own requests, with a digest of each file. So nothing from a file is unpickled, or used if changed.
"""

import hashlib
import pickle
import uuid
from typing import Any, NamedTuple

from adaptdiv_spark.engine.arrow_storage import ArrowStorage
from adaptdiv_spark.engine.storage import Storage
from adaptdiv_spark.errors import AdaptdivError

_ALIGNMENT = 64
_SMALLEST_FILED_BYTES = 2**10


class Stored(NamedTuple):
    outline: bytes
    """The value's pickle, without its arrays."""
    path: str
    sizes: list[int]
    digest: bytes

    @classmethod
    def of(cls, value: Any, storage: Storage, folder: str) -> "Stored":
        from pyspark import cloudpickle

        arrays: list[memoryview] = []

        def stays_in_outline(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes < _SMALLEST_FILED_BYTES):
                arrays.append(buffer.raw())
            return small

        outline = cloudpickle.dumps(value, protocol=5, buffer_callback=stays_in_outline)
        data = b"".join(part for raw in arrays for part in (raw, bytes(-len(raw) % _ALIGNMENT)))
        path = f"{folder}/{uuid.uuid4().hex}"
        if arrays:
            storage.write(path, data)
        return cls(outline, path, [len(raw) for raw in arrays], hashlib.sha256(data).digest())

    def load(self) -> Any:
        """In a task."""
        storage, arrays, first = ArrowStorage(), [], 0
        data = bytearray(storage.read(self.path) if self.sizes and storage.exists(self.path) else 0)
        if hashlib.sha256(data).digest() != self.digest:
            raise AdaptdivError(
                f"The scratch file {self.path} is gone or has changed. Use a result only inside "
                "its `with` block, and set output.path to a folder that all executors share."
            )
        for size in self.sizes:
            arrays.append(memoryview(data)[first : first + size])
            first += size + -size % _ALIGNMENT
        return pickle.loads(self.outline, buffers=arrays)
