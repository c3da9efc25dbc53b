"""Finds the files that a path means: one file, a folder, or a glob."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from adaptdiv_spark.engine.storage import Entry, Storage

_GLOB = re.compile(r"[*?\[{]")
_UNFINISHED = ("._COPYING_",)
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


class DataFile(NamedTuple):
    entry: Entry
    name: str
    """For messages."""
    folder_columns: dict[str, str | None]
    """From folders named `column=value`. They stay text, so that `007` is not 7."""


def data_files(storage: Storage, path: str) -> list[DataFile]:
    """In order of their paths. Names that start with `_` or `.` are not data."""
    if top := storage.entry(path):
        root, entries = top.path, _below(storage, top)
    else:
        glob = _GLOB.search(path)
        if not glob:
            return []
        cut = path.rfind("/", 0, glob.start()) + 1
        root = storage.absolute(path[:cut] or ".")
        patterns = (pattern.rstrip("/").split("/") for pattern in _alternatives(path[cut:]))
        entries = (file for parts in patterns for file in _matching(storage, root, parts))
    return [
        DataFile(entry, path if entry == top else entry.path, _folder_columns(entry.path, root))
        for entry in sorted(set(entries))
    ]


def _below(storage: Storage, entry: Entry) -> Iterator[Entry]:
    if not entry.is_folder:
        yield entry
        return
    for inner in filter(_is_data, storage.entries(entry.path)):
        yield from _below(storage, inner)


def _matching(storage: Storage, folder: str, parts: list[str]) -> Iterator[Entry]:
    for entry in filter(_is_data, storage.entries(folder)):
        if fnmatchcase(entry.name, parts[0].replace("[^", "[!")):
            if not parts[1:]:
                yield from _below(storage, entry)
            elif entry.is_folder:
                yield from _matching(storage, entry.path, parts[1:])


def _alternatives(pattern: str) -> list[str]:
    """`{a,b}.csv` stands for `a.csv` and `b.csv`."""
    if not (group := re.search(r"\{([^{}]*)\}", pattern)):
        return [pattern]
    choices = (pattern.replace(group[0], choice, 1) for choice in group[1].split(","))
    return [plain for choice in choices for plain in _alternatives(choice)]


def _is_data(entry: Entry) -> bool:
    is_hidden = entry.name.startswith(("_", ".")) and not (entry.is_folder and "=" in entry.name)
    return not (is_hidden or entry.name.endswith(_UNFINISHED))


def _folder_columns(path: str, root: str) -> dict[str, str | None]:
    folders = path.removeprefix(root.rpartition("/")[0] if "=" in root.rpartition("/")[2] else root)
    pairs = [folder.split("=", 1) for folder in folders.split("/")[:-1] if "=" in folder]
    return {
        unquote(name): None if value == _NULL_FOLDER else unquote(value) for name, value in pairs
    }
