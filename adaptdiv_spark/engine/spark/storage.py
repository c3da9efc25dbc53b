"""Files as a Spark session reaches them: through Hadoop, or on Connect through its tasks."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

from pyspark.sql import SparkSession

from adaptdiv_spark.engine.interface import Feed
from adaptdiv_spark.engine.spark.tasks import SPARK_ERRORS, cause_of
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io.storage import (
    SCHEMES,
    ArrowStorage,
    Bytes,
    Entry,
    Result,
    Storage,
    scheme_of,
)

Method = TypeVar("Method", bound=Callable[..., Any])

_WHOLE_OR_ABSENT = ("s3", "s3a", "s3n", "gs")
"""Stores that show an object only once it is whole. Elsewhere an overwrite first empties a file."""
_WRONG_PATH = re.compile(
    "FileNotFound|AccessControl|AccessDenied|NotInMountpoint|ParentNotDirectory|FileAlreadyExists"
    "|UnsupportedFileSystem|ClassNotFound|IllegalArgument|UnknownStore|Mkdirs failed"
    "|not within a mount"
)
_BYTES_A_CALL = 2**24
_BYTES_A_REQUEST = 2**25
"""A request to a Connect server holds at most 128 MB."""


def _or_arrow(method: Method) -> Method:
    """Pass the call to `ArrowStorage` where the path is not Hadoop's."""

    @wraps(method)
    def routed(self: "HadoopStorage", path: str, *others: Any, **named: Any) -> Any:
        if self.opens_in_tasks(path):
            return getattr(ArrowStorage(), method.__name__)(path, *others, **named)
        return method(self, path, *others, **named)

    return cast(Method, routed)


class HadoopStorage(Storage):
    """A classic session's file systems, such as HDFS, S3A and ABFS.

    The local disk, and an object store for which Hadoop has no driver, are left to Arrow. PySpark
    has no public way to a file system, so this class calls into its JVM.
    """

    def __init__(self, spark: SparkSession) -> None:
        self._session: Any = spark
        context: Any = self._session.sparkContext
        self._gateway, self._fs = context._gateway, context._jvm.org.apache.hadoop.fs
        self._default = scheme_of(context._jsc.hadoopConfiguration().get("fs.defaultFS")) or "file"
        self._by_arrow = {"file": True}

    @cached_property
    def _settings(self) -> Any:
        return self._session._jsparkSession.sessionState().newHadoopConf()

    def opens_in_tasks(self, path: str) -> bool:
        scheme = "file" if path.startswith("~") else scheme_of(path) or self._default
        if scheme not in self._by_arrow:
            try:
                self._fs.FileSystem.getFileSystemClass(scheme, self._settings)
                self._by_arrow[scheme] = False
            except SPARK_ERRORS:
                self._by_arrow[scheme] = scheme in SCHEMES
        return self._by_arrow[scheme]

    @_or_arrow
    def absolute(self, path: str) -> str:
        with self._using(path) as (_, where):
            return where.toString()

    @_or_arrow
    def entry(self, path: str) -> Entry | None:
        with self._using(path) as (system, where):
            return _entry(system.getFileStatus(where)) if system.exists(where) else None

    @_or_arrow
    def entries(self, folder: str) -> list[Entry]:
        with self._using(folder) as (system, where):
            return sorted(
                map(_entry, system.listStatus(where) if system.isDirectory(where) else [])
            )

    @_or_arrow
    def read(self, path: str, start: int = 0, most: int | None = None) -> bytes:
        with self._using(path) as (system, where), closing(system.open(where)) as stream:
            stream.seek(start)
            parts, left = [], 2**62 if most is None else most
            while part := stream.readNBytes(min(left, _BYTES_A_CALL)):
                parts.append(part)
                left -= len(part)
            return b"".join(parts)

    @_or_arrow
    def write(self, path: str, data: Bytes) -> None:
        with self._using(path) as (system, where), closing(system.create(where, True)) as stream:
            for first in range(0, len(data), _BYTES_A_CALL):
                stream.write(bytearray(data[first : first + _BYTES_A_CALL]))

    @_or_arrow
    def replace(self, path: str, data: Bytes) -> None:
        with self._using(path) as (system, where):
            if where.toUri().getScheme() in _WHOLE_OR_ABSENT and len(data) <= _BYTES_A_CALL:
                self.write(path, data)
                return
            draft = self._fs.Path(where.getParent(), f".{where.getName()}-{uuid.uuid4().hex}")
            self.write(draft.toString(), data)
            for file in (draft, where):  # a checksum in a file of its own is not swapped with it
                system.delete(self._fs.Path(where.getParent(), f".{file.getName()}.crc"), False)
            if not system.rename(draft, where):  # HDFS and ABFS replace only when asked to
                options = self._gateway.new_array(self._fs.Options.Rename, 1)
                options[0] = self._fs.Options.Rename.OVERWRITE
                context = self._fs.FileContext.getFileContext(where.toUri(), self._settings)
                context.rename(draft, where, options)

    @_or_arrow
    def delete(self, path: str) -> None:
        with self._using(path) as (system, where):
            system.delete(where, True)

    def open(self, file: Entry) -> Any:
        return ArrowStorage().open(file) if self.opens_in_tasks(file.path) else super().open(file)

    @contextmanager
    def _using(self, path: str) -> Iterator[tuple[Any, Any]]:
        """The file system and the full path. A failure inside becomes an error that names it."""
        try:
            where = self._fs.Path(path)
            system = where.getFileSystem(self._settings)
            yield system, system.makeQualified(where)
        except SPARK_ERRORS as error:
            wrong = _WRONG_PATH.search(type(error).__name__ + str(error)[:500])
            kind = InputError if wrong else AdaptdivError
            raise kind(f"Cannot use {path}: {cause_of(error)}.") from error


def _entry(status: Any) -> Entry:
    path, modified = status.getPath().toString(), status.getModificationTime() * 10**6
    return Entry(path, status.getLen(), modified, status.isDirectory())


class RemoteStorage(Storage):
    """On Connect, tasks make the calls, as the client may not see their disk."""

    def __init__(self, collect: Callable[[Feed], list[Any]]) -> None:
        self._collect = collect

    def nearby(self, work: Callable[[Storage], Result]) -> Result:
        return self._collect(Feed(1, lambda _: [work(ArrowStorage())]))[0]

    def path_for_nearby(self, path: str) -> str:
        return self.absolute(path)

    def absolute(self, path: str) -> str:
        """A relative path starts at the client's working directory."""
        return ArrowStorage().absolute(path)

    def entry(self, path: str) -> Entry | None:
        return self._call("entry", path)

    def entries(self, folder: str) -> list[Entry]:
        return self._call("entries", folder)

    def read(self, path: str, start: int = 0, most: int | None = None) -> bytes:
        return self._call("read", path, start, most)

    def write(self, path: str, data: Bytes) -> None:
        self._send("write", path, data)

    def replace(self, path: str, data: Bytes) -> None:
        self._send("replace", path, data)

    def delete(self, path: str) -> None:
        self._call("delete", path)

    def _send(self, method: str, path: str, data: Bytes) -> None:
        """Data that one request cannot hold goes ahead in parts, which a task then joins."""
        if len(data) <= _BYTES_A_REQUEST:
            self._call(method, path, bytes(data))
            return
        path, parts = self.absolute(path), []
        for first in range(0, len(data), _BYTES_A_REQUEST):
            parts.append(f"{path}._{first}")
            self.write(parts[-1], data[first : first + _BYTES_A_REQUEST])

        def join(storage: Storage) -> None:
            getattr(storage, method)(path, b"".join(map(storage.read, parts)))
            for part in parts:
                storage.delete(part)

        self.nearby(join)

    def _call(self, method: str, path: str, *others: Any) -> Any:
        path = self.absolute(path)
        return self.nearby(lambda storage: getattr(storage, method)(path, *others))
