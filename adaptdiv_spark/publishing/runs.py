"""The runs of an output folder: which one `LATEST` names, those before it, and going back.

A run is finished once it has its record. It holds the file `_IN_PROGRESS` from its start until
`LATEST` has moved, so that another run's clean-up leaves it alone.

Keeps a rollback and a clean-up from both taking one run, on storage that has no locks.

Each first writes a mark of its own, and only then looks for the other's. So at least one of them
sees the other, and gives way. A mark is an empty file beside `LATEST`.
"""

import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io.storage import Result, Storage
from adaptdiv_spark.publishing.records import RECORD, RUN_ID, read_if_there, read_run, whole_parts
from adaptdiv_spark.publishing.records import Run as Run

if TYPE_CHECKING:
    from adaptdiv_spark.engine.interface import Engine
    from adaptdiv_spark.publishing.settings import Output

Purpose = Literal["restoring", "deleting"]

_ABANDONED_AFTER = timedelta(days=7)
_NAME = re.compile(r"_(restoring|deleting)_([^_]+)_(\d{8}T\d{6})-[0-9a-f]+")


class Mark(NamedTuple):
    path: str
    purpose: str
    run: str
    made: str


def put_mark(storage: Storage, output: str, purpose: Purpose, run: str) -> str:
    """Returns the mark's path."""
    path = f"{output}/_{purpose}_{run}_{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:12]}"
    storage.write(path, b"")
    return path


def all_marks(storage: Storage, output: str) -> list[Mark]:
    found = filter(None, map(_NAME.fullmatch, storage.names(output)))
    return [Mark(f"{output}/{name[0]}", name[1], name[2], name[3]) for name in found]


def is_marked(storage: Storage, output: str, purpose: Purpose, run: str) -> bool:
    return any(
        (mark.purpose, mark.run) == (purpose, run) and not is_abandoned(mark.made)
        for mark in all_marks(storage, output)
    )


def is_abandoned(began: str) -> bool:
    """Whether a job that began then must be dead. `began` is a run's id, or a mark's time."""
    return began < f"{datetime.now(UTC) - _ABANDONED_AFTER:%Y%m%dT%H%M%S}"


IN_PROGRESS = "_IN_PROGRESS"

_PAUSES = (0, 0.05, 0.25)
"""Seconds before each further look at `LATEST`. Azure replaces a file by deleting it first."""
_RUNS_OFFERED = 5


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


def line_from(storage: Storage, output: str, run: Run | None) -> Iterator[Run]:
    """The run, the one that it replaced, and so on, as far as they are kept."""
    met = set()
    while run and run.id not in met:
        yield run
        met.add(run.id)
        run = read_run(storage, output, run.record["previous"])


def recent_runs(storage: Storage, output: str, most: int | None) -> list[Run]:
    """The line from `LATEST`, up to a record that cannot be read."""

    def work(storage: Storage, output: str) -> list[Run]:
        latest, found = find_latest(storage, output), []
        with suppress(InputError):
            for run in islice(line_from(storage, output, latest), most):
                found.append(run)  # noqa: PERF402
        return found

    return nearby(storage, output, work)


def shown_runs(storage: Storage, output: str, count: int, before: datetime) -> list[Run]:
    """The last runs of the line from `LATEST` that stand for a time before the given one."""

    def work(storage: Storage, output: str) -> list[Run]:
        line = line_from(storage, output, find_latest(storage, output))
        try:
            shown = list(islice((run for run in line if run.moment < before), count))
            for run in shown:
                whole_parts(storage, run)
        except InputError as error:
            raise InputError(
                f"{error} Fatigue reads that run. Restore it, or publish with --set fatigue.runs=N "
                "for fewer runs until it is out of reach."
            ) from None
        return shown

    return nearby(storage, output, work) if count else []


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
    mark = put_mark(storage, output, "restoring", name)
    try:
        if is_marked(storage, output, "deleting", name):
            raise AdaptdivError(f"Another job is deleting {name}. Try again, or name another run.")
        run = _whole_run(storage, output, name)  # a clean-up may have come and gone
        point_latest(storage, output, name)
    finally:
        with suppress(AdaptdivError):  # a mark that stays only keeps the run for longer
            storage.delete(mark)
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
            if len(found) < _RUNS_OFFERED and (run := read_run(storage, output, name)):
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
