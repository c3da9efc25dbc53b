"""Writes a run's folder, and only then points `LATEST` at it."""

import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.job import Job, new_id
from adaptdiv_spark.engine.interface import BlockTable, Engine
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.lists.making import Recommendations
from adaptdiv_spark.publishing import gates, nights, runs
from adaptdiv_spark.publishing.gates import SAMPLE, sample_of, to_bytes
from adaptdiv_spark.publishing.models import describe_model, save_model
from adaptdiv_spark.publishing.runs import RECORD, RUN_FORMAT, Run, parts_of
from adaptdiv_spark.publishing.settings import Output
from adaptdiv_spark.report.sections import run_report

log = logging.getLogger("adaptdiv")


def publish(result: Recommendations, similar: BlockTable | None = None) -> Run:
    """A refusal or a failed write leaves `LATEST`, and every earlier run, as they were.

    `similar` is the table to write where the result's users are items.
    """
    job, write = result.dataset.job, partial(_write_run, result, similar)
    return publish_folder(job.engine, job.config.output, job.id, write, job.config.fatigue_runs)


def publish_folder(
    engine: Engine,
    output: Output,
    name: str,
    write: Callable[[str], dict[str, Any]],
    fatigue_runs: int = 0,
) -> Run:
    """`write` fills the folder that it is given, and returns the record or raises."""
    storage, folder, keep = engine.storage, f"{output.path}/runs/{name}", output.keep_runs
    runs.nearby(storage, folder, _begin)
    try:
        run = Run(name, folder, write(folder))
        previous = run.record["previous"]
        runs.nearby(
            storage, output.path, partial(nights.save_history, name=name, previous=previous)
        )
        runs.write_record(storage, folder, run.record)
    except BaseException:
        with contextlib.suppress(AdaptdivError):
            # A write that reports a failure may have happened, and a rollback may take the run.
            if not storage.exists(f"{folder}/{RECORD}"):
                storage.delete(folder)
        raise
    if not storage.exists(f"{folder}/{runs.IN_PROGRESS}"):
        storage.delete(folder)
        raise AdaptdivError(f"`adaptdiv forget` deleted {folder} while it was written. Run again.")
    runs.point_latest(storage, output.path, name)

    def tidy(storage: Storage, path: str) -> list[str]:
        storage.delete(f"{path}/runs/{name}/{runs.IN_PROGRESS}")
        return nights.delete_old_runs(storage, path, keep, fatigue_runs) if keep else []

    runs.show_latest(engine, output, run)
    try:
        for deleted in runs.nearby(storage, output.path, tidy):
            log.info("deleted the old run %s", deleted)
    except AdaptdivError as error:
        log.warning("The run is published, but tidying up failed. %s", error)
    return run


def check_destination(job: Job) -> None:
    """Refuse at the start what would stop the run from being published at its end."""
    output = job.config.output
    if job.config.gates.max_age_hours and not job.config.interactions.time:
        raise InputError("gates.max_age_hours needs a time column. Set interactions.time.")
    check_writable(job.engine, output.path, "runs")
    runs.nearby(job.storage, output.path, runs.find_latest)
    nights.check_experiment(job)
    if output.catalog_table:
        table = runs.output_table(job.engine, output.catalog_table)
        table.check()
        if not table.outlives_session:
            job.notes.append(
                f"This session's catalog is in memory, so {table.name} ends with it. To keep the "
                "table, use spark-submit with a metastore."
            )


def check_writable(engine: Engine, output: str, below: str) -> None:
    """Try a file in `output`, and in its folder `below` if that is there."""
    storage, trial = engine.storage, f"trial-{new_id()}"

    def write(storage: Storage, output: str) -> None:
        if storage.exists(f"{output}/{below}"):
            storage.write(f"{output}/{below}/{trial}", b"trial")
            storage.delete(f"{output}/{below}/{trial}")
        storage.write(f"{output}/{trial}", b"trial")

    try:
        runs.nearby(storage, output, write)
        try:
            if not engine.tasks_see(f"{output}/{trial}"):
                raise InputError(f"The executors do not all see the same {output}")
        finally:
            storage.delete(f"{output}/{trial}")
    except InputError as error:
        raise InputError(
            f"{str(error).rstrip('.')}. Set output.path to a folder that the job can write to."
        ) from None
    runs.nearby(storage, output, Storage.check_can_publish)


def _begin(storage: Storage, folder: str) -> None:
    if storage.exists(folder):
        raise InputError(f"These lists are in {folder} already. Publish a result only once.")
    storage.write(f"{folder}/{runs.IN_PROGRESS}", b"")


def _write_run(result: Recommendations, similar: BlockTable | None, folder: str) -> dict[str, Any]:
    job, lists = result.dataset.job, f"{folder}/recommendations"
    with job.stage("write"):
        job.engine.write(similar or result.list_table(), lists)
        if job.config.output.profiles:
            job.engine.write(result.profile_table(), f"{folder}/profiles")
        for name, model in result.models.items():
            save_model(job.storage, model, f"{folder}/{name}")
        sample = sample_of(result)
    record = _checked_record(result, lists, sample, "items" if similar else "users")
    files = {SAMPLE: to_bytes(sample)}
    if not similar:
        files["report.html"] = run_report(result, record).encode()
        files |= result.files()
    for name, data in files.items():
        job.storage.write(f"{folder}/{name}", data)
    nights.save_experiment(job)
    return record


def _checked_record(
    result: Recommendations, lists: str, sample: Array, owners: str
) -> dict[str, Any]:
    """The record of a written run. Raises if the run must not be published."""
    job, summary = result.dataset.job, result.summary
    last = runs.nearby(job.storage, job.config.output.path, runs.find_latest)
    baseline, newest = gates.baseline(job), gates.newest_row(job)
    measures = gates.measure_input(job, baseline, summary["items"]["eligible"])
    measures |= gates.measure_lists(job, baseline, summary, sample)
    job.check_inputs_unchanged()
    nights.check_experiment(job)
    gates.enforce(job.config.gates, measures, owners)
    if table := job.config.output.catalog_table:
        runs.output_table(job.engine, table).check(lists)
    publication = {
        "format": RUN_FORMAT,
        "lists_for": owners,
        "previous": last and last.id,
        "published": datetime.now(UTC).isoformat(),
        "trained": "train" in job.seconds and not (result.model and result.model.folder),
        "model": result.model and describe_model(result.model),
        "newest_row": newest and newest.isoformat(),
        "list_change": measures.get("list_change"),
        "gates": measures,
    }
    record: dict[str, Any] = publication | summary | job.record()
    return record | {"parts": {part.name: part.size for part in parts_of(job.storage, lists)}}
