"""Files on the local disk or in an object store, through `pyarrow.fs`, and what any storage offers.

Paths are text, as the user wrote them, and never percent-encoded.
"""

import errno
import functools
import io
import mmap
import os
import re
import shutil
import stat
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, gettempdir
from typing import IO, NamedTuple, TypeVar

import pyarrow as pa
from pyarrow import fs

from adaptdiv_spark.errors import AdaptdivError, InputError

Result = TypeVar("Result")
Bytes = bytes | memoryview

_WRONG_PATH = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.EACCES, errno.EPERM, errno.EROFS),
}
_REFUSED_BY_A_STORE = re.compile(r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES")


class Entry(NamedTuple):
    """A file or a folder, as it was when listed."""

    path: str
    """Absolute."""
    size: int
    modified: int
    """In nanoseconds."""
    is_folder: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def is_same_version(self, other: "Entry") -> bool:
        """Whether two looks at a file found it unchanged.

        MinIO and Ceph give milliseconds in a listing and whole seconds for a single file, so
        times are compared in seconds where either has no fraction.
        """
        unit = 1 if self.modified % 10**9 and other.modified % 10**9 else 10**9
        return (self.size, self.modified // unit) == (other.size, other.modified // unit)


class Storage(ABC):
    """A path that is wrong or forbidden raises `InputError`, and an outage `AdaptdivError`."""

    @abstractmethod
    def absolute(self, path: str) -> str:
        """A path that means the same in every process."""

    @abstractmethod
    def entry(self, path: str) -> Entry | None:
        """None if nothing is there."""

    @abstractmethod
    def entries(self, folder: str) -> list[Entry]:
        """What a folder holds, by name; nothing if it does not exist."""

    @abstractmethod
    def read(self, path: str, start: int = 0, most: int | None = None) -> bytes:
        """The stored bytes from `start` on."""

    @abstractmethod
    def write(self, path: str, data: Bytes) -> None:
        """Also makes the folders above the file."""

    @abstractmethod
    def replace(self, path: str, data: Bytes) -> None:
        """Write so that a reader sees the old bytes or the new, and never a part of them."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """A file, or a folder with all that it holds. It need not exist."""

    def exists(self, path: str) -> bool:
        return self.entry(path) is not None

    def names(self, folder: str) -> list[str]:
        return [entry.name for entry in self.entries(folder)]

    def check_can_publish(self, folder: str) -> None:
        """Raise unless a file in the folder can be replaced in one step, as `LATEST` must be."""
        trial = f"{folder}/_trial-{uuid.uuid4().hex}"
        self.write(trial, b"old")
        try:
            self.replace(trial, b"new")
        except AdaptdivError as error:
            raise InputError(
                f"A file in {folder} can be written but not replaced, so nothing could be "
                f"published. {error} Set output.path to a store that can rename a file: on Azure, "
                "an account with a hierarchical namespace."
            ) from None
        finally:
            self.delete(trial)

    def open(self, file: Entry) -> AbstractContextManager[io.RawIOBase]:
        """The file for reading, with `seek`."""
        return RangedFile(lambda start, most: self.read(file.path, start, most), file.size)

    def opens_in_tasks(self, path: str) -> bool:
        """Whether a task can use the path itself, with `ArrowStorage`. Else Spark must move it."""
        return True

    def nearby(self, work: Callable[["Storage"], Result]) -> Result:
        """Run work that makes many calls in the place where they are quickest."""
        return work(self)

    def path_for_nearby(self, path: str) -> str:
        """The path as that work must be given it."""
        return path

    @contextmanager
    def uploading(self, folder: str) -> Iterator[Path]:
        """A local folder whose files are copied to `folder` at the end, in order of their names."""
        with file_errors(gettempdir()), TemporaryDirectory() as scratch:
            yield Path(scratch)
            for file in sorted(Path(scratch).iterdir()):
                self.write(f"{folder}/{file.name}", file.read_bytes())

    @contextmanager
    def downloaded(self, folder: str) -> Iterator[Path]:
        """A local copy of a folder's files."""
        with file_errors(gettempdir()), TemporaryDirectory() as scratch:
            for file in self.entries(folder):
                if not file.is_folder:
                    Path(scratch, file.name).write_bytes(self.read(file.path))
            yield Path(scratch)


class RangedFile(io.RawIOBase):
    """A readable file, from a function that gives at most so many bytes from a place on."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at, self._size, self._place = read_at, size, 0

    def read(self, most: int | None = -1) -> bytes:
        left = max(self._size - self._place, 0)
        most = left if most is None or most < 0 else min(most, left)
        data = self._read_at(self._place, most) if most else b""
        self._place += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@contextmanager
def file_errors(path: str) -> Iterator[None]:
    """A failure to read or write, such as a full disk, becomes one line with its cause."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number else str(error).strip().rstrip(".")
        wrong = number in _WRONG_PATH or isinstance(error, pa.ArrowInvalid | FileNotFoundError)
        kind = InputError if wrong or _REFUSED_BY_A_STORE.search(cause) else AdaptdivError
        raise kind(f"Cannot use {getattr(error, 'filename', None) or path}: {cause}.") from None


def scheme_of(path: str) -> str:
    """Such as `s3`, or nothing for a plain path."""
    found = re.match(r"([A-Za-z][\w+.-]+):/", path)
    return found[1].lower() if found else ""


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
