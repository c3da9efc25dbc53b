"""The runs of an output folder: each one's record, which one `LATEST` names, and going back.

A run is finished once it has its record. It holds the file `_IN_PROGRESS` from its start until
`LATEST` has moved, so that another run's clean-up leaves it alone.
"""

import json
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import AliasPath, AwareDatetime, BaseModel, Field, ValidationError

from adaptdiv_spark.candidates.settings import recorded_keys
from adaptdiv_spark.config import Config, load_config
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io.storage import Entry, Result, Storage
from adaptdiv_spark.redaction import restored
from adaptdiv_spark.report import TextTable, Verdict
from adaptdiv_spark.report.html import Displayed
from adaptdiv_spark.section import Tree

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

    from adaptdiv_spark.engine.interface import Engine
    from adaptdiv_spark.publishing.settings import Output

RUN_FORMAT = 3
"""Format 2 has no shelves, one model and no list of earlier nights. Format 1 also keeps no sample
of its lists, and its record lacks `parts` and `model`, among others."""
RECORD = "run.json"
IN_PROGRESS = "_IN_PROGRESS"
RUN_ID = re.compile(r"\d{8}T\d{9}Z-[0-9a-f]{6}")

_NOT_FOR_LISTS = ("evaluate", "tune", "readout", "gates", "output")
_PAUSES = (0, 0.05, 0.25)
"""Seconds before each further look at `LATEST`. Azure replaces a file by deleting it first."""
_RUNS_SUGGESTED = 5
_ABANDONED_AFTER = timedelta(days=7)
_LOCK = re.compile(r"_(restoring|deleting)_([^_]+)_(\d{8}T\d{6})-[0-9a-f]+")

Purpose = Literal["restoring", "deleting"]


class Facts(BaseModel, defer_build=True):
    """What later jobs need of a record. One that lacks any of it is damaged."""

    id: str
    previous: str | None
    trained: bool
    started: AwareDatetime
    published: AwareDatetime | None = None
    newest_row: AwareDatetime | None
    recommendations: int
    parts: dict[str, int] | None = None
    """The size of each file of its lists."""
    forgetting: bool = False
    """True while `forget` rewrites those files, so that their sizes may be the old or the new."""
    config: dict[str, Any]
    as_of: AwareDatetime | None = Field(
        None, validation_alias=AliasPath("config", "interactions", "as_of")
    )
    experiment: str | None = Field(None, validation_alias=AliasPath("config", "experiment", "name"))
    rows: int = Field(gt=0, validation_alias=AliasPath("rows", "interactions", "kept"))
    eligible: int = Field(ge=0, validation_alias=AliasPath("items", "eligible"))
    served: int = Field(ge=0, validation_alias=AliasPath("users", "served"))


@dataclass(frozen=True, repr=False)
class Run(Displayed):
    """A finished run."""

    id: str
    folder: str
    record: dict[str, Any]
    """What `run.json` holds."""

    @property
    def lists(self) -> str:
        """The folder of its lists."""
        return f"{self.folder}/recommendations"

    @property
    def id_columns(self) -> tuple[str, str]:
        """The columns of its lists that say whose list a row is in, and which item it is."""
        return ("item", "similar") if self.record.get("lists_for") == "items" else ("user", "item")

    @property
    def shelves(self) -> list[str]:
        """In the order in which they were filled. An arm without any has one of an empty name."""
        return list(self.record.get("shelves", {}))

    @property
    def facts(self) -> Facts:
        return Facts.model_validate(self.record)

    @property
    def live_from(self) -> datetime:
        """From when users can have seen its lists: its `as_of`, or else its publication."""
        facts = self.facts
        return facts.as_of or facts.published or facts.started

    def config(self, today: Config) -> Config:
        """The config that made its lists, as this version spells it.

        `today` supplies the secrets that a record hides, and the output, which may have moved.
        """
        tree = restored(self.record["config"], today.model_dump(mode="json"))
        tree = {key: value for key, value in tree.items() if key not in _NOT_FOR_LISTS}
        if self.record["format"] < 3:
            tree["candidates"] = recorded_keys(tree["candidates"])
            tree["rerank"].setdefault("fill", "popular")
            if tree.get("fatigue", {}).get("runs") == 0:  # the default then, and "off" now
                del tree["fatigue"]["runs"]
        config = load_config(_without_defaults(tree, Config))
        return config.model_copy(update={"output": today.output})

    def overview(self) -> tuple[Verdict, list[TextTable]]:
        from adaptdiv_spark.report.runs import run_overview

        if self.record.get("lists_for") == "items":
            return Verdict(f"Published similar items for {self.facts.served:,} items."), []
        return run_overview(self.record)


def _without_defaults(tree: Tree, section: type[BaseModel]) -> Tree:
    """A record spells out every key, also those that had no effect, which a config may not set.

    Keys that this version no longer has are dropped too.
    """
    kept = {}
    for key in filter(section.model_fields.__contains__, tree):
        default, value = section.model_fields[key].get_default(), tree[key]
        if isinstance(default, BaseModel):
            if inner := _without_defaults(value, type(default)):
                kept[key] = inner
        elif value != (list(default) if isinstance(default, tuple) else default):
            kept[key] = value
    return kept


def read_run(storage: Storage, output: str, name: str | None) -> Run | None:
    """None if there is no such record. Raises if it is damaged, or of a later format."""
    folder = f"{output}/runs/{name}"
    path = f"{folder}/{RECORD}"
    if not (name and RUN_ID.fullmatch(name)) or (stored := read_if_there(storage, path)) is None:
        return None
    try:
        run = Run(name, folder, json.loads(stored))
        if run.record["format"] > RUN_FORMAT:
            raise InputError(
                f"{path} is of a later format, {run.record['format']}. Upgrade adaptdiv."
            )
        if run.facts.id == name:
            return run
        cause = "it is another run's"
    except ValidationError as error:
        cause = f"{'.'.join(map(str, error.errors()[0]['loc']))} is missing or wrong"
    except (ValueError, KeyError, TypeError):
        cause = "it is cut short, or no record"
    raise InputError(f"{path} is damaged: {cause}.")


def write_record(storage: Storage, folder: str, record: dict[str, Any]) -> None:
    storage.replace(f"{folder}/{RECORD}", f"{json.dumps(record, indent=2)}\n".encode())


def read_if_there(storage: Storage, path: str) -> bytes | None:
    """Another job may delete the file between two calls."""
    try:
        return storage.read(path) if storage.exists(path) else None
    except InputError:
        if storage.exists(path):
            raise
        return None


def parts_of(storage: Storage, folder: str) -> list[Entry]:
    """The files that a reader of a Parquet folder takes, by name."""
    return [file for file in storage.entries(folder) if not file.name.startswith(("_", "."))]


def whole_parts(storage: Storage, run: Run) -> list[Entry]:
    """The files of a run's lists. Raises if any has gone, been cut or been added."""
    parts, facts = parts_of(storage, run.lists), run.facts
    if facts.parts is not None:
        sizes = {part.name: part.size for part in parts}
        differing = facts.parts.keys() ^ sizes.keys()
        if not facts.forgetting:
            differing |= {name for name, _ in facts.parts.items() ^ sizes.items()}
        problem = f"{min(differing)} is not as it was written" if differing else None
    else:
        rows = 0
        for part in parts:
            with open_part(storage, part) as file:
                rows += file.metadata.num_rows
        expected = facts.recommendations
        problem = f"it has {rows:,} of {expected:,} rows" if rows != expected else None
    if problem:
        raise InputError(f"{run.lists} is damaged: {problem}.")
    return parts


@contextmanager
def open_part(storage: Storage, part: Entry, **options: Any) -> Iterator["ParquetFile"]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with storage.open(part) as stored:
        try:
            yield ParquetFile(stored, **options)
        except (pa.ArrowInvalid, OSError):  # what storage raises is neither
            raise InputError(f"{part.path} is damaged: it is no whole Parquet file.") from None


class Lock(NamedTuple):
    """An empty file beside `LATEST` that keeps a rollback and a clean-up from taking one run.

    Object stores have no locks of their own. So each job first writes its file, and only then
    looks for the other's: at least one of them sees the other, and gives way.
    """

    path: str
    purpose: str
    run: str
    made: str


def put_lock(storage: Storage, output: str, purpose: Purpose, run: str) -> str:
    """Returns the lock's path."""
    path = f"{output}/_{purpose}_{run}_{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:12]}"
    storage.write(path, b"")
    return path


def all_locks(storage: Storage, output: str) -> list[Lock]:
    found = filter(None, map(_LOCK.fullmatch, storage.names(output)))
    return [Lock(f"{output}/{name[0]}", name[1], name[2], name[3]) for name in found]


def is_locked(storage: Storage, output: str, purpose: Purpose, run: str) -> bool:
    return any(
        (lock.purpose, lock.run) == (purpose, run) and not is_abandoned(lock.made)
        for lock in all_locks(storage, output)
    )


def is_abandoned(began: str) -> bool:
    """Whether a job that began then must be dead. `began` is a run's id, or a lock's time."""
    return began < f"{datetime.now(UTC) - _ABANDONED_AFTER:%Y%m%dT%H%M%S}"


def nearby(storage: Storage, output: str, work: Callable[[Storage, str], Result]) -> Result:
    """Call `work(storage, output)` where its many calls are quickest."""
    output = storage.path_for_nearby(output)
    return storage.nearby(lambda near: work(near, output))


def latest_run(storage: Storage, output: str) -> Run:
    """The run that `LATEST` names in the folder `output`."""
    if not (run := nearby(storage, output, find_latest)):
        raise InputError(f"{output} holds no published run. Publish one first.")
    return run


def find_latest(storage: Storage, output: str) -> Run | None:
    """None only if nothing was ever published. Damage raises, as it would turn the gates off."""
    pauses, name = list(_PAUSES), latest_id(storage, output)
    while True:
        try:
            return _run_named_latest(storage, output, name)
        except InputError as error:
            if not pauses:
                raise InputError(f"{error} {_way_on(storage, output)}") from None
        time.sleep(pauses[0])
        before, name = name, latest_id(storage, output)
        if name == before:  # else another job has moved it meanwhile
            del pauses[0]


def latest_id(storage: Storage, output: str) -> str | None:
    stored = read_if_there(storage, f"{output}/LATEST")
    return None if stored is None else stored[:200].decode(errors="replace").strip()


def run_ids(storage: Storage, output: str) -> list[str]:
    """The newest first."""
    return [name for name in storage.names(f"{output}/runs")[::-1] if RUN_ID.fullmatch(name)]


def back_from(storage: Storage, output: str, run: Run | None) -> Iterator[Run]:
    """The run, the one that it replaced, and so on, as far as they are kept."""
    met = set()
    while run and run.id not in met:
        yield run
        met.add(run.id)
        run = read_run(storage, output, run.record["previous"])


def recent_runs(storage: Storage, output: str, most: int | None) -> list[Run]:
    """The run that `LATEST` names and those before it, up to a record that cannot be read."""

    def work(storage: Storage, output: str) -> list[Run]:
        latest, found = find_latest(storage, output), []
        with suppress(InputError):
            for run in islice(back_from(storage, output, latest), most):
                found.append(run)  # noqa: PERF402
        return found

    return nearby(storage, output, work)


def point_latest(storage: Storage, output: str, name: str) -> None:
    """The one step that publishes."""
    storage.replace(f"{output}/LATEST", f"{name}\n".encode())


def rollback(engine: "Engine", output: "Output", to: str | None = None) -> Run:
    """Point `LATEST` at the run that the present one replaced, or at the run `to`."""
    storage = engine.storage
    name = to or latest_run(storage, output.path).record["previous"]
    if output.catalog_table:
        run = nearby(storage, output.path, lambda near, path: _whole_run(near, path, name))
        output_table(engine, output.catalog_table).check(run.lists)
    run = nearby(storage, output.path, lambda near, path: _restore(near, path, name))
    show_latest(engine, output, run)
    return run


def output_table(engine: "Engine", name: str) -> Any:
    return engine.frames("output.catalog_table").output_table(name)


def show_latest(engine: "Engine", output: "Output", run: Run) -> None:
    """Have the catalog table, if there is one, follow `LATEST`, which was just pointed at `run`."""
    shown = None
    try:
        # Another run may publish meanwhile, and have its turn at the table before this one.
        while output.catalog_table and (latest := latest_run(engine.storage, output.path)) != shown:
            output_table(engine, output.catalog_table).show(latest.lists)
            shown = latest
    except AdaptdivError as error:
        raise AdaptdivError(
            f"LATEST names {run.id}, but {output.catalog_table} could not follow it: "
            f"{str(error).rstrip('.')}. Mend that, then run `adaptdiv rollback --to {run.id}`."
        ) from error


def _restore(storage: Storage, output: str, name: str | None) -> Run:
    name = _whole_run(storage, output, name).id
    lock = put_lock(storage, output, "restoring", name)
    try:
        if is_locked(storage, output, "deleting", name):
            raise AdaptdivError(f"Another job is deleting {name}. Try again, or name another run.")
        run = _whole_run(storage, output, name)  # a clean-up may have come and gone
        point_latest(storage, output, name)
    finally:
        with suppress(AdaptdivError):  # a lock that stays only keeps the run for longer
            storage.delete(lock)
    return run


def _whole_run(storage: Storage, output: str, name: str | None) -> Run:
    try:
        if run := read_run(storage, output, name):
            whole_parts(storage, run)
            return run
        problem = f"{name} is not a whole run." if name else "The present run replaced none."
    except InputError as error:
        problem = f"{name} is not a whole run. {error}"
    others = ", ".join(_whole_ids(storage, output)) or "none"
    raise InputError(f"{problem} Name one with --to; the newest whole runs of {output}: {others}.")


def _whole_ids(storage: Storage, output: str) -> list[str]:
    found: list[str] = []
    for name in run_ids(storage, output):
        with suppress(InputError):
            if len(found) < _RUNS_SUGGESTED and (run := read_run(storage, output, name)):
                whole_parts(storage, run)
                found.append(name)
    return found


def _run_named_latest(storage: Storage, output: str, name: str | None) -> Run | None:
    if name is None:
        for folder in (f"{output}/runs/{other}" for other in run_ids(storage, output)):
            finished = storage.exists(f"{folder}/{RECORD}")
            if finished and not storage.exists(f"{folder}/{IN_PROGRESS}"):
                raise InputError(f"{output}/LATEST is missing, although runs were published.")
        return None
    if not (run := read_run(storage, output, name)):
        fault = f"names {name!r}, which is not a finished run" if name else "is empty"
        raise InputError(f"{output}/LATEST {fault}.")
    return run


def _way_on(storage: Storage, output: str) -> str:
    if whole := _whole_ids(storage, output):
        flag = " (for similar items, add --similar)" if output.endswith("/similar") else ""
        return (
            f"Say which run is to be served with `adaptdiv rollback CONFIG --to ID`{flag}, then go "
            f"on. The newest whole runs: {', '.join(whole)}."
        )
    return (
        f"No whole run is left to go back to. To start afresh, move {output}/LATEST and "
        f"{output}/runs away; the gates then have no earlier run to compare with."
    )
