"""Finds the files that a path means: one file, a folder, or a glob."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import unquote

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import Entry, Storage

ICEBERG_METADATA = re.compile(r"v?(\d+)(-[\w-]+)?(\.gz)?\.metadata\.json")

_GLOB = re.compile(r"[*?\[{]")
_NOT_DATA = re.compile(
    r"(?i).*(\._copying_|\.tmp|\.partial|\.filepart|\.crdownload|\.inprogress|\.part|~|_\$folder\$)"
    r"|~\$.*|thumbs\.db|desktop\.ini"
)
"""Files that are still being copied, and those that editors and systems leave."""
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_SINK_LOG = "_spark_metadata"
_MARKS = {"_delta_log": "delta", ".hoodie": "hudi", "_orc_acid_version": "hive acid"}


class DataFile(NamedTuple):
    entry: Entry
    name: str
    """For messages."""
    folder_columns: dict[str, Any]
    """From folders named `column=value`, as text, so that `007` is not 7; or a lake's partition."""


def lake_kind(storage: Storage, path: str) -> str | None:
    """`delta` or `iceberg` for the path of such a table."""
    if not (top := storage.entry(path)):
        return None
    if not top.is_folder:
        return "iceberg" if ICEBERG_METADATA.fullmatch(top.name) else None
    kind = _kind_of(storage, top.path, storage.names(top.path))
    return kind if kind in ("delta", "iceberg") else None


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
    files = sorted(set(entries))
    if not top or top.is_folder:
        for folder in _tables_above(root):
            with contextlib.suppress(_Unlisted):
                files = _committed(storage, folder, _listing(storage, folder, above=True), files)
    return [
        DataFile(entry, path if entry == top else entry.path, _folder_columns(entry.path, root))
        for entry in files
    ]


def _below(storage: Storage, entry: Entry) -> Iterator[Entry]:
    if not entry.is_folder:
        yield entry
        return
    held = _listing(storage, entry.path)
    files = [file for inner in filter(_is_data, held) for file in _below(storage, inner)]
    yield from _committed(storage, entry.path, held, files, whole=True)


def _matching(storage: Storage, folder: str, parts: list[str]) -> Iterator[Entry]:
    held, files = _listing(storage, folder), list[Entry]()
    for entry in filter(_is_data, held):
        if fnmatchcase(entry.name, parts[0].replace("[^", "[!")):
            if not parts[1:]:
                files += _below(storage, entry)
            elif entry.is_folder:
                files += _matching(storage, entry.path, parts[1:])
    yield from _committed(storage, folder, held, files)


class _Unlisted(Exception):
    """A folder above the path is closed to this user."""


def _listing(storage: Storage, folder: str, above: bool = False) -> list[Entry]:
    """Refuses the folder of a table whose own log says which of its files count."""
    try:
        held = storage.entries(folder)
    except InputError:
        if above:
            raise _Unlisted from None
        raise
    if kind := _kind_of(storage, folder, [entry.name for entry in held]):
        fix = "Give its own folder as the path, with no glob, and narrow it with a query"
        if kind not in ("delta", "iceberg"):
            fix = "Name it as a catalog_table"
        raise InputError(
            f"{folder} is a table of {kind.title()}, whose files may hold deleted rows. {fix}."
        )
    return held


def _kind_of(storage: Storage, folder: str, names: Sequence[str]) -> str | None:
    for mark in _MARKS.keys() & set(names):
        return _MARKS[mark]
    if {"snapshot", "manifest", "schema"} <= set(names):
        return "paimon"
    metadata = storage.names(f"{folder}/metadata") if "metadata" in names else []
    return "iceberg" if any(map(ICEBERG_METADATA.fullmatch, metadata)) else None


def _tables_above(folder: str) -> Iterator[str]:
    """The folders of which this one may be a partition."""
    while "=" in (name := folder.rpartition("/")[2]) or name == "data":
        folder = folder.rpartition("/")[0]
        if folder.partition("://")[2] or "://" not in folder and folder:
            yield folder


def _committed(
    storage: Storage, folder: str, held: list[Entry], files: list[Entry], whole: bool = False
) -> list[Entry]:
    """The files that no failed write has left. A streaming sink's log names its own.

    `whole` says that `files` are all that the folder holds.
    """
    files = _committed_by_databricks(storage, held, files)
    if not any(entry.name == _SINK_LOG for entry in held):
        return files
    batches = sorted(
        (int(found[1]), entry)
        for entry in storage.entries(f"{folder}/{_SINK_LOG}")
        if (found := re.fullmatch(r"(\d+)(\.compact)?", entry.name))
    )
    first = max((number for number, entry in batches if "compact" in entry.name), default=0)
    named = set()
    for expected, (number, batch) in enumerate((b for b in batches if b[0] >= first), first):
        try:
            version, *lines = storage.read(batch.path).decode().splitlines()
            if version != "v1" or number != expected:
                raise ValueError
            named |= {within_table(unquote(json.loads(line)["path"])) for line in lines}
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{folder}/{_SINK_LOG} is damaged at batch {expected}. Restore it."
            ) from None
    if whole and (lost := named.difference(within_table(file.path) for file in files)):
        raise InputError(
            f"{folder} lacks {min(lost)}, which its {_SINK_LOG} names. Restore it or, if it was "
            f"removed on purpose, read what is left with a glob: {folder}/*"
        )
    return [file for file in files if within_table(file.path) in named]


def _committed_by_databricks(
    storage: Storage, held: list[Entry], files: list[Entry]
) -> list[Entry]:
    """Each write leaves `_started_<id>`, and at its end `_committed_<id>`, which names the files
    that it added and removed. The files have `-tid-<id>-` in their names."""
    writes, added, removed = set(), set(), set()
    for mark in held:
        if found := re.fullmatch(r"_(started|committed)_(\w+)", mark.name):
            writes.add(found[2])
            try:
                commit = json.loads(storage.read(mark.path)) if found[1] == "committed" else {}
                added.update(commit.get("added", ()))
                removed.update(commit.get("removed", ()))
            except (ValueError, AttributeError):
                raise InputError(f"{mark.path} is damaged. Restore it.") from None
    left_over = {
        entry
        for entry in (held if writes else ())
        if entry.name in removed
        or (entry.name not in added and writes.intersection(re.findall(r"-tid-(\d+)-", entry.name)))
    }
    return [file for file in files if file not in left_over]


def within_table(path: str) -> str:
    """A file's partitions and name, which stay the same when the table's folder is moved."""
    *folders, name = path.split("/")
    while folders and "=" in folders[-1]:
        name = f"{folders.pop()}/{name}"
    return name


def _alternatives(pattern: str) -> list[str]:
    """`{a,b}.csv` stands for `a.csv` and `b.csv`."""
    if not (group := re.search(r"\{([^{}]*)\}", pattern)):
        return [pattern]
    choices = (pattern.replace(group[0], choice, 1) for choice in group[1].split(","))
    return [plain for choice in choices for plain in _alternatives(choice)]


def _is_data(entry: Entry) -> bool:
    if entry.is_folder and "=" in entry.name:
        return True
    return not (entry.name.startswith(("_", ".")) or _NOT_DATA.fullmatch(entry.name))


def _folder_columns(path: str, root: str) -> dict[str, str | None]:
    while "=" in root.rpartition("/")[2]:
        root = root.rpartition("/")[0]
    folders = path.removeprefix(root).split("/")[:-1]
    pairs = [folder.split("=", 1) for folder in folders if "=" in folder]
    return {
        unquote(name): None if value == _NULL_FOLDER else unquote(value) for name, value in pairs
    }
