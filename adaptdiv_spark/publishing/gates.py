"""The quality gates: what is measured of a run, and which measures stop it being published.

To tell how much lists change, each run keeps a sample of them. It is (rows, 2) uint64: the hashes
of a user's id and of an item's. A run samples the users whose hash is below a bound, so of two
runs' samples the smaller lies within the larger.
"""

import io
import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.published import as_text
from adaptdiv_spark.errors import GateError, InputError
from adaptdiv_spark.hashing import hash_ids, mix, uniform
from adaptdiv_spark.io import times
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.lists.making import Recommendations
from adaptdiv_spark.lists.outputs import ServedBlock
from adaptdiv_spark.publishing import nights, runs
from adaptdiv_spark.publishing.runs import Run, open_part, read_if_there, whole_parts
from adaptdiv_spark.publishing.settings import Gates

SAMPLE = "sample.npy"

_SAMPLED_USERS = 5_000
_SALT = 0x5A3D1E
_NO_ROWS = np.empty((0, 2), np.uint64)


def list_change(old: Array, new: Array) -> float:
    """The share of `new`'s rows that `old` lacks, among users of both. 1 if there is none."""
    returning = new[_among(new[:, 0], old[:, 0])]
    kept = _among(mix(*returning.T), mix(*old.T))
    return float(np.mean(~kept)) if len(returning) else 1.0


def sample_of(result: Recommendations) -> Array:
    parts = result.blocks.only("lists").sum(_sample_block, result.summary["users"]["served"])
    users, items = np.concatenate([_NO_ROWS, *(parts or [])]).T
    return np.column_stack([users, result.dataset.item_keys[items]])


def to_bytes(sample: Array) -> bytes:
    np.save(stored := io.BytesIO(), sample)
    return stored.getvalue()


def stored_sample(storage: Storage, run: Run) -> Array:
    """From the run's lists, if it has no sample that can be read, as in format 1."""
    try:
        sample = np.load(io.BytesIO(read_if_there(storage, f"{run.folder}/{SAMPLE}") or b""))
        if (sample.dtype, sample.shape[1:]) == (np.uint64, (2,)):
            return sample
    except (ValueError, EOFError):
        pass
    parts = [_NO_ROWS]
    for part in whole_parts(storage, run):
        with open_part(storage, part) as file:
            for rows in file.iter_batches(columns=list(run.id_columns)):
                users = _keys(rows[0])
                taken = _is_sampled(users, run.facts.served)
                parts.append(np.column_stack([users[taken], _keys(rows[1].filter(taken))]))
    return np.concatenate(parts)


def _sample_block(block: ServedBlock, served: int) -> list[Array]:
    """With the items' numbers in place of their hashes."""
    keys = hash_ids(block.lists.ids)
    taken = np.flatnonzero(_is_sampled(keys, served))
    items = block.lists.items[taken]
    users = keys[taken[np.nonzero(items >= 0)[0]]]
    return [np.column_stack([users, items[items >= 0].astype(np.uint64)])]


def _is_sampled(keys: Array, served: int) -> Array:
    return uniform(keys, _SALT) * served < _SAMPLED_USERS


def _keys(ids: pa.Array) -> Array:
    return hash_ids(as_text(ids))


def _among(keys: Array, others: Array) -> Array:
    others = np.sort(others)
    return np.searchsorted(others, keys, "right") > np.searchsorted(others, keys)


Measures = dict[str, float]
"""Each is named as its key in `[gates]`, less the `max_`. One that is of a single table or shelf
has that name after a colon, as in `row_drop:rules.blocked`."""

_FINDINGS = {
    "age_hours": "The log's newest row is {value:,.1f} hours old",
    "row_drop": "{table} has {value:.1%} fewer rows than in the last run",
    "item_drop": "{value:.1%} fewer items are eligible than in the last run",
    "user_drop": "{value:.1%} fewer {owners} get {lists} than in the last run",
    "short_share": "{value:.1%} of {owners} get a short list or none",
    "popular_share": "{value:.1%} of {owners} get popular items only",
    "list_change": "{value:.1%} of returning {owners}' items are new since the last run",
}
_REFUSED = "A quality gate refused the run. Nothing was published, and the last lists stay live."


def enforce(gates: Gates, measures: Measures, owners: str = "users") -> None:
    """Raise a `GateError` that names every gate that is not passed. `owners` get the lists."""
    refusals, keys = [], {}
    for measure, value in measures.items():
        name, _, part = measure.partition(":")
        if (limit := getattr(gates, f"max_{name}")) is not None and value > limit:
            lists = f"the shelf {part!r}" if part else "a list"
            finding = _FINDINGS[name].format(
                value=value, owners=owners, table=part or "The log", lists=lists
            )
            refusals.append(f"\n  {finding}; gates.max_{name} is {limit:g}.")
            keys[name] = f"--set gates.max_{name}={math.floor(value) + 1 if value > 1 else 1}"
    if refusals:
        raise GateError(
            f"{_REFUSED}{''.join(refusals)}\nCheck the input. If this is expected, raise the limit "
            f"in the config, or let one run through with {' '.join(keys.values())}."
        )


def check_input(dataset: Dataset) -> None:
    """The gates that can be passed before training."""
    job = dataset.job
    enforce(job.config.gates, measure_input(job, baseline(job), int(dataset.eligible.sum())))


def baseline(job: Job) -> Run | None:
    """The run to compare with: that of the last night before this one.

    Where none is kept, it is the last published run that saw no row from `as_of` on.
    """
    as_of = job.config.interactions.as_of
    until = as_of.timestamp() if as_of else time.time()

    def work(storage: Storage, output: str) -> Run | None:
        published = nights.history(storage, output, runs.find_latest(storage, output))
        for night in [*nights.served(published, until)[-1:], *published[::-1]]:
            with suppress(InputError):
                run = runs.read_run(storage, output, night.run)
                if run and not (as_of and (seen := run.facts.newest_row) and as_of <= seen):
                    return run
        return None

    return runs.nearby(job.storage, job.config.output.path, work)


def measure_input(job: Job, last: Run | None, eligible: int) -> Measures:
    """What is known before training."""
    measures, log = {}, job.config.interactions
    if newest := newest_row(job):
        # A date alone is the whole of that day.
        whole_day = times.resolution(np.array([newest.timestamp()]), log.time_zone)
        measures["age_hours"] = max((job.now - newest).total_seconds() - whole_day, 0) / 3600
    elif job.config.gates.max_age_hours:
        raise GateError(
            f"{_REFUSED} No row of the log has a time that has come, so gates.max_age_hours cannot "
            "be passed. Check interactions.time and its zone."
        )
    if last:
        measures["row_drop"] = 1 - job.tallies["interactions"].kept / last.facts.rows
        for key, tally in job.tallies.items():  # a block list that shrinks lets barred items in
            if key.endswith("rules.blocked") and (
                before := last.record["rows"].get(key, {}).get("kept")
            ):
                measures[f"row_drop:{key}"] = 1 - tally.kept / before
        if last.facts.eligible:
            measures["item_drop"] = 1 - eligible / last.facts.eligible
    return measures


def measure_lists(job: Job, last: Run | None, summary: dict[str, Any], sample: Array) -> Measures:
    """`summary` and `sample` are those of the unpublished lists."""
    users = summary["users"]
    measures = {
        "short_share": (users["short"] + users["without_list"]) / max(users["total"], 1),
        "popular_share": users["popular"] / max(users["total"], 1),
    }
    if not last:
        return measures
    if bool(job.config.users) == ("users" in last.facts.config) and last.facts.served:
        measures["user_drop"] = 1 - users["served"] / last.facts.served
        for name, shelf in summary.get("shelves", {}).items():
            if (
                before := last.record.get("shelves", {})
                .get(name, {})
                .get("users", {})
                .get("served")
            ):
                measures[f"user_drop:{name}"] = 1 - shelf["users"]["served"] / before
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
