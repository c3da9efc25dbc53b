"""Files, wherever they are. Paths are text, as the user wrote them, and never percent-encoded."""

import errno
import io
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import NamedTuple, TypeVar

import pyarrow as pa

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
