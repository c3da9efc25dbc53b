"""The storage of Spark Connect. Tasks make the calls, as the client may not see their disk."""

from collections.abc import Callable
from typing import Any

from adaptdiv_spark.engine.interface import Feed
from adaptdiv_spark.io.arrow_storage import ArrowStorage
from adaptdiv_spark.io.storage import Bytes, Entry, Result, Storage

_BYTES_A_CALL = 2**25
"""A request to the server holds at most 128 MB."""


class RemoteStorage(Storage):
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
        if len(data) <= _BYTES_A_CALL:
            self._call("write", path, bytes(data))
            return
        path, pieces = self.absolute(path), []
        for first in range(0, len(data), _BYTES_A_CALL):
            pieces.append(f"{path}._{first}")
            self.write(pieces[-1], data[first : first + _BYTES_A_CALL])

        def join(storage: Storage) -> None:
            storage.write(path, b"".join(map(storage.read, pieces)))
            for piece in pieces:
                storage.delete(piece)

        self.nearby(join)

    def replace(self, path: str, data: Bytes) -> None:
        self._call("replace", path, bytes(data))

    def delete(self, path: str) -> None:
        self._call("delete", path)

    def _call(self, method: str, path: str, *others: Any) -> Any:
        path = self.absolute(path)
        return self.nearby(lambda storage: getattr(storage, method)(path, *others))
