"""The runs of an output folder: which one `LATEST` names, going back, and deleting old ones.

A run is whole once it has its record. It carries a mark from its first file until `LATEST` has
moved, so that another run's retention leaves it alone.
"""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from adaptdiv_spark.config.output import Output
from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.engine.storage import Storage
from adaptdiv_spark.errors import AdaptdivError, InputError

RUN_FORMAT = 1
RECORD = "run.json"
IN_PROGRESS = "_IN_PROGRESS"

_ID = re.compile(r"\d{8}T\d{9}Z-[0-9a-f]{6}")
_ABANDONED_AFTER = timedelta(days=7)


@dataclass(frozen=True)
class Run:
    """A whole run."""

    id: str
    folder: str
    record: dict[str, Any]
    """What `run.json` holds."""

    @property
    def lists(self) -> str:
        """The folder of its lists."""
        return f"{self.folder}/recommendations"


def latest_run(storage: Storage, output: str) -> Run:
    """The run that `LATEST` names in the folder `output`."""
    if not (name := latest_id(storage, output)):
        raise InputError(f"{output} holds no published run. Run `adaptdiv run` first.")
    if not (run := read_run(storage, output, name)):
        raise InputError(
            f"{output}/LATEST names {name!r}, which is not a whole run that this version can "
            "read. Run again, or name another with `adaptdiv rollback --to`."
        )
    return run


def latest_id(storage: Storage, output: str) -> str | None:
    path = f"{output}/LATEST"
    return (
        storage.read(path, 0, 200).decode(errors="replace").strip()
        if storage.exists(path)
        else None
    )


def read_run(storage: Storage, output: str, name: str | None) -> Run | None:
    """None unless adaptdiv made the folder and finished it, in a format that this version knows."""
    folder = f"{output}/runs/{name}"
    if not (name and _ID.fullmatch(name) and storage.exists(f"{folder}/{RECORD}")):
        return None
    try:
        record = json.loads(storage.read(f"{folder}/{RECORD}"))
        ours = record["id"] == name and record["format"] <= RUN_FORMAT
    except (ValueError, KeyError, TypeError):
        return None
    return Run(name, folder, record) if ours else None


def whole_runs(storage: Storage, output: str) -> list[Run]:
    """The newest first."""
    runs = (read_run(storage, output, name) for name in storage.names(f"{output}/runs"))
    return [run for run in runs if run][::-1]


def output_table(engine: Engine, name: str) -> Any:
    return engine.frames("output.catalog_table").output_table(name)


def make_latest(engine: Engine, output: Output, run: Run) -> None:
    """Replacing `LATEST` is the one step that publishes. The catalog table follows it."""
    storage = engine.storage
    storage.replace(f"{output.path}/LATEST", f"{run.id}\n".encode())
    shown = None
    try:
        # Another run may publish meanwhile, and have its turn at the table before this one.
        while output.catalog_table and (latest := latest_run(storage, output.path)) != shown:
            output_table(engine, output.catalog_table).show(latest.lists)
            shown = latest
    except AdaptdivError as error:
        raise AdaptdivError(
            f"LATEST names {run.id}, but {output.catalog_table} could not follow it: "
            f"{str(error).rstrip('.')}. Mend that, then run `adaptdiv rollback --to {run.id}`."
        ) from error


def rollback(engine: Engine, output: Output, to: str | None = None) -> Run:
    """Point `LATEST` at the run that the present one replaced, or at the run `to`."""
    storage = engine.storage
    name = to or latest_run(storage, output.path).record.get("previous")
    run = read_run(storage, output.path, name)
    if not (run and storage.exists(f"{run.lists}/_SUCCESS")):
        problem = f"{name} is not a whole run" if name else "The present run replaced none"
        others = ", ".join(other.id for other in whole_runs(storage, output.path)[:10]) or "none"
        raise InputError(f"{problem}. Name one with --to; the runs of {output.path} are: {others}.")
    if output.catalog_table:
        output_table(engine, output.catalog_table).check(run.lists)
    make_latest(engine, output, run)
    return run


def delete_old_runs(storage: Storage, output: str, keep: int) -> list[str]:
    """Delete all but `keep` whole runs, and what killed drivers left long ago. Returns their ids.

    The runs that `rollback` would reach are kept first, and then the newest.
    """
    names = [name for name in storage.names(f"{output}/runs") if _ID.fullmatch(name)]
    marked = {name for name in names if storage.exists(f"{output}/runs/{name}/{IN_PROGRESS}")}
    long_ago = f"{datetime.now(UTC) - _ABANDONED_AFTER:%Y%m%dT%H%M%S}"
    live = {name for name in marked if name > long_ago}
    whole = {run.id: run for run in whole_runs(storage, output) if run.id in names}
    # Read after the marks: a run that had lost its mark by then had also moved LATEST.
    line = [latest_id(storage, output)]
    while len(line) < keep and (run := read_run(storage, output, line[-1])):
        line.append(run.record.get("previous"))
    ranked = [name for name in dict.fromkeys([*line, *whole]) if name in whole]
    kept = {*line, *[name for name in ranked if name in line or name not in live][:keep]}
    doomed = sorted((whole.keys() | marked) - live - kept)
    for name in doomed:
        # In this order, a deletion that is cut short leaves no folder that passes for whole.
        storage.write(f"{output}/runs/{name}/{IN_PROGRESS}", b"")
        storage.delete(f"{output}/runs/{name}/{RECORD}")
        storage.delete(f"{output}/runs/{name}")
    return doomed
