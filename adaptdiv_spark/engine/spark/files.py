"""Every path, through Hadoop's file system API, so that HDFS and object stores work."""

import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from adaptdiv_spark.arrays import starts_of
from adaptdiv_spark.engine.spark.session import on_one_machine
from adaptdiv_spark.errors import AdaptdivError, InputError

_MOST_SAMPLES = 8
_SAMPLE_BYTES = 2**15
_UNPACKED_SAMPLE_BYTES = 2**22


class FileState(NamedTuple):
    """A file as it was when listed."""

    uri: str
    size: int
    modified: int


def cause_of(error: Exception) -> str:
    """The innermost reason that a failure of Spark gives, in one line."""
    reasons = re.findall(r"^(?:Caused by: |: )?[\w.$]*(?:Exception|Error): (.+)", str(error), re.M)
    return (reasons or str(error).strip().splitlines()[:1])[-1].rstrip(". ")


class Files:
    """The file systems that a session can reach. Paths are text, as the user wrote them."""

    def __init__(self, spark: SparkSession) -> None:
        if not hasattr(spark, "_jsparkSession"):
            raise InputError(
                "adaptdiv needs a classic SparkSession: Spark Connect has no broadcasts and no "
                "file system. Run the job with spark-submit, or build the session with `master`."
            )
        context: Any = spark.sparkContext
        self._gateway, self._jvm = context._gateway, context._jvm
        self._hadoop = self._jvm.org.apache.hadoop
        self._path = self._hadoop.fs.Path
        self._settings = spark._jsparkSession.sessionState().newHadoopConf()
        # Only small files go this way, and a decompressor that reads far ahead spoils estimates.
        self._settings.setInt("io.file.buffer.size", 2**14)
        self._one_machine = on_one_machine(spark)

    def qualified(self, path: str) -> str:
        """The full URI, not percent-encoded."""
        with self._open(path) as (_, where):
            return where.toString()

    def local(self, path: str) -> str | None:
        """The path by which every task can open this file itself, if there is one."""
        uri = self.qualified(path)
        if not (self._one_machine and uri.startswith("file:")):
            return None
        return self._jvm.java.io.File(self._path(uri).toUri()).getPath()

    def exists(self, path: str) -> bool:
        with self._open(path) as (system, where):
            return system.exists(where)

    def names(self, folder: str) -> list[str]:
        """What a folder holds, sorted; nothing if it does not exist."""
        with self._open(folder) as (system, where):
            entries = system.listStatus(where) if system.exists(where) else []
            return sorted(entry.getPath().getName() for entry in entries)

    def data_files(self, pattern: str) -> list[FileState]:
        """The files of a file, folder or glob. Names that start with `_` or `.` are not data."""

        def below(entries: Any) -> Iterator[FileState]:
            for entry in entries:
                path = entry.getPath()
                name = path.getName()
                if name.startswith(("_", ".")) and "=" not in name and not path.equals(where):
                    continue
                if entry.isDirectory():
                    yield from below(system.listStatus(path))
                else:
                    yield FileState(path.toString(), entry.getLen(), entry.getModificationTime())

        with self._open(pattern) as (system, where):
            named = system.exists(where)
            return sorted(
                below([system.getFileStatus(where)] if named else system.globStatus(where) or [])
            )

    def read(self, path: str, most: int = 2**26) -> bytes:
        """The first bytes of a file, decompressed if its ending says so."""
        with self._reading(path) as (_, stream):
            return bytes(stream.readNBytes(most))

    def estimate_lines(self, files: Sequence[FileState]) -> int:
        """From places spread over all their bytes: a log's first lines are seldom typical."""
        starts = starts_of(np.array([file.size for file in files]))
        count = min(_MOST_SAMPLES, 1 + starts[-1] // _UNPACKED_SAMPLE_BYTES)
        places = starts[-1] * np.arange(count) // count + starts[-1] // (2 * count)
        holders = np.searchsorted(starts, places, "right") - 1
        densities = [
            self._lines_a_byte(files[holder].uri, int(place - starts[holder]))
            for holder, place in zip(holders, places, strict=True)
        ]
        return round(starts[-1] * np.mean(densities))

    def write(self, path: str, text: str) -> None:
        with self._open(path) as (system, where), closing(system.create(where, True)) as stream:
            stream.write(bytearray(text.encode()))

    def replace(self, path: str, text: str) -> None:
        """Write a small file so that a reader sees the old text or the new, and never neither."""
        with self._open(path) as (system, where):
            scheme = where.toUri().getScheme()
            if scheme not in ("file", "hdfs", "viewfs", "webhdfs"):
                self.write(path, text)  # an object store shows an object only once it is whole
                return
            draft = self._path(where.getParent(), f".{where.getName()}-{uuid.uuid4().hex}")
            self.write(draft.toString(), text)
            for file in (draft, where):  # a checksum in a file of its own is not swapped with it
                system.delete(self._path(where.getParent(), f".{file.getName()}.crc"), False)
            if not system.rename(draft, where):  # HDFS replaces only when asked to
                options = self._gateway.new_array(self._hadoop.fs.Options.Rename, 1)
                options[0] = self._hadoop.fs.Options.Rename.OVERWRITE
                context = self._hadoop.fs.FileContext.getFileContext(where.toUri(), self._settings)
                context.rename(draft, where, options)

    def make_folder(self, path: str) -> None:
        with self._open(path) as (system, where):
            if not system.mkdirs(where):
                raise AdaptdivError(f"Cannot create the folder {path}. Check its permissions.")

    def delete(self, path: str) -> None:
        with self._open(path) as (system, where):
            system.delete(where, True)

    @contextmanager
    def uploading(self, folder: str) -> Iterator[Path]:
        """A local folder whose files are copied to `folder` at the end, in order of their names."""
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            for file in sorted(Path(scratch).iterdir()):
                with self._open(f"{folder}/{file.name}") as (system, where):
                    system.copyFromLocalFile(False, True, self._path(f"file:{file}"), where)

    @contextmanager
    def downloaded(self, folder: str) -> Iterator[Path]:
        """A local copy of a folder."""
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch) / "copy"
            with self._open(folder) as (system, where):
                system.copyToLocalFile(False, where, self._path(f"file:{copy}"), True)
            yield copy

    def _lines_a_byte(self, path: str, place: int) -> float:
        """Lines for each stored byte. A compressed file can be sampled only near its start."""
        with self._reading(path) as (stored, stream):
            if stream is stored:
                stored.seek(max(place - _SAMPLE_BYTES // 2, 0))
            text = bytes(stream.readNBytes(_SAMPLE_BYTES))
            packing = 1
            if stream is not stored:
                packing = (len(text) + stream.skip(_UNPACKED_SAMPLE_BYTES)) / stored.getPos()
                text = bytes(stream.readNBytes(_SAMPLE_BYTES)) or text
            return packing * text.count(b"\n") / max(len(text), 1)

    @contextmanager
    def _reading(self, path: str) -> Iterator[tuple[Any, Any]]:
        """A file's stream as stored, and decompressed if its ending says so."""
        with self._open(path) as (system, where), closing(system.open(where)) as stored:
            codec = self._hadoop.io.compress.CompressionCodecFactory(self._settings).getCodec(where)
            with closing(codec.createInputStream(stored) if codec else stored) as stream:
                yield stored, stream

    @contextmanager
    def _open(self, path: str) -> Iterator[tuple[Any, Any]]:
        """The file system and the full path. A failure inside becomes an error that names it."""
        try:
            if ":/" not in path and not path.startswith("/"):
                # The JVM's working directory is the one in which it started, not today's.
                default = self._hadoop.fs.FileSystem.getDefaultUri(self._settings).getScheme()
                home = path.startswith("~")
                path = (
                    str(Path(path).expanduser().absolute()) if default == "file" or home else path
                )
            where = self._path(path)
            system = where.getFileSystem(self._settings)
            if where.toUri().getScheme() in ("file", None) and system.getScheme() == "file":
                system = system.getRawFileSystem()  # no .crc files, and a rename that replaces
            yield system, system.makeQualified(where)
        except (Py4JJavaError, PySparkException) as error:
            raise AdaptdivError(f"Cannot use {path}: {cause_of(error)}.") from error
