"""The local disk and object stores, through `pyarrow.fs`."""

import functools
import io
import mmap
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO

from pyarrow import fs

from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io.storage import Bytes, Entry, RangedFile, Storage, file_errors, scheme_of

SCHEMES = ("", "file", "s3", "gs", "abfs", "abfss")
"""Any other needs Hadoop's file systems, and so Spark."""


class ArrowStorage(Storage):
    def absolute(self, path: str) -> str:
        if scheme_of(path) in ("", "file"):
            return (
                Path(re.sub(r"^file:(//(?=/))?(?=/)", "", path)).expanduser().absolute().as_posix()
            )
        root, below = _root_and_key(path)
        return root + re.sub("/+", "/", below).rstrip("/")  # `out/` and `/runs` make `out//runs`

    def entry(self, path: str) -> Entry | None:
        with self._using(path) as (system, where):
            found = system.get_file_info(where)
        return None if found.type == fs.FileType.NotFound else _entry(self.absolute(path), found)

    def entries(self, folder: str) -> list[Entry]:
        if not ((top := self.entry(folder)) and top.is_folder):
            return []
        with self._using(folder) as (system, where):
            if system.type_name == "local":  # Arrow would pass over a broken link in silence
                return sorted(filter(None, map(_local_entry, os.scandir(where))))
            found = system.get_file_info(fs.FileSelector(where, allow_not_found=True))
        return sorted(_entry(f"{top.path}/{info.base_name}", info) for info in found)

    def read(self, path: str, start: int = 0, most: int | None = None) -> bytes:
        with self._using(path) as (system, where), system.open_input_file(where) as file:
            left = max(file.size() - start, 0)
            return file.read_at(left if most is None else min(most, left), start) if left else b""

    @contextmanager
    def open(self, file: Entry) -> Iterator[io.RawIOBase]:
        with self._using(file.path) as (system, where):
            stored = system.open_input_file(where)

        def read_at(start: int, most: int) -> bytes:
            with file_errors(file.path):
                return stored.read_at(most, start)

        with stored:
            yield RangedFile(read_at, file.size)

    def write(self, path: str, data: Bytes) -> None:
        with self._using(path) as (system, where):
            if system.type_name == "local":
                system.create_dir(where.rpartition("/")[0] or "/")
            with system.open_output_stream(where, compression=None) as file:
                file.write(data)

    def replace(self, path: str, data: Bytes) -> None:
        if scheme_of(path) in ("s3", "gs"):  # these show an object only once it is whole
            self.write(path, data)
            return
        with self.drafted(path) as file:
            file.write(data)

    @contextmanager
    def drafted(self, path: str) -> Iterator[IO[bytes]]:
        """A stream to a hidden file that then replaces `path`, and takes over its mode."""
        folder, _, name = self.absolute(path).rpartition("/")
        draft = f"{folder}/.{name}-{uuid.uuid4().hex}"
        try:
            with self._using(draft) as (_, source), self._using(path) as (system, where):
                if is_local := system.type_name == "local":
                    system.create_dir(folder or "/")
                with system.open_output_stream(source, compression=None) as file:
                    if is_local and Path(where).exists():
                        shutil.copymode(where, source)
                    yield file
                system.move(source, where)
        except BaseException:
            with suppress(AdaptdivError):
                self.delete(draft)
            raise

    def delete(self, path: str) -> None:
        found = self.entry(path)
        with self._using(path) as (system, where):
            try:
                if found:
                    (system.delete_dir if found.is_folder else system.delete_file)(where)
            except FileNotFoundError:  # another job is deleting it too
                return

    @contextmanager
    def _using(self, path: str) -> Iterator[tuple[fs.FileSystem, str]]:
        """The file system, and the path within it."""
        scheme, absolute = scheme_of(path), self.absolute(path)
        if scheme not in SCHEMES:
            raise InputError(
                f"Cannot use {path}: {scheme}: paths need a classic Spark session that has their "
                f"file system. Without one, use a mounted folder or {', '.join(SCHEMES[2:])}."
            )
        with file_errors(path):
            if scheme in ("", "file"):
                yield fs.LocalFileSystem(), absolute
            else:
                root, below = _root_and_key(absolute)
                system, top = _store(root, _endpoint())
                yield system, top.rstrip("/") + below


def _root_and_key(path: str) -> tuple[str, str]:
    """Such as `s3://bucket` and `/out/LATEST`. A password in the root may hold slashes."""
    return re.findall(r"(?s)([^:]+:/+(?:[^/@:]*:[^@]*@)?[^/]*)(.*)", path)[0]


def _endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


@functools.cache
def _store(root: str, endpoint: str | None) -> tuple[fs.FileSystem, str]:
    if endpoint and root.startswith("s3:"):  # else Arrow asks Amazon for the bucket's region
        from urllib.parse import urlencode, urlsplit

        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        scheme, host = urlsplit(endpoint)[:2]
        root += "?" + urlencode({"scheme": scheme, "endpoint_override": host, "region": region})
    return fs.FileSystem.from_uri(root)


def _entry(path: str, found: fs.FileInfo) -> Entry:
    return Entry(path, found.size or 0, found.mtime_ns or 0, found.type == fs.FileType.Directory)


def _local_entry(found: os.DirEntry[str]) -> Entry | None:
    """None for a file that has just gone. A broken link is listed, so that reading it fails."""
    for follow in (True, False):
        try:
            state = found.stat(follow_symlinks=follow)
        except FileNotFoundError:
            continue
        path = Path(found.path).as_posix()
        return Entry(path, state.st_size, state.st_mtime_ns, stat.S_ISDIR(state.st_mode))
    return None


def whole_file(storage: Storage, path: str) -> AbstractContextManager[IO[bytes]]:
    """`path` is replaced when the `with` block ends, and is left as it was if that raises."""
    return ArrowStorage().drafted(path) if storage.opens_in_tasks(path) else _staged(storage, path)


@contextmanager
def _staged(storage: Storage, path: str) -> Iterator[IO[bytes]]:
    """For Hadoop's file systems, by way of the local disk."""
    with file_errors(gettempdir()), TemporaryFile() as file:
        yield file
        file.flush()
        size = file.tell()
        storage.replace(path, memoryview(mmap.mmap(file.fileno(), size) if size else b""))
