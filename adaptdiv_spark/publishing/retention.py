"""Deletes old runs, and what killed jobs left behind."""

from contextlib import suppress

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.publishing.records import RECORD, RUN_ID, Run, read_run
from adaptdiv_spark.publishing.runs import (
    IN_PROGRESS,
    all_marks,
    is_abandoned,
    is_marked,
    latest_id,
    put_mark,
    recent_runs,
    run_ids,
)


def delete_old_runs(storage: Storage, output: str, keep: int, fatigue_runs: int = 0) -> list[str]:
    """Delete all but `keep` runs, and those that fatigue and readout need. Returns their ids.

    The runs that `rollback` would reach are kept first, and then the newest.
    """
    names, marks = run_ids(storage, output), all_marks(storage, output)
    unpublished = {name for name in names if storage.exists(f"{output}/runs/{name}/{IN_PROGRESS}")}
    running = {name for name in unpublished if not is_abandoned(name)}
    finished = [name for name in names if _has_sound_record(storage, output, name)]
    half_deleted = {
        mark.run
        for mark in marks
        if mark.purpose == "deleting"
        and RUN_ID.fullmatch(mark.run)
        and not storage.exists(f"{output}/runs/{mark.run}/{RECORD}")
    }
    # Read last: a run that was no longer in progress by now has also moved LATEST.
    line = recent_runs(storage, output, None)
    needed = [run.id for run in line[: _needed(line, keep, fatigue_runs)]]
    others = [name for name in finished if name not in {*needed, *running}]
    kept = {*needed, *running, *others[: max(keep - len(needed), 0)]}
    doomed = sorted({*finished, *unpublished, *half_deleted} - kept)
    deleted = [name for name in doomed if _delete(storage, output, name)]
    for mark in marks:
        if mark.run in deleted or is_abandoned(mark.made):
            storage.delete(mark.path)
    return deleted


def _needed(line: list[Run], keep: int, fatigue_runs: int) -> int:
    """How much of the line to keep: `keep` runs, what `shown_runs` gave each of them, and every
    run of the present experiment."""
    moments, experiments = [run.moment for run in line], [run.facts.experiment for run in line]
    places = [place for place, name in enumerate(experiments) if name and name == experiments[0]]
    for first, moment in enumerate(moments[:keep]):
        shown = [place for place in range(first + 1, len(line)) if moments[place] < moment]
        places += shown[:fatigue_runs]
    return max([keep, *(place + 1 for place in places)])


def _has_sound_record(storage: Storage, output: str, name: str) -> bool:
    """Any other folder may be somebody else's."""
    with suppress(InputError):
        return read_run(storage, output, name) is not None
    return False


def _delete(storage: Storage, output: str, name: str) -> bool:
    """False if a rollback has taken the run. If this is cut short, its mark tells the next job."""
    mark = put_mark(storage, output, "deleting", name)
    # In this order: a rollback that has taken its mark away has also moved LATEST.
    restoring = is_marked(storage, output, "restoring", name)
    is_free = not restoring and latest_id(storage, output) not in (name, "", None)
    if is_free:
        storage.delete(f"{output}/runs/{name}/{RECORD}")  # first, so that it cannot pass for whole
        storage.delete(f"{output}/runs/{name}")
    storage.delete(mark)
    return is_free
