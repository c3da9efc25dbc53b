"""Writes a file of any size as a stream, so that a reader sees all of it or nothing."""

import mmap
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO

from adaptdiv_spark.engine.arrow_storage import ArrowStorage
from adaptdiv_spark.engine.storage import Storage
from adaptdiv_spark.errors import AdaptdivError


def whole_file(storage: Storage, path: str) -> AbstractContextManager[IO[bytes]]:
    """`path` is replaced when the `with` block ends, and is left as it was if that raises."""
    return _Streams().drafted(path) if storage.opens_in_tasks(path) else _staged(storage, path)


class _Streams(ArrowStorage):
    @contextmanager
    def drafted(self, path: str) -> Iterator[IO[bytes]]:
        """On an object store too, as closing a stream there publishes what it has so far."""
        folder, _, name = self.absolute(path).rpartition("/")
        draft = f"{folder}/.{name}-{uuid.uuid4().hex}"
        try:
            with self._using(draft) as (_, source), self._using(path) as (system, where):
                if system.type_name == "local":
                    system.create_dir(folder or "/")
                with system.open_output_stream(source, compression=None) as file:
                    yield file
                system.move(source, where)
        except BaseException:
            with suppress(AdaptdivError):
                self.delete(draft)
            raise


@contextmanager
def _staged(storage: Storage, path: str) -> Iterator[IO[bytes]]:
    """For Hadoop's file systems, by way of the local disk."""
    with TemporaryFile() as file:
        yield file
        file.flush()
        size = file.tell()
        storage.replace(path, memoryview(mmap.mmap(file.fileno(), size) if size else b""))
