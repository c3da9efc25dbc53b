"""`forget`: remove users from every file that adaptdiv has written under the output folder.

Each file is replaced in one step, and only if it holds one of the users. So a job that is killed
leaves every run valid, and the next one finishes the work.
"""

import html
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from os import PathLike, fspath
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.interface import Feed
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.io import cells
from adaptdiv_spark.io.opening import open_table
from adaptdiv_spark.io.scans import task_numbers
from adaptdiv_spark.io.storage import ArrowStorage, Entry, Storage
from adaptdiv_spark.io.tables import UserTable
from adaptdiv_spark.models import is_outside
from adaptdiv_spark.publishing import runs
from adaptdiv_spark.publishing.gates import SAMPLE, to_bytes
from adaptdiv_spark.publishing.runs import IN_PROGRESS, RECORD, RUN_ID
from adaptdiv_spark.report import TextTable, Verdict
from adaptdiv_spark.report.html import Displayed

_HIDDEN = "[forgotten]"
_TABLES = ("recommendations", "profiles")
_DRAFT = re.compile(r"\..+-[0-9a-f]{32}")
_SCRATCH = re.compile(f"_scratch-{RUN_ID.pattern}")
_WITHOUT_USERS = re.compile(rf"LATEST|_.*|.*\.crc|.*/(experiments|{RUN_ID.pattern})/.*")
_FILES_NAMED = 10


@dataclass(repr=False)
class Forgotten(Displayed):
    """What `forget` did."""

    users: int
    """How many it was given."""
    found: int = 0
    """How many of them were in a kept run's lists."""
    files: int = 0
    """How many files it rewrote or deleted."""
    out_of_reach: list[str] = field(default_factory=list)
    """Where the users may still be."""

    def overview(self) -> tuple[Verdict, list[TextTable]]:
        headline = (
            f"Forgot {self.users:,} user{'s' * (self.users != 1)}: {self.found:,} had lists, and "
            f"{self.files:,} files were changed."
        )
        return Verdict(headline, {"Out of reach": " ".join(self.out_of_reach)}), []


class _Part(NamedTuple):
    """A Parquet file of lists or profiles, as it is without the users."""

    size: int
    rows: int
    users: int
    removed: list[str]


def forget(job: Job, users: Any) -> Forgotten:
    """`users` is the path of a table with a `user` column, such a table, or a list of ids."""
    output = job.config.output
    if not job.storage.exists(output.path):
        raise InputError(f"{output.path} does not exist. Check output.path.")
    eraser = _Eraser(job, _ids(job, users))
    with job.stage("forget"):
        eraser.folder(job.storage.absolute(output.path))
    if output.catalog_table and job.storage.exists(f"{output.path}/LATEST"):
        runs.show_latest(job.engine, output, runs.latest_run(job.storage, output.path))
    if eraser.damaged:
        raise InputError(
            f"{' '.join(eraser.damaged)} The users are gone from all other files. Restore or "
            "delete what is damaged, and run forget again."
        )

    beyond = [
        "The log and your other input: remove the users there, or the next run serves them again.",
        "Earlier exports, backups, a store's old versions, and models that were saved elsewhere.",
        "What models learnt about items from their rows: that goes with the next training.",
    ]
    if output.catalog_table:
        beyond.append(f"Old snapshots of {output.catalog_table}, if it is Delta or Iceberg.")
    if others := eraser.unknown:
        more = f" and {len(others) - _FILES_NAMED:,} more" if len(others) > _FILES_NAMED else ""
        beyond.append(
            f"Files of your own, left as they are: {', '.join(others[:_FILES_NAMED])}{more}."
        )
    return Forgotten(len(eraser.ids), len(eraser.found), eraser.changed, beyond)


def _ids(job: Job, users: Any) -> pa.StringArray:
    if isinstance(users, list | tuple | set):
        users = pa.table({"user": pa.array(map(str, users), pa.string())})
    path = fspath(users) if isinstance(users, str | PathLike) else None
    table = open_table(job.engine, "forget", UserTable(path=path), None if path else users)
    [column] = table.find({"The list of users to forget": "user"}).values()
    table.roles()  # refuses a column that cannot hold ids
    return cells.ids(table.collect(job.engine, [column])[0][column]).drop_null().unique()


class _Eraser:
    """Walks the output folder. It goes by what a folder holds, so it also finds copies of runs."""

    def __init__(self, job: Job, ids: pa.StringArray) -> None:
        self.job, self.storage, self.ids, self.keys = job, job.storage, ids, hash_ids(ids)
        self.changed = 0
        self.found: set[str] = set()
        self.damaged: list[str] = []
        self.unknown: list[str] = []
        self._quoted = set(map(repr, ids.to_pylist()))
        self._rewriters: dict[str, Callable[[Entry], bytes | None]] = {
            SAMPLE: self._sample,
            "arrays.npz": self._model,
            "model.json": self._manifest,
            "report.html": self._report,
            **dict.fromkeys(
                (RECORD, "evaluation.json", "tuning.json", "readout.json"), self._record
            ),
        }

    def folder(self, folder: str) -> None:
        if self._deleted_as_unfinished(folder):
            return
        entries = self.storage.entries(folder)
        names = {entry.name for entry in entries}
        for entry in entries:
            try:
                if _DRAFT.fullmatch(entry.name) or _SCRATCH.fullmatch(entry.name):
                    self._delete_leftover(entry)
                elif entry.name in _TABLES and RECORD in names:
                    self._table(folder, entry.name)
                elif entry.is_folder:
                    self.folder(entry.path)
                elif rewrite := self._rewriters.get(entry.name):
                    if (data := rewrite(entry)) is not None:
                        self.storage.replace(entry.path, data)
                        self.changed += 1
                elif not any(map(_WITHOUT_USERS.fullmatch, (entry.name, entry.path))):
                    self.unknown += [] if "model.json" in names else [entry.path]
            except InputError as error:
                self.damaged.append(str(error))
            except (ValueError, KeyError, TypeError, EOFError, BadZipFile):
                self.damaged.append(f"{entry.path} is damaged.")

    def _deleted_as_unfinished(self, folder: str) -> bool:
        """A killed run may have half a file. One that is still alive looks for its `_IN_PROGRESS`
        after it has written its record, and does not publish without it."""
        storage = self.storage
        if not re.search(f"/runs/{RUN_ID.pattern}$", folder) or storage.exists(
            f"{folder}/{RECORD}"
        ):
            return False
        storage.delete(f"{folder}/{IN_PROGRESS}")
        if storage.exists(f"{folder}/{RECORD}"):
            return False
        storage.delete(folder)
        self.changed += 1
        return True

    def _delete_leftover(self, entry: Entry) -> None:
        if entry.name != f"_scratch-{self.job.id}":
            self.storage.delete(entry.path)
            self.changed += 1

    def _table(self, folder: str, name: str) -> None:
        """A run's lists or profiles. Its record has the lists' sizes, and must follow them."""
        storage, table = self.storage, f"{folder}/{name}"
        run = runs.Run(folder, folder, json.loads(storage.read(f"{folder}/{RECORD}")))
        if run.id_columns[0] != "user":
            return
        is_lists = table == run.lists
        parts = runs.whole_parts(storage, run) if is_lists else runs.parts_of(storage, table)
        for entry in storage.entries(table):
            if _DRAFT.fullmatch(entry.name):
                self._delete_leftover(entry)
        if not (any(self._each(_holds, parts)) or (is_lists and run.facts.forgetting)):
            return
        record = {key: value for key, value in run.record.items() if key != "forgetting"}
        if is_lists:
            sizes = {part.name: part.size for part in parts}
            runs.write_record(storage, folder, record | {"parts": sizes, "forgetting": True})
        left = self._each(_without, parts)
        self.changed += sum(bool(part.removed) for part in left)
        self.found.update(user for part in left for user in part.removed)
        if is_lists:
            record["parts"] = {part.name: new.size for part, new in zip(parts, left, strict=True)}
            record["recommendations"] = sum(part.rows for part in left)
            record["users"]["served"] = sum(part.users for part in left)
            runs.write_record(storage, folder, record)

    def _each(self, work: Callable[..., Any], parts: list[Entry]) -> list[Any]:
        """In tasks, where they can open the files; else on the driver, a file at a time."""
        work = partial(work, self.ids)
        if not (parts and self.storage.opens_in_tasks(parts[0].path)):
            return [work(self.storage, part) for part in parts]

        def in_task(batches: Any) -> Iterator[Any]:
            return (work(ArrowStorage(), parts[number]) for number in task_numbers(batches))

        return self.job.engine.collect(Feed(len(parts), in_task))

    def _sample(self, file: Entry) -> bytes | None:
        sample = np.load(io.BytesIO(self.storage.read(file.path)))
        theirs = np.isin(sample[:, 0], self.keys)
        return to_bytes(sample[~theirs]) if theirs.any() else None

    def _model(self, file: Entry) -> bytes | None:
        """Most models have nothing per user, so only the archive's directory is read at first."""
        with self.storage.open(file) as stored, np.load(stored) as archive:
            tables = [key.removesuffix("user_vectors") for key in archive if "user_vectors" in key]
            theirs = {table: np.isin(archive[f"{table}keys"], self.keys) for table in tables}
            if not any(rows.any() for rows in theirs.values()):
                return None
            arrays = dict(archive)
        for table, rows in theirs.items():
            for key in (f"{table}keys", f"{table}user_vectors"):
                arrays[key] = arrays[key][~rows]
        np.savez(data := io.BytesIO(), **arrays)
        return data.getvalue()

    def _manifest(self, file: Entry) -> None:
        """What a model from outside the package keeps of users is not known."""
        if is_outside(json.loads(self.storage.read(file.path))["model"]):
            self.unknown.append(file.path.rpartition("/")[0])

    def _record(self, file: Entry) -> bytes | None:
        record = json.loads(self.storage.read(file.path))
        if (notes := list(map(self._blanked, record["notes"]))) == record["notes"]:
            return None
        return f"{json.dumps(record | {'notes': notes}, indent=2)}\n".encode()

    def _report(self, file: Entry) -> bytes | None:
        """Without the users' sample lists, which name them if `output.report_user_ids` is set."""

        def sample(found: re.Match[str]) -> str:
            caption = html.unescape(found[1])  # the id, which may hold commas, and then a comma
            names = (repr(caption[: comma.start()]) for comma in re.finditer(",", caption))
            return found[0] if self._quoted.isdisjoint(names) else ""

        def note(found: re.Match[str]) -> str:
            return html.escape(self._blanked(html.unescape(found[0])), quote=False)

        page = self.storage.read(file.path).decode()
        named = r"(?s)<figure[^>]*><figcaption>User ([^<]*).*?</figure>"
        left = re.sub(r'(?<=<p class="note">)[^<]*', note, re.sub(named, sample, page))
        return None if left == page else left.encode()

    def _blanked(self, note: str) -> str:
        """A note names a user in quotes."""
        for quoted, _ in re.findall(r"""(?=((['"]).*?\2))""", note):
            note = note.replace(quoted, _HIDDEN) if quoted in self._quoted else note
        return note


def _holds(ids: pa.StringArray, storage: Storage, part: Entry) -> bool:
    with runs.open_part(storage, part) as file:
        return bool(pc.is_in(cells.ids(file.read(["user"])["user"]), ids).true_count)


def _without(ids: pa.StringArray, storage: Storage, part: Entry) -> _Part:
    import pyarrow.parquet as pq

    with runs.open_part(storage, part) as file:
        rows = file.read()
    users, size = cells.ids(rows["user"]), part.size
    theirs = pc.is_in(users, ids)
    if removed := users.filter(theirs).unique().to_pylist():
        rows, sink = rows.filter(pc.invert(theirs)), pa.BufferOutputStream()
        pq.write_table(rows, sink, store_schema=False)
        # Spark keeps a checksum beside a local file, and would refuse the new one by it.
        storage.delete(f"{part.path.rpartition('/')[0]}/.{part.name}.crc")
        storage.replace(part.path, data := memoryview(sink.getvalue()))
        size = len(data)
    return _Part(size, len(rows), len(users.unique()) - len(removed), removed)
