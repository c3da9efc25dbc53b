"""The quality gates: what is measured of a run, and which measures stop it being published."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.config.output import Gates
from adaptdiv_spark.data.dataset import Dataset
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.errors import GateError, InputError
from adaptdiv_spark.publishing import runs
from adaptdiv_spark.publishing.list_change import list_change, stored_sample
from adaptdiv_spark.publishing.records import Run

Measures = dict[str, float]
"""Each is named as its key in `[gates]`, less the `max_`."""

_FINDINGS = {
    "age_hours": "The log's newest row is {:,.1f} hours old",
    "row_drop": "The log has {:.1%} fewer rows than in the last run",
    "item_drop": "{:.1%} fewer items are eligible than in the last run",
    "user_drop": "{:.1%} fewer {} get a list than in the last run",
    "short_share": "{:.1%} of {} get a short list or none",
    "popular_share": "{:.1%} of {} get popular items only",
    "list_change": "{:.1%} of returning {}' items are new since the last run",
}
_REFUSED = "A quality gate refused the run, so nothing was published."


def enforce(gates: Gates, measures: Measures, owners: str = "users") -> None:
    """Raise a `GateError` that names every gate that is not passed. `owners` get the lists."""
    refusals = [
        f"\n  {_FINDINGS[name].format(value, owners)}; gates.max_{name} is {limit:g}."
        for name, value in measures.items()
        if (limit := getattr(gates, f"max_{name}")) is not None and value > limit
    ]
    if refusals:
        raise GateError(
            f"{_REFUSED}{''.join(refusals)}\nCheck the input. If this is expected, raise the limit "
            "in the config, or for one run with --set gates.KEY=LIMIT."
        )


def check_input(dataset: Dataset) -> None:
    """The gates that can be passed before training."""
    job = dataset.job
    last = baseline(job, last_run(job))
    enforce(job.config.gates, measure_input(job, last, int(dataset.eligible.sum())))


def last_run(job: Job) -> Run | None:
    """The run that this one would replace."""
    return runs.nearby(job.storage, job.config.output.path, runs.find_latest)


def baseline(job: Job, last: Run | None) -> Run | None:
    """The run to compare with: the last or, for a backfill, the last that saw no later row."""
    as_of = job.config.interactions.as_of

    def is_comparable(run: Run) -> bool:
        return not (as_of and (seen := run.facts.newest_row) and as_of <= seen)

    if not last or is_comparable(last):
        return last
    line = runs.recent_runs(job.storage, job.config.output.path, None)
    return next(filter(is_comparable, line), None)


def measure_input(job: Job, last: Run | None, eligible: int) -> Measures:
    """What is known before training."""
    measures, as_of = {}, job.config.interactions.as_of
    if newest := newest_row(job):
        measures["age_hours"] = ((as_of or job.started) - newest).total_seconds() / 3600
    elif job.config.gates.max_age_hours:
        raise GateError(
            f"{_REFUSED} No row of the log has a time that has come, so gates.max_age_hours cannot "
            "be passed. Check interactions.time and its zone."
        )
    if last:
        measures["row_drop"] = 1 - job.tallies["interactions"].kept / last.facts.rows
        if last.facts.eligible:
            measures["item_drop"] = 1 - eligible / last.facts.eligible
    return measures


def measure_lists(job: Job, last: Run | None, users: dict[str, Any], sample: Array) -> Measures:
    """`users` are the summary's counts, and `sample` is that of the unpublished lists."""
    measures = {
        "short_share": (users["short"] + users["without_list"]) / max(users["total"], 1),
        "popular_share": users["popular"] / max(users["total"], 1),
    }
    if not last:
        return measures
    if bool(job.config.users) == ("users" in last.facts.config) and last.facts.served:
        measures["user_drop"] = 1 - users["served"] / last.facts.served
    try:
        old = job.storage.nearby(partial(stored_sample, run=last))
        measures["list_change"] = list_change(old, sample)
    except InputError as error:
        if job.config.gates.max_list_change not in (None, 1):
            raise InputError(
                f"{error} gates.max_list_change compares with those lists. Go back to a whole run "
                "with `adaptdiv rollback`, or add --set gates.max_list_change=1."
            ) from None
        job.notes.append(f"The change of the lists was not measured. {error}")
    return measures


def newest_row(job: Job) -> datetime | None:
    seconds = job.tallies["interactions"].latest
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
