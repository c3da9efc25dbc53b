"""Writes a run's folder, and only then points `LATEST` at it."""

import contextlib
import json
import logging
from typing import Any

import numpy as np

from adaptdiv_spark.data.job import Job, new_id
from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.errors import AdaptdivError, InputError
from adaptdiv_spark.publishing import gates, runs
from adaptdiv_spark.publishing.models import save_model
from adaptdiv_spark.publishing.reports import run_report
from adaptdiv_spark.publishing.runs import IN_PROGRESS, RECORD, RUN_FORMAT, Run
from adaptdiv_spark.recommendation.exposure import AFTER
from adaptdiv_spark.recommendation.lists import Recommendations

log = logging.getLogger("adaptdiv")


def publish(result: Recommendations) -> Run:
    """A refusal or a failed write leaves `LATEST`, and every earlier run, as they were."""
    job = result.dataset.job
    storage, output = job.storage, job.config.output
    folder = f"{output.path}/runs/{job.id}"
    if storage.exists(folder):
        raise InputError(f"These lists are in {folder} already. Publish a result only once.")
    try:
        storage.write(f"{folder}/{IN_PROGRESS}", b"")
        with job.stage("write"):
            _write_contents(result, folder)
        run = Run(job.id, folder, _checked_record(result, folder))
        storage.write(f"{folder}/{RECORD}", f"{json.dumps(run.record, indent=2)}\n".encode())
    except BaseException:
        with contextlib.suppress(AdaptdivError):
            storage.delete(folder)
        raise
    # From here the folder stays: a replacement that reports a failure may still have happened.
    runs.make_latest(job.engine, output, run)
    try:
        storage.delete(f"{folder}/{IN_PROGRESS}")
        if output.keep_runs:
            for name in runs.delete_old_runs(storage, output.path, output.keep_runs):
                log.info("deleted the old run %s", name)
    except AdaptdivError as error:
        log.warning("The run is published, but tidying up failed. %s", error)
    return run


def last_run(job: Job) -> Run | None:
    """The run that this one would replace. A damaged one must not block all that come after."""
    output = job.config.output.path
    return runs.read_run(job.storage, output, runs.latest_id(job.storage, output))


def check_destination(job: Job) -> None:
    """Refuse at the start what would stop the run from being published at its end."""
    output = job.config.output
    if job.config.gates.max_age_hours and not job.config.interactions.time:
        raise InputError("gates.max_age_hours needs a time column. Set interactions.time.")
    check_writable(job.engine, output.path, "runs")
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
    storage = engine.storage
    try:
        for folder in [output, *filter(storage.exists, [f"{output}/{below}"])]:
            trial = f"{folder}/trial-{new_id()}"
            storage.write(trial, b"trial")
            try:
                is_shared = folder != output or engine.tasks_see(trial)
            finally:
                storage.delete(trial)
            if not is_shared:
                raise InputError(f"The executors do not all see the same {output}")
    except InputError as error:
        raise InputError(
            f"{str(error).rstrip('.')}. Set output.path to a folder that the job can write to."
        ) from None


def _write_contents(result: Recommendations, folder: str) -> None:
    job = result.dataset.job
    job.engine.write(result.list_table(), f"{folder}/recommendations")
    if job.config.output.profiles:
        job.engine.write(result.profile_table(), f"{folder}/profiles")
    if result.model:
        save_model(job.storage, result.model, f"{folder}/model")
    job.storage.write(f"{folder}/report.html", run_report(result).encode())
    if job.config.exposure.is_on:
        job.storage.write(f"{folder}/prices.json", json.dumps(_prices(result)).encode())


def _checked_record(result: Recommendations, folder: str) -> dict[str, Any]:
    """The record of a written run. Raises if the run must not be published."""
    job, lists = result.dataset.job, f"{folder}/recommendations"
    last, newest = last_run(job), gates.newest_row(job)
    measures = gates.measure_input(job, last)
    measures |= gates.measure_lists(job, last, result.summary["users"], lists)
    job.check_inputs_unchanged()
    gates.enforce(job.config.gates, measures)
    if table := job.config.output.catalog_table:
        runs.output_table(job.engine, table).check(lists)
    publication = {
        "format": RUN_FORMAT,
        "previous": last and last.id,
        "trained": "train" in job.seconds,
        "newest_row": newest and newest.isoformat(),
        "gates": measures,
    }
    return publication | result.summary | job.record()


def _prices(result: Recommendations) -> dict[str, Any]:
    prices = result.settings.prices[AFTER]
    priced = np.flatnonzero(prices)
    by_item = zip(result.dataset.item_ids.take(priced).to_pylist(), prices[priced], strict=True)
    return {"noise": result.settings.noise[AFTER], "prices": dict(by_item)}
