"""The quality gates: what is measured of a run, and which measures stop it being published."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark.config.output import Gates
from adaptdiv_spark.config.tables import Table
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.data.tables import open_table
from adaptdiv_spark.engine.interface import Engine
from adaptdiv_spark.errors import GateError
from adaptdiv_spark.hashing import hash_ids
from adaptdiv_spark.publishing.runs import Run
from adaptdiv_spark.reading import cells
from adaptdiv_spark.reading.tally import Tally

Measures = dict[str, float]
"""Each is named as its key in `[gates]`, less the `max_`."""

_SAMPLED_USERS = 20_000
_FINDINGS = {
    "age_hours": "The log's newest row is {:,.1f} hours old",
    "row_drop": "The log has {:.1%} fewer rows than in the last run",
    "user_drop": "{:.1%} fewer users get a list than in the last run",
    "short_share": "{:.1%} of users get a short list or none",
    "popular_share": "{:.1%} of users get popular items only",
    "list_change": "{:.1%} of returning users' items are new since the last run",
}


def enforce(gates: Gates, measures: Measures) -> None:
    """Raise a `GateError` that names every gate that is not passed."""
    refusals = [
        f"\n  {_FINDINGS[name].format(value)}; gates.max_{name} is {limit:g}."
        for name, value in measures.items()
        if (limit := getattr(gates, f"max_{name}")) is not None and value > limit
    ]
    if refusals:
        raise GateError(
            f"A quality gate refused the run, so nothing was published.{''.join(refusals)}\n"
            "Check the input. If this is expected, raise the limit in the config, or for one run "
            "with --set gates.KEY=LIMIT."
        )


def measure_input(job: Job, last: Run | None) -> Measures:
    """What is known before training."""
    measures, as_of = {}, job.config.interactions.as_of
    if newest := newest_row(job):
        measures["age_hours"] = ((as_of or job.started) - newest).total_seconds() / 3600
    if last and not _is_backfill(job, last):
        rows = last.record["rows"]["interactions"]["kept"]
        measures["row_drop"] = 1 - job.tallies["interactions"].kept / rows
    return measures


def measure_lists(job: Job, last: Run | None, users: dict[str, Any], lists: str) -> Measures:
    """`users` are the summary's counts, and `lists` the folder of the unpublished lists."""
    measures = {
        "short_share": (users["short"] + users["without_list"]) / max(users["total"], 1),
        "popular_share": users["popular"] / max(users["total"], 1),
    }
    if not last or _is_backfill(job, last):
        return measures
    same_users = bool(job.config.users) == ("users" in last.record["config"])
    if same_users and (served := last.record["users"]["served"]):
        measures["user_drop"] = 1 - users["served"] / served
    if job.config.gates.max_list_change is not None:
        one_user_in = 1 + users["served"] // _SAMPLED_USERS
        old, new = (_sample(job.engine, folder, one_user_in) for folder in (last.lists, lists))
        measures["list_change"] = list_change(old, new)
    return measures


def list_change(old: pa.Table, new: pa.Table) -> float:
    """The share of `new`'s rows that `old` lacks, among users of both. 1 if there is none."""
    returning = new.join(old, "user", join_type="left semi")
    changed = returning.join(old, ["user", "item"], join_type="left anti")
    return len(changed) / len(returning) if len(returning) else 1.0


def _sample(engine: Engine, folder: str, one_user_in: int) -> pa.Table:
    """The lists of a fixed sample of users."""

    def sampled(tables: Iterator[pa.Table], _: Tally) -> Iterator[pa.Table]:
        for rows in tables:
            pairs = pa.table({name: cells.ids(rows[name]) for name in ("user", "item")})
            yield pairs.filter(hash_ids(pairs["user"].chunk(0)) % np.uint64(one_user_in) == 0)

    readings = open_table(engine, "lists", Table(path=folder)).scan.start(engine, ["user", "item"])
    parts = [part for reading in readings for part in engine.collect(reading.feed(sampled))]
    return pa.concat_tables(
        [pa.schema({"user": pa.string(), "item": pa.string()}).empty_table(), *parts]
    )


def newest_row(job: Job) -> datetime | None:
    seconds = job.tallies["interactions"].latest
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _is_backfill(job: Job, last: Run) -> bool:
    """Whether the run is asked to see less of the log than the last one saw."""
    as_of, seen = job.config.interactions.as_of, last.record.get("newest_row")
    return bool(as_of and seen and as_of <= datetime.fromisoformat(seen))
